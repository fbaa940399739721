//! Who holds each profiling resource, and the rules of who may share one.

use crate::{Errno, Result, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Hwpm,
    Smpc,
    Stream,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Device,
    Context,
}

/// Equal handles in different VMs are different holders. The guest has no say in `vm`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Holder {
    pub vm: u32,
    pub handle: u32,
}

#[derive(Clone, Default)]
pub struct Reservations(Vec<(Resource, Holder, Scope)>);

impl Reservations {
    /// Only different holders, all of context scope, can share a resource.
    pub fn acquire(&mut self, resource: Resource, holder: Holder, scope: Scope) -> Result {
        let mut rivals = self.0.iter().filter(|(held, ..)| *held == resource);
        let can_share = |&(_, rival, rival_scope): &(_, Holder, Scope)| {
            rival != holder && rival_scope == Scope::Context && scope == Scope::Context
        };
        require(rivals.all(can_share), Errno::BUSY)?;
        self.0.push((resource, holder, scope));
        Ok(())
    }

    pub fn release(&mut self, resource: Resource, holder: Holder) -> Result {
        let entry = self.0.iter().position(|&(held, by, _)| (held, by) == (resource, holder));
        self.0.remove(entry.ok_or(Errno::INVAL)?);
        Ok(())
    }

    pub fn release_holder(&mut self, holder: Holder) {
        self.0.retain(|(_, by, _)| *by != holder);
    }

    pub fn release_vm(&mut self, vm: u32) {
        self.0.retain(|(_, by, _)| by.vm != vm);
    }
}

#[cfg(test)]
mod tests {
    use super::Resource::{Hwpm, Smpc};
    use super::Scope::{Context, Device};
    use super::*;

    const FIRST: Holder = Holder { vm: 1, handle: 1 };
    const SIBLING: Holder = Holder { vm: 1, handle: 2 };
    const NAMESAKE: Holder = Holder { vm: 2, handle: 1 };

    #[test]
    fn conflicts_follow_the_table_across_vms() {
        for (held, wanted) in
            [Device, Context].into_iter().flat_map(|a| [(a, Device), (a, Context)])
        {
            for second in [FIRST, SIBLING, NAMESAKE] {
                let mut table = Reservations::default();
                table.acquire(Hwpm, FIRST, held).unwrap();
                let is_granted = held == Context && wanted == Context && second != FIRST;
                assert_eq!(table.acquire(Hwpm, second, wanted), require(is_granted, Errno::BUSY));
                assert_eq!(table.acquire(Smpc, second, wanted), Ok(()));
            }
        }
    }

    #[test]
    fn releasing_needs_both_the_vm_and_the_handle() {
        let mut table = Reservations::default();
        table.acquire(Hwpm, FIRST, Device).unwrap();
        assert_eq!(table.release(Hwpm, SIBLING), Err(Errno::INVAL));
        assert_eq!(table.release(Hwpm, NAMESAKE), Err(Errno::INVAL));
        table.release_vm(NAMESAKE.vm);
        assert_eq!(table.acquire(Hwpm, NAMESAKE, Context), Err(Errno::BUSY));
        table.release_vm(FIRST.vm);
        assert_eq!(table.acquire(Hwpm, NAMESAKE, Device), Ok(()));
    }
}
