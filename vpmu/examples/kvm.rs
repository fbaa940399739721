//! The vPMU in a minimal KVM VMM: `cargo run -p perfvisor-vpmu --example kvm`.
//!
//! KVM's MSR filter sends the PMU's MSRs here, and CPUID comes from the same model. That is enough
//! for a guest to find the PMU, to program it, and to count cycles, which a clock can supply.
//!
//! It is not enough for `perf record -b`. KVM reports no instruction and no branch, so those
//! counters stay at zero and the stack stays empty. RDPMC and XSAVES do not exit, and there is no
//! local APIC here to take a PMI. A VMM that wants true records has to run guest code itself, and
//! feed [`Vpmu::record`] and [`Vpmu::retire`] as Perfvisor's engine does.

use std::error::Error;
use std::time::Instant;

use cpuid::{CpuModel, Features, Live};
use kvm_bindings::{
    CpuId, KVM_CAP_X86_USER_SPACE_MSR, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2,
    kvm_enable_cap, kvm_regs, kvm_userspace_memory_region,
};
use kvm_ioctls::{
    Kvm, MsrExitReason, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuExit,
    VcpuFd, VmFd,
};
use perfvisor_vpmu::{Events, Ring, Vpmu, msr};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const RAM_SIZE: usize = 0x1_0000;
const ENTRY: u64 = 0x1000;
/// At 1 GHz, a nanosecond is a cycle.
const TSC_KHZ: u32 = 1_000_000;
/// The MSRs whose low halves the guest reports, in this order.
const REPORTED: [(&str, u32); 5] = [
    ("LBR depth", msr::IA32_LBR_DEPTH),
    ("LBR control", msr::IA32_LBR_CTL),
    ("cycles, by the clock", msr::IA32_PMC0),
    ("instructions, which KVM does not report", msr::IA32_PMC0 + 1),
    ("the newest branch, which KVM does not report", msr::IA32_LBR_0_TO_IP),
];

/// Real-mode code that programs two counters and the LBRs, spins, and reports.
fn guest() -> Vec<u8> {
    let mov = |opcode: u8, value: u32| [&[0x66, opcode][..], &value.to_le_bytes()].concat();
    let (eax, ecx, edx) = (0xB8, 0xB9, 0xBA);
    let wrmsr = |msr, value| [mov(ecx, msr), mov(eax, value), mov(edx, 0), vec![0x0F, 0x30]];
    // RDMSR, then OUT 0x10, EAX.
    let report = |(_, msr)| [mov(ecx, msr), vec![0x0F, 0x32, 0x66, 0xE7, 0x10]].concat();
    [
        wrmsr(msr::IA32_PERFEVTSEL0, 0x43_003C).concat(),
        wrmsr(msr::IA32_PERFEVTSEL0 + 1, 0x43_00C0).concat(),
        wrmsr(msr::IA32_LBR_CTL, 0x7F_0007).concat(),
        // A LOOP to itself.
        [mov(ecx, 1000), vec![0xE2, 0xFE]].concat(),
        REPORTED.map(report).concat(),
        // HLT.
        vec![0xF4],
    ]
    .concat()
}

/// Has every MSR of the PMU exit to us, whether or not KVM knows it.
fn trap_msrs(vm: &VmFd, pmu: &Vpmu) -> Result<()> {
    let args = [MsrExitReason::Filter.bits().into(), 0, 0, 0];
    vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_X86_USER_SPACE_MSR, args, ..Default::default() })?;
    // KVM takes only sixteen ranges, so use one, with a clear bit for each MSR that exits.
    let msr_count = pmu.msr_ranges().last().map_or(0, |range| range.end).next_multiple_of(64);
    let mut bitmap = vec![0xFF; msr_count as usize / 8];
    for msr in pmu.msr_ranges().flatten() {
        bitmap[msr as usize / 8] &= !(1 << (msr % 8));
    }
    let flags = MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE;
    let range = MsrFilterRange { flags, base: 0, msr_count, bitmap: &bitmap };
    Ok(vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &[range])?)
}

