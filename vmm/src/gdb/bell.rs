//! How the machine gets the stub's attention: a vCPU has stopped, or the run has ended.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use sync::lock;

use crate::vcpu::{Hold, Pauser};

/// How long a debugger gets to hear of the end.
const FAREWELL_TIME: Duration = Duration::from_secs(2);

/// Its descriptor is readable once it has rung.
pub struct Bell {
    event: OwnedFd,
    pauser: Pauser,
    /// Stops the other vCPUs without waiting for the stub's thread to be scheduled.
    hold: Mutex<Option<Hold>>,
    status: OnceLock<u8>,
    /// Disconnects when the current session is over.
    session: Mutex<Option<mpsc::Receiver<()>>>,
}

impl Bell {
    pub fn new(pauser: Pauser) -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (hold, status, session) = Default::default();
        Ok(Self { event, pauser, hold, status, session })
    }

    /// Pauses the machine for a vCPU that has stopped.
    pub fn announce_stop(&self) {
        lock(&self.hold).get_or_insert_with(|| self.pauser.hold());
        self.ring();
    }

    /// Waits a while for the session, if there is one, to pass the exit status on.
    pub fn announce_end(&self, status: u8) {
        self.status.get_or_init(|| status);
        self.ring();
        let session = lock(&self.session).take();
        session.inspect(|session| _ = session.recv_timeout(FAREWELL_TIME));
    }

    /// The session lasts until the result is dropped.
    pub fn begin_session(&self) -> mpsc::Sender<()> {
        let (alive, session) = mpsc::channel();
        *lock(&self.session) = Some(session);
        alive
    }

    /// The exit status, once the run has ended.
    pub fn status(&self) -> Option<u8> {
        self.status.get().copied()
    }

    /// Forgets the stops so far. Call it only while the vCPUs are parked, under another hold.
    pub fn answer(&self) {
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
        lock(&self.hold).take();
    }

    fn ring(&self) {
        // This fails only when the counter is full, and then the bell has rung anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
