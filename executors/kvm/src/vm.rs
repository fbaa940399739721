//! A KVM virtual machine that holds nothing but RAM and cores: no APIC, no timer and no PMU.
#![allow(unsafe_code, reason = "KVM is given guest RAM, and the TSC offset, by address")]

use std::any::Any;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use cpuid::{CpuidTable, Live};
use executor::bits::msr;
use kvm_bindings::{
    CpuId, KVM_CAP_EXIT_ON_EMULATION_FAILURE, KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_USER_SPACE_MSR,
    KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_PMU_CAP_DISABLE, KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET,
    KVMIO, kvm_cpuid_entry2, kvm_device_attr, kvm_enable_cap, kvm_userspace_memory_region,
};
use kvm_ioctls::{
    Kvm, MsrExitReason, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, SyncReg,
    VcpuFd, VmFd,
};
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xE1, kvm_device_attr);

/// Three pages in the hole below 4 GiB, with which older Intel processors run real mode.
const REAL_MODE_TSS: usize = 0xFFFB_D000;

/// The first and last of each run of MSRs that KVM keeps. They are those of [`executor::CpuState`].
/// Every other MSR exits, so that both executors get the same answer from the same code.
const CORE_MSRS: [(u32, u32); 4] = [
    (msr::SYSENTER_CS, msr::SYSENTER_EIP),
    (msr::PAT, msr::PAT),
    (msr::EFER, msr::FMASK),
    (msr::FS_BASE, msr::TSC_AUX),
];

/// A VM in KVM.
pub struct Vm {
    fd: VmFd,
    /// Whether the host has AMD's idle HLT intercept, with which a HLT exits only if no virtual
    /// interrupt is pending.
    pub(crate) skips_hlt_exits: bool,
    /// The MSRs of [`executor::Speculation`] that KVM keeps.
    speculation_msrs: OnceLock<Vec<u32>>,
    /// Keeps the memory slots' mappings alive. Whoever runs a vCPU holds the `Vm`.
    _ram: Box<dyn Any + Send + Sync>,
}

impl Vm {
    /// A VM with `ram`, in which every MSR that is not the core's own exits.
    pub fn new<B: Bitmap + Send + Sync + 'static>(
        kvm: &Kvm,
        ram: GuestMemoryMmap<B>,
    ) -> Result<Self> {
        let fd = kvm.create_vm().context("KVM cannot create a VM")?;
        let enable = |cap, argument: u32| {
            let args = [argument.into(), 0, 0, 0];
            fd.enable_cap(&kvm_enable_cap { cap, args, ..Default::default() })
        };
        // x2APIC MSRs cannot be filtered: with no APIC in the kernel they exit as invalid.
        enable(KVM_CAP_X86_USER_SPACE_MSR, MsrExitReason::all().bits())
            .context("KVM cannot pass MSR accesses on")?;
        enable(KVM_CAP_EXIT_ON_EMULATION_FAILURE, 1)
            .context("KVM cannot pass on the instructions that it fails to emulate")?;
        // Otherwise RDPMC would read KVM's own counters. Without the capability there are none.
        if fd.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
            enable(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE)
                .context("KVM cannot switch its own PMU off")?;
        }
        filter_msrs(&fd, &[])?;
        fd.set_tss_address(REAL_MODE_TSS).context("KVM refused the real-mode TSS")?;

        for (slot, region) in (0..).zip(ram.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions are distinct mappings, which `_ram` keeps while a vCPU can run.
            unsafe { fd.set_user_memory_region(region) }.context("KVM refused the guest's RAM")?;
        }
        Ok(Self {
            fd,
            skips_hlt_exits: has_idle_hlt_intercept(),
            speculation_msrs: OnceLock::new(),
            _ram: Box::new(ram),
        })
    }

    /// Has KVM keep these MSRs of [`executor::Speculation`] and give them their effect. The engine
    /// serves the rest. Call it at most once, before there is a vCPU.
    pub fn keep_speculation_msrs(&self, msrs: Vec<u32>) -> Result<()> {
        ensure!(self.speculation_msrs.set(msrs).is_ok(), "KVM's MSRs are settled already");
        // A change of filter waits for a grace period.
        match self.speculation_msrs() {
            [] => Ok(()),
            msrs => filter_msrs(&self.fd, msrs),
        }
    }

    pub(crate) fn speculation_msrs(&self) -> &[u32] {
        self.speculation_msrs.get_or_init(Vec::new)
    }

    /// A vCPU whose registers are mirrored in its `kvm_run` page at every exit.
    pub(crate) fn create_vcpu(&self, apic_id: u32, table: &CpuidTable) -> Result<VcpuFd> {
        let mut vcpu = self.fd.create_vcpu(apic_id.into()).context("KVM cannot create a vCPU")?;
        let entries: Vec<_> = table
            .entries(&Live::at_reset(apic_id))
            .map(|entry| kvm_cpuid_entry2 {
                function: entry.leaf,
                index: entry.subleaf.unwrap_or(0),
                flags: entry.subleaf.map_or(0, |_| KVM_CPUID_FLAG_SIGNIFCANT_INDEX),
                eax: entry.registers.eax,
                ebx: entry.registers.ebx,
                ecx: entry.registers.ecx,
                edx: entry.registers.edx,
                ..Default::default()
            })
            .collect();
        vcpu.set_cpuid2(&CpuId::from_entries(&entries)?).context("KVM refused the CPUID table")?;
        for part in [SyncReg::Register, SyncReg::SystemRegister, SyncReg::VcpuEvents] {
            vcpu.set_sync_valid_reg(part);
        }
        Ok(vcpu)
    }
}

/// Has every MSR exit but the core's and `others`.
fn filter_msrs(fd: &VmFd, others: &[u32]) -> Result<()> {
    let runs = CORE_MSRS.into_iter().chain(others.iter().map(|&msr| (msr, msr)));
    let allowed = runs.map(|(first, last)| MsrFilterRange {
        flags: MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE,
        base: first,
        msr_count: last - first + 1,
        bitmap: &[0xFF; 8],
    });
    fd.set_msr_filter(MsrFilterDefaultAction::DENY, &allowed.collect::<Vec<_>>())
        .context("KVM refused the MSR filter")
}

fn has_idle_hlt_intercept() -> bool {
    const SVM_FEATURES: u32 = 0x8000_000A;
    const IDLE_HLT: u32 = 1 << 30;
    raw_cpuid::cpuid!(0x8000_0000u32).eax >= SVM_FEATURES
        && raw_cpuid::cpuid!(SVM_FEATURES).edx & IDLE_HLT != 0
}

/// Makes the vCPU's TSC the host's plus `offset`. Writing the MSR would be off by up to a second.
pub fn set_tsc_offset(vcpu: &VcpuFd, offset: u64) -> Result<()> {
    let attribute = kvm_device_attr {
        flags: 0,
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: &raw const offset as u64,
    };
    // SAFETY: the kernel reads the attribute and the eight bytes that it points to.
    let result = unsafe { ioctl_with_ref(vcpu, KVM_SET_DEVICE_ATTR(), &attribute) };
    ensure!(result == 0, "KVM cannot set the TSC offset: {}", std::io::Error::last_os_error());
    Ok(())
}
