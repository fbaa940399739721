//! What interruptions cost the built-in guest's ring-3 workload on this host's KVM.

use perfvisor_tests::builtin::Measured;

use crate::paired::{Bench, Spread};
use crate::turns::{added_seconds, take_turns};

/// About ten seconds, the usual length of a profile. The engine's first sight of the code costs as
/// much as a hundred samples, and is included.
pub const ROUNDS: u64 = 2_000_000;

/// One side of a pair.
pub struct Side {
    arguments: String,
    /// The rate at which the guest samples itself, or 0.
    hz: u32,
    /// The CPU time of starting and ending the VM.
    fixed_seconds: f64,
}

impl Side {
    pub fn new(arguments: &str, hz: u32) -> Self {
        let arguments = format!("--accel kvm {arguments}");
        let mut side = Self { arguments, hz, fixed_seconds: 0.0 };
        side.fixed_seconds = Spread::of((0..5).map(|_| side.seconds(&side.run(0)))).median;
        side
    }

    /// With no PMU and no profile.
    pub fn plain() -> Self {
        Self::new("--vpmu off", 0)
    }

    pub fn run(&self, rounds: u64) -> Measured {
        Measured::run(&self.arguments, &self.cmdline(rounds))
    }

    /// The CPU time of the whole process, less that of a run that does no work.
    pub fn seconds(&self, run: &Measured) -> f64 {
        run.stats.get("cpu_seconds") - self.fixed_seconds
    }

    fn cmdline(&self, rounds: u64) -> String {
        format!("mode=time hz={} rounds={rounds}", self.hz)
    }
}

pub struct Cost {
    /// Of one sample.
    pub microseconds: f64,
    /// The samples taken, over those that the rate calls for.
    pub delivered: f64,
}

/// Compares `ours` with the plain side, and prints the result. It should take `hz` samples a second,
/// and `samples` says how many it took in a run alone.
pub fn cost(
    bench: &Bench,
    ours: &Side,
    (hz, rounds): (u32, u64),
    samples: impl FnOnce(&Measured) -> f64,
) -> Cost {
    let alone = ours.run(rounds);
    let rate = samples(&alone) / ours.seconds(&alone);
    let peer = Side::plain();
    let prepare = |side: &Side| Measured::prepare(&side.arguments, &side.cmdline(rounds));
    let (ratios, microseconds): (Vec<_>, Vec<_>) = (0..bench.rounds())
        .map(|_| {
            let [(vm, read), (peer_vm, read_peer)] = [ours, &peer].map(prepare);
            let [run, peer_run] = take_turns([vm, peer_vm]);
            let (run, peer_run) = (read(run), read_peer(peer_run));
            assert_eq!(run.value("result"), peer_run.value("result"));
            let (seconds, peer_seconds) = (ours.seconds(&run), peer.seconds(&peer_run));
            eprintln!("  {seconds:.3} s against {peer_seconds:.3} s");
            let added = added_seconds([seconds, peer_seconds], hz);
            (1.0 + added / peer_seconds, 1e6 * added / (seconds * rate))
        })
        .unzip();
    let (ratio, each) = (Spread::of(ratios), Spread::of(microseconds));
    println!("  {:<32} {ratio}", "ratio of CPU times");
    println!("  {:<32} {each} µs", "one sample");
    Cost { microseconds: each.median, delivered: rate / f64::from(hz) }
}
