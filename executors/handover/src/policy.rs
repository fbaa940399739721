//! Decides who executes a vCPU: the native executor, or the engine.
//!
//! This is a plain state machine. It is shown what the vCPU has done and touches nothing but the
//! vPMU. `docs/kvm.md` gives the rules in a table.

use std::time::Duration;

use executor::Clock;
use vpmu::{Events, Ring, Vpmu};

/// A native stretch lasts for at least this many times the cost of an exit.
const EXITS_PER_STRETCH: u32 = 8;
/// The cycles kept back from an overflow for a burst to run in, one for each instruction.
const BURST_RESERVE: u64 = 8192;
/// A burst that has spent this many instructions, mostly in an uncounted ring, is given up.
const BURST_LIMIT: u64 = 2 * BURST_RESERVE;
/// An overflow this near is left to the engine: a burst would have no room to fill the stack.
const NEAR_OVERFLOW: u64 = 1024;
/// How many instructions the engine stays for, since one trap is usually followed by more.
const SHORT_WHILE: u64 = 2048;
/// A native executor that cannot tell when the ring changes is asked for it this often a second.
const RING_CHECKS: u64 = 2000;
/// The end of the longer stays, for a guest that never does what would end them.
const LONG_WHILE: u64 = 20_000_000;

/// How much of a PMU's work may be left to native execution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Cycles are time, and branches are recorded only before each sample.
    #[default]
    Sampled,
    /// A cycle is an instruction, and every one is seen whenever the PMU counts or records.
    Exact,
}

/// What a machine's vCPUs have in common.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How much is left to native execution.
    pub mode: Mode,
    /// The rate of the host's TSC.
    pub ticks_per_second: u64,
    /// The shortest native stretch that is worth its entry and exit, in ticks.
    pub shortest_stretch: u64,
    /// The native executor only emulates ring 0, which the engine does better.
    pub emulates_ring_0: bool,
    /// The native executor ignores the debug registers.
    pub misses_breakpoints: bool,
    /// Its SYSRET is AMD's, which leaves a null SS unusable, and the guest does not know.
    pub hides_amd_sysret: bool,
}

impl Settings {
    /// For a native executor with no weakness, whose exits take `round_trip`.
    pub fn new(mode: Mode, clock: Clock, round_trip: Duration) -> Self {
        let ticks_per_second = 1000 * u64::from(clock.host_khz());
        let shortest = (round_trip * EXITS_PER_STRETCH).as_secs_f64();
        Self {
            mode,
            ticks_per_second,
            shortest_stretch: (shortest * ticks_per_second as f64) as u64,
            emulates_ring_0: false,
            misses_breakpoints: false,
            hides_amd_sysret: false,
        }
    }
}

/// What the policy needs to know about a vCPU in the engine's hands.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub pmu: &'a Vpmu,
    pub ring: Ring,
    pub halted: bool,
    pub nmi_blocked: bool,
    /// Whether DR7 enables a breakpoint or a watchpoint.
    pub has_breakpoints: bool,
    /// Whether the host's debugger has set any, or is stepping.
    pub has_stops: bool,
    /// A running total of the instructions that the engine has retired.
    pub instructions: u64,
    /// A running total of its PMU MSR accesses and RDPMCs.
    pub pmu_accesses: u64,
    /// A running total of its reads of the LBRs outside a PMI.
    pub lbr_reads: u64,
}

/// What to do next with a vCPU in the engine's hands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Native,
    /// As `Native`, if the executor can count and record every instruction.
    Recorded,
    /// Run the engine for at most this many instructions.
    Engine(u64),
    /// The burst has filled the stack: call [`Policy::end_burst`].
    EndBurst,
}

