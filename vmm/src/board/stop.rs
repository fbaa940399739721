//! Ending a run, from any thread.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use sync::lock;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::ending::Ending;

/// A handle that ends the run. Its descriptor becomes readable then.
#[derive(Clone)]
pub struct Stopper(Arc<Shared>);

struct Shared {
    is_stopped: AtomicBool,
    ending: Mutex<Option<Ending>>,
    event: EventFd,
}

impl Stopper {
    pub fn new() -> io::Result<Self> {
        let event = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        Ok(Self(Arc::new(Shared { is_stopped: false.into(), ending: Mutex::default(), event })))
    }

    /// Ends the run, unless something else has already.
    pub fn stop(&self, ending: Ending) {
        let mut first = lock(&self.0.ending);
        if !self.0.is_stopped.swap(true, Ordering::SeqCst) {
            *first = Some(ending);
            self.0.event.write(1).expect("one write cannot overflow an eventfd");
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.0.is_stopped.load(Ordering::SeqCst)
    }

    pub fn take_ending(&self) -> Option<Ending> {
        lock(&self.0.ending).take()
    }
}

impl AsRawFd for Stopper {
    fn as_raw_fd(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }
}
