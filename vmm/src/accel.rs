//! Chooses how a machine's instructions are executed, and makes each vCPU's executors.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use cpuid::{CpuidTable, Features};
use devices::GuestRam;
use engine::Cpu;
use executor::NativePlatform;
use handover::{EngineAlone, Handover, Mode, Runner, Settings};
use kvm::{HostKvm, Kicker, KvmVcpu, Vm};
use sandbox::Role;

use crate::boot::Guest;
use crate::spec::{Accel, MachineSpec};
use crate::vcpu::{MakeRunner, VcpuPlatform};

/// A way of executing a whole machine.
pub enum Accelerator {
    /// The engine alone.
    Soft,
    Kvm {
        host: HostKvm,
        vm: Arc<Vm>,
        mode: Mode,
    },
    #[cfg(feature = "testing")]
    StandIn(Mode),
}

/// Picks the accelerator for this machine and guest. Under `auto`, it also says which and why.
///
/// `suits` says why a KVM cannot run this guest, if it cannot.
pub fn select(
    spec: &MachineSpec,
    guest: Guest,
    suits: &dyn Fn(&HostKvm) -> Result<()>,
    ram: &GuestRam,
) -> Result<(Accelerator, Option<String>)> {
    let mode = spec.vpmu.mode;
    if let Err(reason) = engine::Translation::check_host() {
        log::info!("the engine only interprets, which is slow: {reason}");
    }
    let kvm = |host: HostKvm| -> Result<_> {
        suits(&host)?;
        Ok(Accelerator::Kvm { vm: Arc::new(Vm::new(&host.kvm, ram.clone())?), host, mode })
    };
    ensure!(
        spec.threads.is_none() || matches!(spec.accel, Accel::Auto | Accel::Soft),
        "--threads is for the engine, since KVM needs a thread for each vCPU; use --accel soft"
    );
    if let Some(option) = spec.unstageable_under_kvm().filter(|_| spec.accel != Accel::Soft) {
        let choice = format!("using --accel soft: KVM cannot stage {option}");
        if spec.accel == Accel::Auto {
            return Ok((Accelerator::Soft, Some(choice)));
        }
        log::warn!("{choice}");
        return Ok((Accelerator::Soft, None));
    }
    Ok(match spec.accel {
        Accel::Soft => (Accelerator::Soft, None),
        #[cfg(feature = "testing")]
        Accel::StandIn => (Accelerator::StandIn(mode), None),
        Accel::Kvm => {
            let refusal = |error| anyhow!("--accel kvm cannot work: {error:#}; use --accel soft");
            let host = HostKvm::open().map_err(refusal)?;
            if let Some(weakness) = host.weakness() {
                if guest == Guest::Linux {
                    bail!(
                        "Linux will not work well under --accel kvm: {weakness}; use --accel soft"
                    );
                }
                log::info!("{weakness}");
            }
            (kvm(host).map_err(refusal)?, None)
        }
        Accel::Auto => match suitable_host(spec).and_then(kvm) {
            Ok(kvm) => {
                (kvm, Some("using --accel kvm: this host's KVM has hardware support".into()))
            }
            Err(reason) => (Accelerator::Soft, Some(format!("using --accel soft: {reason:#}"))),
        },
    })
}

fn suitable_host(spec: &MachineSpec) -> Result<HostKvm> {
    ensure!(spec.threads.is_none(), "--threads asks for the engine");
    let host = HostKvm::open()?;
    host.weakness().map_or(Ok(host), |weakness| Err(anyhow!(weakness)))
}

impl Accelerator {
    /// The CPU features that it can give the guest.
    pub fn features(&self) -> Features {
        match self {
            Self::Kvm { host, .. } => host.features,
            _ => Features::host(),
        }
    }

    /// The guest's IA32_ARCH_CAPABILITIES: the speculative attacks that cannot work under it.
    pub fn arch_capabilities(&self) -> u64 {
        match self {
            Self::Kvm { host, .. } => host.arch_capabilities(),
            _ => engine_arch_capabilities(),
        }
    }

    /// Whether the guest writes RAM without the engine's seeing it.
    pub fn runs_natively(&self) -> bool {
        matches!(self, Self::Kvm { .. })
    }

    /// Whether ring 3 runs directly on the host, where it reads the host's TSC whatever we ask for.
    pub fn lacks_hardware_support(&self) -> bool {
        matches!(self, Self::Kvm { host, .. } if !host.findings.native_ring_0)
    }

    /// The role of a vCPU's thread.
    pub fn role(&self) -> Role {
        if self.runs_natively() { Role::KvmVcpu } else { Role::EngineVcpu }
    }

    /// What makes the executors of one vCPU.
    pub fn runner_maker(self: &Arc<Self>) -> MakeRunner {
        let accelerator = self.clone();
        Box::new(move |cpu, cpuid, platform| accelerator.runner(cpu, cpuid, platform))
    }

    fn runner(
        &self,
        cpu: &mut Cpu,
        cpuid: &CpuidTable,
        platform: &VcpuPlatform,
    ) -> Result<Box<dyn Runner<VcpuPlatform>>> {
        Ok(match self {
            Self::Soft => Box::new(EngineAlone),
            #[cfg(feature = "testing")]
            Self::StandIn(mode) => {
                let round_trip = std::time::Duration::from_micros(5);
                let native = handover::StandIn::new(cpu.engine.twin());
                let settings = Settings::new(*mode, platform.clock(), round_trip);
                Box::new(Handover::new(Box::new(native), cpu, settings, round_trip))
            }
            Self::Kvm { host, vm, mode } => {
                let kicker = Arc::<Kicker>::default();
                let native =
                    KvmVcpu::new(vm.clone(), platform.index() as u32, cpuid, kicker.clone())?;
                platform.doorbell().set_kick(move || kicker.kick());
                let settings = Settings {
                    emulates_ring_0: !host.findings.native_ring_0,
                    misses_breakpoints: !host.findings.runs_watchpoints,
                    ..Settings::new(*mode, platform.clock(), host.findings.round_trip)
                };
                Box::new(Handover::new(Box::new(native), cpu, settings, host.findings.round_trip))
            }
        })
    }
}

/// The engine's core has no speculation, fill buffers or predictors for a guest to attack, so
/// the guest is spared the mitigations.
fn engine_arch_capabilities() -> u64 {
    const RDCL_NO: u64 = 1 << 0;
    const SSB_NO: u64 = 1 << 4;
    const MDS_NO: u64 = 1 << 5;
    const IF_PSCHANGE_MC_NO: u64 = 1 << 6;
    const TAA_NO: u64 = 1 << 8;
    const SBDR_SSDP_NO: u64 = 1 << 13;
    const FBSDP_NO: u64 = 1 << 14;
    const PSDP_NO: u64 = 1 << 15;
    const BHI_NO: u64 = 1 << 20;
    const PBRSB_NO: u64 = 1 << 24;
    const GDS_NO: u64 = 1 << 26;
    const RFDS_NO: u64 = 1 << 27;
    const ITS_NO: u64 = 1 << 62;
    let data_leaks = RDCL_NO | MDS_NO | TAA_NO | GDS_NO | RFDS_NO;
    let stale_mmio_data = SBDR_SSDP_NO | FBSDP_NO | PSDP_NO;
    let mispredictions = SSB_NO | BHI_NO | PBRSB_NO | ITS_NO;
    data_leaks | stale_mmio_data | mispredictions | IF_PSCHANGE_MC_NO
}
