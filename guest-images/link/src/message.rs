//! The messages, and their encoding.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use crate::HostFlaws;
use crate::wire::{Wire, malformed, wire_struct};

/// A run of bytes that shares the link with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    /// From the host to the command.
    Input,
    /// From the command to the host.
    Output,
    /// From the command to the host.
    Error,
    /// From the recorder to the host: the records of a `perf.data` file.
    Samples,
    /// Both ways: the [`Connection`](crate::Connection) with this number.
    Connection(u64),
}

/// What a connection leads to, at the end that accepts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// In the guest, this TCP port of its loopback. On the host, the one that it is forwarded to.
    Port(u16),
    /// The init, which speaks a link of its own on the connection, and runs one more command.
    Exec,
}

/// Where the guest's kernel is, which the host needs to name its functions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KernelLayout {
    /// The physical address of its code.
    pub start: u64,
    /// The last physical address of its data.
    pub last: u64,
    /// The modules that are loaded.
    pub modules: Vec<LoadedModule>,
}

/// A line of `/proc/modules`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoadedModule {
    /// Its name.
    pub name: String,
    /// The linear address of its code.
    pub address: u64,
    /// The size of all its parts.
    pub size: u64,
}

/// What kind of file a stream is in the guest. Programs act on it, so it follows the host's kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Carrier {
    /// A pipe, joined to the link.
    #[default]
    Pipe,
    /// A socket, joined to the link.
    Socket,
    /// `/dev/null`.
    Null,
    /// `/dev/stdin` or `/dev/stdout` of the host's file system.
    File,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

/// A host folder to mount at the same path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// An absolute path.
    pub path: PathBuf,
    /// Whether the host accepts changes to it.
    pub is_writable: bool,
}

/// A limit as `setrlimit` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResourceLimit {
    /// One of the `RLIMIT_` constants.
    pub resource: u32,
    /// The limit in force.
    pub soft: u64,
    /// The most that it may be raised to.
    pub hard: u64,
}

/// A command, and the surroundings that it runs in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// The program and its arguments.
    pub arguments: Vec<OsString>,
    /// The whole environment.
    pub environment: Vec<(OsString, OsString)>,
    /// The current directory.
    pub directory: PathBuf,
    /// The file mode creation mask.
    pub umask: u32,
    /// How many CPUs after the first the kernel has left for the init to start.
    pub late_cpus: u32,
    /// Present unless the kernel knows which processor it runs on.
    pub host_flaws: Option<HostFlaws>,
    /// The resource limits.
    pub limits: Vec<ResourceLimit>,
    /// The root, then the shares and overlays, each after those that hold it.
    pub mounts: Vec<Mount>,
    /// Mount points of the host. Linux gives one a device number of its own once it has been entered.
    pub host_mounts: Vec<PathBuf>,
    /// Folders to make among the guest's own, because the environment names them.
    pub folders: Vec<PathBuf>,
    /// What carries the input.
    pub input: Carrier,
    /// Where the input starts, if it is a file.
    pub input_offset: u64,
    /// What carries the output.
    pub output: Carrier,
    /// Present if a terminal carries both instead.
    pub terminal: Option<WindowSize>,
    /// Whether errors go to the output, so that the two stay in order.
    pub merges_errors: bool,
    /// The time since the epoch. The RTC is only good to a second, which is too little for `make`.
    pub now: Duration,
    /// The `perf_event_attr` to record the command with, if it is recorded.
    pub perf_event: Option<Vec<u8>>,
    /// The TCP ports of the guest's loopback that lead to the host.
    pub forwarded_ports: Vec<u16>,
}

/// Anything but the traffic of the streams.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// To the host: the init is listening.
    Ready,
    /// To the guest: run this.
    Start(Box<Job>),
    /// To the guest: send this signal to the command's process group.
    Signal(u8),
    /// To the guest: the terminal has changed its size.
    Resize(WindowSize),
    /// To either end: a connection begins. It must be accepted before the next message is received.
    Connect(u64, Target),
    /// To the host: the recording begins, under this kernel.
    Recording(KernelLayout),
    /// To the host: the command has left its input, a file, at this position.
    InputOffset(u64),
    /// To the host: the streams have ended, and the files are written.
    Exit {
        /// The status for Perfvisor to exit with.
        status: u8,
        /// Why the command could not be run, if it could not.
        failure: Option<String>,
    },
}

#[derive(Debug)]
pub(crate) enum Frame {
    Message(Message),
    Data(Stream, Vec<u8>),
    /// The sender has no more.
    End(Stream),
    /// The sender's source has failed, so there may have been more.
    Reset(Stream),
    /// The receiver has passed on this many bytes, so as many more may come.
    Credit(Stream, u32),
    /// The receiver can pass on no more.
    Refuse(Stream),
}

