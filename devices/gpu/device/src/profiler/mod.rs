//! Profiler objects: the set of them, and what ties them to contexts and to execution.

mod object;
mod registers;
mod reservations;
mod stream;

use std::collections::BTreeSet;

use abi::profiler::{MAX_PROFILERS, SCOPE_CONTEXT, SCOPE_DEVICE};

use self::object::Profiler;
use self::reservations::{Holder, Reservations, Scope};
use crate::context::Context;
use crate::counts::Counts;
use crate::handles::Handles;
use crate::state::{HandlesState, ProfilerState, Restored, check, invalid};
use crate::{Errno, FreeMemory, Policy, Result, require};

#[derive(Clone)]
pub struct Profilers {
    vm: u32,
    all: Handles<Profiler>,
    table: Reservations,
}

fn permitted_scope(number: u32, policy: Policy) -> Result<Scope> {
    match number {
        SCOPE_DEVICE if !policy.device_scope => Err(Errno::ACCESS),
        SCOPE_DEVICE => Ok(Scope::Device),
        SCOPE_CONTEXT => Ok(Scope::Context),
        _ => Err(Errno::INVAL),
    }
}

impl Profilers {
    pub fn new(vm: u32) -> Self {
        Self { vm, all: Handles::default(), table: Reservations::default() }
    }

    pub fn open(&mut self, scope: u32, policy: Policy) -> Result<u32> {
        let scope = permitted_scope(scope, policy)?;
        let vm = self.vm;
        self.all.add_with(MAX_PROFILERS, |handle| Profiler::new(Holder { vm, handle }, scope))
    }

    pub fn get(&mut self, handle: u32) -> Result<(&mut Profiler, &mut Reservations)> {
        Ok((self.all.get_mut(&handle).ok_or(Errno::BADF)?, &mut self.table))
    }

    pub fn close(&mut self, handle: u32) -> Result {
        self.all.remove(&handle).ok_or(Errno::BADF)?.tear_down(&mut self.table);
        Ok(())
    }

    pub fn close_all(&mut self) {
        self.all.clear();
        self.table.release_vm(self.vm);
    }

    pub fn bind_context(&mut self, handle: u32, context: Option<u32>) -> Result {
        let is_taken = context.is_some() && self.all.values().any(|it| it.context() == context);
        let (profiler, _) = self.get(handle)?;
        require(!is_taken, Errno::INVAL)?;
        profiler.bind_context(context)
    }

    pub fn forget_context(&mut self, context: u32) {
        for profiler in self.all.values_mut().filter(|it| it.context() == Some(context)) {
            profiler.tear_down(&mut self.table);
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.all.values().map(Profiler::memory_bytes).sum()
    }

    /// How many cycles of `running` there may be before some stream is due a record.
    pub fn cycles_until_record(&self, running: u32) -> u64 {
        self.all.values().filter_map(|it| it.cycles_until_record(running)).min().unwrap_or(u64::MAX)
    }

    pub fn count(&mut self, running: u32, counts: &Counts, clock: &dyn Fn() -> u64) {
        for profiler in self.all.values_mut() {
            profiler.count(running, counts, clock);
        }
    }

    pub fn save(&self) -> HandlesState<ProfilerState> {
        self.all.save(Profiler::save)
    }

    /// The saved profilers, which make their reservations again in the name of this VM.
    pub fn restored(
        &self,
        saved: HandlesState<ProfilerState>,
        contexts: &Handles<Context>,
        policy: Policy,
        free: &mut FreeMemory,
    ) -> Restored<Self> {
        let (vm, mut table) = (self.vm, Reservations::default());
        let mut unprofiled: BTreeSet<u32> = contexts.keys().copied().collect();
        let all = Handles::restore(saved, MAX_PROFILERS, |handle, saved| {
            let scope = permitted_scope(saved.scope, policy).map_err(|_| invalid("a scope"))?;
            check(saved.context.is_none_or(|it| unprofiled.remove(&it)), "a profiled context")?;
            let mut profiler = Profiler::new(Holder { vm, handle }, scope);
            profiler.restore(&saved, &mut table, *free)?;
            free.take(profiler.memory_bytes()).map(|()| profiler)
        })?;
        Ok(Self { vm, all, table })
    }
}
