//! A *zygote*: the process that forks one vCPU's stubs, and the VMM's line to all of them.
//!
//! It starts before the VMM is confined, holds none of the VMM's memory, and never runs guest code.
//! Each of its processes is either making a script's calls, running guest code, or waiting in a
//! report. When the VMM dies, every report fails, and that ends them all.

use std::fs::File;
use std::io;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::rand::{GetRandomFlags, getrandom};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use super::frame::Frames;
use super::layout::{PROGRAM, Region, SCRIPT, SIGNAL_STACK, SLOT_SIZE};
use super::listener::{Listener, Report};
use super::mailbox::Slot;
use super::script::{Call, Script};
use super::{MOST_STUBS, spawn};

/// After this long without a report, it is time to see whether its sender still lives.
const PATIENCE: Duration = Duration::from_millis(100);
const GONE: &str = "the processes that run the guest's ring 3 have been killed";

/// The process, and its children.
pub struct Zygote {
    process: Child,
    listener: Listener,
    /// Whether the kernel switches straight between a stub and the VMM.
    pub(crate) switches_directly: bool,
    secret: u32,
    mailbox: File,
    slot: Slot,
    pub(crate) region: Region,
    pub(crate) frames: Frames,
    /// The latest report of each process that is waiting.
    waiting: Vec<Report>,
    /// Stubs that have been told to end, and not yet waited for.
    ending: Vec<i32>,
}

impl Zygote {
    /// Starts one for a guest whose RAM is `ram`, with each byte at its physical address.
    pub fn start(ram: &File) -> Result<Self> {
        let mut random = [0u64; 2];
        getrandom(random.as_mut_bytes(), GetRandomFlags::empty())?;
        // An answer with its top bit set would look like an error.
        let (region, secret) = (Region::choose(random[0]), random[1] as u32 >> 1);
        let mailbox = File::from(memfd_create("perfvisor-mailbox", MemfdFlags::CLOEXEC)?);
        mailbox.set_len((MOST_STUBS as u64 + 1) * SLOT_SIZE).context("cannot size a memfd")?;
        let (slot, script) = (Slot::open(&mailbox, 0)?, spawn::first_script(region, secret));
        slot.post(&script);

        let (mut process, socket) = spawn::spawn(region, ram, &mailbox)?;
        let first_report = || -> Result<_> {
            socket.set_read_timeout(Some(50 * PATIENCE))?;
            let listener = socket.recv_with_fd(&mut [0]).ok().and_then(|(_, file)| file);
            let listener = Listener(listener.context(
                "this host refuses a process its own seccomp listener, or an empty address space",
            )?);
            rustix::io::fcntl_setfd(&listener.0, rustix::io::FdFlags::CLOEXEC)?;
            let report = (0..50).find_map(|_| listener.receive(PATIENCE).transpose());
            let report = report.context("a stub has not started")??;
            check(&script, report.words).or_else(|error| match report.words[0] {
                0 => Err(error),
                _ => Ok(()),
            })?;
            let frames = Frames::new(region, &slot, report.words[0], spawn::blocked())?;
            Ok((listener, report, frames))
        };
        let (listener, report, frames) = first_report().inspect_err(|_| {
            let _ = process.kill().and_then(|()| process.wait());
        })?;
        Ok(Self {
            switches_directly: listener.switch_directly(),
            process,
            listener,
            secret,
            mailbox,
            slot,
            region,
            frames,
            waiting: vec![report],
            ending: Vec::new(),
        })
    }

    /// Another view of its own slot.
    pub(crate) fn open_slot(&self) -> Result<Slot> {
        Slot::open(&self.mailbox, 0)
    }

    fn pid(&self) -> i32 {
        self.process.id() as i32
    }

