//! The host's side of the conversation with the guest init, on threads of its own.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use link::{Blocking, Carrier, Job, Link, Message, Stream};
use rustix::fs::SeekFrom;
use rustix::net::{Shutdown, shutdown};
use sandbox::Role;
use sync::lock;

use super::ports::Ports;
use super::record::Recorder;
use super::streams::{self, Keys};
use crate::diagnostics;
use crate::ending::Ending;
use crate::host::signals::SIGNAL_ECHO;
use crate::host::terminal::RawMode;

/// How long the command gets to end after a signal.
const SIGNAL_GRACE: Duration = Duration::from_secs(10);
/// How long output that has left the guest gets to be written, once the guest has been cut short.
const DRAIN_GRACE: Duration = Duration::from_secs(2);
const KILLED_BY_SIGNAL: i32 = 128;

pub struct Session {
    shared: Arc<Shared>,
    socket: OwnedFd,
    /// Disconnects when the conversation is over and the output is written.
    done: mpsc::Receiver<()>,
}

/// What shares the link with the command's streams.
#[derive(Default)]
pub struct Attachments {
    pub ports: Ports,
    pub recorder: Option<Arc<Recorder>>,
    /// Gets the link once the command has been sent, for `ctl exec`.
    pub offered_link: Arc<OnceLock<Arc<Link>>>,
}

/// Ends the run.
type Stop = Arc<dyn Fn(Ending) + Send + Sync>;

struct Shared {
    link: Arc<Link>,
    stop: Stop,
    phase: Mutex<Phase>,
    /// The signal that was passed on to the command, and when.
    signalled: OnceLock<(i32, Instant)>,
}

enum Phase {
    Booting,
    Running { _raw_mode: Option<RawMode> },
    Over,
}

impl Session {
    /// Waits for the init in the background, gives it `job`, and calls `stop` after it.
    pub fn start(socket: OwnedFd, job: Job, attachments: Attachments, stop: Stop) -> Result<Self> {
        let clone = || socket.try_clone().map(Blocking).context("cannot duplicate a socket");
        let shared = Arc::new(Shared {
            link: Arc::new(Link::host(clone()?)),
            stop,
            phase: Mutex::new(Phase::Booting),
            signalled: OnceLock::new(),
        });
        let (reader, (alive, done)) = (BufReader::new(clone()?), mpsc::channel());
        shared.spawn("command", move |shared| {
            (shared.stop)(
                shared.converse(reader, job, attachments).unwrap_or_else(Ending::Failure),
            );
            drop(alive);
        })?;
        shared.await_signal()?;
        Ok(Self { shared, socket, done })
    }

    /// Passes the first signal on to the command. Returns false for one that should end the run.
    pub fn signal_handler(&self) -> impl FnMut(i32) -> bool + use<> {
        let shared = Arc::clone(&self.shared);
        move |signal| shared.forward(signal)
    }

    /// Once the machine has stopped: writes out what has arrived, and restores the terminal.
    pub fn finish(self) {
        let _ = shutdown(&self.socket, Shutdown::Both);
        let _ = self.done.recv_timeout(DRAIN_GRACE);
        *lock(&self.shared.phase) = Phase::Over;
    }
}

