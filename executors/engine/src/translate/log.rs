//! How translated code counts and logs what it runs, and how that reaches the tally and the PMU.

use vpmu::{Branch, BranchKind};

use crate::bits::gpr::RSP;
use crate::cpu::Core;
use crate::fault::Fault;
use crate::interpret::Outcome;
use crate::memory::{PAGE_MASK, PAGE_SHIFT};

/// Two counters in one register, so that one LEA updates both at the end of a block.
///
/// Bits 15:0 are the length of the log. The rest count instructions down, and the upper half
/// becomes zero when the budget may not cover another translation.
#[derive(Clone, Copy)]
pub(super) struct Counts(pub u64);

impl Counts {
    const INSTRUCTIONS_SHIFT: u32 = 16;

    /// Counts that allow another block to start until more than `spare` instructions have run.
    pub fn start(spare: u64) -> Self {
        Self((1 << 32) + (spare << Self::INSTRUCTIONS_SHIFT))
    }

    /// What to add at the end of a block.
    pub fn step(instructions: u8, logged: bool) -> i32 {
        i32::from(logged) - (i32::from(instructions) << Self::INSTRUCTIONS_SHIFT)
    }

    pub fn instructions_since(self, start: Self) -> u64 {
        (start.0 >> Self::INSTRUCTIONS_SHIFT) - (self.0 >> Self::INSTRUCTIONS_SHIFT)
    }

    pub fn logged(self) -> usize {
        usize::from(self.0 as u16)
    }
}

/// How control leaves a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transfer {
    Branch(BranchKind),
    /// A call of the next instruction, which is counted and never recorded.
    EmptyCall,
    /// It goes on with no branch.
    Onward,
}

/// The end of a block, as a constant.
///
/// From the bottom it has the offsets of the branch and its target in their pages, three bits of
/// kind, a bit that marks it as far, and how many branches the block has, taken or not. A far one
/// has an address in `Frame::log_targets` to count its target from, and those after it lie in that
/// page.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Logged(pub u32);

impl Logged {
    pub const MOST_NOT_TAKEN: u8 = 14;
    const KIND_SHIFT: u32 = 24;
    const FAR: u32 = 1 << 27;
    const BRANCHES_SHIFT: u32 = 28;
    const KINDS: [BranchKind; 6] = [
        BranchKind::Conditional,
        BranchKind::IndirectJump,
        BranchKind::RelativeJump,
        BranchKind::IndirectCall,
        BranchKind::RelativeCall,
        BranchKind::Return,
    ];
    const EMPTY_CALL: u32 = 6;
    const ONWARD: u32 = 7;

    pub fn new(transfer: Transfer, from: usize, to: usize, far: bool, not_taken: u8) -> Self {
        let kind = match transfer {
            Transfer::Branch(kind) => kind as u32,
            Transfer::EmptyCall => Self::EMPTY_CALL,
            Transfer::Onward => Self::ONWARD,
        };
        let branches = u32::from(not_taken) + u32::from(kind != Self::ONWARD);
        let offsets = (to << PAGE_SHIFT | from) as u32;
        let far = if far { Self::FAR } else { 0 };
        Self(branches << Self::BRANCHES_SHIFT | far | kind << Self::KIND_SHIFT | offsets)
    }

    fn kind_bits(self) -> u32 {
        self.0 >> Self::KIND_SHIFT & 7
    }

    /// The kind of record that it makes, if any.
    pub fn kind(self) -> Option<BranchKind> {
        Self::KINDS.get(self.kind_bits() as usize).copied()
    }

    fn branches(self) -> u32 {
        self.0 >> Self::BRANCHES_SHIFT
    }

    fn is_far(self) -> bool {
        self.0 & Self::FAR != 0
    }

    fn from(self) -> u64 {
        u64::from(self.0) & PAGE_MASK
    }

    fn to(self) -> u64 {
        u64::from(self.0 >> PAGE_SHIFT) & PAGE_MASK
    }
}

