//! What one end of the link knows of one stream.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use sync::lock;

#[derive(Default)]
pub struct Flow {
    state: Mutex<FlowState>,
    changed: Condvar,
}

#[derive(Default)]
pub struct FlowState {
    /// Sent and not yet credited.
    pub in_flight: usize,
    pub is_refused: bool,
    /// Whether this end has sent its last.
    pub is_sent: bool,
    /// Received and not yet passed on.
    pub arrived: Vec<u8>,
    pub end: Option<End>,
    /// Whether this end has passed on its last.
    pub is_delivered: bool,
    /// When bytes were last sent or passed on.
    pub moved_at: Option<Instant>,
}

/// Why no more will arrive.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Whole,
    Cut,
}

impl Flow {
    pub fn state(&self) -> MutexGuard<'_, FlowState> {
        lock(&self.state)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut FlowState) -> T) -> T {
        let result = change(&mut self.state());
        self.changed.notify_all();
        result
    }

    /// Stops both directions. What has arrived is still passed on.
    pub fn cut(&self) {
        self.update(|state| (state.end, state.is_refused) = (state.end.or(Some(End::Cut)), true));
    }

    pub fn wait_until(&self, is_ready: impl Fn(&FlowState) -> bool) -> MutexGuard<'_, FlowState> {
        let waited = self.changed.wait_while(self.state(), |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for `is_done`, until no byte has moved for `patience`, counting from `since` at most.
    pub fn wait_while_moving(
        &self,
        is_done: fn(&FlowState) -> bool,
        since: Instant,
        patience: Duration,
    ) {
        let mut state = self.state();
        while !is_done(&state)
            && let moved_at = state.moved_at.map_or(since, |moved_at| moved_at.max(since))
            && let Some(left) = patience.checked_sub(moved_at.elapsed())
        {
            state =
                self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