impl Shared {
    fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Arc<Self>) -> T + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        let shared = Arc::clone(self);
        let spawned = sandbox::spawn(Role::Command, name, move || work(&shared));
        spawned.with_context(|| format!("cannot start the {name} thread"))
    }

    fn converse(
        self: &Arc<Self>,
        mut reader: impl Read,
        job: Job,
        attachments: Attachments,
    ) -> Result<Ending> {
        const BROKEN: &str = "the guest has broken its link to the host";
        ensure!(self.link.receive(&mut reader).context(BROKEN)? == Message::Ready, BROKEN);
        self.start_command(job)?;
        let Attachments { mut ports, mut recorder, offered_link } = attachments;
        ports.publish(&self.link)?;
        let _ = offered_link.set(Arc::clone(&self.link));
        let mut writers = vec![
            self.spawn("stdout", |shared| {
                shared.write_out(Stream::Output, Blocking(io::stdout()))
            })?,
            self.spawn("stderr", |shared| shared.write_out(Stream::Error, Blocking(io::stderr())))?,
        ];

        let last = loop {
            match self.link.receive(&mut reader) {
                Ok(Message::Connect(number, target)) => {
                    if let Some(connection) = self.link.accept(number) {
                        ports.forward(connection, target);
                    }
                }
                Ok(Message::Recording(kernel)) if let Some(recorder) = recorder.take() => {
                    writers.push(self.spawn("samples", move |shared| {
                        if let Err(error) = recorder.receive(&shared.link, kernel) {
                            (shared.stop)(Ending::Failure(error));
                        }
                    })?);
                }
                // Whoever reads the file after us goes on from where the command stopped.
                Ok(Message::InputOffset(offset)) => {
                    let _ = rustix::fs::seek(io::stdin(), SeekFrom::Start(offset));
                }
                last => break last,
            }
        };
        self.link.close();
        for writer in writers {
            let _ = writer.join();
        }
        self.link.finish_delivering();
        *lock(&self.phase) = Phase::Over;
        let Message::Exit { status, failure } = last.context(BROKEN)? else { bail!(BROKEN) };
        if let Some(failure) = failure {
            diagnostics::report(failure.replace('\n', "\\n"));
        }
        // A shell leaves a loop only if its child dies of the signal itself.
        Ok(match self.signalled.get() {
            Some(&(signal, _)) if KILLED_BY_SIGNAL + signal == i32::from(status) => {
                Ending::Signal(signal)
            }
            _ => Ending::Status(status),
        })
    }

    fn start_command(self: &Arc<Self>, job: Job) -> Result<()> {
        let terminal = streams::window_size();
        if terminal.is_some() {
            self.follow_window()?;
        }
        let is_input_linked = matches!(job.input, Carrier::Pipe | Carrier::Socket);
        let merges_errors = streams::are_output_and_errors_one_file();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let start = Message::Start(Box::new(Job { terminal, merges_errors, now, ..job }));
        self.link.send(start).context("cannot send the command to the guest")?;

        let mut phase = lock(&self.phase);
        ensure!(matches!(*phase, Phase::Booting), "the run is over");
        let raw_mode = terminal.map(|_| RawMode::enter()).transpose()?;
        *phase = Phase::Running { _raw_mode: raw_mode };
        if is_input_linked {
            self.spawn("stdin", move |shared| shared.read_in(terminal.is_some()))?;
        }
        Ok(())
    }

    fn read_in(&self, is_terminal: bool) {
        let input = Blocking(io::stdin());
        let result = if is_terminal {
            let escape = || (self.stop)(Ending::Signal(libc::SIGINT));
            self.link.send_stream(Stream::Input, Keys::new(input, escape))
        } else if streams::is_in_background() {
            self.link.send_stream(Stream::Input, io::empty())
        } else {
            self.link.send_stream(Stream::Input, input)
        };
        if let Err(error) = result {
            log::warn!("the command's input ends early: {error}");
        }
    }

    fn write_out(&self, stream: Stream, sink: impl Write) {
        // A reader that has left is the command's affair: it gets SIGPIPE. A full disk is ours.
        if let Err(error) = self.link.receive_stream(stream, sink)
            && error.kind() != ErrorKind::BrokenPipe
        {
            let error = anyhow::Error::new(error).context("cannot write the command's output");
            (self.stop)(Ending::Failure(error));
        }
    }

    fn follow_window(self: &Arc<Self>) -> Result<()> {
        let mut changes = signal_hook::iterator::Signals::new([libc::SIGWINCH])
            .context("cannot catch SIGWINCH")?;
        let follow = move |shared: &Arc<Self>| {
            for size in changes.forever().filter_map(|_| streams::window_size()) {
                if matches!(*lock(&shared.phase), Phase::Running { .. }) {
                    let _ = shared.link.send(Message::Resize(size));
                }
            }
        };
        self.spawn("window", follow).map(drop)
    }

    fn forward(&self, signal: i32) -> bool {
        if let Some((_, when)) = self.signalled.get() {
            return when.elapsed() < SIGNAL_ECHO;
        }
        if !matches!(*lock(&self.phase), Phase::Running { .. }) {
            return false;
        }
        let _ = self.signalled.set((signal, Instant::now()));
        true
    }

    /// Starts the threads that act on a forwarded signal, which the main thread cannot do once it
    /// is confined. There are two, because a guest that has stopped listening blocks the sender.
    fn await_signal(self: &Arc<Self>) -> Result<()> {
        self.spawn("signal", |shared| {
            shared.link.send(Message::Signal(shared.signalled.wait().0 as u8))
        })?;
        let deadline = self.spawn("grace", |shared| {
            let &(signal, _) = shared.signalled.wait();
            thread::sleep(SIGNAL_GRACE);
            log::warn!("the command is still running {SIGNAL_GRACE:?} after the signal");
            (shared.stop)(Ending::Signal(signal));
        });
        deadline.map(drop)
    }
}
