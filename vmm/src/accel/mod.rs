//! The ways of executing a machine's instructions, and how each makes a vCPU's executors.

#[cfg(feature = "testing")]
mod answers;
mod choice;
pub mod flaws;
pub mod trial;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use cpuid::{CpuidTable, Features};
use engine::Cpu;
use executor::bits::arch_capabilities::TSX_CTRL;
use executor::{NativePlatform, Speculation};
use handover::{EngineAlone, Handover, Mode, Runner, Settings, UserHandover};
use kvm::{HostKvm, Kicker, KvmVcpu, Vm};
use process::{HostProcess, ProcessVcpu, Zygote};
use sandbox::Role;
use sync::lock;

pub use self::choice::{Choice, select};
use self::flaws::{Defences, HostCpu, host_report};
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
    Process {
        host: HostProcess,
        /// One for each vCPU that has yet to start.
        zygotes: Mutex<Vec<Zygote>>,
        mode: Mode,
    },
    #[cfg(feature = "testing")]
    StandIn(Mode),
}

impl Accelerator {
    /// The CPU features that it can give the guest.
    pub fn features(&self) -> Features {
        match self {
            Self::Kvm { host, .. } => host.features,
            _ => Features::host_with_avx512(),
        }
    }

    /// What it can show the guest against the processor's flaws, given whether that guest can be
    /// told which processor it is.
    pub fn defences(&self, may_show_host: bool) -> Defences {
        match self {
            Self::Kvm { host, .. } => kvm_defences(host, may_show_host),
            #[cfg(feature = "testing")]
            Self::StandIn(_) if let Some(answers) = answers::Answers::from_environment() => {
                answers.defences(may_show_host)
            }
            #[cfg(feature = "testing")]
            Self::Soft if let Some(answers) = answers::Answers::from_environment() => {
                answers.defences_without_kvm(may_show_host)
            }
            _ => Defences::without_kvm(may_show_host.then(HostCpu::detect).flatten(), &host_report),
        }
    }

    /// Gives effect to as many of the guest's speculation controls as it can.
    pub fn enforce(&self, guest: &Speculation) -> Result<()> {
        let Self::Kvm { host, vm, .. } = self else { return Ok(()) };
        let Defences { controls, capabilities, .. } = kvm_defences(host, true);
        vm.keep_speculation_msrs(guest.msrs_within(&Speculation::new(controls, capabilities)))
    }

    /// Whether guest code runs on the host's processor, where nothing is recorded.
    pub fn runs_natively(&self) -> bool {
        matches!(self, Self::Kvm { .. } | Self::Process { .. })
    }

    /// Whether the guest's kernel does too, and writes RAM without the engine's seeing it.
    pub fn is_kvm(&self) -> bool {
        matches!(self, Self::Kvm { .. })
    }

    /// Whether ring 3 runs directly on the host, where it reads the host's TSC whatever we ask for.
    pub fn lacks_hardware_support(&self) -> bool {
        matches!(self, Self::Kvm { host, .. } if !host.findings.native_ring_0)
    }

    /// Whether the guest's kernel runs as it was written. The engine drops its LFENCEs, and makes a
    /// predicted branch of each of its thunks.
    pub fn runs_kernel(&self) -> bool {
        match self {
            Self::Kvm { host, .. } => host.findings.native_ring_0,
            #[cfg(feature = "testing")]
            Self::StandIn(_) => answers::Answers::from_environment().is_some(),
            _ => false,
        }
    }

    /// Whether the guest's kernel runs directly on a processor of AMD's.
    pub fn is_on_amd(&self) -> bool {
        match self {
            Self::Kvm { host, .. } => host.is_amd() && host.findings.native_ring_0,
            #[cfg(feature = "testing")]
            Self::StandIn(_) => answers::Answers::from_environment().is_some_and(|it| it.is_amd()),
            _ => false,
        }
    }

    /// The role of a vCPU's thread.
    pub fn role(&self) -> Role {
        match self {
            Self::Kvm { .. } => Role::KvmVcpu,
            Self::Process { .. } => Role::ProcessVcpu,
            _ => Role::EngineVcpu,
        }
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
        let hides_amd_sysret = self.is_on_amd() && !cpuid.is_amd();
        Ok(match self {
            Self::Soft => Box::new(EngineAlone),
            #[cfg(feature = "testing")]
            Self::StandIn(mode) => {
                let round_trip = std::time::Duration::from_micros(5);
                let native = handover::StandIn::new(cpu.engine.twin(), self.is_on_amd());
                let settings = Settings {
                    hides_amd_sysret,
                    ..Settings::new(*mode, platform.clock(), round_trip)
                };
                Box::new(Handover::new(Box::new(native), cpu, settings, round_trip))
            }
            Self::Process { host, zygotes, mode } => {
                let zygote = lock(zygotes).pop().context("a vCPU has no zygote")?;
                let (ram, watch) = (platform.board().ram.clone(), cpu.engine.ram().watch());
                let user = ProcessVcpu::new(*host, zygote, ram, watch, cpuid.supported_xcr0())?;
                let kicker = user.kicker();
                platform.doorbell().set_kick(move || kicker.kick());
                let settings = Settings::new(*mode, platform.clock(), host.round_trip);
                Box::new(UserHandover::new(Box::new(user), settings, host.round_trip))
            }
            Self::Kvm { host, vm, mode } => {
                let kicker = Arc::<Kicker>::default();
                let native =
                    KvmVcpu::new(vm.clone(), platform.index() as u32, cpuid, kicker.clone())?;
                platform.doorbell().set_kick(move || kicker.kick());
                let settings = Settings {
                    emulates_ring_0: !host.findings.native_ring_0,
                    misses_breakpoints: !host.findings.runs_watchpoints,
                    hides_amd_sysret,
                    ..Settings::new(*mode, platform.clock(), host.findings.round_trip)
                };
                Box::new(Handover::new(Box::new(native), cpu, settings, host.findings.round_trip))
            }
        })
    }
}

/// As [`Accelerator::defences`], for a KVM.
pub fn kvm_defences(host: &HostKvm, may_show_host: bool) -> Defences {
    let runs_kernel = host.findings.native_ring_0;
    let (controls, capabilities) = match runs_kernel {
        true => (host.speculation_controls, host.arch_capabilities()),
        false => (Default::default(), host.arch_capabilities() & !TSX_CTRL),
    };
    let identity = host.identity.filter(|_| may_show_host && runs_kernel);
    let processor = identity.map(|identity| HostCpu { identity, microcode: host.microcode() });
    let listed = Defences { controls, capabilities, host: processor };
    Defences::under_kvm(listed, host.is_amd(), &host_report)
}
