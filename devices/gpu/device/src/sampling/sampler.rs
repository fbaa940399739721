//! Decides which cycles a running sampler samples.
//!
//! A fixed period would keep hitting the same instructions of a loop whose length divides it. So
//! the cycles are cut into windows, and one cycle of each is picked at random: the count is exact,
//! and every instruction has the same chance.

use abi::gpu::{Format, METHOD_HOST_TRAP, METHOD_STOCHASTIC, Sample};

use crate::state::{Restored, SamplerState, check};

/// A host trap looks at the clock once in each window of this many cycles.
const HOST_TRAP_WINDOW: u64 = 256;

#[derive(Clone)]
pub struct Sampler {
    window: u64,
    /// The place in its window of the next cycle picked, and the cycles before it.
    pick: u64,
    cycles_until_due: u64,
    random_state: u64,
    timer: Option<Timer>,
}

/// A host trap's timer, in nanoseconds.
#[derive(Clone)]
struct Timer {
    period: u64,
    deadline: u64,
}

impl Timer {
    /// Ticks that pass while the GPU is idle, or off the host's CPU, have no wave to sample.
    fn has_ticked(&mut self, now: u64) -> bool {
        let Some(late_by) = now.checked_sub(self.deadline) else { return false };
        self.deadline = now.saturating_add(self.period - late_by % self.period);
        true
    }
}

impl Sampler {
    pub fn new(settings: &Format, seed: u64, now: u64) -> Self {
        let timer = (settings.method == METHOD_HOST_TRAP).then(|| {
            let period = settings.interval * 1000;
            Timer { period, deadline: now.saturating_add(period) }
        });
        let window = if timer.is_some() { HOST_TRAP_WINDOW } else { settings.interval };
        let mut sampler =
            Self { window, pick: window, cycles_until_due: 0, random_state: seed, timer };
        sampler.pick_next();
        sampler
    }

    fn pick_next(&mut self) {
        let mut random = fastrand::Rng::with_seed(self.random_state);
        let rest_of_window = self.window - self.pick;
        self.pick = random.u64(..self.window);
        self.cycles_until_due = rest_of_window + self.pick;
        self.random_state = random.get_seed();
    }

    pub fn method(&self) -> u32 {
        if self.timer.is_some() { METHOD_HOST_TRAP } else { METHOD_STOCHASTIC }
    }

    pub fn cycles_until_due(&self) -> u64 {
        self.cycles_until_due
    }

    pub fn advance(&mut self, cycles: u64) {
        self.cycles_until_due -= cycles;
    }

    /// The record to deliver for the wave that is about to issue, if this is a cycle to sample.
    pub fn consider(&mut self, sample: Sample) -> Option<Sample> {
        if self.cycles_until_due != 0 {
            return None;
        }
        self.pick_next();
        let Some(timer) = &mut self.timer else { return Some(sample) };
        timer.has_ticked(sample.timestamp).then_some(Sample { snapshot: [0; 3], ..sample })
    }

    pub fn save(&self) -> SamplerState {
        let Self { pick, cycles_until_due, random_state, .. } = *self;
        let deadline = self.timer.as_ref().map(|timer| timer.deadline);
        SamplerState { method: self.method(), pick, cycles_until_due, random_state, deadline }
    }

    pub fn restore(saved: &SamplerState, settings: &Format) -> Restored<Self> {
        let SamplerState { pick, cycles_until_due, random_state, deadline, .. } = *saved;
        let Self { window, timer, .. } = Self::new(settings, 0, 0);
        let is_valid =
            pick < window && cycles_until_due < 2 * window && timer.is_some() == deadline.is_some();
        check(is_valid, "a sampler")?;
        let timer = timer.zip(deadline).map(|(timer, deadline)| Timer { deadline, ..timer });
        Ok(Self { window, pick, cycles_until_due, random_state, timer })
    }
}
