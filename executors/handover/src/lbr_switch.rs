//! Moves LBR state at a vCPU switch.
//!
//! A host thread has one live LBR stack, as a core has. A vCPU that is not on a thread has only an
//! XSAVES image, written and read by the routine that serves the guest's own instructions.

use std::mem;

use vpmu::{LbrImage, LbrStack, Vpmu};

use crate::Counts;

/// The LBR state of a vCPU that is switched out.
pub struct SavedLbrs {
    image: LbrImage,
    /// The depth, if the image is of LBRs in their initial state.
    initial: Option<usize>,
}

impl SavedLbrs {
    /// The state of a vCPU that has its own stack: it has not run yet, or it was paused.
    pub fn new(pmu: &mut Vpmu) -> Self {
        Self { image: LbrImage::new(pmu.lbr_mut()), initial: initial_depth(pmu.lbr()) }
    }

    /// Lends the thread's `live` stack to `pmu`, with this vCPU's state in it.
    pub fn switch_in(&self, live: &mut LbrStack, pmu: &mut Vpmu, counts: &mut Counts) {
        if !self.is_initial_like(live) {
            self.image.restore(live).expect("all vCPUs of a machine have the same PMU model");
            counts.host_xrstors += 1;
        }
        mem::swap(live, pmu.lbr_mut());
    }

    /// Takes the thread's stack back from `pmu`. The records stay in it until they are overwritten.
    pub fn switch_out(&mut self, live: &mut LbrStack, pmu: &mut Vpmu, counts: &mut Counts) {
        mem::swap(live, pmu.lbr_mut());
        if !self.is_initial_like(live) {
            self.image.save(live);
            self.initial = initial_depth(live);
            counts.host_xsaves += 1;
        }
    }

    /// Puts the state in the stack that `pmu` has while it is switched out, for a pause.
    pub fn restore_into(self, pmu: &mut Vpmu) {
        self.image.restore(pmu.lbr_mut()).expect("the image is of this model");
    }

    /// Whether there is nothing to move either way.
    fn is_initial_like(&self, stack: &LbrStack) -> bool {
        self.initial.is_some() && self.initial == initial_depth(stack)
    }
}

fn initial_depth(stack: &LbrStack) -> Option<usize> {
    stack.is_initial().then(|| stack.depth())
}

#[cfg(test)]
mod tests {
    use vpmu::msr::{IA32_LBR_0_FROM_IP, IA32_LBR_DEPTH};

    use super::*;

    #[test]
    fn an_idle_vcpu_costs_nothing_until_it_follows_a_busy_one() {
        let model = "lbr".parse().unwrap();
        let (mut live, mut counts) = (LbrStack::new(&model), Counts::default());
        let [mut idle, mut busy] = [(); 2].map(|()| {
            let mut pmu = Vpmu::new(&model);
            (SavedLbrs::new(&mut pmu), pmu)
        });
        let mut turn = |(saved, pmu): &mut (SavedLbrs, Vpmu), guest: &dyn Fn(&mut Vpmu)| {
            saved.switch_in(&mut live, pmu, &mut counts);
            guest(pmu);
            saved.switch_out(&mut live, pmu, &mut counts);
            (counts.host_xsaves, counts.host_xrstors)
        };
        let sees = |depth, from| {
            move |pmu: &mut Vpmu| {
                assert_eq!(pmu.read_msr(IA32_LBR_DEPTH), Ok(depth));
                assert_eq!(pmu.read_msr(IA32_LBR_0_FROM_IP), Ok(from));
            }
        };
        let write = |pmu: &mut Vpmu| {
            pmu.write_msr(IA32_LBR_DEPTH, 8).unwrap();
            pmu.write_msr(IA32_LBR_0_FROM_IP, 0x1000).unwrap();
        };
        assert_eq!(turn(&mut idle, &sees(32, 0)), (0, 0));
        assert_eq!(turn(&mut busy, &write), (1, 0));
        assert_eq!(turn(&mut idle, &sees(32, 0)), (1, 1));
        assert_eq!(turn(&mut busy, &sees(8, 0x1000)), (2, 2));
    }
}
