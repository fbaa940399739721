//! A wave's loads, stores and atomics. Every lane's address is checked here, and nowhere else.

use abi::profiler::{HWPM_OUT_OF_BOUNDS, HWPM_READ_BYTES, HWPM_WRITE_BYTES};
use gpu_isa::{Atomic, Lanes, Space, WAVE_LANES};

use super::wave::{Surroundings, lanes_in};
use crate::counts::ChipCounts;

const WORD_BYTES: u64 = 4;

/// One space, as a wave sees it.
pub struct Memory<'a> {
    words: &'a mut [u32],
    /// The words that a lane can address, and the distance from one lane's to the next one's.
    length: usize,
    lane_stride: usize,
    is_buffer: bool,
    chip: &'a mut ChipCounts,
}

impl<'a> Memory<'a> {
    pub fn of(space: Space, around: &'a mut Surroundings<'_>, private: &'a mut [u32]) -> Self {
        let (words, lane_stride) = match space {
            Space::Buffer(slot) => {
                let buffer = around.buffers.get_mut(&around.dispatch.buffers[slot as usize]);
                (buffer.expect("a bound buffer cannot be freed").as_mut_slice(), 0)
            }
            Space::Shared => (&mut *around.shared, 0),
            Space::Private => {
                let stride = private.len() / WAVE_LANES;
                (private, stride)
            }
        };
        let length = if space == Space::Private { lane_stride } else { words.len() };
        let is_buffer = matches!(space, Space::Buffer(_));
        Self { words, length, lane_stride, is_buffer, chip: around.chip }
    }

    pub fn size_bytes(&self) -> u32 {
        self.length as u32 * WORD_BYTES as u32
    }

    /// Calls `access` with each lane and its word, or with a word of zero that is then dropped.
    /// The bytes accessed in a buffer are added to each counter in `traffic`.
    #[inline(always)]
    fn for_each(
        self,
        (lanes, bases, offset): (u32, &Lanes, u32),
        traffic: &[usize],
        mut access: impl FnMut(usize, &mut u32),
    ) {
        let mut missed = 0;
        for lane in lanes_in(lanes) {
            let address = u64::from(bases[lane]) + u64::from(offset);
            let index = (address / WORD_BYTES) as usize;
            if address.is_multiple_of(WORD_BYTES) && index < self.length {
                access(lane, &mut self.words[lane * self.lane_stride + index]);
            } else {
                access(lane, &mut 0);
                missed += 1;
            }
        }
        self.chip[HWPM_OUT_OF_BOUNDS] += missed;
        if self.is_buffer {
            for &counter in traffic {
                self.chip[counter] += (u64::from(lanes.count_ones()) - missed) * WORD_BYTES;
            }
        }
    }

    pub fn load(self, lanes: u32, bases: &Lanes, offset: u32, register: &mut Lanes) {
        let load = |lane: usize, word: &mut u32| register[lane] = *word;
        self.for_each((lanes, bases, offset), &[HWPM_READ_BYTES], load);
    }

    pub fn store(self, lanes: u32, bases: &Lanes, offset: u32, values: &Lanes) {
        let store = |lane: usize, word: &mut u32| *word = values[lane];
        self.for_each((lanes, bases, offset), &[HWPM_WRITE_BYTES], store);
    }

    pub fn update(
        self,
        operation: Atomic,
        lanes: u32,
        bases: &Lanes,
        offset: u32,
        values: &Lanes,
        register: &mut Lanes,
    ) {
        let update = |lane: usize, word: &mut u32| {
            let new = operation.evaluate(*word, values[lane], register[lane]);
            register[lane] = std::mem::replace(word, new);
        };
        self.for_each((lanes, bases, offset), &[HWPM_READ_BYTES, HWPM_WRITE_BYTES], update);
    }
}
