//! A machine with all that the options attach to it: devices, the host's profiler, the API and gdb.

use std::io::{BufRead, Seek};
use std::sync::Arc;

use anyhow::Result;
use sandbox::Role;

use crate::boot::{Boot, Kernel};
use crate::config::MachineConfig;
use crate::ending::Ending;
use crate::fleet::{CommandLink, Fleet};
use crate::gdb::Debugger;
use crate::host::signals;
use crate::machine::{Console, Machine};
use crate::stats::StatsOutput;
use crate::{diagnostics, peripherals, profilers};

/// A VM that is ready to run. More devices can be added to its machine until it does.
pub struct Instance {
    pub machine: Machine,
    /// Whether the caller writes files once the guest has stopped, which the sandbox must allow.
    pub has_files_to_write: bool,
    services: Services,
}

/// What goes on beside the machine, and has work to do once that has stopped.
struct Services {
    fleet: Option<Fleet>,
    debugger: Option<Debugger>,
}

impl Instance {
    /// There is a `link` if the guest runs a COMMAND.
    pub fn boot(config: &MachineConfig, mut boot: Boot, link: Option<CommandLink>) -> Result<Self> {
        let mut machine = Machine::new(config.spec(), &mut boot)?;
        let services = attach(&mut machine, config, Some(&boot.kernel), link)?;
        Ok(Self { machine, has_files_to_write: false, services })
    }

    pub fn restore(config: &MachineConfig, file: impl BufRead + Seek) -> Result<Self> {
        let (machine, services) =
            Machine::restore(config.spec(), file, |machine| attach(machine, config, None, None))?;
        Ok(Self { machine, has_files_to_write: false, services })
    }

    /// Where the host's profiler looks for names, if it is on.
    pub fn symbols(&self) -> Option<Arc<profile::Symbols>> {
        self.services.fleet.as_ref().map(Fleet::symbols)
    }

    /// Runs the guest to its end, and then writes the profiles.
    pub fn run(self, console: Console) -> Result<Ending> {
        let Services { fleet, debugger } = self.services;
        let has_files = self.has_files_to_write
            || fleet.is_some()
            || debugger.as_ref().is_some_and(Debugger::has_file);
        let role = if has_files { Role::MainWithFiles } else { Role::Main };
        let ending = self.machine.run(console, role);
        debugger.into_iter().for_each(|debugger| debugger.finish(&ending));
        signals::forget_interrupt();
        let earlier = signals::latest();
        let written = fleet.map_or(Ok(()), Fleet::finish);
        let late_signal = signals::latest().filter(|&signal| Some(signal) != earlier);
        let ending = match (ending, late_signal) {
            (Ok(Ending::Status(_) | Ending::PowerOff | Ending::Reset), Some(signal)) => {
                Ok(Ending::Signal(signal))
            }
            (ending, _) => ending,
        };
        match (written, &ending) {
            (Ok(()), _) => ending,
            (Err(error), Err(_) | Ok(Ending::Signal(_) | Ending::Failure(_) | Ending::Panic)) => {
                diagnostics::report(format_args!("{error:#}"));
                ending
            }
            (Err(error), _) => Ok(Ending::Failure(error)),
        }
    }
}

/// The devices come from the machine's specification, which is a snapshot's if there is one.
fn attach(
    machine: &mut Machine,
    config: &MachineConfig,
    kernel: Option<&Kernel>,
    link: Option<CommandLink>,
) -> Result<Services> {
    let spec = machine.spec().clone();
    machine.set_timeout(config.timeout);
    machine.set_stats_output(StatsOutput::open(config.stats, config.stats_json.as_deref())?);
    let fleet = Fleet::attach(machine, &config.fleet, kernel, link)?;
    profilers::plug_in(machine, &spec.profilers)?;
    peripherals::plug_in(machine, &spec, config.peripherals.disks_unchanged)?;
    Ok(Services { fleet, debugger: Debugger::attach(machine, &config.gdb)? })
}
