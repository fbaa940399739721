//! One vCPU's stubs, as an executor of ring 3.

mod fitness;
#[cfg(any(test, feature = "fuzzing"))]
pub mod hostile;
mod recorded;
mod tenants;

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::Result;
use executor::bits::seg::{CS, DS, ES, FS, GS, SS};
use executor::bits::{cr0, cr4, dr7, rflags};
use executor::paging::{Controls, is_canonical};
use executor::watch::CodeWatch;
use executor::{
    CpuState, Exception, Exits, Flushes, NativePlatform, Recording, Segment, UserExecutor,
    UserExit, UserStretch, UserTask, add_delegated_time, host_tsc,
};
use vm_memory::GuestMemoryMmap;
use vm_memory::bitmap::Bitmap;
use vpmu::{Events, Vpmu};

use self::tenants::Tenant;
use crate::mapping::{Disguises, Frames, Miss};
use crate::memory::{EXECUTE, Ram, Space};
use crate::record::Logging;
use crate::stub::{self, MOST_STUBS, Return, USER_CODE, USER_DATA, Zygote};
use crate::traps::{self, Trap};
use crate::{HostProcess, record};

/// After losing this many stubs, a vCPU stays in the engine. That also bounds guesses at the secret.
const MOST_LOSSES: u32 = 16;

/// Lets other threads end a vCPU's stretch.
#[derive(Default)]
pub struct Kicker {
    /// The stub that is running or about to, or 0.
    pid: AtomicI32,
}

impl Kicker {
    /// Ends the vCPU's current stretch, if there is one. Make the reason visible first.
    pub fn kick(&self) {
        if self.pid.load(Ordering::SeqCst) != 0
            && let pid @ 1.. = self.pid.swap(0, Ordering::SeqCst)
        {
            stub::kick(pid);
        }
    }
}

/// Runs one vCPU's ring 3.
pub struct ProcessVcpu {
    host: HostProcess,
    zygote: Zygote,
    ram: Box<dyn Ram>,
    frames: Frames,
    kicker: Arc<Kicker>,
    tenants: [Option<Tenant>; MOST_STUBS],
    /// The tenant that has obeyed every flush so far.
    current: Option<usize>,
    switches: u64,
    losses: u32,
    /// The XCR0 of a guest that has enabled all that it was offered.
    xcr0: u64,
}

