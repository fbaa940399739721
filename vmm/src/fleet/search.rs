//! Shows how a long search of the `--symbols` folders goes, and ends it when the user is done waiting.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use profile::SearchProgress;

use crate::diagnostics;
use crate::host::signals;

/// A search that takes less is neither shown nor cut short. Most runs that are profiled end by a
/// signal or the timeout, and their profiles need names too.
const GRACE: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(5);

pub fn watcher(timeout: Option<Duration>) -> impl FnMut(SearchProgress) -> ControlFlow<()> + Send {
    // Later searches are shown only once they take longer than the earlier ones.
    let (started, mut next_report) = (Instant::now(), GRACE);
    move |SearchProgress { files, elapsed }| {
        if elapsed >= next_report {
            next_report = elapsed + REPORT_INTERVAL;
            diagnostics::report(format_args!(
                "searching the --symbols folders: {files} files so far; Ctrl-C goes on without the rest"
            ));
        }
        let is_overdue = timeout.is_some_and(|timeout| started.elapsed() > timeout);
        if elapsed < GRACE || !is_overdue && signals::latest().is_none() {
            return ControlFlow::Continue(());
        }
        log::warn!(
            "stopped searching after {files} files, so some functions may have no names; give \
             --symbols a smaller folder"
        );
        ControlFlow::Break(())
    }
}
