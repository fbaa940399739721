//! Seccomp filters for each kind of Perfvisor's threads.
//!
//! The process calls [`enable`], starts every thread through [`spawn`], and calls [`seal`] when it
//! has opened all that it needs. Without [`enable`], as in unit tests, threads are not confined.

mod backtrace;
mod filter;
mod policy;
mod violation;

use std::cell::Cell;
use std::io;
use std::sync::{OnceLock, mpsc};
use std::thread::{self, JoinHandle};

pub use backtrace::backtrace;
pub use policy::Role;

/// What becomes of a call that a thread's role does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// It is not made. The process names it on stderr, and exits.
    Stop,
    /// It is made, and the kernel logs it.
    Log,
}

/// How the process is confined.
#[derive(Clone, Copy)]
pub struct Settings {
    /// What becomes of a forbidden call.
    pub action: Action,
    /// Called in a signal handler before a forbidden call is reported. It must not wait or allocate.
    pub clean_up: fn(),
    /// The exit status after a forbidden call.
    pub status: u8,
}

static SETTINGS: OnceLock<Settings> = OnceLock::new();
static SEALED: OnceLock<()> = OnceLock::new();

thread_local! {
    /// The role whose filter this thread has.
    static ROLE: Cell<Option<Role>> = const { Cell::new(None) };
}

/// Has every thread that is started from now on confined.
///
/// # Panics
///
/// If it is called twice.
pub fn enable(settings: Settings) -> io::Result<()> {
    assert!(SETTINGS.set(settings).is_ok(), "the sandbox is enabled once");
    // On first use this looks for the vDSO, in /proc if need be.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    violation::catch()?;
    // A host that refuses filters shows it here, and not as some device's failure to start.
    spawn(Role::Compute, "probe", || ())?;
    backtrace::start_helper()
}

/// Starts a thread that can make only the calls of `role`. A vCPU waits for [`seal`].
///
/// # Panics
///
/// If the calling thread is confined to another role, whose filter the new thread would inherit.
pub fn spawn<T: Send + 'static>(
    role: Role,
    name: impl Into<String>,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let builder = thread::Builder::new().name(name.into());
    let inherited = ROLE.get();
    if inherited.is_some() || SETTINGS.get().is_none() {
        assert!(inherited.is_none_or(|own| own == role), "{inherited:?} cannot start {role:?}");
        return builder.spawn(move || {
            ROLE.set(inherited);
            work()
        });
    }
    let (report, outcome) = mpsc::sync_channel(1);
    let thread = builder.spawn(move || {
        let result = confine(role);
        let is_confined = result.is_ok();
        let _ = report.send(result);
        if !is_confined {
            // This ends the thread with no message. Its starter has the error.
            std::panic::resume_unwind(Box::new(()));
        }
        if matches!(role, Role::EngineVcpu | Role::KvmVcpu | Role::ProcessVcpu) {
            SEALED.wait();
        }
        work()
    })?;
    outcome.recv().map_err(io::Error::other)?.map(|()| thread)
}

/// Confines the calling thread, which is the last without a filter, and lets the vCPUs start.
pub fn seal(role: Role) -> io::Result<()> {
    confine(role)?;
    SEALED.get_or_init(|| ());
    Ok(())
}

fn confine(role: Role) -> io::Result<()> {
    let Some(settings) = SETTINGS.get() else { return Ok(()) };
    filter::install(role, settings.action)?;
    ROLE.set(Some(role));
    Ok(())
}
