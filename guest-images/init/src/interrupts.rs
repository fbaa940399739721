//! Lets a signal end a wait for a file lock.
//!
//! The virtio-fs driver does not pass signals on, so such a thread could not even be killed. The host
//! lists the waiting threads in a file, and interrupts each one whose number is written back.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::thread;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

use crate::error::{Context, Result};
use crate::worker;

const INTERVAL: Duration = Duration::from_millis(50);
/// Added for each waiting thread, so that many of them do not keep a vCPU busy.
const INTERVAL_PER_THREAD: Duration = Duration::from_millis(5);

/// `host_devices` is `/dev` of the host's file system.
pub fn start(host_devices: &File) -> Result<()> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    let waiters = rustix::fs::openat(host_devices, "waiters", flags, Mode::empty())
        .context("cannot open the host's list of waiting threads")?;
    worker::spawn(|| drop(watch(waiters.into()))).map(drop)
}

fn watch(mut waiters: File) -> io::Result<()> {
    let (mut list, mut suspects) = ([0; 4096], HashSet::new());
    loop {
        let length = waiters.read(&mut list)?;
        let threads = list[..length].as_chunks().0.iter().map(|&bytes| u32::from_ne_bytes(bytes));
        let mut threads: Vec<_> = threads.collect();
        // Linux gives a process's signal to its first thread, if that one takes it.
        threads.sort_unstable();
        let (earlier, mut served) = (std::mem::take(&mut suspects), HashSet::new());
        for &thread in &threads {
            let is_due = match pending(thread) {
                Some(Pending::Own) => true,
                // Another thread may be about to take it, and then this one would get a stray error.
                Some(Pending::Process(process)) => {
                    suspects.insert(thread);
                    earlier.contains(&thread) && served.insert(process)
                }
                None => false,
            };
            if is_due {
                waiters.write_all(&thread.to_ne_bytes())?;
            }
        }
        thread::sleep(INTERVAL + INTERVAL_PER_THREAD * threads.len() as u32);
    }
}

/// Whom a signal is for that the thread does not block.
enum Pending {
    Own,
    Process(u32),
}

fn pending(thread: u32) -> Option<Pending> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let field = |name| Some(status.lines().find_map(|line| line.strip_prefix(name))?.trim());
    let signals = |name| u64::from_str_radix(field(name)?, 16).ok();
    let taken = !signals("SigBlk:")?;
    if signals("SigPnd:")? & taken != 0 {
        return Some(Pending::Own);
    }
    (signals("ShdPnd:")? & taken != 0).then_some(Pending::Process(field("Tgid:")?.parse().ok()?))
}
