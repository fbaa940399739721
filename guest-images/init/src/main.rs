//! The first process of a guest that runs a host command.
//!
//! It brings up the link to the host, mounts the host's files, runs one command and reports how it
//! ended. The host then stops the machine.

mod command;
mod devices;
mod error;
mod root;
mod streams;
mod system;

use std::io::BufReader;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use link::{CONSOLE_PREFIX, Link, Message};

use crate::error::{Context, Failure, Result};
use crate::streams::Streams;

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

    link.send(Message::Ready).context("cannot reach the host")?;
    let Message::Start(job) = link.receive(&mut reader).context("cannot hear the host")? else {
        return Err(Failure::new("the host sent no command"));
    };
    let outcome = root::enter(&job).and_then(|host_devices| {
        system::configure(&job)?;
        let streams = Streams::new(&job, &host_devices).context("cannot make the streams")?;
        command::run(&job, streams, &link, reader)
    });
    let exit = match outcome {
        Ok(status) => Message::Exit { status, failure: None },
        Err(Failure { status, message }) => Message::Exit { status, failure: Some(message) },
    };
    link.send(exit).context("cannot reach the host")
}
