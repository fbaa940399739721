//! Bounds the sets of labels that a VM gives to a profile store.
//!
//! Pyroscope makes a series of each set of sample labels, allows a tenant 5,000 of them, and counts one
//! until ten minutes after its last use. A guest can make up new process names and cgroups without end.

use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use sync::lock;

/// No more sets than this are used within one `LIFETIME`.
const MOST_SETS: usize = 32;
const LIFETIME: Duration = Duration::from_secs(15 * 60);
/// A set is used only in a profile of which it has one part in this many, so the busy ones find room.
const SMALLEST_SHARE: u32 = 100;

/// A process's name, and its cgroup.
pub(crate) type LabelSet = (String, Option<Arc<str>>);

/// The sets of labels that one VM has lately used.
#[derive(Default)]
pub struct Series(Mutex<FxHashMap<LabelSet, Instant>>);

impl Series {
    /// Given the time of each set in a profile, picks those that may be used.
    pub(crate) fn admit(
        &self,
        times: FxHashMap<LabelSet, Duration>,
        now: Instant,
    ) -> FxHashSet<LabelSet> {
        let mut used = lock(&self.0);
        used.retain(|_, last| now.saturating_duration_since(*last) < LIFETIME);
        let mut admit = |set: &LabelSet| {
            let has_room = used.len() < MOST_SETS || used.contains_key(set);
            has_room.then(|| used.insert(set.clone(), now)).is_some()
        };
        busiest(times).into_iter().filter(|set| admit(set)).collect()
    }
}

fn busiest<T: Hash>(times: FxHashMap<T, Duration>) -> Vec<T> {
    let least = times.values().sum::<Duration>() / SMALLEST_SHARE;
    let mut sets: Vec<_> = times.into_iter().filter(|&(_, time)| time >= least).collect();
    sets.sort_by_key(|&(_, time)| std::cmp::Reverse(time));
    sets.into_iter().map(|(set, _)| set).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_that_makes_up_names_gets_a_bounded_number_and_keeps_its_busy_one() {
        let (series, start, server) =
            (Series::default(), Instant::now(), ("server".to_owned(), None));
        let mut history = Vec::new();
        for scrape in 0..400 {
            let jobs = (0..50)
                .map(|job| ((format!("job-{scrape}-{job}"), None), Duration::from_secs(job)));
            let times = jobs.chain([(server.clone(), Duration::from_secs(1000))]).collect();
            history.push(series.admit(times, start + Duration::from_secs(10 * scrape)));
            assert!(history[scrape as usize].contains(&server));
        }
        let in_eleven_minutes =
            history.windows(66).map(|it| FxHashSet::from_iter(it.iter().flatten()).len());
        assert_eq!(in_eleven_minutes.max(), Some(MOST_SETS));
        assert!(
            FxHashSet::from_iter(history.iter().flatten()).len() > 4 * MOST_SETS,
            "none expired"
        );
    }
}