/// An overflow that is due, and is held back until the engine has filled the stack.
#[derive(Clone, Copy, Debug)]
struct Burst {
    /// Native cycles that the counters have not been told of, and the ring they belong to.
    owed: u64,
    ring: Ring,
    ends_at: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Handler {
    /// The PMI is raised. If no NMI follows, it was masked or has an ordinary vector.
    Awaited,
    Running,
}

/// One vCPU's hand-over policy. Each `_until` is an instruction count, and is 0 when not in force.
pub struct Policy {
    settings: Settings,
    /// Whether the LBRs were on when the vCPU last left the engine.
    recording: bool,
    burst: Option<Burst>,
    handler: Handler,
    handler_until: u64,
    /// While GLOBAL_CTRL is 0, which is when Linux uses XSAVES and XRSTORS on the LBRs.
    disabled_until: u64,
    linger_until: u64,
    last_ring: Ring,
    /// Native cycles whose ring is not known yet.
    unassigned: u64,
    /// The guest reads its LBRs at moments of its own choosing, so they must always be whole.
    takes_snapshots: bool,
    /// The LBRs, when last on, were not keeping a call stack, which a task switch also reads.
    had_history: bool,
    lbr_reads_seen: u64,
    pmis_seen: u64,
    records_seen: u64,
    accesses_seen: u64,
}

impl Policy {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            recording: false,
            burst: None,
            handler: Handler::Awaited,
            handler_until: 0,
            disabled_until: 0,
            linger_until: 0,
            last_ring: Ring::Kernel,
            unassigned: 0,
            takes_snapshots: false,
            had_history: false,
            lbr_reads_seen: 0,
            pmis_seen: 0,
            records_seen: 0,
            accesses_seen: 0,
        }
    }

    /// The native executor takes over. It records nothing, so a stack that is recording is emptied:
    /// what the guest reads later is then neither stale nor joined across the gap.
    pub fn leave_engine(&mut self, pmu: &mut Vpmu) {
        self.recording = pmu.is_recording();
        if self.recording {
            pmu.lbr_mut().clear();
        }
    }

    /// How many ticks a native stretch that starts in `ring` may last.
    pub fn native_ticks(&self, pmu: &Vpmu, ring: Ring) -> Option<u64> {
        let ticks = match self.guesses_rings(pmu) {
            true => self.ring_check_interval(pmu).saturating_sub(self.unassigned),
            false => cycles_left(pmu, ring),
        };
        Some(ticks.max(self.settings.shortest_stretch)).filter(|&ticks| ticks != u64::MAX)
    }

    /// Whether it matters which ring a stretch ran in, and that is not known.
    fn guesses_rings(&self, pmu: &Vpmu) -> bool {
        !self.settings.emulates_ring_0 && pmu.filters_rings()
    }

    /// The native run time after which the ring is looked at.
    fn ring_check_interval(&self, pmu: &Vpmu) -> u64 {
        let left = cycles_left(pmu, Ring::User).min(cycles_left(pmu, Ring::Kernel));
        // An overflow may be a few cycles away for as long as the guest stays in the other ring.
        let shortest = match self.last_ring {
            ring if cycles_left(pmu, ring) == left => 0,
            _ => self.settings.shortest_stretch.saturating_mul(8),
        };
        left.min(self.settings.ticks_per_second / RING_CHECKS).max(shortest)
    }

    /// Counts a native stretch that ended in `ring`. On `true`, raise the PMI.
    ///
    /// Nearly every exit that the guest causes is from ring 0, whatever ran before it. Only the ring
    /// at a moment that we chose is a fair sample, so the cycles wait for the next such moment.
    #[must_use]
    pub fn count_native(&mut self, pmu: &mut Vpmu, ring: Ring, mut ticks: u64) -> bool {
        if self.guesses_rings(pmu) {
            self.unassigned += ticks;
            if self.unassigned.saturating_add(NEAR_OVERFLOW) < self.ring_check_interval(pmu) {
                return false;
            }
            (ticks, self.last_ring) = (std::mem::take(&mut self.unassigned), ring);
        }
        let left = cycles_left(pmu, ring);
        let mut counted = ticks;
        if self.recording && ticks.saturating_add(NEAR_OVERFLOW) >= left {
            counted = ticks.min(left.saturating_sub(BURST_RESERVE));
            self.burst = Some(Burst { owed: ticks - counted, ring, ends_at: 0 });
        }
        counted != 0 && pmu.retire(ring, &cycles(counted))
    }

    /// Whether the engine is the better executor for `ring`, whatever the PMU does.
    pub fn prefers_engine(&self, ring: Ring) -> bool {
        self.settings.emulates_ring_0 && ring == Ring::Kernel
    }

    /// Whether the last native stretch ended in a burst that has not finished.
    pub fn is_bursting(&self) -> bool {
        self.burst.is_some()
    }

    /// The engine takes over. If `trapped`, it is for an instruction that could not run natively.
    pub fn enter_engine(&mut self, view: View, trapped: bool) {
        self.last_ring = view.ring;
        if trapped {
            self.linger_until = view.instructions + SHORT_WHILE;
        }
        if let Some(burst) = &mut self.burst {
            burst.ends_at = view.instructions + BURST_LIMIT;
        }
    }

    /// Pays the counters what they are owed. On `true`, raise the PMI.
    #[must_use]
    pub fn end_burst(&mut self, pmu: &mut Vpmu) -> bool {
        self.burst.take().is_some_and(|burst| pmu.retire(burst.ring, &cycles(burst.owed)))
    }

    /// Call this after every slice of the engine's, and before the first.
    pub fn next(&mut self, view: View) -> Next {
        self.observe(view);
        if view.pmu.is_pebs_due() {
            return Next::Engine(1);
        }
        if let Some(burst) = self.burst {
            return if view.pmu.lbr().is_full() {
                Next::EndBurst
            } else {
                Next::Engine(burst.ends_at - view.instructions)
            };
        }
        // KVM drops DEBUGCTL.BTF.
        if self.prefers_engine(view.ring)
            || view.pmu.steps_on_branches()
            || view.has_stops
            || view.has_breakpoints && self.settings.misses_breakpoints
        {
            return Next::Engine(LONG_WHILE);
        }
        let until = self.linger_until.max(self.handler_until).max(self.disabled_until);
        let near_overflow = Some(cycles_left(view.pmu, view.ring)).filter(|&n| n <= NEAR_OVERFLOW);
        match until.saturating_sub(view.instructions).max(near_overflow.unwrap_or(0)) {
            0 if self.needs_every_instruction(view.pmu) => Next::Recorded,
            0 => Next::Native,
            instructions => Next::Engine(instructions),
        }
    }

    fn needs_every_instruction(&self, pmu: &Vpmu) -> bool {
        // Linux asks for a PMI on events that only count, too, but theirs is hours away.
        let second = self.settings.ticks_per_second;
        let sample_is_due = || pmu.cycles_until_pmi().is_some_and(|left| left <= second);
        let needs_whole_stack =
            || pmu.call_stack_mode() || self.takes_snapshots || !sample_is_due();
        match self.settings.mode {
            Mode::Exact => pmu.is_counting() || pmu.is_recording(),
            Mode::Sampled => !pmu.counts_only_cycles() || pmu.is_recording() && needs_whole_stack(),
        }
    }

    fn observe(&mut self, view: View) {
        let now = view.instructions;
        let pmis = view.pmu.statistics().pmis;
        let took_pmi = std::mem::replace(&mut self.pmis_seen, pmis) != pmis;
        let records = view.pmu.statistics().pebs_records;
        let took_sample =
            took_pmi | (std::mem::replace(&mut self.records_seen, records) != records);
        let touched =
            std::mem::replace(&mut self.accesses_seen, view.pmu_accesses) != view.pmu_accesses;
        let last_ring = std::mem::replace(&mut self.last_ring, view.ring);

        let has_read =
            std::mem::replace(&mut self.lbr_reads_seen, view.lbr_reads) != view.lbr_reads;
        self.takes_snapshots |= has_read && self.had_history;
        if view.pmu.is_recording() {
            self.had_history = !view.pmu.call_stack_mode();
        }

        // The owed cycles are dropped with the burst: the counters may be someone else's by now.
        self.burst.take_if(|burst| took_sample || touched || view.halted || now >= burst.ends_at);

        let kernel_is_done = view.halted || (last_ring, view.ring) == (Ring::Kernel, Ring::User);
        if kernel_is_done {
            self.linger_until = 0;
        }
        if touched {
            self.linger_until = now + SHORT_WHILE;
            self.disabled_until = now + LONG_WHILE;
        }
        let is_disabled = view.pmu.model().has_counters() && view.pmu.is_globally_disabled();
        if !is_disabled || view.halted || view.ring == Ring::User {
            self.disabled_until = 0;
        }

        if took_pmi {
            (self.handler, self.handler_until) = (Handler::Awaited, now + SHORT_WHILE);
        } else if now < self.handler_until {
            match (self.handler, view.nmi_blocked) {
                (Handler::Awaited, true) => {
                    (self.handler, self.handler_until) = (Handler::Running, now + LONG_WHILE);
                }
                (Handler::Running, false) => self.handler_until = 0,
                _ if kernel_is_done => self.handler_until = 0,
                _ => {}
            }
        }
    }
}

/// The cycles in `ring` up to the next PMI, or `u64::MAX`.
fn cycles_left(pmu: &Vpmu, ring: Ring) -> u64 {
    let headroom = pmu.headroom(ring);
    headroom.cycles.min(headroom.reference_cycles)
}

fn cycles(count: u64) -> Events {
    Events { cycles: count, reference_cycles: count, ..Events::default() }
}

#[cfg(test)]
mod tests;
