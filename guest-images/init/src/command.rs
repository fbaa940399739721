//! Runs the command, with its standard streams joined to the link.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use link::{Carrier, Job, Link, Message, Stream};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions};

use crate::error::{Context, Failure, Result};
use crate::streams::{Ends, Streams, winsize};
use crate::system;

// The statuses that a shell gives.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNAL_BASE: i32 = 128;

/// Returns the command's status, once its output has been sent and its files are written.
pub fn run(
    job: &Job,
    streams: Streams,
    link: &Arc<Link>,
    reader: impl Read + Send + 'static,
) -> Result<u8> {
    let leader = start(job, &streams)?;

    let Streams { input, output, error } = streams;
    // Holding the input delays a terminal's hang-up to the end, and shows a file's last position.
    let held_input = (job.terminal.is_some() || job.input == Carrier::File).then_some(input.theirs);
    let terminal = job.terminal.and_then(|_| input.ours.as_ref()?.try_clone().ok());
    spawn(link, move |link| listen(link, reader, leader, terminal))?;
    // The command is free to close its input, and a terminal ends with an error.
    if let Some(ours) = input.ours {
        spawn(link, move |link| drop(link.receive_stream(Stream::Input, ours)))?;
    }
    let mut senders = Vec::new();
    for (stream, ends) in [(Stream::Output, Some(output)), (Stream::Error, error)] {
        if let Some(ours) = ends.and_then(|ends| ends.ours) {
            senders.push(spawn(link, move |link| drop(link.send_stream(stream, ours)))?);
        }
    }

    let status = wait_for(leader)?;
    // As in a container, the command takes everything with it. That also ends its streams.
    system::kill_every_other_process();
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    if let Some(offset) = held_input.and_then(|mut input| input.stream_position().ok()) {
        link.send(Message::InputOffset(offset)).context("cannot reach the host")?;
    }
    for sender in senders {
        let _ = sender.join();
    }
    rustix::fs::sync();
    Ok(status)
}

fn start(job: &Job, streams: &Streams) -> Result<Pid> {
    let (program, arguments) = job.arguments.split_first().ok_or(Failure::new("no command"))?;
    let copy = |ends: &Ends| ends.theirs.try_clone().context("cannot duplicate a stream");
    let mut command = Command::new(program);
    command
        .args(arguments)
        .env_clear()
        .envs(job.environment.iter().cloned())
        .stdin(copy(&streams.input)?)
        .stdout(copy(&streams.output)?)
        .stderr(copy(streams.error.as_ref().unwrap_or(&streams.output))?);
    system::give_own_session(&mut command, job.terminal.is_some());
    command.spawn().map(|child| Pid::from_child(&child)).map_err(|error| explain(program, &error))
}

fn explain(program: &OsStr, error: &io::Error) -> Failure {
    let mut message = format!("cannot run {program:?} in the guest: {error}");
    if error.kind() != io::ErrorKind::NotFound {
        return Failure { status: CANNOT_EXECUTE, message };
    }
    if ["/tmp", "/run"].iter().any(|own| Path::new(program).starts_with(own)) {
        message.push_str("; the guest has its own /tmp and /run, so add the folder with --share");
    }
    Failure { status: NOT_FOUND, message }
}

fn spawn(link: &Arc<Link>, work: impl FnOnce(&Link) + Send + 'static) -> Result<JoinHandle<()>> {
    let link = Arc::clone(link);
    thread::Builder::new().spawn(move || work(&link)).context("cannot start a thread in the guest")
}

/// A signal or a new size that comes too late has nobody left to concern.
fn listen(link: &Link, mut reader: impl Read, leader: Pid, terminal: Option<File>) {
    while let Ok(message) = link.receive(&mut reader) {
        match (message, &terminal) {
            (Message::Signal(number), _) => {
                if let Some(signal) = Signal::from_named_raw(number.into()) {
                    let _ = rustix::process::kill_process_group(leader, signal);
                }
            }
            (Message::Resize(size), Some(terminal)) => {
                let _ = rustix::termios::tcsetwinsize(terminal, winsize(size));
            }
            _ => {}
        }
    }
}

/// Reaps orphans until the command itself ends.
fn wait_for(leader: Pid) -> Result<u8> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == leader => {
                let by_signal = status.terminating_signal().map(|signal| SIGNAL_BASE + signal);
                return Ok(status.exit_status().or(by_signal).unwrap_or_default() as u8);
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno).context("cannot wait for the command"),
        }
    }
}