fn create_vcpu(vm: &VmFd, model: &CpuModel) -> Result<VcpuFd> {
    let vcpu = vm.create_vcpu(0)?;
    let mut entries = Vec::new();
    for entry in model.table()?.entries(&Live::at_reset(0)) {
        let mut row = kvm_cpuid_entry2 { function: entry.leaf, ..Default::default() };
        if let Some(subleaf) = entry.subleaf {
            (row.index, row.flags) = (subleaf, KVM_CPUID_FLAG_SIGNIFCANT_INDEX);
        }
        let cpuid::Registers { eax, ebx, ecx, edx } = entry.registers;
        entries.push(kvm_cpuid_entry2 { eax, ebx, ecx, edx, ..row });
    }
    vcpu.set_cpuid2(&CpuId::from_entries(&entries)?)?;

    let mut system = vcpu.get_sregs()?;
    (system.cs.base, system.cs.selector) = (0, 0);
    vcpu.set_sregs(&system)?;
    vcpu.set_regs(&kvm_regs { rip: ENTRY, rflags: 2, ..Default::default() })?;
    Ok(vcpu)
}

/// Runs the guest until it halts, and returns what it reported.
fn run(kvm: &Kvm) -> Result<Vec<u32>> {
    // KVM cannot trap XSAVES, so the guest must not be offered LBR state in it.
    let model = CpuModel::new("lbr,xsave=off".parse()?, 1, TSC_KHZ, Features::baseline());
    let mut pmu = Vpmu::new(model.pmu());

    let ram = GuestMemoryMmap::<()>::from_ranges(&[(GuestAddress(0), RAM_SIZE)])?;
    ram.write_slice(&guest(), GuestAddress(ENTRY))?;
    let vm = kvm.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: RAM_SIZE as u64,
        userspace_addr: ram.get_host_address(GuestAddress(0))? as u64,
        ..Default::default()
    };
    #[allow(unsafe_code, reason = "KVM is given guest RAM by address")]
    // SAFETY: the region is `ram`, which outlives the VM and its vCPU.
    unsafe { vm.set_user_memory_region(region) }?;
    // Older Intel processors need three pages for real mode.
    vm.set_tss_address(0xFFFB_D000)?;
    trap_msrs(&vm, &pmu)?;
    let mut vcpu = create_vcpu(&vm, &model)?;

    let mut reports = Vec::new();
    loop {
        let start = Instant::now();
        let exit = vcpu.run()?;
        // The time is all that is known of what the guest did, and it counts before the access.
        let cycles = start.elapsed().as_nanos() as u64;
        let events = Events { cycles, reference_cycles: cycles, ..Events::default() };
        if pmu.retire(Ring::Kernel, &events) {
            return Err("the guest asked for a PMI, which needs a local APIC".into());
        }
        // An error makes KVM raise #GP.
        match exit {
            VcpuExit::X86Rdmsr(access) => match pmu.read_msr(access.index) {
                Ok(value) => *access.data = value,
                Err(_) => *access.error = 1,
            },
            VcpuExit::X86Wrmsr(access) => {
                *access.error = pmu.write_msr(access.index, access.data).is_err().into();
            }
            VcpuExit::IoOut(_, data) => reports.push(u32::from_le_bytes(data.try_into()?)),
            VcpuExit::Hlt => return Ok(reports),
            other => return Err(format!("the guest stopped with {other:?}").into()),
        }
    }
}

fn main() -> Result<()> {
    let kvm = Kvm::new().map_err(|error| format!("this example needs /dev/kvm: {error}"))?;
    for ((name, _), value) in REPORTED.into_iter().zip(run(&kvm)?) {
        println!("{value:#10x}  {name}");
    }
    Ok(())
}

#[test]
fn the_guest_gets_registers_and_cycles_but_no_branches() {
    use std::io::Write;

    let kvm = Kvm::new().ok();
    let Some(kvm) = kvm.filter(|kvm| kvm.check_extension(kvm_ioctls::Cap::X86MsrFilter)) else {
        // Written directly, since the harness hides what a passing test prints.
        let note = b"SKIPPED the kvm example: this host has no /dev/kvm with an MSR filter\n";
        return std::io::stderr().write_all(note).unwrap();
    };
    let reports = run(&kvm).unwrap();
    assert!(matches!(reports[..], [32, 0x7F_0007, (1..), 0, 0]), "{reports:x?}");
}
