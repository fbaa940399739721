//! A socket of the API, on which nothing waits past a deadline.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

pub struct Connection {
    socket: File,
    deadline: Instant,
    /// How long each transfer may wait, where that takes the place of the deadline.
    patience: Option<Duration>,
}

impl Connection {
    /// It may be used for `time`, in all.
    pub fn new(socket: OwnedFd, time: Duration) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { socket: socket.into(), deadline: Instant::now() + time, patience: None })
    }

    /// Moves the deadline to `time` from now.
    pub fn allow(&mut self, time: Duration) {
        self.deadline = Instant::now() + time;
    }

    /// From now on it may be used for any time, as long as no transfer waits for over `time`.
    pub fn allow_each(&mut self, time: Duration) {
        self.patience = Some(time);
    }

    /// Waits for at most `time`, and says whether the client has closed its end.
    pub fn closes_within(&self, time: Duration) -> bool {
        self.wait(PollFlags::RDHUP, time).unwrap_or(true)
    }

    fn wait(&self, event: PollFlags, time: Duration) -> io::Result<bool> {
        let timeout = Timespec::try_from(time).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.socket, event)], Some(&timeout)) {
            Err(Errno::INTR) => Ok(false),
            ready => Ok(ready? != 0),
        }
    }

    fn retry(
        &self,
        event: PollFlags,
        mut transfer: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let deadline = self.patience.map_or(self.deadline, |time| Instant::now() + time);
        loop {
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.ok_or(ErrorKind::TimedOut)?;
            match transfer(&self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait(event, left)?,
                result => return result,
            };
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl From<Connection> for OwnedFd {
    fn from(connection: Connection) -> Self {
        connection.socket.into()
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |mut socket| socket.read(buffer))
    }
}

impl Write for Connection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