/// The page that code is in after all of `log`, if it began in `first_page`.
fn page_after(log: &[Logged], targets: &[u64], first_page: u64) -> u64 {
    log.iter().rposition(|logged| logged.is_far()).map_or(first_page, |n| targets[n] & !PAGE_MASK)
}

impl Core<'_> {
    pub(super) fn count_translated(&mut self, instructions: u64, not_taken: u64) {
        self.tally.instructions += instructions;
        self.tally.translated += instructions;
        self.tally.branches += not_taken;
        self.tally.conditional_branches += not_taken;
    }

    /// Counts the first `length` entries of the log, and records those that can still matter. The
    /// code began in the first of `pages`, and is in the second after those entries.
    pub(super) fn retire_log(&mut self, length: usize, pages: [u64; 2]) {
        let Core { engine, pmu, .. } = self;
        let (frame, tally) = (&engine.tlb.tables().frame, &mut engine.tally);
        let (log, targets) = (&frame.log[1..=length], &frame.log_targets[1..=length]);
        let sum = |of: fn(Logged) -> u32| {
            u64::from(log.iter().fold(0, |sum: u32, &logged| sum.wrapping_add(of(logged))))
        };
        let branches = sum(Logged::branches);
        tally.branches += branches;
        if tally.counts_branches {
            let taken = sum(|logged| u32::from(logged.kind_bits() != Logged::ONWARD));
            let taken_conditional =
                sum(|logged| u32::from(logged.kind_bits() == BranchKind::Conditional as u32));
            tally.taken_branches += taken;
            tally.conditional_branches += branches - taken + taken_conditional;
        }
        if !tally.recording {
            return;
        }
        let (ring, mut first) = (tally.ring, 0);
        if !engine.tap.is_open() {
            let kinds = Logged::KINDS.iter().filter(|&&kind| pmu.records(ring, kind));
            let recorded = kinds.fold(0, |all, &kind| all | 1 << kind as u32);
            if recorded == 0 {
                return;
            }
            // Unless returns take records off again, only the last stackful stays.
            if length > pmu.lbr_depth() && !pmu.call_stack_mode() {
                let is_recorded = |&n: &usize| recorded >> log[n].kind_bits() & 1 != 0;
                first = (0..length).rev().filter(is_recorded).nth(pmu.lbr_depth()).unwrap_or(0);
            }
        }
        // A loop within one page would be searched back to its start.
        let mut page = match log[first..].iter().any(|logged| logged.is_far()) {
            true => page_after(&log[..first], targets, pages[0]),
            false => pages[1],
        };
        for (logged, &target) in log[first..].iter().zip(&targets[first..]) {
            let from = page | logged.from();
            let to = std::hint::select_unpredictable(logged.is_far(), target, page) | logged.to();
            page = to & !PAGE_MASK;
            if let Some(kind) = logged.kind() {
                let branch = Branch { from, to, kind, from_ring: ring, to_ring: ring };
                pmu.record(&branch);
                if engine.tap.fills_with(branch) {
                    engine.slice_end = 0;
                }
            }
        }
    }

    /// Retires a log of `length` entries, but takes back the branch that it ends with, and raises
    /// the #GP that that should have.
    pub(super) fn retire_log_to_wild_branch(&mut self, length: usize, first_page: u64) -> Outcome {
        let frame = &self.tlb.tables().frame;
        let branch = frame.log[length];
        let page = page_after(&frame.log[1..length], &frame.log_targets[1..], first_page);
        self.retire_log(length - 1, [first_page, page]);
        self.count_translated(0, u64::from(branch.branches()) - 1);
        let moved = match branch.kind() {
            Some(BranchKind::Return) => 8,
            Some(BranchKind::IndirectCall) => -8,
            _ => 0,
        };
        self.state.gpr[RSP] = self.state.gpr[RSP].wrapping_sub_signed(moved);
        self.state.rip = page | branch.from();
        self.tally.instructions -= 1;
        self.tally.translated -= 1;
        Err(Fault::GP)
    }
}
