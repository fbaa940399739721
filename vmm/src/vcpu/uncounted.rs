//! Tells the user of events that the guest asks for and the PMU cannot count, which would read as zero.

use std::sync::Mutex;

use sync::lock;

/// A guest that goes through every encoding gets no more lines than this.
const MOST_REPORTED: usize = 16;

static REPORTED: Mutex<Vec<u16>> = Mutex::new(Vec::new());

/// perf's name for the event with this unit mask and event select.
fn name(event: u16) -> Option<&'static str> {
    Some(match event {
        0x4F2E => "cache-references",
        0x412E => "cache-misses",
        0x00C5 => "branch-misses",
        0x01A4 => "slots",
        0x81D0 => "L1-dcache-loads",
        0x82D0 => "L1-dcache-stores",
        0xE124 => "L1-dcache-load-misses",
        0xE424 => "L1-icache-load-misses",
        0x012A | 0x012B => "an LLC or other offcore event",
        0x0E12 => "dTLB-load-misses",
        0x0E13 => "dTLB-store-misses",
        0x0E11 => "iTLB-load-misses",
        0x01CD => "mem-loads",
        0x02CD => "mem-stores",
        _ => return None,
    })
}

/// Says, once for each, that `events` are not counted.
pub fn report(events: &[u16]) {
    for &event in events {
        let mut reported = lock(&REPORTED);
        if reported.len() < MOST_REPORTED && !reported.contains(&event) {
            reported.push(event);
            let name = name(event).map_or_else(String::new, |name| format!(" ({name})"));
            log::warn!(
                "the guest counts the event r{event:x}{name}, which this PMU cannot measure: it reads \
                 as zero, and gives no samples"
            );
        }
    }
}
