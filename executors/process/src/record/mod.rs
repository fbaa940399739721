//! Counts and records every instruction of ring 3, by running a translation of it in the stub.
//!
//! The host's MMU does the look-ups, so most instructions are copied byte for byte. Only branches
//! get glue: each that is taken appends a constant to a log, which gives the counts and the records
//! alike. The page after the log's end is not mapped, and so is the budget's only check. Where only
//! instructions are counted, and far from an overflow, a register has their sum and there is no log.
//!
//! The guest can write the log, the spilled registers and the host's return addresses,
//! and can falsify only its own records.

mod cache;
mod log;
mod point;
mod trace;
mod transfer;

use std::ops::Range;

use executor::bits::gpr::{R11, RAX, RCX, RSP};
use executor::bits::seg::GS;
use executor::paging::is_canonical;
use executor::{CpuState, Recording};
use vpmu::BranchKind;
use zerocopy::IntoBytes;

pub use self::cache::{Arrival, Translations};
use self::log::{Entry, MOST_UNLOGGED};
pub use self::log::{Logging, room};
use self::point::Place;
use self::trace::LOG_POINTER;
#[cfg(any(test, feature = "fuzzing"))]
pub use self::transfer::UNLINKED;
use self::transfer::{LAST_ENTRY, released_by};
use crate::stub::Slot;
use crate::stub::layout::{LOG, SPILLS};

/// Where the address of the last x87 instruction lies in its image.
const FIP: Range<usize> = 8..16;

/// What the guest had in the registers that translated code takes over.
#[derive(Clone, Copy)]
pub struct Lent {
    rip: u64,
    r11: u64,
    gs_base: u64,
    /// The offset in the region at which the log begins.
    log_start: u64,
}

impl Lent {
    /// Undoes [`Translations::lend`] for a stub that has not run, or whose registers are lost.
    pub fn take_back(self, state: &mut CpuState) {
        (state.rip, state.gpr[R11], state.segments[GS].base) = (self.rip, self.r11, self.gs_base);
    }
}

/// What translated code was about to do when it stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Instruction,
    SystemCall,
    /// Some glue whose faults are not the guest's. The engine can say what the instruction does.
    Glue,
    /// Reach code that it has no way to yet.
    Arrive(Arrival),
}

impl Translations {
    /// Makes `state` run the translation at `entry`, with room in the log for `slots`.
    pub fn lend(&self, slot: &Slot, state: &mut CpuState, entry: u32, slots: usize) -> Lent {
        let (rip, r11, gs_base) = (state.rip, state.gpr[R11], state.segments[GS].base);
        let lent = Lent { rip, r11, gs_base, log_start: LOG.end - 4 * slots as u64 };
        slot.write(SPILLS.start + 8 * R11 as u64, r11.as_bytes());
        (state.rip, state.gpr[R11]) =
            (self.region.at(entry.into()), self.region.at(lent.log_start - 4));
        state.segments[GS].base = self.region.at(0);
        lent
    }

