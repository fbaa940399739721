//! The host's file times, as lengths of time since the epoch.

use std::time::{Duration, SystemTime};

/// They move with the host's tick, and on some file systems in steps of seconds.
const TICK: Duration = Duration::from_millis(20);
const COARSEST_STEP: Duration = Duration::from_secs(2);

pub fn age(time: Duration) -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(time)
}

/// How long a `write` may yet leave a file with this same time.
pub fn until_next_step(time: Duration) -> Duration {
    let step = if time.subsec_nanos() == 0 { COARSEST_STEP } else { TICK };
    step.saturating_sub(age(time))
}
