//! One vCPU's stubs, as an executor of ring 3.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::Result;
use executor::bits::seg::{CS, DS, ES, FS, GS, SS};
use executor::bits::{cr0, cr4, dr7, rflags};
use executor::paging::{Controls, FRAME};
use executor::watch::CodeWatch;
use executor::{
    Clock, CpuState, Exception, Exits, Flushes, NativePlatform, Segment, UserExecutor, UserExit,
    UserStretch, add_delegated_time, host_tsc,
};
use vm_memory::GuestMemoryMmap;
use vm_memory::bitmap::Bitmap;

use crate::HostProcess;
use crate::mapping::{Disguises, Frames, Mapper, Miss, Revocations, Shadow};
use crate::memory::{EXECUTE, Ram, Space, WRITE, frame_of};
use crate::stub::{self, MOST_STUBS, Return, Stub, USER_CODE, USER_DATA, Zygote};
use crate::traps::{self, Trap};

/// The most page tables that one stub's mappings span: 16 GiB, if they are dense.
const MOST_TABLES: usize = 8192;
/// A vCPU's stubs together get this many times what one may have.
const FULL_STUBS: usize = 2;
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

/// A stub, and the guest address space that it holds.
struct Tenant {
    stub: Stub,
    shadow: Shadow,
    root: u64,
    /// The count of switches when it last ran.
    used_at: u64,
    /// The access that raised its last page fault, which the guest is likely to make again.
    faulted: Option<(u64, u64)>,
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

    /// Finds or makes the stub for the address space in `state`, and has it obey `flushes`.
    fn switch(&mut self, state: &CpuState, flushes: &Flushes, clock: Clock) -> Result<usize> {
        let (root, region) = (state.cr3 & FRAME, self.zygote.region);
        let holds_it = |it: &Option<Tenant>| it.as_ref().is_some_and(|it| it.root == root);
        let index = self.tenants.iter().position(holds_it).unwrap_or_else(|| self.least_used());
        let is_current = self.current.replace(index) == Some(index);
        let tenant = match &mut self.tenants[index] {
            Some(tenant) => tenant,
            vacant => {
                let (stub, shadow) =
                    (Stub::new(&mut self.zygote, index, clock)?, Shadow::new(region));
                vacant.insert(Tenant { stub, shadow, root, used_at: 0, faulted: None })
            }
        };
        if std::mem::replace(&mut tenant.root, root) != root {
            tenant.shadow.clear();
        }
        if !is_current || !flushes.is_empty() {
            let space = Space { ram: &*self.ram, controls: Controls::of(state) };
            tenant.shadow.revalidate(space, flushes.pages().filter(|_| is_current));
        }
        self.switches += 1;
        tenant.used_at = self.switches;
        Ok(index)
    }

    fn least_used(&self) -> usize {
        let used_at = |index: &usize| self.tenants[*index].as_ref().map(|tenant| tenant.used_at);
        (0..MOST_STUBS).min_by_key(used_at).expect("there is room for stubs")
    }

    fn miss(&mut self, index: usize, state: &CpuState, linear: u64, right: u64) -> Miss {
        let Some(Tenant { shadow, .. }) = &mut self.tenants[index] else { return Miss::Unmappable };
        let (runs, tables) = shadow.size();
        let most_runs = self.host.most_mappings;
        if runs > most_runs || tables > MOST_TABLES {
            shadow.shrink_to((most_runs / 8 * 7, MOST_TABLES / 8 * 7));
        }
        let space = Space { ram: &*self.ram, controls: Controls::of(state) };
        let (region, frames) = (self.zygote.region, &mut self.frames);
        let miss = Mapper { space, region, frames, shadow, stub: index }.miss(linear, right);

        let sizes = self.tenants.iter().flatten().map(|tenant| tenant.shadow.size());
        let (runs, tables) = sizes.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
        if runs > FULL_STUBS * most_runs || tables > FULL_STUBS * MOST_TABLES {
            let size = |n: &usize| self.tenants[*n].as_ref().map(|it| it.shadow.size());
            let others = (0..MOST_STUBS).filter(|&other| other != index);
            others.max_by_key(size).into_iter().for_each(|largest| self.retire(largest));
        }
        miss
    }

    fn revoke(&mut self, revoked: &Revocations) {
        for (index, tenant) in self.tenants.iter_mut().enumerate() {
            let Some(Tenant { shadow, .. }) = tenant else { continue };
            if revoked.everything {
                shadow.clear();
            }
            if revoked.writers >> index & 1 != 0 {
                shadow.revoke(WRITE, |grant| revoked.unwritable.contains(&frame_of(grant)));
            }
            if !revoked.changed.is_empty() {
                shadow.revoke(EXECUTE, |grant| revoked.changed.contains(&frame_of(grant)));
            }
        }
    }

    /// Obeys the code watch. Until [`Frames::leave`], more mail ends the stretch.
    fn read_mail(&mut self) {
        if let Some(revoked) = self.frames.enter(&*self.ram) {
            self.revoke(&revoked);
        }
    }

