//! Finds where in the guest's code a host address or an entry of the log lies.

use executor::paging::PAGE_MASK;

use super::{NO_TARGET, Trace, Translations};
use crate::record::log::{Entry, Exit};
use crate::record::point::{Link, Place, Point};
use crate::record::transfer::{BEFORE_CHECK, JUMP_SIZE, SHARED_RETURN, UNLINKED};

impl Translations {
    /// How to get the guest's state from the host's, at the host's `address`.
    pub(in crate::record) fn point_at(&mut self, address: u64) -> Option<Point> {
        // An empty slot of the table leads to address zero.
        if address == 0 || address == self.region.at(NO_TARGET.into()) {
            return Some(Point::at(Place::TargetInRax, 0));
        } else if address == u64::from(BEFORE_CHECK).wrapping_neg() {
            return Some(Point::after_indirect_call());
        }
        let offset = u32::try_from(address.checked_sub(self.region.at(0))?).ok()?;
        if let Some(site) = offset.checked_sub(UNLINKED) {
            return self.point_after_link(site);
        }
        self.builder.wanted = offset;
        match self.trace_at(offset) {
            None => {
                self.builder.begin(SHARED_RETURN, 0);
                self.builder.finish_return(0);
            }
            Some(trace) if offset < trace.start => {
                self.builder.begin(begins_at(&trace), 0);
                self.add_head(trace.rip, trace.head, || NO_TARGET);
            }
            Some(trace) if offset == trace.start && !trace.is_live => {
                return Some(Point::at(Place::Instruction, trace.rip));
            }
            Some(trace) => self.rebuild(trace)?,
        }
        self.builder.found
    }

    /// The point that the link which ends at `site` leads to, until it is made.
    fn point_after_link(&mut self, site: u32) -> Option<Point> {
        let trace = self.trace_at(site.checked_sub(1)?)?;
        let (target, link) = if trace.is_live {
            self.rebuild(trace)?;
            *self.builder.successors.iter().find(|(_, link)| link.site == site)?
        } else {
            (site == trace.start + JUMP_SIZE)
                .then_some((trace.rip, Link { site, is_call: false }))?
        };
        let point = Point::at(Place::Link(link), target);
        Some(if link.is_call { point.landing() } else { point })
    }

    fn trace_at(&self, offset: u32) -> Option<Trace> {
        let after = self.traces.partition_point(|trace| begins_at(trace) <= offset);
        self.traces.get(after.checked_sub(1)?).copied()
    }

    /// Has the builder make the body of `trace` again, if it is live.
    fn rebuild(&mut self, trace: Trace) -> Option<()> {
        let page = self.pages.get(&(trace.rip & !PAGE_MASK)).filter(|_| trace.is_live)?;
        self.builder.begin(trace.start, trace.first_exit as usize);
        self.builder.trace(trace.rip, &page.bytes).then_some(())
    }

    pub(in crate::record) fn exit(&self, entry: Entry) -> Option<Exit> {
        let &(trace, distance, kind) =
            self.exits.get(entry.exit()).filter(|_| entry != Entry::NONE)?;
        let trace = self.traces.get(trace as usize)?.rip;
        Some(Exit { trace, from: trace + u64::from(distance), kind })
    }
}

fn begins_at(trace: &Trace) -> u32 {
    trace.start - trace.head as u32
}
