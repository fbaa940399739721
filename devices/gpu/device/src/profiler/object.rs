//! One profiler's states: open, given a context, holding resources, and bound.
//!
//! Every operation makes all its checks before its first change, so a refusal changes nothing.

use abi::profiler::{
    ALL_PASSED, HWPM_CYCLES, LIVE, MAX_REG_OPS, MODE_CONTINUE, RESERVE_SWITCHED, RESOURCE_HWPM,
    RESOURCE_SMPC, RegOp, RegOps, Reserve, SAVE_AREA_BYTES, SCOPE_CONTEXT, SCOPE_DEVICE,
};
use zerocopy::{FromZeros, IntoBytes};

use super::registers::{Hwpm, Registers, Smpc};
use super::reservations::{Holder, Reservations, Resource, Scope};
use super::stream::Stream;
use crate::counts::{Counts, accumulate};
use crate::state::{ProfilerState, Restored, check, invalid};
use crate::{Errno, FreeMemory, Result, require};

/// Whose work a resource counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Global,
    Switched { context: u32 },
}

#[derive(Clone)]
pub struct Profiler {
    holder: Holder,
    scope: Scope,
    /// Whether it has been told its context, which in device scope may be none.
    is_initialised: bool,
    context: Option<u32>,
    hwpm: Option<Mode>,
    smpc: Option<Mode>,
    /// The ring is the reservation: neither exists without the other.
    stream: Option<Stream>,
    /// Present while the resources are bound.
    registers: Option<Registers>,
}

fn counts_for(mode: Option<Mode>, running: Option<u32>) -> bool {
    match mode {
        Some(Mode::Switched { context }) => running == Some(context),
        Some(Mode::Global) | None => true,
    }
}

impl Profiler {
    pub fn new(holder: Holder, scope: Scope) -> Self {
        Self {
            holder,
            scope,
            is_initialised: false,
            context: None,
            hwpm: None,
            smpc: None,
            stream: None,
            registers: None,
        }
    }

    pub fn context(&self) -> Option<u32> {
        self.context
    }

    pub fn stream(&mut self) -> Result<&mut Stream> {
        self.stream.as_mut().ok_or(Errno::INVAL)
    }

    pub fn memory_bytes(&self) -> u64 {
        let ring = self.stream.as_ref().map_or(0, Stream::size_bytes);
        ring + if self.registers.is_some() { self.save_area_bytes() } else { 0 }
    }

    fn save_area_bytes(&self) -> u64 {
        let modes = [self.hwpm, self.smpc].into_iter().flatten();
        modes.filter(|&mode| mode != Mode::Global).count() as u64 * SAVE_AREA_BYTES
    }

    pub fn bind_context(&mut self, context: Option<u32>) -> Result {
        require(!self.is_initialised, Errno::INVAL)?;
        require(context.is_some() || self.scope == Scope::Device, Errno::INVAL)?;
        (self.is_initialised, self.context) = (true, context);
        Ok(())
    }

    pub fn unbind_context(&mut self, table: &mut Reservations) -> Result {
        require(self.is_initialised, Errno::INVAL)?;
        self.tear_down(table);
        Ok(())
    }

    /// Goes back to the state of a new profiler. This cannot fail.
    pub fn tear_down(&mut self, table: &mut Reservations) {
        *self = Self::new(self.holder, self.scope);
        table.release_holder(self.holder);
    }