    fn retire(&mut self, index: usize) {
        if let Some(tenant) = self.tenants[index].take() {
            tenant.stub.end(&mut self.zygote);
        }
    }

    fn lose(&mut self, index: usize, why: &dyn std::fmt::Display) {
        self.retire(index);
        self.losses += 1;
        match self.losses {
            MOST_LOSSES => log::warn!("{why}; this vCPU now stays in the engine, which is slower"),
            _ => log::info!("{why}"),
        }
    }

    /// Runs the stub once, unless something is pending. Returns how it stopped, or how to go on.
    fn enter(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        (limit, ran): (Option<u64>, &mut Times),
    ) -> Result<Result<Trap, UserExit>> {
        let pid = self.tenants[index].as_ref().map_or(0, |tenant| tenant.stub.pid);
        self.kicker.pid.store(pid, Ordering::SeqCst);
        self.read_mail();
        let (pending, clock) = (platform.poll(), platform.clock());
        let is_pending = pending.stop || pending.interrupt || pending.nmi && !state.nmi_blocked;
        let returned = match &mut self.tenants[index] {
            Some(Tenant { stub, shadow, .. }) if !is_pending => {
                // The way in takes time too, and a timer that rings early costs a second exit.
                let left = limit.map(|ticks| ticks.saturating_sub(clock.scale(ran.guest)));
                let overflow =
                    left.map(|ticks| ticks.saturating_add(clock.host_ticks(self.host.signal_time)));
                let wait = overflow.into_iter().chain(pending.timer_in).min().unwrap_or(u64::MAX);
                let (deadline, rip) = (clock.now().saturating_add(wait), state.rip);
                let returned =
                    stub.enter(&mut self.zygote, &shadow.calls, (state, rip), (clock, deadline));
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
            Some(Return::Lost) => {
                self.lose(index, &"a guest process has lost its stub, and gets #GP");
                Err(UserExit::Raised(Exception { vector: Exception::GP, error_code: Some(0) }))
            }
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

    fn run_in(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        (limit, ran): (Option<u64>, &mut Times),
        exits: &mut Exits,
    ) -> Result<UserExit> {
        // What is known of code must be up to date before any is mapped.
        self.read_mail();
        self.frames.leave();
        let faulted = self.tenants[index].as_mut().and_then(|tenant| tenant.faulted.take());
        if let Some((linear, right)) = faulted {
            self.miss(index, state, linear, right);
        }
        if !self.tenants[index].as_ref().is_some_and(|tenant| tenant.shadow.executes(state.rip)) {
            match self.miss(index, state, state.rip, EXECUTE) {
                Miss::Mapped => {}
                Miss::Unfit => return Ok(UserExit::UnfitPage),
                Miss::Fault { .. } | Miss::Unmappable => return Ok(UserExit::Trapped),
            }
        }
        loop {
            let trap = match self.enter(index, state, platform, (limit, ran))? {
                Ok(trap) => trap,
                Err(exit) => return Ok(exit),
            };
            let (counter, exit) = match trap {
                Trap::Timer => (&mut exits.timer, UserExit::Interrupted),
                Trap::Kick => (&mut exits.kick, UserExit::Interrupted),
                Trap::SystemCall => (&mut exits.system_call, UserExit::Trapped),
                Trap::Other => (&mut exits.other, UserExit::Trapped),
                Trap::Step => (&mut exits.other, UserExit::Raised(traps::single_step(state))),
                Trap::Miss { linear, right } => match self.miss(index, state, linear, right) {
                    Miss::Mapped if self.accepts(state) => {
                        exits.mapping += 1;
                        continue;
                    }
                    Miss::Fault { is_present } if executor::paging::is_canonical(linear) => {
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
            return Ok(exit);
        }
    }
}

/// Where the time of one call has gone, in the host's ticks.
#[derive(Default)]
struct Times {
    guest: u64,
    preempted: u64,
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

    fn run(
        &mut self,
        state: &mut CpuState,
        flushes: &mut Flushes,
        platform: &mut dyn NativePlatform,
        limit: Option<u64>,
        exits: &mut Exits,
    ) -> Result<UserStretch> {
        let (start, mut ran) = (host_tsc(), Times::default());
        let space = Space { ram: &*self.ram, controls: Controls::of(state) };
        let exit = if space.uses_gibibyte(self.zygote.region.at(0)) {
            UserExit::Refused
        } else {
            let switched = self.switch(state, flushes, platform.clock());
            flushes.clear();
            match switched {
                Ok(index) => self.run_in(index, state, platform, (limit, &mut ran), exits)?,
                Err(error) => {
                    // The host may be out of processes.
                    self.lose(self.current.unwrap_or(0), &error);
                    UserExit::Refused
                }
            }
        };
        let overhead = host_tsc().saturating_sub(start + ran.guest + ran.preempted);
        Ok(UserStretch { ticks: ran.guest, overhead, exit })
    }
}

impl Drop for ProcessVcpu {
    fn drop(&mut self) {
        (0..MOST_STUBS).for_each(|index| self.retire(index));
    }
}
