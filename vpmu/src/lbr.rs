//! The Architectural LBR registers of one core: controls, branch records and the last event record.

use cpuid::{LINEAR_ADDRESS_BITS, PmuModel};
use xsave::{Fault, LbrComponent};

use crate::msr::{Field, LbrMsr, MAX_LBR_DEPTH};
use crate::{Branch, BranchKind, GeneralProtection, Ring, checked, flag};

// IA32_LBR_CTL.
const LBR_EN: u64 = 1 << 0;
const OS: u64 = 1 << 1;
const USR: u64 = 1 << 2;
const CALL_STACK: u64 = 1 << 3;
const BRANCH_TYPES: u64 = 0x7F << 16;

/// The bits of IA32_LBR_DEPTH that are not reserved: a depth is a multiple of 8.
const DEPTH_BITS: u64 = 0xF8;
const INFO_TYPE_SHIFT: u32 = 56;
/// The source of a branch that comes from a ring which is not recorded.
const HIDDEN_SOURCE: u64 = u64::MAX;

/// One branch record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LbrEntry {
    /// IA32_LBR_x_FROM_IP.
    pub from: u64,
    /// IA32_LBR_x_TO_IP.
    pub to: u64,
    /// IA32_LBR_x_INFO.
    pub info: u64,
}

impl LbrEntry {
    fn get(&self, field: Field) -> u64 {
        match field {
            Field::From => self.from,
            Field::To => self.to,
            Field::Info => self.info,
        }
    }

    fn set(&mut self, field: Field, value: u64) {
        match field {
            Field::From => self.from = canonical(value),
            Field::To => self.to = canonical(value),
            Field::Info => self.info = value,
        }
    }

    fn to_words(self) -> [[u8; 8]; 3] {
        [self.from.to_le_bytes(), self.to.to_le_bytes(), self.info.to_le_bytes()]
    }

    fn from_words(&[from, to, info]: &[[u8; 8]; 3]) -> Self {
        let [from, to, info] = [from, to, info].map(u64::from_le_bytes);
        Self { from: canonical(from), to: canonical(to), info }
    }
}

/// All that XSAVE state component 15 holds.
///
/// A [`Vpmu`](crate::Vpmu) has one. A host thread that runs several vCPUs can keep a single live
/// stack, as a core does, and move each vCPU's state through it with an [`LbrImage`](crate::LbrImage).
#[derive(Clone, Debug)]
pub struct LbrStack {
    depth_mask: u8,
    /// The bits of IA32_LBR_CTL that exist.
    control_bits: u64,
    /// The filter bits that do not exist, and so let everything pass.
    implied_filters: u64,
    control: u64,
    depth: usize,
    last_event: LbrEntry,
    /// A ring, so that a new record moves no other. Entry n is at `newest + n`.
    ring: Box<[LbrEntry; MAX_LBR_DEPTH]>,
    newest: usize,
}

impl LbrStack {
    /// The registers after reset.
    pub fn new(model: &PmuModel) -> Self {
        let filters = flag(model.has_lbr_ring_filter(), OS | USR)
            | flag(model.has_lbr_type_filter(), BRANCH_TYPES);
        Self {
            depth_mask: model.lbr_depth_mask(),
            control_bits: LBR_EN | filters | flag(model.has_lbr_call_stack(), CALL_STACK),
            implied_filters: (OS | USR | BRANCH_TYPES) & !filters,
            control: 0,
            depth: model.lbr_depth(),
            last_event: LbrEntry::default(),
            ring: Box::new([LbrEntry::default(); MAX_LBR_DEPTH]),
            newest: 0,
        }
    }

    /// IA32_LBR_DEPTH.
    #[inline]
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Every entry below the depth, newest first. Those never written are zero.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = LbrEntry> {
        (0..self.depth).map(|n| self.ring[self.slot(n)])
    }

    /// Whether even the oldest entry holds a record.
    pub fn is_full(&self) -> bool {
        self.depth != 0 && self.ring[self.slot(self.depth - 1)] != LbrEntry::default()
    }

    /// Whether every register but the depth is zero, so that a save may be skipped.
    pub fn is_initial(&self) -> bool {
        self.control == 0
            && self.entries().chain([self.last_event]).all(|entry| entry == LbrEntry::default())
    }

    /// Zeroes the entries. Do this after a stretch of execution that went unrecorded, so that the
    /// stack never joins records across a gap.
    pub fn clear(&mut self) {
        self.newest = 0;
        self.ring[..self.depth].fill(LbrEntry::default());
    }

    #[inline]
    pub(crate) fn is_enabled(&self) -> bool {
        self.control & LBR_EN != 0
    }

    /// Whether some branch in some ring passes the filters.
    #[inline]
    pub(crate) fn accepts_any(&self) -> bool {
        self.is_enabled() && self.filters() & (OS | USR) != 0 && self.filters() & BRANCH_TYPES != 0
    }

    #[inline]
    pub(crate) fn accepts(&self, ring: Ring, kind: BranchKind) -> bool {
        let needed = LBR_EN | ring_bit(ring) | kind.filter_bit();
        self.filters() & needed == needed
    }

