//! `perfvisor ctl exec`: runs one more command in a guest, over a socket that leads to its init.

use std::env;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use link::{Carrier, Job};
use sandbox::Role;

use super::session::{Attachments, Session};
use super::streams;
use crate::ending::Ending;
use crate::host::signals::Signals;

pub fn run(socket: OwnedFd, arguments: &[OsString]) -> Result<Ending> {
    let terminal_type = env::var_os("TERM").map(|value| ("TERM".into(), value));
    let environment = terminal_type.into_iter().collect();
    let mut job = Job { arguments: arguments.to_vec(), environment, ..Job::default() };
    streams::choose_carriers(&mut job)?;
    // The VM's file server cannot reach our files. Output in a pipe would make perf send its data there.
    for (carrier, substitute) in
        [(&mut job.input, Carrier::Pipe), (&mut job.output, Carrier::Socket)]
    {
        if *carrier == Carrier::File {
            *carrier = substitute;
        }
    }

    let signals = Signals::catch().context("cannot catch signals")?;
    let (sender, endings) = mpsc::channel();
    let stop = Arc::new(move |ending| drop(sender.send(ending)));
    let session = Session::start(socket, job, Attachments::default(), stop.clone())?;
    let mut forward = session.signal_handler();
    let watch = move || {
        let unforwarded =
            std::iter::repeat_with(|| signals.wait()).find(|&signal| !forward(signal));
        unforwarded.map(|signal| stop(Ending::Signal(signal)))
    };
    sandbox::spawn(Role::Command, "signals", watch).context("cannot start a thread")?;
    let ending = endings.recv();
    session.finish();
    Ok(ending?)
}
