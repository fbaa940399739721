//! The 256-bit registers IRR, ISR and TMR.

/// One bit for each interrupt vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct VectorSet(pub [u32; 8]);

impl VectorSet {
    pub fn contains(&self, vector: u8) -> bool {
        self.0[usize::from(vector / 32)] & 1 << (vector % 32) != 0
    }

    pub fn set(&mut self, vector: u8, is_member: bool) {
        let (word, bit) = (&mut self.0[usize::from(vector / 32)], 1 << (vector % 32));
        *word = if is_member { *word | bit } else { *word & !bit };
    }

    pub fn highest(&self) -> Option<u8> {
        let index = self.0.iter().rposition(|&word| word != 0)?;
        Some(index as u8 * 32 + self.0[index].ilog2() as u8)
    }

    /// One of the eight 32-bit registers that make up the set.
    pub fn word(&self, index: u32) -> u32 {
        self.0[index as usize]
    }
}
