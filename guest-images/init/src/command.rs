//! Runs a command, with its standard streams joined to a link.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread::JoinHandle;

use link::{Carrier, Job, Link, Message, Stream};
use rustix::process::{Pid, Signal};

use crate::children::{self, Child};
use crate::error::{Context, Failure, Result};
use crate::streams::{Ends, Streams, winsize};
use crate::{system, worker};

// The statuses that a shell gives.
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub fn ask_for_job(link: &Link, reader: &mut impl Read) -> Result<Job> {
    link.send(Message::Ready).context("cannot reach the host")?;
    match link.receive(reader).context("cannot hear the host")? {
        Message::Start(job) => Ok(*job),
        _ => Err(Failure::new("the host sent no command")),
    }
}

pub fn report(link: &Link, outcome: Result<u8>) -> Result<()> {
    let exit = match outcome {
        Ok(status) => Message::Exit { status, failure: None },
        Err(Failure { status, message }) => Message::Exit { status, failure: Some(message) },
    };
    link.send(exit).context("cannot reach the host")
}

/// A command that has started.
pub struct Running {
    pub child: Child,
    /// Holding the input delays a terminal's hang-up to the end, and shows a file's last position.
    held_input: Option<File>,
    senders: Vec<JoinHandle<()>>,
}

/// Acts on the host's messages for a command.
pub struct Control {
    leader: Pid,
    terminal: Option<File>,
}

/// Starts the command through `launch`. `host_devices` is `/dev` of the host's file system.
pub fn start(
    job: &Job,
    host_devices: &File,
    link: &Arc<Link>,
    launch: impl FnOnce(Command) -> Result<Child>,
) -> Result<(Running, Control)> {
    let streams = Streams::new(job, host_devices).context("cannot make the streams")?;
    let child = launch(prepare(job, &streams)?)?;

    let Streams { input, output, error } = streams;
    let held_input = (job.terminal.is_some() || job.input == Carrier::File).then_some(input.theirs);
    let terminal = job.terminal.and_then(|_| input.ours.as_ref()?.try_clone().ok());
    // The command is free to close its input, and a terminal ends with an error.
    if let Some((ours, link)) = input.ours.zip(Some(Arc::clone(link))) {
        worker::spawn(move || drop(link.receive_stream(Stream::Input, ours)))?;
    }
    let mut senders = Vec::new();
    for (stream, ends) in [(Stream::Output, Some(output)), (Stream::Error, error)] {
        if let Some(ours) = ends.and_then(|ends| ends.ours) {
            let link = Arc::clone(link);
            senders.push(worker::spawn(move || drop(link.send_stream(stream, ours)))?);
        }
    }
    let control = Control { leader: child.pid, terminal };
    Ok((Running { child, held_input, senders }, control))
}

fn prepare(job: &Job, streams: &Streams) -> Result<Command> {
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
    system::give_limits(&mut command, job.limits.clone());
    Ok(command)
}

/// The plain way to launch a command.
pub fn launch(mut command: Command) -> Result<Child> {
    children::spawn(&mut command).map_err(|error| explain(command.get_program(), &error))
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

impl Running {
    /// Returns the command's status, once it has ended and its output has been sent.
    pub fn finish(self, link: &Link) -> Result<u8> {
        let status = self.child.status.recv().context("cannot wait for the command")?;
        if let Some(offset) = self.held_input.and_then(|mut input| input.stream_position().ok()) {
            link.send(Message::InputOffset(offset)).context("cannot reach the host")?;
        }
        for sender in self.senders {
            let _ = sender.join();
        }
        Ok(status)
    }
}

impl Control {
    /// A signal or a new size that comes too late has nobody left to concern.
    pub fn obey(&self, message: Message) {
        match (message, &self.terminal) {
            (Message::Signal(number), _) => {
                if let Some(signal) = Signal::from_named_raw(number.into()) {
                    children::signal(self.leader, signal);
                }
            }
            (Message::Resize(size), Some(terminal)) => {
                let _ = rustix::termios::tcsetwinsize(terminal, winsize(size));
            }
            _ => {}
        }
    }
}
