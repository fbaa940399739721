//! KVM as the native executor, and what this host's KVM is good for.

mod kick;
mod port_io;
mod probe;
mod progress;
mod registers;
mod vcpu;
mod vm;

use std::io;

use anyhow::{Result, anyhow, ensure};
use cpuid::{Feature, Features, Identity, PmuModel, Registers, SpeculationControls};
use executor::Exception;
use kvm_bindings::{
    KVM_CAP_EXIT_ON_EMULATION_FAILURE, KVM_CAP_IMMEDIATE_EXIT, KVM_CAP_SYNC_REGS,
    KVM_CAP_VCPU_ATTRIBUTES, KVM_CAP_X86_MSR_FILTER, KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2,
    kvm_msr_entry,
};
use kvm_ioctls::Kvm;

pub use self::kick::Kicker;
pub use self::probe::{Findings, Outcome};
pub use self::vcpu::KvmVcpu;
pub use self::vm::Vm;

const REQUIRED: [(u32, &str); 5] = [
    (KVM_CAP_SYNC_REGS, "KVM_CAP_SYNC_REGS"),
    (KVM_CAP_IMMEDIATE_EXIT, "KVM_CAP_IMMEDIATE_EXIT"),
    (KVM_CAP_X86_MSR_FILTER, "KVM_CAP_X86_MSR_FILTER"),
    (KVM_CAP_EXIT_ON_EMULATION_FAILURE, "KVM_CAP_EXIT_ON_EMULATION_FAILURE"),
    (KVM_CAP_VCPU_ATTRIBUTES, "KVM_CAP_VCPU_ATTRIBUTES"),
];

/// A KVM that has passed the probes.
pub struct HostKvm {
    /// `/dev/kvm`.
    pub kvm: Kvm,
    /// What both executors can offer.
    pub features: Features,
    /// The speculation controls that it lists.
    pub speculation_controls: SpeculationControls,
    /// The processor as it lists it, if a guest can be told of that one.
    pub identity: Option<Identity>,
    /// What the probes found.
    pub findings: Findings,
}

impl HostKvm {
    /// Opens `/dev/kvm` and tries it out. An error says why KVM cannot be used at all.
    pub fn open() -> Result<Self> {
        let kvm = Kvm::new().map_err(|error| {
            let error = io::Error::from(error);
            match error.kind() {
                io::ErrorKind::NotFound => anyhow!("this host has no /dev/kvm"),
                io::ErrorKind::PermissionDenied => {
                    anyhow!("you may not open /dev/kvm (members of the group kvm usually may)")
                }
                _ => anyhow!("cannot open /dev/kvm: {error}"),
            }
        })?;
        for (capability, name) in REQUIRED {
            let is_present = kvm.check_extension_raw(capability.into()) > 0;
            ensure!(is_present, "this host's KVM lacks {name}, which Linux 5.16 has");
        }
        let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
        let offer = |is_native| features(processor_features(), supported.as_slice(), is_native);
        let findings = probe::run(&kvm, offer(false))?;
        let mut features = offer(findings.native_ring_0);
        if matches!(findings.xsaves, Outcome::Exception(_)) {
            features = features.without(Feature::Xsaves);
        }
        if !findings.follows_xcr0 {
            features = features.without(Feature::Xsave);
        }
        let speculation_controls = SpeculationControls::reported_by(listed(supported.as_slice()));
        let identity = Identity::reported_by(listed(supported.as_slice()));
        Ok(Self { kvm, features, speculation_controls, identity, findings })
    }

