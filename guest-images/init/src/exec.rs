//! `perfvisor ctl exec`: one more command, whose client speaks a link of its own over a connection.

use std::fs::File;
use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use link::{Connection, Job, Link, Message};

use crate::error::{Context, Result};
use crate::{command, worker};

/// What a later command takes over from the first.
pub struct Surroundings {
    pub job: Job,
    pub host_devices: File,
}

impl Surroundings {
    /// A failure that cannot be reported shows to the client as a broken link.
    pub fn serve(&self, connection: Connection) {
        let Ok((socket, carried)) = UnixStream::pair() else { return };
        if worker::spawn(move || connection.carry(carried)).is_ok() {
            let _ = self.converse(&socket);
            let _ = socket.shutdown(Shutdown::Write);
        }
    }

    fn converse(&self, socket: &UnixStream) -> Result<()> {
        let clone = || socket.try_clone().context("cannot duplicate a socket");
        let (link, mut reader) = (Arc::new(Link::guest(clone()?)), BufReader::new(clone()?));
        let asked = command::ask_for_job(&link, &mut reader)?;
        let job = Job {
            arguments: asked.arguments,
            environment: [self.job.environment.clone(), asked.environment].concat(),
            input: asked.input,
            output: asked.output,
            terminal: asked.terminal,
            merges_errors: asked.merges_errors,
            ..self.job.clone()
        };
        let (running, control) =
            match command::start(&job, &self.host_devices, &link, command::launch) {
                Ok((running, control)) => (Ok(running), Some(control)),
                Err(failure) => (Err(failure), None),
            };
        // This reads until the client leaves, so that none of its writes fails before it has the status.
        let listener = Arc::clone(&link);
        worker::spawn(move || {
            let obey = |message| control.as_ref().map(|control| control.obey(message));
            while let Ok(message) = listener.receive(&mut reader) {
                obey(message);
            }
            obey(Message::Signal(libc::SIGHUP as u8));
        })?;
        command::report(&link, running.and_then(|running| running.finish(&link)))
    }
}
