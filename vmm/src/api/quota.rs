//! A limit on how many of something may go on at once. Nobody waits for a turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

pub struct Quota {
    limit: usize,
    used: AtomicUsize,
}

/// One turn, which ends when this is dropped.
pub struct Permit(Arc<Quota>);

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }

    pub fn take(self: &Arc<Self>) -> Option<Permit> {
        let one_more = |used| (used < self.limit).then_some(used + 1);
        self.used.fetch_update(SeqCst, SeqCst, one_more).ok().map(|_| Permit(self.clone()))
    }

    pub fn is_in_use(&self) -> bool {
        self.used.load(SeqCst) != 0
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, SeqCst);
    }
}
