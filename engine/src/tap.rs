//! The host's own record of taken branches, which the guest can neither see nor disturb.

use vpmu::Branch;

/// Collects one unbroken run of taken branches, of every kind and in every ring.
///
/// While it is open the engine interprets, since translated code reports its branches in batches.
#[derive(Debug, Default)]
pub struct BranchTap {
    branches: Vec<Branch>,
    room: usize,
}

impl BranchTap {
    /// Starts a new run. The tap closes after `length` branches, and the slice ends there.
    pub fn open(&mut self, length: usize) {
        self.branches.clear();
        self.room = length;
    }

    /// Whether the run has yet to reach its length.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.room != 0
    }

    /// Ends the run where it is. Do this before another executor runs the vCPU.
    pub fn close(&mut self) {
        self.room = 0;
    }

    /// The latest run, oldest branch first.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }
}

impl crate::Cpu {
    /// Adds a branch to the open tap.
    #[cold]
    pub(crate) fn tap_branch(&mut self, branch: Branch) {
        self.tap.branches.push(branch);
        self.tap.room -= 1;
        if !self.tap.is_open() {
            self.end_slice();
        }
    }
}
