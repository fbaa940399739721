//! What tells one version of a host file from the next, without reading it.

use std::time::Duration;

use rustix::fs::{Statx, StatxTimestamp};

use crate::virtio::file_time;

/// A store to a mapped page sets the times once, and not again until the host has written it back.
const WRITEBACK_DELAY: Duration = Duration::from_secs(60);

/// A file's size and times. A program can put the time of modification back, but not that of change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    size: u64,
    modified: Duration,
    changed: Duration,
}

impl Stamp {
    pub fn of(status: &Statx) -> Self {
        let time = |time: StatxTimestamp| {
            Duration::from_secs(time.tv_sec.max(0) as u64)
                + Duration::from_nanos(time.tv_nsec.into())
        };
        let (modified, changed) = (time(status.stx_mtime), time(status.stx_ctime));
        Self { size: status.stx_size, modified, changed }
    }

    /// Whether the two differ by more than a new name, link or mode would make them.
    pub fn is_rewrite_of(&self, other: &Self) -> bool {
        (self.size, self.modified) != (other.size, other.modified)
    }

    /// Whether a `write` from now on is sure to give another stamp.
    pub fn is_settled(&self) -> bool {
        file_time::until_next_step(self.changed).is_zero()
    }

    /// Whether a host process could be changing the file through a mapping, with no new stamp.
    pub fn is_recent(&self) -> bool {
        file_time::age(self.changed) <= WRITEBACK_DELAY
    }
}
