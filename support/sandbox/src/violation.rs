//! Reports a forbidden call, and ends the process.
//!
//! The thread may hold any lock, `malloc`'s among them, so nothing here waits or allocates.
#![allow(unsafe_code, reason = "a signal handler that reads the interrupted registers")]

use std::ffi::{CStr, c_int, c_void};
use std::io::{self, Write};
use std::{mem, ptr};

use syscalls::Sysno;

use crate::SETTINGS;

/// The `si_code` of a SIGSYS that a filter has raised.
const SYS_SECCOMP: c_int = 1;

/// Installs the handler for SIGSYS.
pub fn catch() -> io::Result<()> {
    // SAFETY: all zeros is a valid `sigaction`, and `handle` has the type that SA_SIGINFO asks for.
    let result = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        libc::sigaction(libc::SIGSYS, &action, ptr::null_mut())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    const KILLED_BY_SIGNAL: c_int = 128;
    let mut status = KILLED_BY_SIGNAL + signal;
    // SAFETY: the kernel passes both to a handler with SA_SIGINFO, and they outlive it.
    let (info, context) = unsafe { (&*info, &*context.cast::<libc::ucontext_t>()) };
    if let Some(settings) = SETTINGS.get() {
        (settings.clean_up)();
        if info.si_code == SYS_SECCOMP {
            report(&context.uc_mcontext.gregs);
            status = settings.status.into();
        }
    }
    // SAFETY: `_exit` runs nothing of ours.
    unsafe { libc::_exit(status) }
}

/// The kernel has put the call's number back in RAX.
fn report(registers: &[libc::greg_t]) {
    let [number, first, second, third] =
        [libc::REG_RAX, libc::REG_RDI, libc::REG_RSI, libc::REG_RDX]
            .map(|at| registers[at as usize]);
    let call = Sysno::new(number as usize).map_or("unknown", |call| call.name());
    let mut name = [0; 16];
    // SAFETY: a thread's name takes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    let thread = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_bytes().escape_ascii();

    let mut line = io::Cursor::new([0; 512]);
    let _ = writeln!(
        line,
        "perfvisor: the sandbox stopped system call {number}, {call}({first:#x}, {second:#x}, \
         {third:#x}), on thread {thread}; this is a bug in Perfvisor or an attack by the guest, so \
         please report it; for a guest that you trust, --seccomp off gets round it"
    );
    // SAFETY: that many bytes of the buffer have been written.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize)
    };
}
