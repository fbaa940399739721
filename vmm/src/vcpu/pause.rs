//! Pausing the whole machine, for as long as anyone has a [`Hold`] on it.
//!
//! Each vCPU's thread brings it to rest and parks it here. Whoever then waits for the machine to be
//! a [`PausedMachine`] borrows them all, with the devices paused and the guest's clock stopped.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use sync::lock;

use super::Vcpu;
use crate::board::{Board, Doorbell};

/// How long the vCPUs and the devices get to stop. A vCPU that writes to a console which nobody
/// reads cannot, and nor can a disk on a file system that has stalled.
const PATIENCE: Duration = Duration::from_secs(20);
const DEVICE_POLL: Duration = Duration::from_micros(200);

/// Why the machine cannot be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PauseError {
    #[error("the guest has ended")]
    Ended,
    #[error("a snapshot is being taken; ask again later")]
    Busy,
    #[error("a vCPU did not stop in {} s; see that the console is being read", PATIENCE.as_secs())]
    Stuck,
    #[error("a device's I/O did not finish in {} s; check the host's storage", PATIENCE.as_secs())]
    DeviceStuck,
}

/// A handle with which any thread can pause the machine, even before it runs.
#[derive(Clone)]
pub struct Pauser(Arc<Shared>);

struct Shared {
    /// Whether there is a hold. The vCPUs poll this.
    is_requested: Arc<AtomicBool>,
    doorbells: Arc<[Doorbell]>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    holds: usize,
    /// By number. All are `None` while they are lent.
    parked: Vec<Option<Vcpu>>,
    is_lent: bool,
    /// The guest's clock, once it and the devices have been stopped.
    stopped_at: Option<u64>,
    has_ended: bool,
}

impl Pauser {
    pub fn new(board: &Board) -> Self {
        let (doorbells, is_requested) = (board.doorbells.clone(), board.pause_request.clone());
        let state = State { parked: doorbells.iter().map(|_| None).collect(), ..State::default() };
        let (state, changed) = (Mutex::new(state), Condvar::new());
        Self(Arc::new(Shared { is_requested, doorbells, state, changed }))
    }

    /// Has every vCPU park at its next instruction boundary. This does not wait, so a vCPU's own
    /// thread may call it.
    pub fn hold(&self) -> Hold {
        {
            let mut state = lock(&self.0.state);
            state.holds += 1;
            self.0.is_requested.store(true, Ordering::SeqCst);
        }
        self.0.doorbells.iter().for_each(Doorbell::ring);
        Hold(self.clone())
    }

    /// Whether the vCPUs should park.
    pub fn is_requested(&self) -> bool {
        self.0.is_requested.load(Ordering::SeqCst)
    }

    /// Gives up `vcpus`, which are at rest, and returns them once the pause or the run is over.
    pub fn park(&self, vcpus: Vec<Vcpu>) -> Vec<Vcpu> {
        let numbers: Vec<_> = vcpus.iter().map(Vcpu::index).collect();
        let mut state = lock(&self.0.state);
        for (&number, vcpu) in numbers.iter().zip(vcpus) {
            state.parked[number] = Some(vcpu);
        }
        self.0.changed.notify_all();
        let must_stay = |state: &mut State| state.is_lent || state.holds != 0 && !state.has_ended;
        let mut state =
            self.0.changed.wait_while(state, must_stay).unwrap_or_else(PoisonError::into_inner);
        let take = |number: usize| state.parked[number].take().expect("it is not lent");
        numbers.into_iter().map(take).collect()
    }

    /// Says that the run is over, and lets the parked vCPUs go.
    pub fn end(&self) {
        lock(&self.0.state).has_ended = true;
        self.0.changed.notify_all();
    }
}

/// Keeps the machine paused. It goes on when the last one is dropped.
pub struct Hold(Pauser);

impl Hold {
    /// Waits until nothing in the machine moves, and borrows it. There is one borrower at a time.
    pub fn wait(&self) -> Result<PausedMachine, PauseError> {
        let (hold, shared, deadline) = (self.0.hold(), &self.0.0, Instant::now() + PATIENCE);
        let is_ready = |state: &State| state.parked.iter().all(Option::is_some);
        let must_wait = |state: &mut State| !state.has_ended && !is_ready(state);
        let woken = shared.changed.wait_timeout_while(lock(&shared.state), PATIENCE, must_wait);
        let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
        if state.has_ended {
            return Err(PauseError::Ended);
        } else if !is_ready(&state) {
            return Err(if state.is_lent { PauseError::Busy } else { PauseError::Stuck });
        }
        state.is_lent = true;
        let vcpus: Vec<_> = state.parked.iter_mut().filter_map(Option::take).collect();
        let stopped_at = state.stopped_at;
        drop(state);

        let stopped_at = stopped_at.unwrap_or_else(|| {
            let board = vcpus[0].board();
            board.pci.pause();
            board.clock.now()
        });
        let paused = PausedMachine { hold, vcpus, stopped_at };
        while paused.board().pci.is_busy() {
            if Instant::now() >= deadline {
                return Err(PauseError::DeviceStuck);
            }
            thread::sleep(DEVICE_POLL);
        }
        Ok(paused)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let shared = &self.0.0;
        let mut state = lock(&shared.state);
        state.holds -= 1;
        if state.holds != 0 {
            return;
        }
        if let (Some(time), Some(vcpu)) = (state.stopped_at.take(), &state.parked[0]) {
            vcpu.board().clock.set(time);
            vcpu.board().pci.resume();
        }
        shared.is_requested.store(false, Ordering::SeqCst);
        shared.changed.notify_all();
    }
}

/// A machine in which nothing runs, and nothing writes to RAM.
pub struct PausedMachine {
    hold: Hold,
    vcpus: Vec<Vcpu>,
    stopped_at: u64,
}

impl PausedMachine {
    pub fn board(&self) -> &Board {
        self.vcpus[0].board()
    }

    /// The guest's TSC.
    pub fn time(&self) -> u64 {
        self.stopped_at
    }

    /// Calls `visit` on the vCPUs. All of their state is in their `Cpu`s, and the engine may run
    /// them, so the guest's clock goes on meanwhile.
    pub fn visit<T>(&mut self, visit: impl FnOnce(&mut [Vcpu]) -> T) -> T {
        self.board().clock.set(self.stopped_at);
        let result = visit(&mut self.vcpus);
        self.stopped_at = self.board().clock.now();
        result
    }
}

impl Drop for PausedMachine {
    fn drop(&mut self) {
        let shared = &self.hold.0.0;
        let mut state = lock(&shared.state);
        state.parked = self.vcpus.drain(..).map(Some).collect();
        (state.is_lent, state.stopped_at) = (false, Some(self.stopped_at));
        shared.changed.notify_all();
    }
}
