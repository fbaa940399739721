//! The settings that a distribution's init would make, and the calls that rustix does not wrap.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use link::{Job, ResourceLimit};
use rustix::fs::Mode;
use rustix::time::{ClockId, Timespec};

use crate::error::{Context, Result};

const HOST_NAME: &[u8] = b"perfvisor";
/// The most descriptors that Linux allows a process, unless it is told otherwise.
const NR_OPEN: u64 = 1 << 20;

pub fn configure(job: &Job) -> Result<()> {
    rustix::process::umask(Mode::from_raw_mode(job.umask));
    let now = Timespec::try_from(job.now).context("the host's time is out of range")?;
    rustix::time::clock_settime(ClockId::Realtime, now).context("cannot set the guest's clock")?;
    rustix::system::sethostname(HOST_NAME).context("cannot set the guest's name")?;
    // A kernel with no networking can still run most commands.
    let _ = raise_loopback();
    // And so can one that was built for fewer CPUs.
    for cpu in 1..=job.late_cpus {
        let _ = fs::write(format!("/sys/devices/system/cpu/cpu{cpu}/online"), "1");
    }
    Ok(())
}

fn raise_loopback() -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short };
    let request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Has the command lead a session, with its input as the controlling terminal if `is_terminal`.
pub fn give_own_session(command: &mut Command, is_terminal: bool) {
    // SAFETY: descriptor 0 is open in the child, where this is used.
    let input = unsafe { BorrowedFd::borrow_raw(0) };
    let hook = move || {
        rustix::process::setsid()?;
        if is_terminal {
            rustix::process::ioctl_tiocsctty(input)?;
        }
        Ok(())
    };
    // SAFETY: the hook makes two system calls and nothing else, which is sound after a fork.
    unsafe { command.pre_exec(hook) };
}

/// Has the command start under these limits, which are not for the init.
pub fn give_limits(command: &mut Command, limits: Vec<ResourceLimit>) {
    let hook = move || {
        for &ResourceLimit { resource, soft, hard } in &limits {
            let most = if resource == libc::RLIMIT_NOFILE { NR_OPEN } else { u64::MAX };
            let limit = libc::rlimit { rlim_cur: soft.min(most), rlim_max: hard.min(most) };
            // SAFETY: the call reads one `rlimit`, which outlives it.
            if unsafe { libc::setrlimit(resource, &raw const limit) } != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: the hook makes system calls and nothing else, which is sound after a fork.
    unsafe { command.pre_exec(hook) };
}

pub fn kill_every_other_process() {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(-1, libc::SIGKILL) };
}
