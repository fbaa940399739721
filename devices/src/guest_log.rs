//! Rate-limited logging, for every message that the guest can trigger.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use sync::lock;

#[doc(hidden)]
pub use log;

/// The log target of messages whose number is already bounded, which the logger need not limit.
pub const BOUNDED: &str = "perfvisor::bounded";

/// Messages that one call site may log in a [`WINDOW`].
const BURST: u32 = 10;
const WINDOW: Duration = Duration::from_secs(5);

/// Logs at most ten messages in five seconds from each call site.
///
/// The first argument names a [`log::Level`].
///
/// ```
/// # let port = 0x80;
/// perfvisor_devices::guest_log!(Debug, "write to the unassigned port {port:#x}");
/// ```
#[macro_export]
macro_rules! guest_log {
    ($level:ident, $($message:tt)+) => {{
        use $crate::guest_log::{BOUNDED, RateLimit, log};
        static LIMIT: RateLimit = RateLimit::new();
        if log::log_enabled!(log::Level::$level) {
            match LIMIT.admit(::std::time::Instant::now()) {
                None => {}
                Some(0) => log::log!(target: BOUNDED, log::Level::$level, $($message)+),
                Some(dropped) => log::log!(
                    target: BOUNDED,
                    log::Level::$level,
                    "{} ({dropped} more like this were dropped)",
                    format_args!($($message)+)
                ),
            }
        }
    }};
}

/// The budget of one [`guest_log!`] call site.
#[derive(Debug, Default)]
pub struct RateLimit(Mutex<Budget>);

#[derive(Debug, Default)]
struct Budget {
    window_start: Option<Instant>,
    logged: u32,
    dropped: u64,
}

impl RateLimit {
    /// A full budget.
    pub const fn new() -> Self {
        Self(Mutex::new(Budget { window_start: None, logged: 0, dropped: 0 }))
    }

    /// Admits or drops one message. An admitted one learns how many were dropped since the last.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let mut budget = lock(&self.0);
        if budget.window_start.is_none_or(|start| now.duration_since(start) >= WINDOW) {
            budget.window_start = Some(now);
            budget.logged = 0;
        }
        if budget.logged == BURST {
            budget.dropped += 1;
            return None;
        }
        budget.logged += 1;
        Some(std::mem::take(&mut budget.dropped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let (limit, start) = (RateLimit::new(), Instant::now());
        assert_eq!((0..100).filter_map(|_| limit.admit(start)).count(), BURST as usize);
        assert_eq!(limit.admit(start + WINDOW), Some(100 - u64::from(BURST)));
        assert_eq!(limit.admit(start + WINDOW), Some(0));
    }
}
