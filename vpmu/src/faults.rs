//! What the hardware does under a deliberate fault, where the model's own numbers do not say.

use cpuid::Fault;
use xsave::LbrComponent;

use crate::msr::{Field, LbrMsr, Msr, PerfmonMsr};
use crate::{GeneralProtection, LbrStack};

/// Whether the fault takes an MSR away altogether.
pub fn removes(fault: Option<Fault>, msr: Msr) -> bool {
    matches!(
        (fault, msr),
        (Some(Fault::LbrBitMissing), Msr::Lbr(_)) | (Some(Fault::NoXsaves), Msr::Xss)
    )
}

/// The result of a write that the fault keeps from its register.
pub fn intercept_write(
    fault: Option<Fault>,
    msr: Msr,
    value: u64,
) -> Option<Result<(), GeneralProtection>> {
    match (fault?, msr) {
        (Fault::XssBitMissing | Fault::XssWriteFaults, Msr::Xss) if value & xsave::LBR != 0 => {
            Some(Err(GeneralProtection))
        }
        (Fault::DepthWriteFaults, Msr::Lbr(LbrMsr::Depth)) => Some(Err(GeneralProtection)),
        (Fault::LbrReadbackFails, Msr::Lbr(LbrMsr::Entry(_, Field::From | Field::To)))
        | (
            Fault::CounterReadbackFails,
            Msr::Perfmon(PerfmonMsr::Counter(_) | PerfmonMsr::FullWidthCounter(_)),
        ) => Some(Ok(())),
        _ => None,
    }
}

/// XSAVES. Under a wrong size, the state is cut short or followed by entries that are zero.
pub fn save(
    fault: Option<Fault>,
    lbr: &mut LbrStack,
    bytes: &mut [u8],
) -> Result<(), xsave::Fault> {
    match fault {
        None => lbr.save_state(bytes),
        Some(Fault::XsavesFaults) => Err(xsave::Fault::Injected),
        Some(_) => {
            let mut whole = vec![0; bytes.len().max(lbr.state_len())];
            lbr.save_state(&mut whole)?;
            bytes.copy_from_slice(&whole[..bytes.len()]);
            Ok(())
        }
    }
}

/// XRSTORS. Under a wrong size, what is missing is zero and what is extra is ignored.
pub fn restore(
    fault: Option<Fault>,
    lbr: &mut LbrStack,
    bytes: Option<&[u8]>,
) -> Result<(), xsave::Fault> {
    match (fault, bytes) {
        (Some(Fault::XrstorsFaults), _) => Err(xsave::Fault::Injected),
        (Some(_), Some(bytes)) => {
            let mut whole = bytes.to_vec();
            whole.resize(lbr.state_len(), 0);
            lbr.restore_state(Some(&whole))
        }
        _ => lbr.restore_state(bytes),
    }
}