    /// Turns the registers of stopped code into the guest's, and passes on what it has retired.
    /// Returns `None` if they are not those of any translation.
    pub fn recover(
        &mut self,
        slot: &Slot,
        lent: Lent,
        state: &mut CpuState,
        recording: &mut Recording,
    ) -> Option<Stop> {
        let point = self.point_at(state.rip)?;
        let mut spills = [0u64; LOG_POINTER + 1];
        slot.read(SPILLS.start, spills.as_mut_bytes());
        let pointer = if point.has_guests_r11 { spills[LOG_POINTER] } else { state.gpr[R11] };
        // It begins one slot before the log.
        let progress = pointer.wrapping_sub(self.region.at(lent.log_start - 4));
        // A branch to an address that is not canonical faults, and does not retire.
        let is_wild = point.place == Place::TargetInRax && !is_canonical(state.gpr[RAX]);
        let is_taken_back = is_wild || matches!(point.place, Place::Pop | Place::Return);
        if self.logging() == Logging::Off {
            let mut last = Entry::NONE;
            if is_taken_back {
                slot.read(LAST_ENTRY, last.as_mut_bytes());
            }
            let instructions = progress.checked_sub((point.counted + last.instructions()).into());
            recording.retired.instructions += instructions.filter(|&it| it < MOST_UNLOGGED)?;
            self.entries.clear();
            self.entries.push(last);
        } else {
            let length = progress.wrapping_sub(if point.trace.is_some() { 4 } else { 0 });
            (length <= LOG.end - lent.log_start).then_some(())?;
            self.read_log(slot, lent.log_start..lent.log_start + (length & !3), recording);
        }

        state.rip = if point.place == Place::TargetInRax { state.gpr[RAX] } else { point.rip };
        if point.has_rsp_in_rcx {
            state.gpr[RSP] = state.gpr[RCX];
        }
        let spilled = point.spilled | u16::from(!point.has_guests_r11) << R11;
        (0..16).filter(|n| spilled >> n & 1 != 0).for_each(|n| state.gpr[n] = spills[n]);
        state.gpr[RSP] = state.gpr[RSP].wrapping_sub_signed(point.rsp_offset.into());
        state.segments[GS].base = lent.gs_base;
        self.recover_x87_pointer(state);

        let mut unlogged = (point.instructions, point.not_taken);
        let mut stop = match point.place {
            Place::Instruction | Place::Pop => Stop::Instruction,
            Place::Return => Stop::Glue,
            Place::SystemCall => Stop::SystemCall,
            Place::Link(link) => Stop::Arrive(Arrival::Linked(link)),
            Place::TargetInRax => Stop::Arrive(Arrival::Indirect),
        };
        let mut last_target = point.trace.unwrap_or(state.rip);
        if is_taken_back {
            let entry = self.entries.pop()?;
            let exit = self.exit(entry)?;
            if is_wild {
                let moved = match exit.kind? {
                    BranchKind::Return => 8 + i64::from(released_by(self.code_at(exit.from)?)),
                    BranchKind::IndirectCall => -8,
                    _ => 0,
                };
                (state.gpr[RSP], stop) = (state.gpr[RSP].wrapping_sub_signed(moved), Stop::Glue);
            }
            (state.rip, last_target) = (exit.from, exit.trace);
            unlogged = (entry.instructions().saturating_sub(1), entry.not_taken());
        }
        let unlogged = Entry::new(0, unlogged.0, unlogged.1, None);
        log::count(&self.entries, recording);
        log::count(&[unlogged], recording);
        log::record(&self.entries, last_target, |entry| self.exit(entry), recording.pmu);
        Some(stop)
    }

    /// Reads as much of the end of `log` as the LBRs need, and only counts the rest. That goes
    /// through a buffer which stays in the host's nearest cache.
    fn read_log(&mut self, slot: &Slot, log: Range<u64>, recording: &mut Recording) {
        const CHUNK: u64 = 8192;
        let read = |entries: &mut Vec<Entry>, range: Range<u64>| {
            entries.resize((range.end - range.start) as usize / 4, Entry::NONE);
            slot.read(range.start, entries.as_mut_bytes());
        };
        let tail = log.end.saturating_sub(CHUNK).max(log.start);
        read(&mut self.entries, tail..log.end);
        let exit = |&entry: &Entry| self.exit(entry);
        if log::first_that_matters(&self.entries, exit, recording.pmu).is_none() {
            return read(&mut self.entries, log);
        }
        for start in (log.start..tail).step_by(CHUNK as usize) {
            read(&mut self.older, start..tail.min(start + CHUNK));
            log::count(&self.older, recording);
        }
    }

    fn recover_x87_pointer(&mut self, state: &mut CpuState) {
        let mut address = 0u64;
        address.as_mut_bytes().copy_from_slice(&state.fpu.0[FIP]);
        if self.region.contains(address) {
            let rip = self.point_at(address).map_or(0, |point| point.rip);
            state.fpu.0[FIP].copy_from_slice(rip.as_bytes());
        }
    }
}
