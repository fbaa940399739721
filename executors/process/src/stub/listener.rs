//! The VMM's end of the seccomp notifications, by which stubs report and are answered.
#![allow(unsafe_code, reason = "no crate that we use wraps these ioctls")]

use std::fs::File;
use std::io;
use std::time::Duration;

use libc::{seccomp_notif, seccomp_notif_resp};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_val};
use vmm_sys_util::{ioctl_iow_nr, ioctl_iowr_nr};

const SECCOMP: u32 = b'!' as u32;
ioctl_iowr_nr!(NOTIF_RECV, SECCOMP, 0, seccomp_notif);
ioctl_iowr_nr!(NOTIF_SEND, SECCOMP, 1, seccomp_notif_resp);
ioctl_iow_nr!(NOTIF_SET_FLAGS, SECCOMP, 4, u64);

/// A report. Its sender waits until that is answered.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    pub pid: i32,
    pub id: u64,
    pub words: [u64; 6],
}

pub struct Listener(pub File);

impl Listener {
    /// Has each side woken on the other's CPU, which is about to fall idle. That needs Linux 6.6.
    pub fn switch_directly(&self) -> bool {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: the request takes a value, and touches no memory.
        unsafe { ioctl_with_val(&self.0, NOTIF_SET_FLAGS(), SYNC_WAKE_UP) == 0 }
    }

    /// The next report, unless `patience` runs out or its sender withdraws it.
    pub fn receive(&self, patience: Duration) -> io::Result<Option<Report>> {
        // Before Linux 6.11, the ioctl alone would wait for ever on processes that have died.
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        match poll(&mut fds, Timespec::try_from(patience).ok().as_ref()) {
            Ok(_) if fds[0].revents().contains(PollFlags::IN) => {}
            Ok(0) | Err(Errno::INTR) => return Ok(None),
            Ok(_) => return Err(io::ErrorKind::BrokenPipe.into()),
            Err(errno) => return Err(errno.into()),
        }
        // SAFETY: all zeros is a valid `seccomp_notif`, and the kernel writes no more than one.
        let (result, notification) = unsafe {
            let mut notification: seccomp_notif = std::mem::zeroed();
            (ioctl_with_mut_ref(&self.0, NOTIF_RECV(), &mut notification), notification)
        };
        let seccomp_notif { id, pid, data, .. } = notification;
        Ok(has_happened(result)?.then_some(Report { pid: pid as i32, id, words: data.args }))
    }

    /// Returns false if the report has been withdrawn, as it is when its sender is stopped or killed.
    pub fn answer(&self, id: u64, value: i64) -> io::Result<bool> {
        let mut response = seccomp_notif_resp { id, val: value, error: 0, flags: 0 };
        // SAFETY: the kernel reads one `seccomp_notif_resp`.
        has_happened(unsafe { ioctl_with_mut_ref(&self.0, NOTIF_SEND(), &mut response) })
    }
}

fn has_happened(result: i32) -> io::Result<bool> {
    if result == 0 {
        return Ok(true);
    }
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::ENOENT | libc::EINTR) => Ok(false),
        _ => Err(error),
    }
}
