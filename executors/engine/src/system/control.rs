//! Control registers, TLB maintenance, CPUID, PAUSE and HLT.

use executor::paging::PHYSICAL_BITS;

use crate::Segment;
use crate::bits::gpr::{RAX, RBX, RCX, RDX};
use crate::bits::{cr0, cr4, efer, seg};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;

/// In EDX of leaf 1.
const CPUID_APIC: u32 = 1 << 9;

pub(super) fn move_from_control(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.require_ring_0()?;
    let value = match decoded.instruction.op1_register().number() {
        0 => core.state.cr0,
        2 => core.state.cr2,
        3 => core.state.cr3,
        4 => core.state.cr4,
        8 => core.platform.cr8().into(),
        _ => return Err(Fault::UD),
    };
    core.set(decoded, 0, value)
}

pub(super) fn move_to_control(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.require_ring_0()?;
    let value = core.get(decoded, 1)?;
    match decoded.instruction.op0_register().number() {
        0 => set_cr0(core, value)?,
        2 => core.state.cr2 = value,
        3 => {
            Fault::GP.unless(value >> PHYSICAL_BITS == 0)?;
            core.state.cr3 = value;
            core.tlb.flush_local();
            core.flushes.add_all();
        }
        4 => set_cr4(core, value)?,
        8 => {
            Fault::GP.unless(value < 16)?;
            core.platform.set_cr8(value as u8);
        }
        _ => return Err(Fault::UD),
    }
    core.serialize();
    Ok(())
}

fn set_cr0(core: &mut Core, value: u64) -> Outcome {
    let has = |bit| value & bit != 0;
    let consistent = (has(cr0::PE) || !has(cr0::PG)) && (has(cr0::CD) || !has(cr0::NW));
    Fault::GP.unless(value >> 32 == 0 && consistent)?;
    let changed = core.state.cr0 ^ value;
    if changed & cr0::PG != 0 {
        if !has(cr0::PG) {
            Fault::GP.unless(!core.state.is_64_bit())?;
            core.state.efer &= !efer::LMA;
        } else if core.state.efer & efer::LME != 0 {
            let long_code = core.state.segments[seg::CS].has(Segment::L);
            Fault::GP.unless(core.state.cr4 & cr4::PAE != 0 && !long_code)?;
            core.state.efer |= efer::LMA;
        }
    }
    core.state.cr0 = value & cr0::WRITABLE | cr0::ET;
    if changed & (cr0::PG | cr0::WP) != 0 {
        core.flush_tlb();
    }
    Ok(())
}

fn set_cr4(core: &mut Core, value: u64) -> Outcome {
    let keeps_pae = value & cr4::PAE != 0 || !core.state.long_mode();
    Fault::GP.unless(value & !cr4::WRITABLE == 0 && keeps_pae)?;
    if (std::mem::replace(&mut core.state.cr4, value) ^ value) & cr4::PAGING != 0 {
        core.flush_tlb();
    }
    Ok(())
}

pub(super) fn clts(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    core.state.cr0 &= !cr0::TS;
    core.end_slice();
    Ok(())
}

/// LMSW loads the low four bits of CR0, but cannot clear PE.
pub(super) fn lmsw(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.require_ring_0()?;
    let loaded = cr0::MP | cr0::EM | cr0::TS;
    let value = core.state.cr0 & !loaded | core.get(decoded, 0)? & (loaded | cr0::PE);
    core.serialize();
    set_cr0(core, value)
}

pub(super) fn invlpg(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.require_ring_0()?;
    let linear = core.address(decoded);
    core.tlb.flush_page(linear);
    core.flushes.add_page(linear);
    core.serialize();
    Ok(())
}

pub(super) fn hlt(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    if let Some(outcome) = core.run_planted_hlt() {
        return outcome;
    }
    core.state.halted = true;
    core.totals.halts += 1;
    core.end_slice();
    Ok(())
}

pub(super) fn pause(core: &mut Core, _: &Decoded) -> Outcome {
    core.totals.pauses += 1;
    if core.state.cpl() == 0 {
        core.platform.spin();
    }
    core.end_slice();
    Ok(())
}

/// CPUID shows KVM's signature and none of its features, so this is KVM's answer to any call.
pub(super) fn hypercall(core: &mut Core, _: &Decoded) -> Outcome {
    const KVM_EPERM: u64 = 1;
    const KVM_ENOSYS: u64 = 1000;
    let error = if core.state.cpl() == 0 { KVM_ENOSYS } else { KVM_EPERM };
    core.set_register(RAX, if core.state.is_64_bit() { 8 } else { 4 }, error.wrapping_neg());
    Ok(())
}

pub(super) fn cpuid(core: &mut Core, _: &Decoded) -> Outcome {
    let live = cpuid::Live {
        apic_id: core.apic_id,
        osxsave: core.state.cr4 & cr4::OSXSAVE != 0,
        xcr0: core.state.xcr0,
        xss: core.pmu.xss(),
    };
    let leaf = core.state.gpr[RAX] as u32;
    let mut found = core.cpuid.query(leaf, core.state.gpr[RCX] as u32, &live);
    if leaf == 1 && !core.platform.has_apic() {
        found.edx &= !CPUID_APIC;
    }
    for (register, value) in
        [(RAX, found.eax), (RBX, found.ebx), (RCX, found.ecx), (RDX, found.edx)]
    {
        core.state.gpr[register] = value.into();
    }
    core.serialize();
    Ok(())
}
