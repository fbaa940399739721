//! `/metrics`: the `--stats` counters and the profiler's own, in Prometheus's text format.

use std::fmt::{Display, Write};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use engine::Cpu;
use handover::Stats;
use profile::{Label, Profiler};
use rustix::time::{ClockId, clock_gettime};
use sync::lock;

use crate::machine::Machine;
use crate::vcpu::{ExitRequester, Observer, Tick};

/// How long a scrape waits for running vCPUs to bring their figures up to date.
const PATIENCE: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// One vCPU's figures, as of the last time that its executor gave it back.
#[derive(Clone, Copy, Default)]
struct Published {
    stats: Stats,
    updates: u64,
    is_running: bool,
}

struct Publisher(Arc<Mutex<Published>>);

impl Observer for Publisher {
    fn interval(&mut self) -> Option<Duration> {
        lock(&self.0).is_running = true;
        None
    }

    fn sample(&mut self, _: &Cpu, _: Tick) -> usize {
        0
    }

    fn observe(&mut self, cpu: &Cpu, stats: &Stats) {
        let mut own = lock(&self.0);
        *own = Published { stats: *stats, updates: own.updates + 1, is_running: !cpu.state.halted };
    }
}

pub struct Metrics {
    vcpus: Vec<Arc<Mutex<Published>>>,
    requester: ExitRequester,
    ticks_per_second: f64,
    profiler: Profiler,
    labels: Vec<Label>,
}

impl Metrics {
    pub fn attach(machine: &mut Machine, profiler: Profiler, labels: Vec<Label>) -> Self {
        let mut vcpus = Vec::new();
        machine.add_observer(|index| {
            vcpus.push(Arc::default());
            Publisher(Arc::clone(&vcpus[index]))
        });
        let ticks_per_second = 1e3 * f64::from(machine.clock().host_khz());
        Self { vcpus, requester: machine.exit_requester(), ticks_per_second, profiler, labels }
    }

    fn current_stats(&self) -> Stats {
        let before: Vec<_> = self.vcpus.iter().map(|vcpu| lock(vcpu).updates).collect();
        self.requester.request_all();
        let (deadline, mut total) = (Instant::now() + PATIENCE, Stats::default());
        for (vcpu, updates) in self.vcpus.iter().zip(before) {
            let is_stale = |now: Published| now.is_running && now.updates == updates;
            while is_stale(copy(vcpu)) && Instant::now() < deadline {
                thread::sleep(POLL_INTERVAL);
            }
            total += copy(vcpu).stats;
        }
        total
    }

    pub fn render(&self) -> String {
        let (stats, profiler) = (self.current_stats(), self.profiler.totals());
        let mut page = Page { text: String::new(), labels: &self.labels, family: String::new() };
        page.family("perfvisor_vcpus", "gauge", "The number of vCPUs").value(self.vcpus.len());

        page.counter("exits", "Exits from native execution, by reason");
        for (reason, _, count) in stats.exits.entries() {
            page.series(Some(("reason", reason)), count);
        }
        let traps = stats.exits.pmu_msr + stats.exits.other_msr;
        page.counter("msr_traps", "Exits for an MSR access").value(traps);
        for (name, label, count) in stats.counts.entries() {
            page.counter(name, &format!("The count of {label}")).value(count);
        }
        for (name, help, ticks) in [
            ("engine_seconds", "Time that vCPUs spent in the engine", stats.engine_ticks),
            ("native_seconds", "Time that vCPUs spent in native execution", stats.native_ticks),
            ("switch_seconds", "Time spent moving vCPUs' state", stats.switch_ticks),
        ] {
            page.counter(name, help).value(ticks as f64 / self.ticks_per_second);
        }
        let cpu_time = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        page.family("process_cpu_seconds_total", "counter", "The CPU time of the whole process")
            .value(cpu_time.unwrap_or_default().as_secs_f64());

        page.counter("profile_samples", "Samples taken by the host").value(profiler.samples);
        page.counter("profile_samples_lost", "Samples for which there was no room")
            .value(profiler.lost);
        page.counter("profile_sampled_seconds", "The vCPU run time that the samples stand for")
            .value(profiler.sampled_time.as_secs_f64());
        page.counter("profile_overhead_seconds", "Time spent on profiling, by kind of thread");
        page.series(Some(("thread", "vcpu")), profiler.vcpu_overhead.as_secs_f64());
        page.series(Some(("thread", "background")), profiler.background_overhead.as_secs_f64());
        page.text
    }
}

/// A vCPU takes the same lock, so it is held for no longer than this.
fn copy(vcpu: &Mutex<Published>) -> Published {
    *lock(vcpu)
}

struct Page<'a> {
    text: String,
    labels: &'a [Label],
    /// The name of the metric that is being written.
    family: String,
}

impl Page<'_> {
    fn family(&mut self, name: &str, kind: &str, help: &str) -> &mut Self {
        let _ = writeln!(self.text, "# HELP {name} {help}.\n# TYPE {name} {kind}");
        self.family = name.into();
        self
    }

    fn counter(&mut self, name: &str, help: &str) -> &mut Self {
        self.family(&format!("perfvisor_{name}_total"), "counter", help)
    }

    fn value(&mut self, value: impl Display) {
        self.series(None, value);
    }

    fn series(&mut self, own: Option<(&str, &str)>, value: impl Display) {
        let labels = own.into_iter().chain(self.labels.iter().map(|l| (l.key(), l.value())));
        let escape =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let pairs: Vec<_> =
            labels.map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
        let braces =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(self.text, "{}{braces} {value}", self.family);
    }
}
