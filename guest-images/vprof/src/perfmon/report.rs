//! Prints the counts of `vprof perfmon stat`.

use std::time::Duration;

use serde_json::json;

use super::catalog::EventInfo;

/// How often one event happened.
pub struct Count {
    pub source: &'static str,
    pub event: &'static EventInfo,
    pub units: Vec<u64>,
}

impl Count {
    fn total(&self) -> u64 {
        self.units.iter().sum()
    }
}

pub struct Report {
    pub counts: Vec<Count>,
    pub elapsed: Duration,
}

impl Report {
    pub fn json(&self) -> String {
        let event = |count: &Count| {
            let Count { source, event, units } = count;
            let value = json!({ "source": source, "total": count.total(), "units": units });
            (event.name.to_owned(), value)
        };
        let events: serde_json::Map<_, _> = self.counts.iter().map(event).collect();
        format!("{:#}\n", json!({ "seconds": self.elapsed.as_secs_f64(), "events": events }))
    }

    pub fn table(&self, is_per_cpu: bool) -> String {
        let columns = |count: &Count| match count.source {
            "core" if is_per_cpu => count.units.len(),
            _ => 0,
        };
        let mut text = format!("{:<8}{:<18}{:>16}", "source", "event", "total");
        for vcpu in 0..self.counts.iter().map(columns).max().unwrap_or(0) {
            text += &format!("{:>16}", format!("vCPU {vcpu}"));
        }
        for count in &self.counts {
            text += &format!("\n{:<8}{:<18}", count.source, count.event.name);
            for value in [count.total()].iter().chain(&count.units[..columns(count)]) {
                text += &format!(" {value:>15}");
            }
        }
        text += &format!("\n\n{:.6} seconds elapsed\n", self.elapsed.as_secs_f64());
        text + &self.caveat().unwrap_or_default()
    }

    /// Says so if the engine's counts cover only a part of the run.
    fn caveat(&self) -> Option<String> {
        let total = |name| self.counts.iter().find(|it| it.event.name == name).map(Count::total);
        let (run_time, engine_time) = (total("run-time")?, total("engine-time")?);
        let share = 100.0 * engine_time as f64 / run_time as f64;
        (total("kvm-exits")? > 0).then(|| {
            format!("instructions and branches cover the {share:.1}% of run time in the engine\n")
        })
    }
}
