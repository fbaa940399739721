//! The init's threads.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::BorrowedFd;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Context, Result};

pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().spawn(work).context("cannot start a thread in the guest")
}

/// A thread that waits for descriptors, and takes what is left in them when it is told to finish.
pub struct Worker {
    thread: JoinHandle<()>,
    running: PipeWriter,
}

/// How a [`Worker`] waits.
pub struct Waiter(PipeReader);

impl Worker {
    pub fn start(work: impl FnOnce(Waiter) + Send + 'static) -> Result<Self> {
        let (waiter, running) = io::pipe().context("cannot make a pipe in the guest")?;
        Ok(Self { thread: spawn(move || work(Waiter(waiter)))?, running })
    }

    pub fn finish(self) {
        drop(self.running);
        let _ = self.thread.join();
    }
}

impl Waiter {
    /// Waits until one of `sources` may be readable. Returns false once the worker is to finish.
    pub fn wait(&self, sources: &[BorrowedFd], limit: Option<&Timespec>) -> bool {
        let mut all = vec![PollFd::new(&self.0, PollFlags::IN)];
        all.extend(sources.iter().map(|source| PollFd::new(source, PollFlags::IN)));
        let _ = poll(&mut all, limit);
        all[0].revents().is_empty()
    }
}
