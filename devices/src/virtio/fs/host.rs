//! The host's locks, and what its other processes are doing with a file.

#![allow(unsafe_code, reason = "rustix has neither open file description locks nor leases")]

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::Statx;
use rustix::io::{Errno, Result};

use super::abi::FileLock;

/// The last byte of a lock that runs to the end of the file.
pub const END: u64 = i64::MAX as u64;
const F_SETSIG: i32 = 10;

fn checked(result: i32) -> Result<()> {
    match result {
        -1 => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(()),
    }
}

fn lock_call(file: &OwnedFd, command: i32, lock: FileLock) -> Result<libc::flock> {
    let mut request = libc::flock {
        l_type: lock.kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: lock.start as i64,
        l_len: if lock.end == END { 0 } else { (lock.end - lock.start + 1) as i64 },
        l_pid: 0,
    };
    // SAFETY: both commands that we pass read and write one `flock`, which outlives the call.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut request) })?;
    Ok(request)
}

/// Sets or clears a lock of the open file, without waiting.
pub fn set_lock(file: &OwnedFd, lock: FileLock) -> Result<()> {
    lock_call(file, libc::F_OFD_SETLK, lock).map(drop)
}

/// A lock that stands in the way of this one. Its `pid` is 0 if no process owns it.
pub fn holder(file: &OwnedFd, lock: FileLock) -> Result<Option<FileLock>> {
    let found = lock_call(file, libc::F_OFD_GETLK, lock)?;
    let (start, length) = (found.l_start as u64, found.l_len as u64);
    let end = if length == 0 { END } else { start + length - 1 };
    let (kind, pid) = (i32::from(found.l_type), found.l_pid.max(0) as u32);
    Ok((kind != libc::F_UNLCK).then_some(FileLock { start, end, kind, pid }))
}

/// A lock on any bytes of the file.
pub fn any_holder(file: &OwnedFd) -> Option<FileLock> {
    holder(file, FileLock { start: 0, end: END, kind: libc::F_WRLCK, pid: 0 }).ok().flatten()
}

/// Whether a file of ours is open or mapped for writing: only then is a lease for reading refused.
pub fn has_writer(file: &OwnedFd) -> bool {
    // SAFETY: these commands take an integer, and touch no memory.
    let call =
        |command, value: i32| checked(unsafe { libc::fcntl(file.as_raw_fd(), command, value) });
    // Should a writer come while we hold the lease, the signal for that is one that is ignored.
    let lease = call(F_SETSIG, libc::SIGURG).and_then(|()| call(libc::F_SETLEASE, libc::F_RDLCK));
    if lease.is_ok() {
        let _ = call(libc::F_SETLEASE, libc::F_UNLCK);
    }
    lease == Err(Errno::AGAIN)
}

pub fn processes() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether a process that we may examine has a shared, writable mapping of the file.
pub fn maps_for_writing(pid: u32, file: &Statx) -> bool {
    // The device is left out: on btrfs and overlayfs, `maps` shows another than `stat`. To take a file
    // for mapped that is not, one of the same number must be, while this one is in use too.
    let inode = file.stx_ino.to_string();
    let maps = fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let fields: Vec<_> = line.split_ascii_whitespace().take(5).collect();
        matches!(fields[..], [_, "rw-s" | "rwxs", _, device, number]
            if number == inode && device != ANONYMOUS)
    })
}

/// The device of shared anonymous memory and of memfds.
const ANONYMOUS: &str = "00:01";
