//! What is left to the engine, on this host's KVM.

use cpuid::{CpuModel, Features};
use executor::bits::seg;
use executor::{Calibration, Platform};
use kvm_ioctls::Kvm;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vpmu::GeneralProtection;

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

/// Runs a HLT with NMIs and interrupts blocked. Returns the exit, and whether an NMI is still latched.
fn halt(kvm: &Kvm, pmu: &str, pending: Pending, skips_hlt_exits: bool) -> (NativeExit, bool) {
    const HLT: u8 = 0xF4;
    let ram = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), 1 << 20)]).unwrap();
    ram.write_obj(HLT, GuestAddress(0)).unwrap();
    let mut vm = Vm::new(kvm, ram).unwrap();
    vm.skips_hlt_exits = skips_hlt_exits;
    let features = Features::baseline().without(cpuid::Feature::Xsave);
    let model = CpuModel::new(pmu.parse().unwrap(), 1, 1_000_000, features);
    let mut native = KvmVcpu::new(vm.into(), 0, &model.table().unwrap(), Arc::default()).unwrap();

    let mut vcpu = VcpuState::new(Vpmu::new(model.pmu()));
    let code = &mut vcpu.state.segments[seg::CS];
    (code.selector, code.base, vcpu.state.rip, vcpu.state.nmi_blocked) = (0, 0, 0, true);
    let (mut board, mut exits) = (Board(pending, Calibration::start().finish()), Exits::default());
    native.load(&mut vcpu, false).unwrap();
    let exit = loop {
        match native.run(&mut vcpu, &mut board, None, &mut exits).unwrap().exit {
            NativeExit::Served => {}
            exit => break exit,
        }
    };
    let is_latched = board.0.nmi;
    native.store(&mut vcpu, &mut board, &mut exits).unwrap();
    assert_eq!(vcpu.state.rip, u64::from(exit == NativeExit::Halted));
    (exit, is_latched)
}

#[test]
fn kvm_is_never_given_an_nmi_nor_a_window_that_would_hide_the_rdpmc_trap() {
    let kvm = match crate::HostKvm::open() {
        Ok(host) => host.kvm,
        Err(error) => return skip::because(error),
    };
    let nmi = Pending { nmi: true, ..Pending::default() };
    assert_eq!(halt(&kvm, "off", nmi, false), (NativeExit::Trapped, true));

    let interrupt = Pending { interrupt: true, ..Pending::default() };
    assert_eq!(halt(&kvm, "counters", interrupt, true).0, NativeExit::Trapped);
    assert_eq!(halt(&kvm, "counters", interrupt, false).0, NativeExit::Halted);
    assert_eq!(halt(&kvm, "off", interrupt, true).0, NativeExit::Halted);
}