    fn resource(&mut self, number: u32) -> Result<(Resource, &mut Option<Mode>)> {
        match number {
            RESOURCE_HWPM => Ok((Resource::Hwpm, &mut self.hwpm)),
            RESOURCE_SMPC => Ok((Resource::Smpc, &mut self.smpc)),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn reserve(&mut self, table: &mut Reservations, request: Reserve) -> Result {
        require(self.is_initialised && request.flags & !RESERVE_SWITCHED == 0, Errno::INVAL)?;
        let mode = if self.scope == Scope::Context || request.flags & RESERVE_SWITCHED != 0 {
            Mode::Switched { context: self.context.ok_or(Errno::INVAL)? }
        } else {
            Mode::Global
        };
        let (holder, scope) = (self.holder, self.scope);
        let (resource, held) = self.resource(request.resource)?;
        require(held.is_none(), Errno::EXIST)?;
        table.acquire(resource, holder, scope)?;
        *held = Some(mode);
        self.unbind();
        Ok(())
    }

    pub fn release(&mut self, table: &mut Reservations, number: u32) -> Result {
        let holder = self.holder;
        let (resource, held) = self.resource(number)?;
        table.release(resource, holder)?;
        *held = None;
        self.unbind();
        Ok(())
    }

    pub fn allocate_stream(
        &mut self,
        table: &mut Reservations,
        size: u64,
        free: FreeMemory,
    ) -> Result {
        require(self.stream.is_none(), Errno::INVAL)?;
        table.acquire(Resource::Stream, self.holder, self.scope)?;
        match Stream::new(size, free) {
            Ok(stream) => self.stream = Some(stream),
            Err(error) => return table.release(Resource::Stream, self.holder).and(Err(error)),
        }
        self.unbind();
        Ok(())
    }

    pub fn free_stream(&mut self, table: &mut Reservations) -> Result {
        table.release(Resource::Stream, self.holder)?;
        self.unbind();
        self.stream = None;
        Ok(())
    }

    pub fn bind(&mut self, free: FreeMemory) -> Result {
        require(self.registers.is_none(), Errno::INVAL)?;
        require(self.hwpm.is_some() || self.smpc.is_some(), Errno::INVAL)?;
        free.check(self.save_area_bytes())?;
        if let (Some(stream), Some(_)) = (&mut self.stream, self.hwpm) {
            stream.restart();
        }
        self.registers = Some(Registers {
            hwpm: self.hwpm.map(|_| Hwpm::new(self.stream.is_some())),
            smpc: self.smpc.map(|_| Smpc::default()),
        });
        Ok(())
    }

    pub fn unbind_resources(&mut self) -> Result {
        require(self.registers.is_some(), Errno::INVAL)?;
        self.unbind();
        Ok(())
    }

    /// Unread records stay in the ring until the next bind.
    fn unbind(&mut self) {
        self.registers = None;
        if let Some(stream) = &mut self.stream {
            stream.clear_overflow();
        }
    }

    pub fn register_ops(
        &mut self,
        batch: &mut RegOps,
        array: &mut [u8],
        resident: Option<u32>,
        now: u64,
    ) -> Result {
        let count = batch.count as usize;
        let is_valid = (1..=MAX_REG_OPS).contains(&count) && batch.mode <= MODE_CONTINUE;
        require(is_valid && batch.reserved == 0, Errno::INVAL)?;
        let registers = self.registers.as_mut().ok_or(Errno::INVAL)?;
        let mut ops = vec![RegOp::new_zeroed(); count];
        require(array.len() == ops.as_bytes().len(), Errno::FAULT)?;
        ops.as_mut_bytes().copy_from_slice(array);

        for op in &mut ops {
            op.status = registers.check(op);
        }
        let all_passed = ops.iter().all(|op| op.status == 0);
        require(all_passed || batch.mode == MODE_CONTINUE, Errno::INVAL)?;
        for op in ops.iter_mut().filter(|op| op.status == 0) {
            registers.apply(op, now);
        }
        array.copy_from_slice(ops.as_bytes());
        let is_live = counts_for(self.hwpm, resident) && counts_for(self.smpc, resident);
        batch.flags = (u32::from(all_passed) * ALL_PASSED) | (u32::from(is_live) * LIVE);
        Ok(())
    }

    pub fn cycles_until_record(&self, running: u32) -> Option<u64> {
        let hwpm = self.registers.as_ref()?.hwpm.as_ref()?;
        hwpm.cycles_until_record().filter(|_| counts_for(self.hwpm, Some(running)))
    }

    pub fn count(&mut self, running: u32, counts: &Counts, clock: &dyn Fn() -> u64) {
        let is_record_due = self.cycles_until_record(running) == Some(counts.chip[HWPM_CYCLES]);
        let Some(Registers { hwpm, smpc }) = &mut self.registers else { return };
        if let Some(hwpm) = hwpm
            && hwpm.is_enabled
            && counts_for(self.hwpm, Some(running))
        {
            accumulate(&mut hwpm.counters, &counts.chip);
            if let Some(stream) = self.stream.as_mut().filter(|_| is_record_due) {
                stream.push(&hwpm.counters, clock());
            }
        }
        if let Some(smpc) = smpc
            && smpc.is_enabled
            && counts_for(self.smpc, Some(running))
        {
            accumulate(smpc.counters.as_flattened_mut(), counts.units.as_flattened());
        }
    }

    pub fn save(&self) -> ProfilerState {
        let flags = |mode| if mode == Mode::Global { 0 } else { RESERVE_SWITCHED };
        ProfilerState {
            scope: if self.scope == Scope::Device { SCOPE_DEVICE } else { SCOPE_CONTEXT },
            is_initialised: self.is_initialised,
            context: self.context,
            hwpm: self.hwpm.map(flags),
            smpc: self.smpc.map(flags),
            stream: self.stream.as_ref().map(Stream::save),
            registers: self.registers.as_ref().map(Registers::save),
        }
    }

    /// Takes a new profiler through the operations that lead to the saved one, then fills it in.
    pub fn restore(
        &mut self,
        saved: &ProfilerState,
        table: &mut Reservations,
        free: FreeMemory,
    ) -> Restored {
        let mut replay = || {
            if saved.is_initialised {
                self.bind_context(saved.context)?;
            }
            for (resource, flags) in [(RESOURCE_HWPM, saved.hwpm), (RESOURCE_SMPC, saved.smpc)] {
                flags.map_or(Ok(()), |flags| self.reserve(table, Reserve { resource, flags }))?;
            }
            if let Some(stream) = &saved.stream {
                self.allocate_stream(table, stream.ring.len() as u64, free)?;
            }
            saved.registers.as_ref().map_or(Ok(()), |_| self.bind(free))
        };
        replay().map_err(|_| invalid("a profiler"))?;
        check(self.context == saved.context, "a profiler")?;
        if let Some((stream, saved)) = self.stream.as_mut().zip(saved.stream.as_ref()) {
            stream.restore(saved)?;
        }
        let registers = self.registers.as_mut().zip(saved.registers.as_ref());
        registers.map_or(Ok(()), |(registers, saved)| registers.restore(saved))
    }
}
