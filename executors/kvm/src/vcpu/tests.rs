//! What is left to the engine, on this host's KVM.

use cpuid::{CpuModel, Features};
use executor::bits::{gpr, msr, seg};
use executor::{Calibration, Platform, Speculation};
use kvm_ioctls::Kvm;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu::{GeneralProtection, Vpmu};

use super::*;

/// A machine with nothing but what is pending.
struct Board(Pending, Clock);

impl Platform for Board {
    fn poll(&mut self) -> Pending {
        self.0
    }
    fn take_interrupt(&mut self) -> Option<u8> {
        unreachable!("IF is clear")
    }
    fn take_nmi(&mut self) {
        self.0.nmi = false;
    }
    fn performance_interrupt(&mut self) {}
    fn port_read(&mut self, _: u16, _: &mut [u8]) {}
    fn port_write(&mut self, _: u16, _: &[u8]) {}
    fn mmio_read(&mut self, _: u64, _: &mut [u8]) {}
    fn mmio_write(&mut self, _: u64, _: &[u8]) {}
    fn read_msr(&mut self, _: u32) -> Result<u64, GeneralProtection> {
        Err(GeneralProtection)
    }
    fn write_msr(&mut self, _: u32, _: u64) -> Result<(), GeneralProtection> {
        Err(GeneralProtection)
    }
    fn tsc(&mut self) -> u64 {
        0
    }
    fn cr8(&mut self) -> u8 {
        0
    }
    fn set_cr8(&mut self, _: u8) {}
}

impl NativePlatform for Board {
    fn clock(&self) -> Clock {
        self.1
    }
    fn tsc_offset(&self) -> u64 {
        0
    }
    fn timer_deadline(&self) -> Option<u64> {
        None
    }
}

const HLT: u8 = 0xF4;

/// A VM with `code` at address 0.
fn vm_with(kvm: &Kvm, code: &[u8]) -> Vm {
    let ram = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap();
    ram.write_slice(code, GuestAddress(0)).unwrap();
    Vm::new(kvm, ram).unwrap()
}

fn model(pmu: &str) -> CpuModel {
    let features = Features::baseline().without(cpuid::Feature::Xsave);
    CpuModel::new(pmu.parse().unwrap(), 1, 1_000_000, features)
}

/// Runs `vcpu` from address 0 in real mode, with NMIs and interrupts blocked, and takes it back.
fn run(vm: Vm, model: &CpuModel, vcpu: &mut VcpuState, pending: Pending) -> (NativeExit, bool) {
    let mut native = KvmVcpu::new(vm.into(), 0, &model.table().unwrap(), Arc::default()).unwrap();
    let code = &mut vcpu.state.segments[seg::CS];
    (code.selector, code.base, vcpu.state.rip, vcpu.state.nmi_blocked) = (0, 0, 0, true);
    let (mut board, mut exits) = (Board(pending, Calibration::start().finish()), Exits::default());
    native.load(vcpu, false).unwrap();
    let exit = loop {
        match native.run(vcpu, &mut board, None, &mut exits).unwrap().exit {
            NativeExit::Served => {}
            exit => break exit,
        }
    };
    let is_latched = board.0.nmi;
    native.store(vcpu, &mut board, &mut exits).unwrap();
    (exit, is_latched)
}

/// Runs a HLT. Returns the exit, and whether an NMI is still latched.
fn halt(kvm: &Kvm, pmu: &str, pending: Pending, skips_hlt_exits: bool) -> (NativeExit, bool) {
    let (mut vm, model) = (vm_with(kvm, &[HLT]), model(pmu));
    vm.skips_hlt_exits = skips_hlt_exits;
    let mut vcpu = VcpuState::new(Vpmu::new(model.pmu()));
    let (exit, is_latched) = run(vm, &model, &mut vcpu, pending);
    assert_eq!(vcpu.state.rip, u64::from(exit == NativeExit::Halted));
    (exit, is_latched)
}

#[test]
fn kvm_is_never_given_an_nmi_nor_a_window_that_would_hide_a_trap() {
    let kvm = match crate::HostKvm::open() {
        Ok(host) => host.kvm,
        Err(error) => return skip::because(error),
    };
    let nmi = Pending { nmi: true, ..Pending::default() };
    assert_eq!(halt(&kvm, "off", nmi, false), (NativeExit::Trapped, true));

    let interrupt = Pending { interrupt: true, ..Pending::default() };
    assert_eq!(halt(&kvm, "counters", interrupt, true).0, NativeExit::Trapped);
    assert_eq!(halt(&kvm, "counters", interrupt, false).0, NativeExit::Halted);
    assert_eq!(halt(&kvm, "off", interrupt, true).0, NativeExit::Trapped);
}

#[test]
fn spec_ctrl_goes_to_kvm_and_comes_back_or_else_is_left_to_the_engine() {
    // RDMSR; XCHG AX, BX; WRMSR.
    const SWAP_WITH_BX: &[u8] = &[0x0F, 0x32, 0x93, 0x0F, 0x30, HLT];
    let host = match crate::HostKvm::open() {
        Ok(host) if !host.findings.native_ring_0 => return skip::because("KVM emulates ring 0"),
        Ok(host) if host.speculation_controls.spec_ctrl_bits() != 0 => host,
        Ok(_) => return skip::because("this host's KVM has no IA32_SPEC_CTRL"),
        Err(error) => return skip::because(error),
    };
    let (controls, bits) = (host.speculation_controls, host.speculation_controls.spec_ctrl_bits());
    let (before, after) = (bits & bits.wrapping_neg(), bits & 0b110);
    let model = model("off").with_speculation_controls(controls);
    let swap = |is_kept: bool| {
        let mut vcpu = VcpuState::new(Vpmu::new(model.pmu()));
        vcpu.speculation = Speculation::new(controls, 0);
        let vm = vm_with(&host.kvm, SWAP_WITH_BX);
        let kept = vcpu.speculation.msrs_within(&vcpu.speculation);
        vm.keep_speculation_msrs(kept.into_iter().filter(|_| is_kept).collect()).unwrap();
        vcpu.speculation.write(msr::SPEC_CTRL, before).unwrap();
        let has_barrier = vcpu.speculation.write(msr::PRED_CMD, Speculation::IBPB).is_ok();
        (vcpu.state.gpr[gpr::RCX], vcpu.state.gpr[gpr::RBX]) = (msr::SPEC_CTRL.into(), after);
        let (exit, _) = run(vm, &model, &mut vcpu, Pending::default());
        assert!(has_barrier == controls.has_ibpb() && !vcpu.speculation.take_barrier());
        (exit, vcpu.state.gpr[gpr::RBX], vcpu.speculation.read(msr::SPEC_CTRL))
    };
    assert_eq!(swap(true), (NativeExit::Halted, before, Ok(after)));
    assert_eq!(swap(false), (NativeExit::Trapped, after, Ok(before)));
}
