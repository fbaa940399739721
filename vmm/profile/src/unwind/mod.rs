//! Unwinds user code from a [`Snapshot`], away from the vCPU: by `.eh_frame` where there is one to be
//! had, and otherwise by the frame pointer.

pub mod call_frames;
mod snapshot;
pub mod tables;

use executor::bits::gpr::{RBP, RSP};
use gimli::UnwindContext;

use self::call_frames::Step;
pub use self::snapshot::Snapshot;
pub use self::tables::Sources;
use self::tables::Tables;
use crate::guest::Registers;
use crate::guest::stack::DEEPEST;
use crate::images::Frame;

/// The bytes of tables that one sample may have worked through. Rules are remembered, so this is
/// seldom near.
const SAMPLE_ALLOWANCE: usize = 256 << 10;

#[derive(Default)]
pub struct Unwinder {
    tables: Tables,
    context: UnwindContext<usize>,
}

impl Unwinder {
    /// Adds the snapshot's frames to `stack`, each with its linear address.
    pub fn unwind(&mut self, snapshot: &Snapshot, from: &Sources, stack: &mut Vec<(u64, Frame)>) {
        let (mut frame, mut address) = (snapshot.registers, snapshot.registers.rip);
        let (first, mut allowance) = (stack.len(), SAMPLE_ALLOWANCE);
        while stack.len() < DEEPEST {
            let is_leaf = stack.len() == first;
            let Some(region) = snapshot.code.iter().find(|it| it.range.contains(&address)) else {
                stack.extend(is_leaf.then_some((address, Frame::Unknown(address))));
                break;
            };
            let place = from.images.settle_if_known(region.frame_at(address));
            stack.push((address, place));

            let (floor, mut step) = (frame.gpr[RSP], Step::Unknown);
            if let Frame::Known(image, linked) = place {
                let bias = address.wrapping_sub(linked);
                if let Some(tables) = self.tables.get(image, (snapshot, region, bias), from) {
                    let work = (&mut self.context, &mut allowance);
                    step = tables.step(linked, &mut frame, &|at| snapshot.word(at), work);
                }
            }
            if let Step::Unknown = step {
                step =
                    follow_link(snapshot, &mut frame, is_leaf).map_or(Step::End, |()| Step::Call);
            }
            address = match step {
                // Only a leaf can have its return address off the stack.
                Step::Call if frame.gpr[RSP] > floor || is_leaf => frame.rip.wrapping_sub(1),
                Step::Interruption => frame.rip,
                _ => break,
            };
        }
        self.tables.trim();
    }
}

fn follow_link(snapshot: &Snapshot, frame: &mut Registers, is_leaf: bool) -> Option<()> {
    let link = frame.gpr[RBP];
    let slot = match snapshot.unlinked.filter(|_| is_leaf) {
        Some(slot) => slot,
        None => {
            (link >= frame.gpr[RSP] && snapshot.links.contains(&link)).then_some(())?;
            frame.gpr[RBP] = snapshot.word(link)?;
            link + 8
        }
    };
    (frame.rip, frame.gpr[RSP]) = (snapshot.word(slot)?, slot.checked_add(8)?);
    Some(())
}
