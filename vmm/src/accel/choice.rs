//! Chooses the accelerator for a machine, and makes the RAM that suits it.

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use devices::GuestRam;
use kvm::{HostKvm, Vm};
use process::{HostProcess, Zygote};
use vm_memory::GuestAddress;

use super::{Accelerator, trial};
use crate::boot::Guest;
use crate::layout;
use crate::spec::{Accel, MachineSpec};

/// An accelerator, and the guest's RAM.
pub struct Choice {
    pub accelerator: Accelerator,
    pub ram: GuestRam,
    /// What `auto` took, and why.
    pub reason: Option<String>,
}

/// Picks the accelerator for this machine and guest.
///
/// `suits` says why a KVM cannot run this guest, if it cannot.
pub fn select(
    spec: &MachineSpec,
    guest: Guest,
    suits: &dyn Fn(&HostKvm) -> Result<()>,
) -> Result<Choice> {
    if let Err(reason) = engine::Translation::check_host() {
        log::info!("the engine only interprets, which is slow: {reason}");
    }
    ensure!(
        spec.threads.is_none() || matches!(spec.accel, Accel::Auto | Accel::Soft),
        "--threads is for the engine, since the others need a thread for each vCPU; use --accel soft"
    );
    let unstageable =
        spec.unstageable_under_kvm().map(|option| format!("KVM cannot stage {option}"));
    if let Some(reason) = unstageable.as_ref().filter(|_| !spec.accel.runs_ring_0_in_engine())
        && spec.accel != Accel::Auto
    {
        log::warn!("using --accel soft: {reason}");
        return alone(spec, Accelerator::Soft);
    }
    match spec.accel {
        Accel::Soft => alone(spec, Accelerator::Soft),
        #[cfg(feature = "testing")]
        Accel::StandIn => alone(spec, Accelerator::StandIn(spec.vpmu.mode)),
        Accel::Process => with_process(spec)
            .map_err(|error| anyhow!("--accel process cannot work: {error:#}; use --accel soft")),
        Accel::Kvm => {
            let refusal = |error| anyhow!("--accel kvm cannot work: {error:#}; use --accel soft");
            let host = HostKvm::open().map_err(refusal)?;
            if let Some(weakness) = host.weakness(&spec.vpmu.model) {
                if guest == Guest::Linux {
                    bail!(
                        "Linux will not work well under --accel kvm: {weakness}; use --accel soft"
                    );
                }
                log::info!("{weakness}");
            }
            suits(&host).map_err(refusal)?;
            with_kvm(spec, host, private_ram(spec)?).map_err(refusal)
        }
        Accel::Auto => best(spec, unstageable, suits),
    }
}

/// A hardware KVM, or else a host process, or else the engine.
fn best(
    spec: &MachineSpec,
    unstageable: Option<String>,
    suits: &dyn Fn(&HostKvm) -> Result<()>,
) -> Result<Choice> {
    let because = |choice: Choice, name, reason: String| {
        Ok(Choice { reason: Some(format!("using --accel {name}: {reason}")), ..choice })
    };
    if spec.threads.is_some() {
        return because(alone(spec, Accelerator::Soft)?, "soft", "--threads asks for it".into());
    }
    let kvm =
        unstageable.map_or_else(HostKvm::open, |reason| Err(anyhow!(reason))).and_then(|host| {
            host.weakness(&spec.vpmu.model)
                .map_or_else(|| suits(&host), |weakness| Err(anyhow!(weakness)))?;
            trial::vouch_for(&host)?;
            with_kvm(spec, host, private_ram(spec)?)
        });
    let no_kvm = match kvm {
        Ok(choice) => return because(choice, "kvm", "this host's KVM has hardware support".into()),
        Err(reason) => reason,
    };
    match with_process(spec) {
        Ok(choice) => because(choice, "process", format!("{no_kvm:#}")),
        Err(no_process) => {
            let reason = format!("{no_kvm:#}, and {no_process:#}");
            because(alone(spec, Accelerator::Soft)?, "soft", reason)
        }
    }
}

fn alone(spec: &MachineSpec, accelerator: Accelerator) -> Result<Choice> {
    Ok(Choice { accelerator, ram: private_ram(spec)?, reason: None })
}

fn with_kvm(spec: &MachineSpec, host: HostKvm, ram: GuestRam) -> Result<Choice> {
    let vm = Arc::new(Vm::new(&host.kvm, ram.clone())?);
    Ok(Choice {
        accelerator: Accelerator::Kvm { vm, host, mode: spec.vpmu.mode },
        ram,
        reason: None,
    })
}

/// The zygotes start now, since no process can once the VMM is confined.
fn with_process(spec: &MachineSpec) -> Result<Choice> {
    let host = HostProcess::probe()?;
    #[cfg(feature = "testing")]
    let host = {
        let lacks = std::env::var("PERFVISOR_TEST_HOST_LACKS").unwrap_or_default();
        host.with_only(!lacks.contains("cpuid-faulting"), !lacks.contains("execute-only"))
    };
    let (ram, file) = devices::allocate_shared_ram(&ram_ranges(spec))
        .context("this host cannot put the guest's RAM in a memfd")?;
    let zygotes = (0..spec.cpus).map(|_| Zygote::start(&file)).collect::<Result<_>>()?;
    let accelerator =
        Accelerator::Process { host, zygotes: Mutex::new(zygotes), mode: spec.vpmu.mode };
    Ok(Choice { accelerator, ram, reason: None })
}

fn private_ram(spec: &MachineSpec) -> Result<GuestRam> {
    devices::allocate_ram(&ram_ranges(spec)).with_context(|| {
        format!("this host cannot map {} of guest RAM; lower --memory", spec.memory)
    })
}

fn ram_ranges(spec: &MachineSpec) -> Vec<(GuestAddress, usize)> {
    layout::ram_ranges(spec.memory)
        .map(|range| (GuestAddress(range.start), (range.end - range.start) as usize))
        .collect()
}