    /// Why a guest with this PMU that spends time in its kernel, as Linux does, should not use this KVM.
    pub fn weakness(&self, pmu: &PmuModel) -> Option<&'static str> {
        if !self.findings.native_ring_0 {
            Some("this host's KVM emulates ring 0, slowly and only in part")
        } else if !self.findings.sees_page_table_writes {
            Some(
                "this host's KVM has no nested paging, so it misses the engine's page-table writes",
            )
        } else if pmu.has_lbr() && !self.findings.shows_lbr {
            Some("this host's KVM takes Architectural LBR out of the guest's CPUID")
        } else if pmu.has_counters() && self.findings.rdpmc != Outcome::Exception(Exception::GP) {
            Some(
                "this host's KVM answers RDPMC itself, as kvm_amd does in Linux 6.1; for a guest \
                 with a PMU, the host needs a newer kernel, such as 6.12",
            )
        } else {
            None
        }
    }

    /// Whether the processor is of AMD's design, for which a kernel that is told of an Intel one makes
    /// no allowance.
    pub fn is_amd(&self) -> bool {
        let vendor = raw_cpuid::CpuId::new().get_vendor_info();
        vendor.is_some_and(|name| matches!(name.as_str(), "AuthenticAMD" | "HygonGenuine"))
    }

    /// The host's IA32_ARCH_CAPABILITIES, as KVM would show it to a guest.
    pub fn arch_capabilities(&self) -> u64 {
        const IA32_ARCH_CAPABILITIES: u32 = 0x10A;
        self.feature_msr(IA32_ARCH_CAPABILITIES)
    }

    /// The host's IA32_BIOS_SIGN_ID, which holds the revision of its microcode.
    pub fn microcode(&self) -> u64 {
        const IA32_BIOS_SIGN_ID: u32 = 0x8B;
        self.feature_msr(IA32_BIOS_SIGN_ID)
    }

    fn feature_msr(&self, index: u32) -> u64 {
        let entry = kvm_msr_entry { index, ..Default::default() };
        let read = |mut msrs: Msrs| {
            (self.kvm.get_msrs(&mut msrs) == Ok(1)).then(|| msrs.as_slice()[0].data)
        };
        Msrs::from_entries(&[entry]).ok().and_then(read).unwrap_or(0)
    }
}

fn processor_features() -> Features {
    Features::host_with_avx512().supported_by(|leaf, subleaf| {
        let raw_cpuid::CpuIdResult { eax, ebx, ecx, edx } = raw_cpuid::cpuid!(leaf, subleaf);
        Registers { eax, ebx, ecx, edx }
    })
}

/// The features of `processor` whose instructions run natively, given KVM's `supported` leaves.
///
/// A hardware KVM leaves out what its kernel has withdrawn for an erratum, such as XSAVES on Zen 1
/// and 2. Any other lists few of the features that it runs in ring 3, so it is asked only about those
/// that need its help.
fn features(processor: Features, supported: &[kvm_cpuid_entry2], is_native: bool) -> Features {
    use Feature::{Avx512f, GigabytePages, Rdpid, Rdtscp, Smap, Smep};
    let kvm_cpuid = listed(supported);
    if is_native {
        return processor.supported_by(kvm_cpuid);
    }
    [Smep, Smap, Rdtscp, Rdpid, GigabytePages, Avx512f]
        .into_iter()
        .filter(|feature| !feature.is_reported_by(kvm_cpuid))
        .fold(processor, Features::without)
}

/// CPUID as KVM's `supported` leaves have it.
fn listed(supported: &[kvm_cpuid_entry2]) -> impl Fn(u32, u32) -> Registers + Copy {
    move |leaf, subleaf| {
        let entry = supported.iter().find(|entry| (entry.function, entry.index) == (leaf, subleaf));
        let kvm_cpuid_entry2 { eax, ebx, ecx, edx, .. } = entry.copied().unwrap_or_default();
        Registers { eax, ebx, ecx, edx }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_hardware_kvm_has_withdrawn_is_not_offered() {
        const XSAVES: u32 = 1 << 3;
        let all = u32::MAX;
        let supported = [(1, 0, all), (7, 0, all), (0xD, 1, !XSAVES), (0x8000_0001, 0, all)].map(
            |(function, index, eax)| {
                let (ebx, ecx, edx) = (all, all, all);
                kvm_cpuid_entry2 { function, index, eax, ebx, ecx, edx, ..Default::default() }
            },
        );
        let processor = Features::baseline();
        assert_eq!(features(processor, &supported, true), processor.without(Feature::Xsaves));
        assert_eq!(features(processor, &supported, false), processor);
    }
}