    #[inline]
    pub(crate) fn call_stack_mode(&self) -> bool {
        self.control & CALL_STACK != 0
    }

    /// The ring that a branch ends in decides whether it is recorded.
    #[inline]
    pub(crate) fn record(&mut self, branch: &Branch) {
        if !self.accepts(branch.to_ring, branch.kind) {
            return;
        }
        if branch.kind == BranchKind::Return && self.call_stack_mode() {
            // Zero the entry that moves into view as the oldest.
            self.ring[self.slot(self.depth)] = LbrEntry::default();
            self.newest = self.slot(1);
        } else {
            let visible = self.filters() & ring_bit(branch.from_ring) != 0;
            self.newest = self.slot(MAX_LBR_DEPTH - 1);
            self.ring[self.slot(0)] = LbrEntry {
                from: if visible { branch.from } else { HIDDEN_SOURCE },
                to: branch.to,
                info: (branch.kind as u64) << INFO_TYPE_SHIFT,
            };
        }
    }

    pub(crate) fn latch_last_event(&mut self) {
        self.last_event = self.ring[self.slot(0)];
    }

    pub(crate) fn disable(&mut self) {
        self.control &= !LBR_EN;
    }

    pub(crate) fn read(&self, msr: LbrMsr) -> Result<u64, GeneralProtection> {
        Ok(match msr {
            LbrMsr::Control => self.control,
            LbrMsr::Depth => self.depth as u64,
            LbrMsr::Entry(n, field) => self.ring[self.checked_slot(n)?].get(field),
            LbrMsr::LastEvent(field) => self.last_event.get(field),
        })
    }

    pub(crate) fn write(&mut self, msr: LbrMsr, value: u64) -> Result<(), GeneralProtection> {
        match msr {
            LbrMsr::Control => self.control = checked(value, self.control_bits)?,
            LbrMsr::Depth => {
                let bit = (0..8).find(|bit| 8 * (bit + 1) == value).ok_or(GeneralProtection)?;
                checked(1 << bit, self.depth_mask.into())?;
                self.depth = value as usize;
                self.clear();
            }
            LbrMsr::Entry(n, field) => self.ring[self.checked_slot(n)?].set(field, value),
            LbrMsr::LastEvent(field) => self.last_event.set(field, value),
        }
        Ok(())
    }

    #[inline]
    fn filters(&self) -> u64 {
        self.control | self.implied_filters
    }

    #[inline]
    fn slot(&self, n: usize) -> usize {
        self.newest.wrapping_add(n) % MAX_LBR_DEPTH
    }

    fn checked_slot(&self, n: usize) -> Result<usize, GeneralProtection> {
        (n < self.depth).then(|| self.slot(n)).ok_or(GeneralProtection)
    }
}

/// Two stacks are equal when software cannot tell them apart.
impl PartialEq for LbrStack {
    fn eq(&self, other: &Self) -> bool {
        (self.depth_mask, self.control, self.last_event)
            == (other.depth_mask, other.control, other.last_event)
            && self.entries().eq(other.entries())
    }
}

impl Eq for LbrStack {}

/// The one routine behind the guest's XSAVES and XRSTORS, vCPU switches and snapshots.
impl LbrComponent for LbrStack {
    fn state_len(&self) -> usize {
        xsave::lbr_size(self.depth)
    }

    fn save_state(&mut self, bytes: &mut [u8]) -> Result<(), Fault> {
        let words = bytes.get_mut(..self.state_len()).ok_or(Fault::AreaTooShort)?.as_chunks_mut().0;
        (words[0], words[1]) = (self.control.to_le_bytes(), (self.depth as u64).to_le_bytes());
        let records = words[2..].as_chunks_mut().0;
        records[0] = self.last_event.to_words();
        for (record, entry) in records[1..].iter_mut().zip(self.entries()) {
            *record = entry.to_words();
        }
        Ok(())
    }

    /// The depth is never restored. Entries that were saved at another depth are dropped.
    fn restore_state(&mut self, bytes: Option<&[u8]>) -> Result<(), Fault> {
        let Some(bytes) = bytes else {
            (self.control, self.last_event) = (0, LbrEntry::default());
            self.clear();
            return Ok(());
        };
        let words = bytes.get(..self.state_len()).ok_or(Fault::AreaTooShort)?.as_chunks().0;
        let [control, depth] = [words[0], words[1]].map(u64::from_le_bytes);
        if control & !self.control_bits != 0 || depth & !DEPTH_BITS != 0 {
            return Err(Fault::UnsupportedLbrState);
        }
        let mut records = words[2..].as_chunks().0.iter().map(LbrEntry::from_words);
        self.control = control;
        self.last_event = records.next().unwrap_or_default();
        self.clear();
        if depth == self.depth as u64 {
            self.ring.iter_mut().zip(records).for_each(|(entry, saved)| *entry = saved);
        }
        Ok(())
    }
}

#[inline]
fn ring_bit(ring: Ring) -> u64 {
    match ring {
        Ring::Kernel => OS,
        Ring::User => USR,
    }
}

fn canonical(address: u64) -> u64 {
    let unused = u64::BITS - LINEAR_ADDRESS_BITS;
    ((address << unused) as i64 >> unused) as u64
}
