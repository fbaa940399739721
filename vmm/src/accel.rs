//! The seam between the machine and what executes its instructions, and the choice among those.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use cpuid::{CpuidTable, Features};
use devices::GuestRam;
use engine::{Cpu, Exit, RdpmcTrap};

use crate::board::host_tsc;
use crate::boot::Guest;
use crate::handover::{Handover, Mode, NativeExecutor, Settings, StandIn};
use crate::kvm::{Host, KvmVcpu, Vm};
use crate::spec::{Accel, MachineSpec};
use crate::stats::Stats;
use crate::vcpu::VcpuPlatform;

/// A native stretch lasts for at least this many times the cost of an exit.
const EXITS_PER_STRETCH: u32 = 8;
/// The cost of an exit that the stand-in goes by.
const STAND_IN_ROUND_TRIP: Duration = Duration::from_micros(5);

/// A way of executing a whole machine.
pub enum Accelerator {
    /// The engine alone.
    Soft,
    Kvm {
        host: Host,
        vm: Arc<Vm>,
        mode: Mode,
    },
    StandIn(Mode),
}

/// Called when the platform stops native execution, before the vCPU is taken from it. Only the
/// general and system registers are up to date. The duration is what the exit cost. On `true` the
/// reason to stop has been dealt with, and native execution goes on.
pub type Glance<'a> = &'a mut dyn FnMut(&mut Cpu, &mut VcpuPlatform, Duration) -> bool;

/// Executes one vCPU's instructions. HLT, INIT and SIPI are left to the machine.
pub trait Executor {
    /// Runs the guest until it halts, it cannot go on, or the platform says to stop. All of the
    /// vCPU's state is then in `cpu`.
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
        glance: Glance,
    ) -> Result<Exit>;

    /// Runs a slice or more in the engine, of at most `budget` instructions in all.
    fn step(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        budget: u64,
        stats: &mut Stats,
    ) -> Exit {
        let (start, mut has_run) = (host_tsc(), false);
        let exit = cpu.run_until(platform, budget, &mut |_| {
            has_run = true;
            true
        });
        stats.engine_ticks += host_tsc().saturating_sub(start);
        if has_run { Exit::Budget } else { exit }
    }

    /// Brings all of the vCPU's state into `cpu` for a pause, in which it may be read, changed or
    /// run by the engine. Hands over the trap that the executor has planted in guest RAM, if any.
    fn rest(&mut self, _cpu: &mut Cpu) -> Result<Option<RdpmcTrap>> {
        Ok(None)
    }
}

/// Picks the accelerator for this machine and guest. Under `auto`, it also says which and why.
///
/// `suits` says why a KVM cannot run this guest, if it cannot.
pub fn select(
    spec: &MachineSpec,
    guest: Guest,
    suits: &dyn Fn(&Host) -> Result<()>,
    ram: &GuestRam,
) -> Result<(Accelerator, Option<String>)> {
    let mode = spec.vpmu.mode;
    let kvm = |host: Host| -> Result<_> {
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
        Accel::StandIn => (Accelerator::StandIn(mode), None),
        Accel::Kvm => {
            let refusal = |error| anyhow!("--accel kvm cannot work: {error:#}; use --accel soft");
            let host = Host::open().map_err(refusal)?;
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

fn suitable_host(spec: &MachineSpec) -> Result<Host> {
    ensure!(spec.threads.is_none(), "--threads asks for the engine");
    let host = Host::open()?;
    host.weakness().map_or(Ok(host), |weakness| Err(anyhow!(weakness)))
}

impl Accelerator {
    /// The CPU features that it can give the guest.
    pub fn features(&self) -> Features {
        match self {
            Self::Kvm { host, .. } => host.features,
            Self::Soft | Self::StandIn(_) => Features::host(),
        }
    }

    /// The guest's IA32_ARCH_CAPABILITIES: the speculative attacks that cannot work under it.
    pub fn arch_capabilities(&self) -> u64 {
        match self {
            Self::Kvm { host, .. } => host.arch_capabilities(),
            Self::Soft | Self::StandIn(_) => engine_arch_capabilities(),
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

    /// Makes the executor for one vCPU, on the thread that will run it.
    pub fn executor(
        &self,
        cpu: &mut Cpu,
        cpuid: &CpuidTable,
        platform: &VcpuPlatform,
    ) -> Result<Box<dyn Executor>> {
        let (native, mode, round_trip): (Box<dyn NativeExecutor>, _, _) = match self {
            Self::Soft => return Ok(Box::new(EngineAlone)),
            Self::StandIn(mode) => (Box::new(StandIn::new()), *mode, STAND_IN_ROUND_TRIP),
            Self::Kvm { host, vm, mode } => {
                let fd = vm.create_vcpu(platform.index() as u32, cpuid)?;
                let vcpu = KvmVcpu::new(vm.clone(), fd, cpuid.supported_xcr0(), platform)?;
                (Box::new(vcpu), *mode, host.findings.round_trip)
            }
        };
        let ticks_per_second = 1000 * u64::from(platform.board().clock.host_khz());
        let shortest = (round_trip * EXITS_PER_STRETCH).as_secs_f64();
        let settings = Settings {
            mode,
            ticks_per_second,
            shortest_stretch: (shortest * ticks_per_second as f64) as u64,
            emulates_ring_0: self.lacks_hardware_support(),
            misses_breakpoints: matches!(self, Self::Kvm { host, .. } if !host.findings.runs_watchpoints),
        };
        Ok(Box::new(Handover::new(native, cpu, settings, round_trip)))
    }
}

struct EngineAlone;

impl Executor for EngineAlone {
    fn run(
        &mut self,
        cpu: &mut Cpu,
        platform: &mut VcpuPlatform,
        stats: &mut Stats,
        _: Glance,
    ) -> Result<Exit> {
        let start = host_tsc();
        let exit = cpu.run(platform, u64::MAX);
        stats.engine_ticks += host_tsc().saturating_sub(start);
        Ok(exit)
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
