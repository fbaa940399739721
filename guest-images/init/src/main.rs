//! The first process of a guest that runs a host command.
//!
//! It brings up the link to the host, mounts the host's files, runs one command and reports how it
//! ended. The host then stops the machine.

mod children;
mod command;
mod devices;
mod error;
mod exec;
mod flaws;
mod interrupts;
mod ports;
mod recorder;
mod root;
mod session;
mod streams;
mod system;
mod worker;

use std::io::BufReader;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use link::{CONSOLE_PREFIX, Link};

use crate::error::{Context, Result};

fn main() -> ExitCode {
    // Anywhere else, it would mount over the system and kill every process.
    if std::process::id() != 1 {
        eprintln!("{CONSOLE_PREFIX}this is the init of a Perfvisor guest; run `perfvisor` instead");
        return ExitCode::FAILURE;
    }
    if let Err(failure) = serve() {
        eprintln!("{CONSOLE_PREFIX}{}", failure.message);
        // The kernel panics when its init exits, and that ends the run.
        return ExitCode::FAILURE;
    }
    loop {
        thread::park();
    }
}

fn serve() -> Result<()> {
    devices::prepare()?;
    let port = devices::open_port()?;
    let link = Arc::new(Link::guest(port.try_clone().context("cannot duplicate the port")?));
    let mut reader = BufReader::new(port);

    let job = command::ask_for_job(&link, &mut reader)?;
    let outcome = root::enter(&job).and_then(|host_devices| {
        interrupts::start(&host_devices)?;
        system::configure(&job)?;
        session::run(job, host_devices, &link, reader)
    });
    command::report(&link, outcome)
}
