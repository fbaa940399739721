//! Random choices for tests, which a fuzzer's input can dictate.
//!
//! An input is a seed of eight bytes, and then the first choices spelled out. Once those run out
//! the seed supplies the rest, so a generator that retries until it is content always ends. One
//! generator thus serves a seeded test and a coverage-guided fuzzer.

#![forbid(unsafe_code)]

use std::ops::{Bound, RangeBounds};

/// A source of choices, with the methods of [`fastrand::Rng`].
pub struct Rng {
    dictated: std::vec::IntoIter<u8>,
    seeded: fastrand::Rng,
}

macro_rules! integers {
    ($($type:ident)*) => {$(
        /// A number in `range`, which must not be empty.
        pub fn $type(&mut self, range: impl RangeBounds<$type>) -> $type {
            let low = match range.start_bound() {
                Bound::Included(&low) => low,
                Bound::Excluded(&low) => low + 1,
                Bound::Unbounded => $type::MIN,
            };
            let high = match range.end_bound() {
                Bound::Included(&high) => high,
                Bound::Excluded(&high) => high - 1,
                Bound::Unbounded => $type::MAX,
            };
            assert!(low <= high, "the range is empty");
            match self.take((high as i128 - low as i128) as u64) {
                Some(offset) => low.wrapping_add(offset as $type),
                None => self.seeded.$type(low..=high),
            }
        }
    )*};
}

impl Rng {
    /// Choices that `seed` makes.
    pub fn with_seed(seed: u64) -> Self {
        Self::from_bytes(&seed.to_le_bytes())
    }

    /// Choices that `input` makes.
    pub fn from_bytes(input: &[u8]) -> Self {
        let (seed, dictated) = input.split_first_chunk().unwrap_or((&[0; 8], &[]));
        let seeded = fastrand::Rng::with_seed(u64::from_le_bytes(*seed));
        Self { dictated: Vec::from(dictated).into_iter(), seeded }
    }

    /// Whether the input dictates more. Any choice among two or more uses some of it up.
    pub fn has_input(&self) -> bool {
        self.dictated.len() != 0
    }

    /// A source for bulk data, which would otherwise use up the input.
    pub fn fork(&mut self) -> Self {
        Self::with_seed(self.u64(..))
    }

    integers!(u8 u16 u32 u64 usize i8 i32 i64);

    /// Either value.
    pub fn bool(&mut self) -> bool {
        self.take(1).map_or_else(|| self.seeded.bool(), |bit| bit == 1)
    }

    /// One of `items`, if there are any.
    pub fn choice<I>(&mut self, items: I) -> Option<I::Item>
    where
        I: IntoIterator<IntoIter: ExactSizeIterator>,
    {
        let mut items = items.into_iter();
        let last = items.len().checked_sub(1)?;
        items.nth(self.usize(..=last))
    }

    /// Overwrites all of `bytes`.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (first, rest) = bytes.split_at_mut(self.dictated.len().min(bytes.len()));
        first.iter_mut().zip(&mut self.dictated).for_each(|(byte, value)| *byte = value);
        self.seeded.fill(rest);
    }

    /// Up to `largest`, from as few bytes as hold it. A whole word is taken as it stands, so that
    /// a fuzzer can plant a value that it saw compared.
    fn take(&mut self, largest: u64) -> Option<u64> {
        if !self.has_input() {
            return None;
        }
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..(u64::BITS - largest.leading_zeros()).div_ceil(8) as usize]);
        let value = u64::from_le_bytes(bytes);
        Some(largest.checked_add(1).map_or(value, |count| value % count))
    }
}

/// `count` seeded inputs of `length` bytes: a quick test's cases, or a fuzzer's first corpus.
pub fn inputs(count: u64, length: usize) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(move |seed| {
        let mut input = vec![0; length];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        input
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_dictates_until_it_runs_out() {
        let mut rng = Rng::from_bytes(&[7, 0, 0, 0, 0, 0, 0, 0, 13, 0x78, 0x56, 0x34, 0x12, 1, 3]);
        assert_eq!((rng.u64(100..110), rng.u32(..)), (103, 0x1234_5678));
        assert_eq!((rng.i8(-2..=2), rng.choice(["a", "b"])), (-1, Some("b")));
        assert!(!rng.has_input());
        assert_eq!(rng.u64(..), Rng::with_seed(7).u64(..));
    }
}
