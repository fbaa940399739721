//! Which address space each of a vCPU's stubs holds, and how they are kept true and within bounds.

use anyhow::Result;
use executor::paging::{Controls, FRAME};
use executor::{Clock, CpuState, Flushes};

use super::ProcessVcpu;
use super::fitness::Fitness;
use crate::mapping::{Mapper, Miss, Revocations, Shadow};
use crate::memory::{EXECUTE, Space, WRITE, frame_of};
use crate::record::Translations;
use crate::stub::layout::{CODE, SPILLS};
use crate::stub::{Call, MOST_STUBS, Stub};

/// The most page tables that one stub's mappings span: 16 GiB, if they are dense.
const MOST_TABLES: usize = 8192;
/// A vCPU's stubs together get this many times what one may have.
const FULL_STUBS: usize = 2;

/// A stub, and the guest address space that it holds.
pub struct Tenant {
    pub stub: Stub,
    pub shadow: Shadow,
    pub translations: Option<Box<Translations>>,
    /// The calls that it owes for those.
    pub own_calls: Vec<Call>,
    pub fitness: Fitness,
    pub root: u64,
    /// The count of switches when it last ran.
    pub used_at: u64,
    /// The access that raised its last page fault, which the guest is likely to make again.
    pub faulted: Option<(u64, u64)>,
}

impl Tenant {
    /// Nothing of them is left for the next address space to read.
    pub fn drop_translations(&mut self) {
        if self.translations.take().is_some() {
            self.stub.slot.erase(SPILLS.start..CODE.end);
        }
    }
}

impl ProcessVcpu {
    /// Returns the stub for the address space in `state`, up to date, unless there can be none.
    pub(super) fn prepare(
        &mut self,
        state: &CpuState,
        flushes: &mut Flushes,
        clock: Clock,
    ) -> Option<usize> {
        let space = Space { ram: &*self.ram, controls: Controls::of(state) };
        if space.uses_gibibyte(self.zygote.region.at(0)) {
            return None;
        }
        let switched = self.switch(state, flushes, clock);
        flushes.clear();
        // The host may be out of processes.
        let index = switched.map_err(|error| self.lose(self.current.unwrap_or(0), &error)).ok()?;
        // What is known of code must be up to date before any is mapped.
        self.read_mail();
        self.frames.leave();
        if let Some((linear, right)) = self.tenants[index].as_mut()?.faulted.take() {
            self.miss(index, state, linear, right);
        }
        Some(index)
    }

    /// Finds or makes the stub for the address space in `state`, and has it obey `flushes`.
    fn switch(&mut self, state: &CpuState, flushes: &Flushes, clock: Clock) -> Result<usize> {
        let (root, region) = (state.cr3 & FRAME, self.zygote.region);
        let holds_it = |it: &Option<Tenant>| it.as_ref().is_some_and(|it| it.root == root);
        let index = self.tenants.iter().position(holds_it).unwrap_or_else(|| self.least_used());
        let is_current = self.current.replace(index) == Some(index);
        let tenant = match &mut self.tenants[index] {
            Some(tenant) => tenant,
            vacant => {
                let (stub, shadow) =
                    (Stub::new(&mut self.zygote, index, clock)?, Shadow::new(region));
                vacant.insert(Tenant {
                    stub,
                    shadow,
                    root,
                    used_at: 0,
                    faulted: None,
                    translations: None,
                    own_calls: Vec::new(),
                    fitness: Fitness::default(),
                })
            }
        };
        if std::mem::replace(&mut tenant.root, root) != root {
            tenant.shadow.clear();
            tenant.drop_translations();
            tenant.fitness = Fitness::default();
        }
        if !is_current || !flushes.is_empty() {
            let space = Space { ram: &*self.ram, controls: Controls::of(state) };
            let pages = flushes.pages().filter(|_| is_current);
            tenant.shadow.revalidate(space, pages);
            if let Some(translations) = &mut tenant.translations {
                translations.revalidate(&tenant.stub.slot, space, pages);
            }
        }
        self.switches += 1;
        tenant.used_at = self.switches;
        Ok(index)
    }

    pub(super) fn has_overflowed(&self, index: usize) -> bool {
        self.tenants[index].as_ref().is_some_and(|tenant| tenant.shadow.has_overflowed)
    }

    fn least_used(&self) -> usize {
        let used_at = |index: &usize| self.tenants[*index].as_ref().map(|tenant| tenant.used_at);
        (0..MOST_STUBS).min_by_key(used_at).expect("there is room for stubs")
    }

    pub(super) fn miss(&mut self, index: usize, state: &CpuState, linear: u64, right: u64) -> Miss {
        let Some(Tenant { shadow, .. }) = &mut self.tenants[index] else { return Miss::Unmappable };
        let (runs, tables) = shadow.size();
        let most_runs = self.host.most_mappings;
        if runs > most_runs || tables > MOST_TABLES {
            shadow.shrink_to((most_runs / 8 * 7, MOST_TABLES / 8 * 7));
        }
        let space = Space { ram: &*self.ram, controls: Controls::of(state) };
        let (region, frames) = (self.zygote.region, &mut self.frames);
        let miss = Mapper { space, region, frames, shadow, stub: index }.miss(linear, right);

        let sizes = self.tenants.iter().flatten().map(|tenant| tenant.shadow.size());
        let (runs, tables) = sizes.fold((0, 0), |all, one| (all.0 + one.0, all.1 + one.1));
        if runs > FULL_STUBS * most_runs || tables > FULL_STUBS * MOST_TABLES {
            let size = |n: &usize| self.tenants[*n].as_ref().map(|it| it.shadow.size());
            let others = (0..MOST_STUBS).filter(|&other| other != index);
            others.max_by_key(size).into_iter().for_each(|largest| self.retire(largest));
        }
        miss
    }

    fn revoke(&mut self, revoked: &Revocations) {
        for (index, tenant) in self.tenants.iter_mut().enumerate() {
            let Some(Tenant { stub, shadow, translations, .. }) = tenant else { continue };
            if let Some(translations) = translations
                && (revoked.everything || !revoked.changed.is_empty())
            {
                let is_changed = |frame| revoked.everything || revoked.changed.contains(&frame);
                translations.forget(&stub.slot, is_changed);
            }
            if revoked.everything {
                shadow.clear();
            }
            if revoked.writers >> index & 1 != 0 {
                shadow.revoke(WRITE, |grant| revoked.unwritable.contains(&frame_of(grant)));
            }
            if !revoked.changed.is_empty() {
                shadow.revoke(EXECUTE, |grant| revoked.changed.contains(&frame_of(grant)));
            }
        }
    }

    /// Obeys the code watch. Until [`Frames::leave`], more mail ends the stretch.
    pub(super) fn read_mail(&mut self) {
        if let Some(revoked) = self.frames.enter(&*self.ram) {
            self.revoke(&revoked);
        }
    }

    pub(super) fn retire(&mut self, index: usize) {
        if let Some(mut tenant) = self.tenants[index].take() {
            tenant.drop_translations();
            tenant.stub.end(&mut self.zygote);
        }
    }
}
