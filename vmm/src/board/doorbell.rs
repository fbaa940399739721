//! How other threads get a vCPU's attention, whether it is running or asleep.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use sync::{Polling, lock};

/// Rung after anything changes that a vCPU must look at.
#[derive(Default)]
pub struct Doorbell {
    is_rung: AtomicBool,
    is_exit_requested: AtomicBool,
    is_asleep: Mutex<bool>,
    wake_up: Condvar,
    kick: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Doorbell {
    pub fn ring(&self) {
        self.is_rung.store(true, Ordering::SeqCst);
        if *lock(&self.is_asleep) {
            self.wake_up.notify_one();
        } else if let Some(kick) = self.kick.get() {
            kick();
        }
    }

    /// Has the executor give the vCPU back, if it is running.
    pub fn request_exit(&self) {
        self.is_exit_requested.store(true, Ordering::SeqCst);
        if let Some(kick) = self.kick.get() {
            kick();
        }
    }

    pub fn is_exit_requested(&self) -> bool {
        self.is_exit_requested.load(Ordering::SeqCst)
    }

    pub fn answer_exit_request(&self) {
        if self.is_exit_requested() {
            self.is_exit_requested.store(false, Ordering::SeqCst);
        }
    }

    /// Has `kick` called after each ring that finds the vCPU awake, for an executor that does not poll.
    pub fn set_kick(&self, kick: impl Fn() + Send + Sync + 'static) {
        assert!(self.kick.set(Box::new(kick)).is_ok(), "a vCPU has one executor");
    }

    /// Whether the bell has rung since the last call.
    pub fn answer(&self) -> bool {
        self.is_rung.load(Ordering::SeqCst) && self.is_rung.swap(false, Ordering::SeqCst)
    }

    /// Waits until there is a ring to answer, for at most `limit`.
    pub fn wait(&self, limit: Duration, polling: &mut Polling) {
        let start = Instant::now();
        if !polling.poll(limit, || self.is_rung.load(Ordering::SeqCst)) {
            self.sleep(limit.saturating_sub(start.elapsed()));
        }
    }

    /// The same, with the host's CPU given up at once.
    pub fn sleep(&self, limit: Duration) {
        let mut is_asleep = lock(&self.is_asleep);
        *is_asleep = true;
        let is_silent = |_: &mut bool| !self.is_rung.load(Ordering::SeqCst);
        let woken = self.wake_up.wait_timeout_while(is_asleep, limit, is_silent);
        *woken.unwrap_or_else(PoisonError::into_inner).0 = false;
    }
}
