//! Under each deliberate fault, the hardware acts the part that CPUID gives it.

use cpuid::{CpuModel, Fault, Features, Live};
use perfvisor_vpmu::msr::*;
use perfvisor_vpmu::*;
use xsave::{INITIAL_FPU, LbrComponent, Mode, Request, Save, SaveOp};

const KERNEL_RETURN: Branch = Branch {
    from: 1,
    to: 2,
    kind: BranchKind::Return,
    from_ring: Ring::Kernel,
    to_ring: Ring::Kernel,
};

fn pmu(fault: &str) -> Vpmu {
    Vpmu::new(&format!("lbr,fault={fault}").parse().unwrap())
}

#[test]
fn xsaves_stores_as_many_bytes_as_cpuid_says() {
    for fault in Fault::ALL.iter().filter(|&&fault| fault != Fault::XsavesFaults) {
        let mut pmu = pmu(fault.name());
        let table = CpuModel::new(*pmu.model(), 1, 2_000_000, Features::all()).table().unwrap();
        let request =
            Request { mask: xsave::LBR, xcr0: xsave::X87, xss: xsave::LBR, mode: Mode::RexW };
        let mut area = [0xAA; xsave::MAX_AREA_SIZE];
        Save::new(SaveOp::Xsaves, request, &INITIAL_FPU, &pmu)
            .store(&INITIAL_FPU, &mut pmu, &mut area)
            .unwrap();
        let stored = area[xsave::HEADER.end..].iter().filter(|&&byte| byte != 0xAA).count();
        assert_eq!(stored, table.query(0xD, 15, &Live::at_reset(0)).eax as usize, "{fault}");
        assert_eq!(stored, pmu.statistics().largest_save);
        let restored = pmu.restore_state(Some(&area[xsave::HEADER.end..][..stored]));
        assert_eq!(restored.is_err(), *fault == Fault::XrstorsFaults, "{fault}");
    }
    assert!(pmu("xsaves-faults").save_state(&mut [0; 808]).is_err());
}

#[test]
fn writes_fault() {
    for (fault, msr, value) in [
        ("xss-bit-missing", IA32_XSS, 0x8000),
        ("xss-write-faults", IA32_XSS, 0x8000),
        ("no-xsaves", IA32_XSS, 0),
        ("lbr-bit-missing", IA32_LBR_CTL, 0),
        ("depth-mask-zero", IA32_LBR_DEPTH, 8),
        ("depth-write-faults", IA32_LBR_DEPTH, 32),
        ("cpl-filter-only", IA32_LBR_CTL, 1 << 16),
        ("branch-filter-only", IA32_LBR_CTL, 1 << 2),
        ("no-call-stack", IA32_LBR_CTL, 1 << 3),
        ("one-counter", IA32_PMC0 + 1, 0),
        ("no-fixed-counters", IA32_FIXED_CTR0, 0),
    ] {
        assert_eq!(pmu(fault).write_msr(msr, value), Err(GeneralProtection), "{fault}");
        assert_eq!(Vpmu::new(&"lbr".parse().unwrap()).write_msr(msr, value), Ok(()), "{fault}");
    }
}

#[test]
fn writes_are_dropped() {
    for (fault, msr) in
        [("lbr-readback-fails", IA32_LBR_0_TO_IP), ("counter-readback-fails", IA32_A_PMC0)]
    {
        let mut pmu = pmu(fault);
        pmu.write_msr(msr, 0xFFFF).unwrap();
        assert_eq!(pmu.read_msr(msr), Ok(0), "{fault}");
    }
}

#[test]
fn without_filters_everything_is_recorded() {
    let mut pmu = pmu("no-filters");
    pmu.write_msr(IA32_LBR_CTL, 1).unwrap();
    pmu.record(&KERNEL_RETURN);
    assert_eq!((pmu.read_msr(IA32_LBR_0_FROM_IP), pmu.read_msr(IA32_LBR_CTL)), (Ok(1), Ok(1)));
}

#[test]
fn a_64_deep_stack_pushes_and_pops() {
    let mut pmu = pmu("depth-64");
    pmu.write_msr(IA32_LBR_CTL, 0x38_000B).unwrap();
    (1..=70).for_each(|from| {
        pmu.record(&Branch { from, kind: BranchKind::RelativeCall, ..KERNEL_RETURN })
    });
    pmu.record(&KERNEL_RETURN);
    assert!(pmu.lbr().entries().map(|entry| entry.from).eq((7..=69).rev().chain([0])));
}

#[test]
fn no_fault_lets_a_write_reach_a_register_that_cannot_be_read() {
    for fault in cpuid::Fault::ALL {
        let mut pmu = Vpmu::new(&format!("lbr,fault={fault}").parse().unwrap());
        for msr in pmu.msr_ranges().flatten() {
            assert!(
                pmu.write_msr(msr, 0).is_err() || pmu.read_msr(msr).is_ok(),
                "{fault}: {msr:#x}"
            );
        }
    }
}
