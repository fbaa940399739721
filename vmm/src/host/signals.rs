//! The signals that end a run in good order.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};

/// `timeout` signals its child and then its whole group, which must not count as twice.
pub const SIGNAL_ECHO: Duration = Duration::from_millis(250);

/// Catches the signals that would kill the process. Its descriptor is readable once one has come.
pub struct Signals {
    wake_ups: UnixStream,
}

/// The last of those signals to have come, or 0.
static LATEST: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// For work that goes on once nobody waits for signals.
pub fn latest() -> Option<i32> {
    Some(LATEST.load(Ordering::SeqCst) as i32).filter(|&signal| signal != 0)
}

/// Has [`latest`] pass over a Ctrl-C that was meant for the guest. Its user can press it again.
pub fn forget_interrupt() {
    let _ = LATEST.compare_exchange(SIGINT as usize, 0, Ordering::SeqCst, Ordering::SeqCst);
}

impl Signals {
    /// Starts catching, for the rest of the process's life.
    pub fn catch() -> io::Result<Self> {
        let (wake_ups, sender) = UnixStream::pair()?;
        wake_ups.set_nonblocking(true)?;
        for signal in [SIGINT, SIGTERM, SIGQUIT, SIGHUP] {
            // `nohup` must keep working.
            if signal != SIGHUP || !is_ignored(signal) {
                flag::register_usize(signal, LATEST.clone(), signal as usize)?;
                low_level::pipe::register(signal, sender.try_clone()?)?;
            }
        }
        Ok(Self { wake_ups })
    }

    /// A signal that has come since the last call.
    pub fn take(&self) -> Option<i32> {
        let count = (&self.wake_ups).read(&mut [0; 64]).unwrap_or(0);
        latest().filter(|_| count > 0)
    }

    /// Waits for the next signal.
    pub fn wait(&self) -> i32 {
        let _ = link::Blocking(&self.wake_ups).read(&mut [0; 64]);
        LATEST.load(Ordering::SeqCst) as i32
    }
}

impl AsRawFd for Signals {
    fn as_raw_fd(&self) -> RawFd {
        self.wake_ups.as_raw_fd()
    }
}

/// Makes a write past `ulimit -f` an ordinary error. Otherwise a guest could kill the process
/// through a disk, a share or the console.
pub fn survive_file_size_limit() -> io::Result<()> {
    // Unlike ignoring it, catching it is not passed on to the programs that we run.
    flag::register(SIGXFSZ, Arc::default()).map(drop)
}

/// Ends the process by `signal`, so that a shell breaks out of the loop or script that ran it.
///
/// It returns only if that fails.
pub fn die_of(signal: i32) {
    let _ = low_level::emulate_default_handler(signal);
}

#[allow(unsafe_code, reason = "no crate that we use reads a signal's disposition")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
