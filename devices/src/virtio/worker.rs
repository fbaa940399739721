//! The thread that runs one virtio device, and the transport's handle on it.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use sync::lock;

use super::{Description, Device, DriverError, Interest, Virtqueue};
use crate::guest_log;
use crate::pci::Msix;

pub(super) const NO_VECTOR: u16 = 0xFFFF;

/// The transport's handle. Dropping it ends the thread, and with it the device.
pub(super) struct Worker(Arc<Shared>);

struct Shared {
    name: &'static str,
    wake: OwnedFd,
    /// Held for a whole turn, so that a reset waits until the device has let go of guest memory.
    session: Mutex<Session>,
    /// Held for a whole turn too, and taken after `session`.
    device: Mutex<Box<dyn Device>>,
    msix: Msix,
    config_vector: AtomicU16,
    queue_vectors: Vec<AtomicU16>,
    needs_reset: AtomicBool,
    is_paused: AtomicBool,
    is_abandoned: AtomicBool,
}

#[derive(Default)]
struct Session {
    /// Present while the device runs.
    queues: Option<Vec<Virtqueue>>,
    /// The device has yet to hear of a reset.
    was_reset: bool,
}

impl Worker {
    pub fn spawn(device: impl Device, description: &Description, msix: Msix) -> io::Result<Self> {
        let role = device.role();
        let shared = Arc::new(Shared {
            name: description.name,
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            session: Mutex::default(),
            device: Mutex::new(Box::new(device)),
            msix,
            config_vector: NO_VECTOR.into(),
            queue_vectors: description.queue_sizes.iter().map(|_| NO_VECTOR.into()).collect(),
            needs_reset: false.into(),
            is_paused: false.into(),
            is_abandoned: false.into(),
        });
        let worker = Self(Arc::clone(&shared));
        sandbox::spawn(role, description.name, move || shared.run())?;
        Ok(worker)
    }

    pub fn start(&self, queues: Result<Vec<Virtqueue>, DriverError>) {
        match queues {
            Ok(queues) => lock(&self.0.session).queues = Some(queues),
            Err(error) => self.0.fail(&error),
        }
        self.wake();
    }

    pub fn reset(&self) {
        *lock(&self.0.session) = Session { queues: None, was_reset: true };
        self.0.needs_reset.store(false, Ordering::Relaxed);
        for vector in self.0.queue_vectors.iter().chain([&self.0.config_vector]) {
            vector.store(NO_VECTOR, Ordering::Relaxed);
        }
        self.wake();
    }

    pub fn wake(&self) {
        self.0.wake();
    }

    /// No turn begins until [`resume`](Self::resume).
    pub fn pause(&self) {
        self.0.is_paused.store(true, Ordering::Relaxed);
    }

    /// Whether a turn is under way. It lasts as long as the host's file system takes.
    pub fn is_busy(&self) -> bool {
        matches!(self.0.session.try_lock(), Err(TryLockError::WouldBlock))
    }

    pub fn resume(&self) {
        self.0.is_paused.store(false, Ordering::Relaxed);
        self.wake();
    }

    /// The device, for use in a pause.
    pub fn device(&self) -> MutexGuard<'_, Box<dyn Device>> {
        lock(&self.0.device)
    }

    /// Where a queue stands, if the device runs.
    pub fn position(&self, queue: usize) -> Option<(u16, u16)> {
        Some(lock(&self.0.session).queues.as_ref()?.get(queue)?.position())
    }

    /// Leaves a device that has not been started waiting for a reset.
    pub fn demand_reset(&self) {
        self.0.needs_reset.store(true, Ordering::Relaxed);
    }

    pub fn needs_reset(&self) -> bool {
        self.0.needs_reset.load(Ordering::Relaxed)
    }

    pub fn config_vector(&self) -> &AtomicU16 {
        &self.0.config_vector
    }

    pub fn queue_vector(&self, queue: usize) -> Option<&AtomicU16> {
        self.0.queue_vectors.get(queue)
    }
}

impl Drop for Worker {
    // The thread is not joined: it may be stuck in a call to a host file system.
    fn drop(&mut self) {
        self.0.is_paused.store(true, Ordering::Relaxed);
        self.0.is_abandoned.store(true, Ordering::Release);
        self.wake();
    }
}

impl Shared {
    fn wake(&self) {
        // This fails only when the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        let mut interest = None;
        while !self.is_abandoned.load(Ordering::Acquire) {
            self.wait(interest);
            interest = self.take_turn();
        }
    }

    fn wait(&self, interest: Option<Interest>) {
        let mut fds = vec![PollFd::new(&self.wake, PollFlags::IN)];
        fds.extend(interest.iter().map(|interest| PollFd::new(&interest.fd, interest.events)));
        // After a signal or an empty read, a needless turn does no harm.
        let _ = poll(&mut fds, None);
        let _ = rustix::io::read(&self.wake, &mut [0; 8]);
    }

    fn take_turn(&self) -> Option<Interest> {
        let mut session = lock(&self.session);
        if self.is_paused.load(Ordering::Relaxed) {
            return None;
        }
        let mut device = lock(&self.device);
        if std::mem::take(&mut session.was_reset) {
            device.reset();
        }
        let queues = session.queues.as_mut()?;
        queues.iter_mut().for_each(Virtqueue::begin_turn);
        let result = device.process(queues);
        for (queue, vector) in queues.iter_mut().zip(&self.queue_vectors) {
            if queue.end_turn() {
                self.msix.signal(vector.load(Ordering::Relaxed));
            }
        }
        if queues.iter().any(Virtqueue::is_cut_short) {
            self.wake();
        }
        result.unwrap_or_else(|error| {
            session.queues = None;
            self.fail(&error);
            None
        })
    }

    fn fail(&self, error: &DriverError) {
        guest_log!(Warn, "{} stops until the guest resets it: {error}", self.name);
        self.needs_reset.store(true, Ordering::Relaxed);
        self.msix.signal(self.config_vector.load(Ordering::Relaxed));
    }
}
