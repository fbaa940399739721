//! `--gdb`: a stub for GDB's remote protocol, which serves one debugger at a time.

mod bell;
mod door;
mod monitor;
mod registers;
mod session;
mod target;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use sandbox::Role;

use self::bell::Bell;
use self::door::Door;
use self::session::Parting;
use self::target::Guest;
use crate::api::{Endpoint, Server};
use crate::diagnostics;
use crate::ending::Ending;
use crate::machine::Machine;

/// The wait after `accept` has failed, as it does while the process is out of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);

/// Debugging the guest.
#[derive(Clone, Debug, Args)]
pub struct GdbOptions {
    /// Wait for gdb on a socket's path or a loopback IP:PORT, and let it debug the guest
    #[arg(long, value_name = "ADDR|PATH")]
    gdb: Option<Endpoint>,

    /// Start the guest at once; gdb stops it when it connects
    #[arg(long, requires = "gdb")]
    gdb_no_wait: bool,
}

/// The stub's thread, as the machine holds it.
pub struct Debugger {
    bell: Arc<Bell>,
    server: Server,
}

impl Debugger {
    /// Listens, if the options ask for that, and keeps the machine from starting.
    pub fn attach(machine: &Machine, options: &GdbOptions) -> Result<Option<Self>> {
        let Some(endpoint) = &options.gdb else { return Ok(None) };
        let (door, server) = Door::open(endpoint)?;
        let bell = Arc::new(Bell::new(machine.pauser()).context("cannot create an eventfd")?);
        let mut guest = Guest::new(machine.pauser(), bell.clone());
        let lead = if options.gdb_no_wait {
            "gdb can attach"
        } else {
            guest.keep_from_starting();
            "waiting for gdb"
        };
        diagnostics::report(format_args!("{lead}: target remote {}", door.name()));

        let stopper = machine.stopper();
        let serve = move || {
            while !stopper.is_stopped() {
                let client = door.accept();
                let Ok(client) = client.inspect_err(|error| log::warn!("--gdb: {error}")) else {
                    thread::sleep(BACK_OFF);
                    continue;
                };
                match session::serve(client, &mut guest) {
                    Ok(Parting::Left) => {}
                    Ok(Parting::Killed) => {
                        stopper.stop(Ending::Failure(anyhow!("gdb has killed the guest")));
                    }
                    Err(error) => log::warn!("dropped gdb's connection: {error:#}"),
                }
                guest.detach();
            }
        };
        sandbox::spawn(Role::Debugger, "gdb", serve).context("cannot start the gdb stub")?;
        Ok(Some(Self { bell, server }))
    }

    /// Whether [`finish`](Self::finish) has a socket's file to remove.
    pub fn has_file(&self) -> bool {
        self.server.has_file()
    }

    /// Tells a debugger that is attached how the run has ended.
    pub fn finish(self, ending: &Result<Ending>) {
        self.bell.announce_end(ending.as_ref().map_or(crate::ending::FAILURE, Ending::status));
    }
}
