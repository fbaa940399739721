//! Backtraces for threads that cannot open the files which hold the symbols.

use std::backtrace::Backtrace;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;
use std::{env, io};

use crate::Role;

/// The helper may be the thread that panicked.
const PATIENCE: Duration = Duration::from_secs(60);

static HELPER: OnceLock<mpsc::Sender<(Backtrace, mpsc::Sender<String>)>> = OnceLock::new();

/// `Backtrace::capture` would go by RUST_LIB_BACKTRACE first, which is not about panics.
fn is_wanted() -> bool {
    env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0")
}

/// Starts a thread that looks symbols up, if the environment asks for backtraces.
pub(crate) fn start_helper() -> io::Result<()> {
    if !is_wanted() {
        return Ok(());
    }
    let (helper, requests) = mpsc::channel();
    HELPER.get_or_init(|| helper);
    let serve = move || {
        for (frames, reply) in requests {
            let _ = reply.send(frames.to_string());
        }
    };
    crate::spawn(Role::Profiler, "backtrace", serve).map(drop)
}

/// The calling thread's backtrace, if `RUST_BACKTRACE` asks for one.
pub fn backtrace() -> Option<String> {
    let frames = is_wanted().then(Backtrace::force_capture)?;
    let Some(helper) = HELPER.get() else { return Some(frames.to_string()) };
    let (reply, text) = mpsc::channel();
    helper.send((frames, reply)).ok()?;
    text.recv_timeout(PATIENCE).ok()
}
