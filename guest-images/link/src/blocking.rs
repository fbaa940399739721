//! Plain reads and writes of a descriptor, whatever its mode.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Waits for a descriptor even if another program has made it non-blocking.
pub struct Blocking<T>(pub T);

impl<T: AsFd> Blocking<T> {
    fn retry(
        &self,
        events: PollFlags,
        mut call: impl FnMut(&T) -> rustix::io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&self.0) {
                Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&self.0, events)], None),
                result => return Ok(result?),
            }
        }
    }
}

impl<T: AsFd> Read for Blocking<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::IN, |fd| rustix::io::read(fd, &mut *buffer))
    }
}

impl<T: AsFd> Write for Blocking<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::OUT, |fd| rustix::io::write(fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
