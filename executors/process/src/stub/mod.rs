//! A stub as the VMM sees it: a process that makes a script's calls and then runs guest code.

mod filter;
mod frame;
pub mod layout;
mod listener;
mod mailbox;
pub mod program;
mod script;
mod spawn;
mod zygote;

use std::time::Duration;

use anyhow::Result;
use executor::{Clock, CpuState, RunTime, host_tsc};
use rustix::time::{ClockId, clock_gettime};
use zerocopy::IntoBytes;

pub use self::frame::{Signal, USER_CODE, USER_DATA};
use self::layout::RESUMED_AT;
pub use self::mailbox::Slot;
pub use self::script::Call;
use self::script::Script;
pub use self::zygote::Zygote;

/// The most stubs that one vCPU has.
pub const MOST_STUBS: usize = 14;
/// The signal that ends a stretch from outside. Any other process would ignore it.
pub const KICK: i32 = libc::SIGURG;
/// No stretch lasts longer, so a stub soon finds out that the VMM has died.
const LONGEST_STRETCH: Duration = Duration::from_millis(50);

pub struct Stub {
    pub pid: i32,
    pub slot: Slot,
    script: Script,
    /// When its timer rings, by the machine's clock, unless it has been heard to.
    timer: Option<u64>,
    run_time: RunTime,
}

/// How a stub came back.
pub enum Return {
    /// Guest code ran for this many of the host's ticks, or this many with preemption left out.
    Stopped { signal: Signal, elapsed: u64, ran: u64 },
    /// A call of its script failed, so no guest code ran.
    Failed(anyhow::Error),
    /// The guest's registers are lost: it has strayed into the stub's code, or the stub was killed.
    Lost,
}

impl Stub {
    pub fn new(zygote: &mut Zygote, index: usize, clock: Clock) -> Result<Self> {
        let (pid, slot) = zygote.fork(index)?;
        let (script, run_time) = (Script::new(zygote.region), RunTime::new(clock.host_khz()));
        Ok(Self { pid, slot, script, timer: None, run_time })
    }

    pub fn end(self, zygote: &mut Zygote) {
        zygote.end(self.pid, &self.slot);
    }

    /// Makes `calls`, and runs guest code in `state`, until `deadline` at the latest.
    pub fn enter(
        &mut self,
        zygote: &mut Zygote,
        calls: &[Call],
        state: &mut CpuState,
        clock: Clock,
        deadline: u64,
    ) -> Result<Return> {
        let mut batches = calls.rchunks(Script::MOST_CALLS - 4);
        let last = batches.next().unwrap_or_default();
        for batch in batches.rev() {
            self.script.clear();
            self.script.calls.extend(batch);
            self.slot.post(&self.script);
            let Some(words) = zygote.exchange(self.pid)? else { return Ok(Return::Lost) };
            if let Err(error) = zygote::check(&self.script, words) {
                return Ok(Return::Failed(error));
            }
        }
        self.script.clear();
        self.script.calls.extend(last);
        self.set_timer(clock, deadline);
        let stamp = [libc::CLOCK_MONOTONIC as u64, zygote.region.at(RESUMED_AT)];
        self.script.call(libc::SYS_clock_gettime, &stamp);
        self.script.call(libc::SYS_rt_sigreturn, &[]);
        self.script.header = zygote.frames.load(&self.slot, state);
        self.slot.post(&self.script);

        let start = host_tsc();
        let Some(words) = zygote.exchange(self.pid)? else { return Ok(Return::Lost) };
        let (now, time) = (host_tsc(), clock_gettime(ClockId::Monotonic));
        if zygote.frames.is_unused(&self.slot) {
            // An older kernel can also lose an answer to a stop signal, and repeat the report.
            let error = zygote::check(&self.script, words).err();
            return Ok(error.map_or(Return::Lost, Return::Failed));
        }
        let Some(signal) = zygote.frames.store(&self.slot, words, state) else {
            return Ok(Return::Lost);
        };
        self.timer.take_if(|_| signal.number == libc::SIGALRM);
        let mut resumed = [0u64; 2];
        self.slot.read(RESUMED_AT, resumed.as_mut_bytes());
        let nanoseconds =
            |[whole, part]: [u64; 2]| whole.wrapping_mul(1_000_000_000).wrapping_add(part);
        let since = nanoseconds([time.tv_sec as u64, time.tv_nsec as u64])
            .wrapping_sub(nanoseconds(resumed));
        let ticks = since.saturating_mul(clock.host_khz().into()) / 1_000_000;
        let elapsed = ticks.min(now.saturating_sub(start));
        let ran = self.run_time.within(elapsed, now, || cpu_time(self.pid));
        Ok(Return::Stopped { signal, elapsed, ran })
    }

    /// Setting the timer costs much of an exit, so one that rings early enough is left as it is.
    fn set_timer(&mut self, clock: Clock, deadline: u64) {
        let now = clock.now();
        let longest = LONGEST_STRETCH.as_millis() as u64 * u64::from(clock.khz());
        let deadline = deadline.min(now.saturating_add(longest));
        if !self.timer.is_some_and(|timer| now < timer && timer <= deadline) {
            self.script.set_timer(clock.until(deadline), self.timer.is_some_and(|at| at <= now));
            self.timer = Some(deadline);
        }
    }
}

/// The CPU time of the process `pid`.
#[allow(unsafe_code, reason = "rustix reads no other process's clock")]
fn cpu_time(pid: i32) -> Duration {
    const CPUCLOCK_SCHED: i32 = 2;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes one `timespec`, or nothing.
    unsafe { libc::clock_gettime(!pid << 3 | CPUCLOCK_SCHED, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Ends the stretch that the stub `pid` is in, or else its next.
#[allow(unsafe_code, reason = "rustix has no tgkill")]
pub fn kick(pid: i32) {
    // SAFETY: no memory is involved.
    unsafe { libc::tgkill(pid, pid, KICK) };
}
