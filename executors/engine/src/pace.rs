//! How many instructions the engine can run before a timer is due.

use vpmu::Ring;

/// What an instruction is taken to need, in ticks, unless it has lately been slower, and at worst.
const USUAL: u64 = 64;
const SLOWEST: u64 = 2048;
/// No timer makes a slice shorter than this.
const SHORTEST_SLICE: u64 = 64;

/// Slices shrink as a timer nears, so that even code which misses every cache does not run far past it.
pub(crate) struct Pace {
    /// For each ring, since a timer's handler says nothing of the code that it has interrupted.
    ticks_per_instruction: [u64; 2],
    ring: Ring,
    /// The host's TSC and the count of instructions at the start of the last slice.
    last: Option<(u64, u64)>,
}

impl Pace {
    pub fn new() -> Self {
        Self { ticks_per_instruction: [USUAL; 2], ring: Ring::Kernel, last: None }
    }

    /// The time since the last slice began says nothing of its instructions.
    pub fn forget_last(&mut self) {
        self.last = None;
    }

    /// A slice begins `now` in `ring`, after this many `instructions` in all.
    #[inline]
    pub fn observe(&mut self, ring: Ring, now: u64, instructions: u64) {
        let pace =
            &mut self.ticks_per_instruction[std::mem::replace(&mut self.ring, ring) as usize];
        if let Some((then, before)) = self.last.replace((now, instructions))
            && instructions - before >= SHORTEST_SLICE
        {
            let (ticks, ran) = (now.saturating_sub(then), instructions - before);
            *pace = match ticks > ran * (*pace / 2) {
                true => (2 * (ticks / ran)).clamp(USUAL, SLOWEST),
                false => (*pace - *pace / 8).max(USUAL),
            };
        }
    }

    /// How many instructions even slow code does not pass within `ticks`.
    #[inline]
    pub fn instructions_in(&self, ticks: u64) -> u64 {
        (ticks / self.ticks_per_instruction[self.ring as usize]).max(SHORTEST_SLICE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_code_does_not_run_past_its_timer() {
        for cost in [1, 50, 130, 900] {
            let (mut pace, mut now, mut instructions) = (Pace::new(), 0, 0);
            for round in 0..10 {
                let (deadline, mut slices) = (now + 3_000_000, 0);
                while now < deadline {
                    pace.observe(Ring::User, now, instructions);
                    let length = pace.instructions_in(deadline - now);
                    (now, instructions) = (now + length * cost, instructions + length);
                    slices += 1;
                }
                assert!(round == 0 || now - deadline <= SHORTEST_SLICE * cost, "{cost}");
                assert!(slices < 600, "{slices} at {cost}");
                for _ in 0..20 {
                    pace.observe(Ring::Kernel, now, instructions);
                    (now, instructions) = (now + 1000, instructions + 1000);
                }
            }
        }
    }
}