wire_struct!(WindowSize { rows, columns });
wire_struct!(Mount { path, is_writable });
wire_struct!(ResourceLimit { resource, soft, hard });
wire_struct!(Job {
    arguments,
    environment,
    directory,
    umask,
    late_cpus,
    host_flaws,
    limits,
    mounts,
    host_mounts,
    folders,
    input,
    input_offset,
    output,
    terminal,
    merges_errors,
    now,
    perf_event,
    forwarded_ports
});
wire_struct!(KernelLayout { start, last, modules });
wire_struct!(LoadedModule { name, address, size });

impl Wire for Stream {
    fn put(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Input => out.push(0),
            Self::Output => out.push(1),
            Self::Error => out.push(2),
            Self::Samples => out.push(3),
            Self::Connection(number) => (4u8, number).put(out),
        }
    }

    fn take(input: &mut &[u8]) -> io::Result<Self> {
        match u8::take(input)? {
            4 => u64::take(input).map(Self::Connection),
            index => Self::LASTING.get(usize::from(index)).copied().ok_or_else(malformed),
        }
    }
}

impl Stream {
    /// Those that last as long as the link.
    pub(crate) const LASTING: [Self; 4] = [Self::Input, Self::Output, Self::Error, Self::Samples];
}

impl Wire for Target {
    fn put(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Port(port) => Some(port).put(out),
            Self::Exec => None::<u16>.put(out),
        }
    }

    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Ok(<Option<u16> as Wire>::take(input)?.map_or(Self::Exec, Self::Port))
    }
}

impl Wire for Carrier {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(input: &mut &[u8]) -> io::Result<Self> {
        let index = usize::from(u8::take(input)?);
        [Self::Pipe, Self::Socket, Self::Null, Self::File].get(index).copied().ok_or_else(malformed)
    }
}

const READY: u8 = 0;
const START: u8 = 1;
const SIGNAL: u8 = 2;
const RESIZE: u8 = 3;
const EXIT: u8 = 4;
const DATA: u8 = 5;
const END: u8 = 6;
const CREDIT: u8 = 7;
const REFUSE: u8 = 8;
const INPUT_OFFSET: u8 = 9;
const RESET: u8 = 10;
const CONNECT: u8 = 11;
const RECORDING: u8 = 12;

impl Wire for Frame {
    fn put(&self, out: &mut Vec<u8>) {
        fn tagged(out: &mut Vec<u8>, tag: u8, value: &impl Wire) {
            out.push(tag);
            value.put(out);
        }
        match self {
            Self::Message(Message::Ready) => out.push(READY),
            Self::Message(Message::Start(job)) => tagged(out, START, &**job),
            Self::Message(Message::Signal(signal)) => tagged(out, SIGNAL, signal),
            Self::Message(Message::Resize(size)) => tagged(out, RESIZE, size),
            Self::Message(Message::Connect(number, target)) => {
                tagged(out, CONNECT, &(*number, *target))
            }
            Self::Message(Message::Recording(kernel)) => tagged(out, RECORDING, kernel),
            Self::Message(Message::InputOffset(offset)) => tagged(out, INPUT_OFFSET, offset),
            Self::Message(Message::Exit { status, failure }) => {
                tagged(out, EXIT, status);
                failure.put(out);
            }
            Self::Data(stream, bytes) => {
                tagged(out, DATA, stream);
                out.extend_from_slice(bytes);
            }
            Self::End(stream) => tagged(out, END, stream),
            Self::Reset(stream) => tagged(out, RESET, stream),
            Self::Credit(stream, bytes) => tagged(out, CREDIT, &(*stream, *bytes)),
            Self::Refuse(stream) => tagged(out, REFUSE, stream),
        }
    }

    fn take(input: &mut &[u8]) -> io::Result<Self> {
        Ok(match u8::take(input)? {
            READY => Self::Message(Message::Ready),
            START => Self::Message(Message::Start(Box::new(Wire::take(input)?))),
            SIGNAL => Self::Message(Message::Signal(Wire::take(input)?)),
            RESIZE => Self::Message(Message::Resize(Wire::take(input)?)),
            CONNECT => Self::Message(Message::Connect(Wire::take(input)?, Wire::take(input)?)),
            RECORDING => Self::Message(Message::Recording(Wire::take(input)?)),
            INPUT_OFFSET => Self::Message(Message::InputOffset(Wire::take(input)?)),
            EXIT => {
                let (status, failure) = Wire::take(input)?;
                Self::Message(Message::Exit { status, failure })
            }
            DATA => Self::Data(Wire::take(input)?, std::mem::take(input).to_vec()),
            END => Self::End(Wire::take(input)?),
            RESET => Self::Reset(Wire::take(input)?),
            CREDIT => Self::Credit(Wire::take(input)?, Wire::take(input)?),
            REFUSE => Self::Refuse(Wire::take(input)?),
            _ => return Err(malformed()),
        })
    }
}
