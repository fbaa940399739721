//! The host's own record of taken branches, which the guest can neither see nor disturb.

use vpmu::Branch;

/// Collects one unbroken run of taken branches, of every kind and in every ring.
#[derive(Debug, Default)]
pub struct BranchTap {
    branches: Vec<Branch>,
    room: usize,
}

impl BranchTap {
    /// Starts a new run. The tap closes after `length` branches, and the slice ends soon after.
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

    /// Adds a branch if the tap is open, and says whether that closed it.
    #[inline]
    pub(crate) fn fills_with(&mut self, branch: Branch) -> bool {
        if !self.is_open() {
            return false;
        }
        self.branches.push(branch);
        self.room -= 1;
        !self.is_open()
    }
}
