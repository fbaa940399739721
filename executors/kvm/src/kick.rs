//! Ends a `KVM_RUN`, from another thread or at a deadline.
//!
//! The kick is a signal that is blocked everywhere but inside `KVM_RUN`. So it needs no handler,
//! interrupts no other system call, and is never lost: one that comes early ends the next run.
#![allow(unsafe_code, reason = "no crate that we use wraps thread-directed POSIX timers")]

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;
use std::{mem, ptr};

use kvm_bindings::{KVMIO, kvm_signal_mask};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;
use vmm_sys_util::signal::{self, SIGRTMIN};

ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8B, kvm_signal_mask);

/// Lets other threads end a vCPU's `KVM_RUN`.
#[derive(Default)]
pub struct Kicker {
    /// The thread that is in `KVM_RUN` or about to be, or 0.
    thread: AtomicI32,
}

impl Kicker {
    /// Ends the vCPU's current run, if there is one. Make the reason visible first.
    pub fn kick(&self) {
        // Real-time signals queue, so each run gets one at most.
        let thread = self.thread.swap(0, Ordering::SeqCst);
        if thread != 0 {
            // SAFETY: no memory is involved, and only a thread of this process can be hit.
            unsafe { libc::tgkill(libc::getpid(), thread, SIGRTMIN()) };
        }
    }
}

/// The vCPU thread's end.
pub struct Kicks {
    kicker: Arc<Kicker>,
    thread: libc::pid_t,
    signals: libc::sigset_t,
    timer: libc::timer_t,
}

impl Kicks {
    /// Prepares the calling thread to run `vcpu`.
    pub fn new(vcpu: &VcpuFd, kicker: Arc<Kicker>) -> io::Result<Self> {
        let signals = signal::create_sigset(&[SIGRTMIN()])?;
        let mut before = signals;
        // SAFETY: both sets are valid.
        unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &signals, &mut before) };
        unblock_during_runs(vcpu, &before)?;

        let thread = rustix::thread::gettid().as_raw_nonzero().get();
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = SIGRTMIN();
        event.sigev_notify_thread_id = thread;
        let mut timer = ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        check(unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) })?;
        Ok(Self { kicker, thread, signals, timer })
    }

    /// Lets other threads kick. Call it before looking for reasons not to run.
    pub fn listen(&self) {
        self.kicker.thread.store(self.thread, Ordering::SeqCst);
    }

    pub fn ignore(&self) {
        self.kicker.thread.store(0, Ordering::Relaxed);
    }

    /// Kicks once, after `delay`, in place of any earlier request.
    pub fn after(&self, delay: Duration) -> io::Result<()> {
        // A zero would disarm the timer.
        let delay = delay.max(Duration::from_nanos(1));
        let it_value =
            libc::timespec { tv_sec: delay.as_secs() as _, tv_nsec: delay.subsec_nanos().into() };
        let setting = libc::itimerspec { it_interval: ZERO, it_value };
        // SAFETY: the timer is ours, and the old setting is not asked for.
        check(unsafe { libc::timer_settime(self.timer, 0, &setting, ptr::null_mut()) })
    }

    /// Takes the kick that ended a run, and says whether it was the timer's.
    pub fn acknowledge(&self) -> bool {
        // SAFETY: all zeros is a valid `siginfo_t`, and the pointers are valid for the call.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            libc::sigtimedwait(&self.signals, &mut info, &ZERO) > 0
                && info.si_code == libc::SI_TIMER
        }
    }
}

impl Drop for Kicks {
    fn drop(&mut self) {
        self.ignore();
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.timer) };
    }
}

const ZERO: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 0 };

/// Has `KVM_RUN` block the signals in `blocked`, except the kick.
fn unblock_during_runs(vcpu: &VcpuFd, blocked: &libc::sigset_t) -> io::Result<()> {
    #[repr(C)]
    struct SignalMask {
        length: u32,
        set: [u8; 8],
    }
    // SAFETY: the set is valid.
    let is_blocked = |signal| unsafe { libc::sigismember(blocked, signal) } == 1;
    let set: u64 = (1..=64)
        .filter(|&signal| signal != SIGRTMIN() && is_blocked(signal))
        .fold(0, |set, signal| set | 1 << (signal - 1));
    let mask = SignalMask { length: 8, set: set.to_le_bytes() };
    // SAFETY: the kernel reads the length, and that many bytes after it.
    check(unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK(), &mask) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
