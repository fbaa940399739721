//! Makes the command's standard streams, each of the kind that it is on the host.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use link::{Carrier, Job, WindowSize};
use rustix::fs::{Mode, OFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};

/// The two ends of one stream.
pub struct Ends {
    /// The end to join to the link, unless the stream does without.
    pub ours: Option<File>,
    pub theirs: File,
}

impl Ends {
    fn linked(ours: impl Into<OwnedFd>, theirs: impl Into<OwnedFd>) -> Self {
        Self { ours: Some(ours.into().into()), theirs: theirs.into().into() }
    }

    fn new(carrier: Carrier, host_devices: &File, is_input: bool) -> io::Result<Self> {
        let (name, access) =
            if is_input { ("stdin", OFlags::RDONLY) } else { ("stdout", OFlags::WRONLY) };
        let open = |path| {
            let file =
                rustix::fs::openat(host_devices, path, access | OFlags::CLOEXEC, Mode::empty());
            Ok(Self { ours: None, theirs: file?.into() })
        };
        match carrier {
            Carrier::Pipe if is_input => {
                io::pipe().map(|(theirs, ours)| Self::linked(ours, theirs))
            }
            Carrier::Pipe => io::pipe().map(|(ours, theirs)| Self::linked(ours, theirs)),
            Carrier::Socket => UnixStream::pair().map(|(ours, theirs)| Self::linked(ours, theirs)),
            Carrier::Null => open("/dev/null"),
            Carrier::File => open(name),
        }
    }
}

pub struct Streams {
    pub input: Ends,
    pub output: Ends,
    /// Absent when errors go to the output.
    pub error: Option<Ends>,
}

impl Streams {
    /// `host_devices` is `/dev` of the host's file system.
    pub fn new(job: &Job, host_devices: &File) -> io::Result<Self> {
        let (mut input, output) = match job.terminal {
            Some(size) => {
                let (master, slave) = open_terminal(size)?;
                (Ends::linked(master.try_clone()?, slave.try_clone()?), Ends::linked(master, slave))
            }
            None => (
                Ends::new(job.input, host_devices, true)?,
                Ends::new(job.output, host_devices, false)?,
            ),
        };
        if job.input == Carrier::File {
            input.theirs.seek(SeekFrom::Start(job.input_offset))?;
        }
        let error = (!job.merges_errors).then(|| Ends::new(Carrier::Pipe, host_devices, false));
        Ok(Self { input, output, error: error.transpose()? })
    }
}

fn open_terminal(size: WindowSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut settings = rustix::termios::tcgetattr(&slave)?;
    settings.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    rustix::termios::tcsetwinsize(&master, winsize(size))?;
    Ok((master, slave))
}

pub fn winsize(size: WindowSize) -> Winsize {
    Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 }
}
