//! Chooses the time to a vCPU's next sample.

use std::time::Duration;

/// Each interval is off by up to this share, so that samples do not beat with a guest's own timers.
const JITTER: f64 = 0.25;
/// The estimate of a sample's cost follows about this many samples.
const MEMORY: f64 = 16.0;
/// One slow sample, such as the first in a new program, counts as at most this many usual ones.
const OUTLIER: f64 = 4.0;
/// What a sample is taken to cost until one has been measured, in seconds.
const FIRST_ESTIMATE: f64 = 20e-6;
const LONGEST_INTERVAL: f64 = 3600.0;

pub struct Pace {
    /// The interval that was asked for, in seconds.
    period: f64,
    /// The share of run time that sampling may cost.
    budget: Option<f64>,
    cost: f64,
    interval: Duration,
}

impl Pace {
    pub fn new(hz: u32, budget: Option<f64>) -> Self {
        let period = 1.0 / f64::from(hz);
        let mut pace = Self { period, budget, cost: FIRST_ESTIMATE, interval: Duration::ZERO };
        pace.charge(Duration::from_secs_f64(FIRST_ESTIMATE));
        pace
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    /// Takes note of what a sample cost, and moves on to the next interval.
    pub fn charge(&mut self, cost: Duration) {
        self.cost += (cost.as_secs_f64().min(OUTLIER * self.cost) - self.cost) / MEMORY;
        let affordable = self.budget.map_or(0.0, |budget| self.cost / budget);
        let jitter = 1.0 + JITTER * (2.0 * fastrand::f64() - 1.0);
        let seconds = self.period.max(affordable).min(LONGEST_INTERVAL);
        self.interval = Duration::from_secs_f64(seconds * jitter);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settled_rate(mut pace: Pace, cost: Duration) -> f64 {
        fastrand::seed(1);
        let intervals = (0..2000).map(|_| {
            pace.charge(cost);
            pace.interval().as_secs_f64()
        });
        1000.0 / intervals.skip(1000).sum::<f64>()
    }

    #[test]
    fn a_budget_lowers_the_rate_only_when_it_must() {
        let (cheap, dear) = (Duration::from_micros(5), Duration::from_micros(200));
        for (budget, cost, expected) in
            [(None, dear, 1000.0), (Some(0.01), cheap, 1000.0), (Some(0.01), dear, 50.0)]
        {
            let rate = settled_rate(Pace::new(1000, budget), cost);
            assert!((rate / expected - 1.0).abs() < 0.02, "{rate} Hz for {budget:?}, {cost:?}");
        }
    }
}