impl ProcessVcpu {
    /// `zygote` was started on the file behind `ram`. `watch` is that of the engines.
    pub fn new<B: Bitmap + Send + Sync + 'static>(
        host: HostProcess,
        zygote: Zygote,
        ram: GuestMemoryMmap<B>,
        watch: Arc<CodeWatch>,
        xcr0: u64,
    ) -> Result<Self> {
        let kicker = Arc::<Kicker>::default();
        let for_watch = kicker.clone();
        let disguises = Disguises::new(host.abilities, zygote.open_slot()?);
        Ok(Self {
            host,
            zygote,
            ram: Box::new(ram),
            frames: Frames::new(watch, disguises, move || for_watch.kick()),
            kicker,
            tenants: Default::default(),
            current: None,
            switches: 0,
            losses: 0,
            xcr0,
        })
    }

    /// What other threads need to interrupt it.
    pub fn kicker(&self) -> Arc<Kicker> {
        self.kicker.clone()
    }

    #[cfg(test)]
    pub(crate) fn region(&self) -> stub::layout::Region {
        self.zygote.region
    }

    /// The stub that ran last.
    #[cfg(test)]
    pub(crate) fn stub_pid(&self) -> i32 {
        self.tenants[self.current.unwrap()].as_ref().unwrap().stub.pid
    }

    fn lose(&mut self, index: usize, why: &dyn std::fmt::Display) {
        self.retire(index);
        self.losses += 1;
        match self.losses {
            MOST_LOSSES => log::warn!("{why}; this vCPU now stays in the engine, which is slower"),
            _ => log::info!("{why}"),
        }
    }

    fn lose_registers(&mut self, index: usize) -> UserExit {
        self.lose(index, &"a guest process has lost its stub, and gets #GP");
        UserExit::Raised(Exception { vector: Exception::GP, error_code: Some(0) })
    }

    /// Runs the stub once, unless something is pending. Returns how it stopped, or how to go on.
    fn enter(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        ran: &mut Times,
    ) -> Result<Result<Trap, UserExit>> {
        let pid = self.tenants[index].as_ref().map_or(0, |tenant| tenant.stub.pid);
        self.kicker.pid.store(pid, Ordering::SeqCst);
        self.read_mail();
        let (pending, clock) = (platform.poll(), platform.clock());
        let is_pending = pending.stop || pending.interrupt || pending.nmi && !state.nmi_blocked;
        let returned = match &mut self.tenants[index] {
            Some(Tenant { stub, shadow, own_calls, .. }) if !is_pending => {
                shadow.calls.append(own_calls);
                // The way in takes time too, and a timer that rings early costs a second exit.
                let left = ran.limit.map(|ticks| ticks.saturating_sub(clock.scale(ran.guest)));
                let overflow =
                    left.map(|ticks| ticks.saturating_add(clock.host_ticks(self.host.signal_time)));
                let wait = overflow.into_iter().chain(pending.timer_in).min().unwrap_or(u64::MAX);
                let deadline = clock.now().saturating_add(wait);
                let returned = stub.enter(&mut self.zygote, &shadow.calls, state, clock, deadline);
                shadow.calls.clear();
                Some(returned)
            }
            _ => None,
        };
        self.kicker.pid.store(0, Ordering::Relaxed);
        self.frames.leave();

        Ok(match returned.transpose()? {
            None => Err(UserExit::Interrupted),
            Some(Return::Failed(error)) => {
                self.lose(index, &error);
                Err(UserExit::Refused)
            }
            Some(Return::Lost) => Err(self.lose_registers(index)),
            Some(Return::Stopped { signal, elapsed, ran: ticks }) => {
                ran.guest += ticks.saturating_sub(clock.host_ticks(self.host.signal_time));
                ran.preempted += elapsed - ticks;
                add_delegated_time(clock.host_duration(ticks));
                let space = Space { ram: &*self.ram, controls: Controls::of(state) };
                let trap = traps::classify(&signal, state, space);
                if signal.has_selectors {
                    self.retire(index);
                }
                Ok(trap)
            }
        })
    }

    /// Runs guest code of which nothing is to be counted, in whichever way is quicker.
    fn run_unwatched(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        (times, exits): (&mut Times, &mut Exits),
    ) -> Result<UserExit> {
        let (room, retired) = (Events::UNLIMITED, Events::default());
        let tenant = self.tenants[index].as_ref();
        let exit = if tenant.is_some_and(|it| it.fitness.wants_translation())
            && self.can_record(&room)
        {
            let mut unread = Recording { room, retired, pmu: &mut Vpmu::new(&Default::default()) };
            self.run_recorded(index, state, platform, (times, exits), &mut unread)?
        } else {
            self.run_natively(index, state, platform, (times, exits))?
        };
        if let Some(tenant) = &mut self.tenants[index] {
            let round_trip = platform.clock().host_ticks(self.host.round_trip);
            tenant.fitness.ran(times.guest, exit == UserExit::UnfitPage, round_trip);
        }
        Ok(exit)
    }

    /// Runs guest code as it is.
    fn run_natively(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        (times, exits): (&mut Times, &mut Exits),
    ) -> Result<UserExit> {
        if !self.tenants[index].as_ref().is_some_and(|tenant| tenant.shadow.executes(state.rip)) {
            match self.miss(index, state, state.rip, EXECUTE) {
                Miss::Mapped => {}
                Miss::Unfit => return Ok(UserExit::UnfitPage),
                Miss::Fault { .. } | Miss::Unmappable => return Ok(UserExit::Trapped),
            }
        }
        loop {
            let exit = match self.enter(index, state, platform, times)? {
                Ok(trap) => self.serve(index, trap, state, exits),
                Err(exit) => Some(exit),
            };
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    /// Counts `trap`, and returns the exit that it leads to, unless guest code can go on.
    fn serve(
        &mut self,
        index: usize,
        trap: Trap,
        state: &mut CpuState,
        exits: &mut Exits,
    ) -> Option<UserExit> {
        let (counter, exit) = match trap {
            Trap::Timer => (&mut exits.timer, UserExit::Interrupted),
            Trap::Kick => (&mut exits.kick, UserExit::Interrupted),
            Trap::SystemCall => (&mut exits.system_call, UserExit::Trapped),
            Trap::Other => (&mut exits.other, UserExit::Trapped),
            Trap::Step => (&mut exits.other, UserExit::Raised(traps::single_step(state))),
            Trap::Miss { linear, right } => match self.miss(index, state, linear, right) {
                // The caller counts only so much against a stretch, so each of these is one by itself.
                Miss::Mapped if self.has_overflowed(index) => {
                    (&mut exits.mapping, UserExit::Interrupted)
                }
                Miss::Mapped if self.accepts(state) => {
                    exits.mapping += 1;
                    return None;
                }
                Miss::Fault { is_present } if is_canonical(linear) => {
                    if let Some(tenant) = &mut self.tenants[index] {
                        tenant.faulted = Some((linear, right));
                    }
                    let fault = traps::page_fault(state, linear, right, is_present);
                    (&mut exits.page_fault, UserExit::Raised(fault))
                }
                Miss::Unfit => (&mut exits.unfit_page, UserExit::UnfitPage),
                _ => (&mut exits.other, UserExit::Trapped),
            },
        };
        *counter += 1;
        Some(exit)
    }
}

/// The time of one call, in the host's ticks.
#[derive(Default)]
struct Times {
    /// How long guest code may run, by the machine's clock.
    limit: Option<u64>,
    guest: u64,
    preempted: u64,
    /// Spent on translating. The engine would have had to do most of that as well.
    invested: u64,
}

impl UserExecutor for ProcessVcpu {
    /// All that ring 3 can see of the state must be as in any process of the host's.
    fn accepts(&self, state: &CpuState) -> bool {
        const CR4: u64 = cr4::OSFXSR | cr4::OSXMMEXCPT | cr4::OSXSAVE | cr4::FSGSBASE;
        const FLAGS: u64 = rflags::IF | rflags::TF | rflags::IOPL | rflags::NT | rflags::VM;
        let segments = &state.segments;
        self.losses < MOST_LOSSES
            && state.is_64_bit()
            && (segments[CS].selector, segments[SS].selector) == (USER_CODE, USER_DATA)
            && segments[SS].has(Segment::P)
            && [DS, ES, FS, GS].iter().all(|&segment| segments[segment].selector == 0)
            && state.rflags & FLAGS == rflags::IF
            && state.cr0 & (cr0::EM | cr0::TS) == 0
            && state.cr4 & CR4 == CR4
            && state.xcr0 == self.xcr0
            && state.dr7 & dr7::ENABLES == 0
    }

    fn can_record(&self, room: &Events) -> bool {
        is_x86_feature_detected!("bmi2")
            && record::room(room, &Events::default(), Logging::filling(room)).is_some()
    }

    fn run(
        &mut self,
        state: &mut CpuState,
        flushes: &mut Flushes,
        platform: &mut dyn NativePlatform,
        UserTask { limit, recording }: UserTask,
        exits: &mut Exits,
    ) -> Result<UserStretch> {
        let (start, mut times) = (host_tsc(), Times { limit, ..Times::default() });
        let exit = match (self.prepare(state, flushes, platform.clock()), recording) {
            (None, _) => UserExit::Refused,
            (Some(index), None) => {
                self.run_unwatched(index, state, platform, (&mut times, exits))?
            }
            (Some(index), Some(recording)) => {
                self.run_recorded(index, state, platform, (&mut times, exits), recording)?
            }
        };
        let Times { guest, preempted, invested, .. } = times;
        let overhead = host_tsc().saturating_sub(start + guest + preempted + invested / 8 * 7);
        // Evictions come in batches, too large to count in full, so each miss pays for one as well.
        let is_evicting = self.current.is_some_and(|index| self.has_overflowed(index));
        Ok(UserStretch { ticks: guest, overhead: overhead << u32::from(is_evicting), exit })
    }
}

impl Drop for ProcessVcpu {
    fn drop(&mut self) {
        (0..MOST_STUBS).for_each(|index| self.retire(index));
    }
}