    /// Makes a stub with an empty address space, and slot number `index + 1` of the mailbox.
    pub(crate) fn fork(&mut self, index: usize) -> Result<(i32, Slot)> {
        const PR_SET_SYSCALL_USER_DISPATCH: u64 = 59;
        self.reap()?;
        let (region, number) = (self.region, index + 1);
        let slot = Slot::open(&self.mailbox, number)?;
        let mut script = Script::new(region);
        // The parent gets another result, so the rest is the child's.
        script.call(libc::SYS_fork, &[]);
        script.call(libc::SYS_prctl, &[PR_SET_SYSCALL_USER_DISPATCH, 1, region.at(0), PROGRAM.end]);
        script.calls.extend([
            Call::map_own(region, number, SIGNAL_STACK, libc::PROT_READ | libc::PROT_WRITE),
            Call::map_own(region, number, SCRIPT, libc::PROT_READ),
        ]);
        let [_, _, result, ..] = self.command(&script)?;
        let pid = i32::try_from(result).map_err(|_| failure(libc::SYS_fork, result))?;
        let words = self.next_report(pid)?.context("a new stub has died")?.words;
        check(&script, words).inspect_err(|_| self.end(pid, &slot))?;
        Ok((pid, slot))
    }

    /// Has the stub `pid` end. It must be waiting.
    pub(crate) fn end(&mut self, pid: i32, slot: &Slot) {
        slot.post(&exit_script(self.region));
        if self.wake(pid).is_ok_and(|is_awake| is_awake) {
            self.ending.push(pid);
        }
    }

    /// Waits for the stubs that are ending, so that their slots are free and their time is counted.
    fn reap(&mut self) -> Result<()> {
        while let Some(pid) = self.ending.pop() {
            self.wait_for(pid, 0)?;
        }
        Ok(())
    }

    /// Has the zygote call `wait4`, and says whether the child has ended.
    fn wait_for(&mut self, pid: i32, options: i32) -> Result<bool> {
        let mut script = Script::new(self.region);
        script.call(libc::SYS_wait4, &[pid as u64, 0, options as u64]);
        Ok(self.command(&script)?[2] != 0)
    }

    fn command(&mut self, script: &Script) -> Result<[u64; 6]> {
        self.slot.post(script);
        self.exchange(self.pid())?.context(GONE)
    }

    /// Has `pid` run the script in its slot, and returns its next report, or `None` if it has died.
    pub(crate) fn exchange(&mut self, pid: i32) -> Result<Option<[u64; 6]>> {
        if !self.wake(pid)? {
            return Ok(None);
        }
        Ok(self.next_report(pid)?.map(|report| report.words))
    }

    /// Answers the report of `pid`. One that was stopped or frozen meanwhile makes it again.
    fn wake(&mut self, pid: i32) -> Result<bool> {
        while let Some(report) = self.next_report(pid)? {
            self.waiting.retain(|other| other.pid != pid);
            if self.listener.answer(report.id, i64::from(self.secret) << 32)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The report that `pid` is waiting in, once it is, or `None` if it has died.
    fn next_report(&mut self, pid: i32) -> Result<Option<Report>> {
        loop {
            if let Some(report) = self.waiting.iter().find(|report| report.pid == pid) {
                return Ok(Some(*report));
            }
            match self.listener.receive(PATIENCE).context(GONE)? {
                Some(report) => {
                    self.waiting.retain(|other| other.pid != report.pid);
                    self.waiting.push(report);
                }
                None if self.process.try_wait()?.is_some() => bail!(GONE),
                None if pid != self.pid() && self.wait_for(pid, libc::WNOHANG)? => return Ok(None),
                None => {}
            }
        }
    }
}

impl Drop for Zygote {
    /// Its stubs must have been ended. Their CPU time then counts as that of our children.
    fn drop(&mut self) {
        let _ = self.reap();
        self.slot.post(&exit_script(self.region));
        if self.wake(self.pid()).is_ok_and(|is_awake| is_awake) {
            let _ = self.process.wait();
        }
    }
}

fn exit_script(region: Region) -> Script {
    let mut script = Script::new(region);
    script.call(libc::SYS_exit_group, &[0]);
    script
}

/// Fails unless the `words` of a report say that all of `script` has been done.
pub fn check(script: &Script, [context, left, result, ..]: [u64; 6]) -> Result<()> {
    ensure!(context == 0, "a stub was refused a system call");
    match script.calls.iter().rev().nth((left as usize).wrapping_sub(1)) {
        Some(call) => Err(failure(call.number, result)),
        None => Ok(()),
    }
}

fn failure(call: i64, result: u64) -> anyhow::Error {
    let error = io::Error::from_raw_os_error((result as i32).wrapping_neg());
    anyhow!("a stub's system call {call} has failed: {error}")
}
