//! Runs a stub's translations, and serves what they stop for.

use anyhow::Result;
use executor::paging::Controls;
use executor::{CpuState, Exits, NativePlatform, Recording, UserExit, host_tsc};

use super::{ProcessVcpu, Times};
use crate::mapping::Mapper;
use crate::memory::Space;
use crate::record::{self, Arrival, Lent, Logging, Stop, Translations};
use crate::traps::Trap;

/// The most bytes of translated code that a vCPU's stubs hold together.
const MOST_CODE: usize = 96 << 20;

impl ProcessVcpu {
    pub(super) fn run_recorded(
        &mut self,
        index: usize,
        state: &mut CpuState,
        platform: &mut dyn NativePlatform,
        (times, exits): (&mut Times, &mut Exits),
        recording: &mut Recording,
    ) -> Result<UserExit> {
        let mut arrival = Arrival::FromOutside;
        let logging = self.log_at_least(index, Logging::suiting(recording));
        while let Some(slots) = record::room(&recording.room, &recording.retired, logging) {
            let start = host_tsc();
            let Some(lent) = self.lend(index, state, arrival, (slots, logging)) else {
                return Ok(UserExit::Trapped);
            };
            times.invested += host_tsc().saturating_sub(start);
            let (start, before) = (host_tsc(), times.guest + times.preempted);
            let trap = match self.enter(index, state, platform, times)? {
                Ok(trap) => trap,
                Err(exit) => {
                    lent.take_back(state);
                    return Ok(exit);
                }
            };
            let stop = self.tenants[index].as_mut().and_then(|tenant| {
                tenant.translations.as_mut()?.recover(&tenant.stub.slot, lent, state, recording)
            });
            let Some(stop) = stop else {
                lent.take_back(state);
                return Ok(self.lose_registers(index));
            };
            arrival = Arrival::FromOutside;
            match (trap, stop) {
                // It asks by a HLT, or by a branch to where nothing is mapped.
                (Trap::Other | Trap::Miss { .. }, Stop::Arrive(wanted)) => {
                    arrival = wanted;
                    exits.translation += 1;
                    let ran = times.guest + times.preempted - before;
                    times.invested += host_tsc().saturating_sub(start + ran);
                }
                (Trap::Miss { linear, .. }, _) if self.zygote.region.is_past_log(linear) => {
                    exits.full_log += 1;
                }
                (Trap::Other, Stop::SystemCall) => {
                    exits.system_call += 1;
                    return Ok(UserExit::Trapped);
                }
                (Trap::Miss { .. }, Stop::Glue) => return Ok(UserExit::Trapped),
                _ => {
                    if let Some(exit) = self.serve(index, trap, state, exits) {
                        return Ok(exit);
                    }
                }
            }
        }
        Ok(UserExit::Interrupted)
    }

    /// Drops translations that log less than is `needed`, and returns what the stub's will log.
    fn log_at_least(&mut self, index: usize, needed: Logging) -> Logging {
        let Some(tenant) = &mut self.tenants[index] else { return needed };
        let present = tenant.translations.as_ref().map_or(needed, |it| it.logging());
        if present < needed {
            tenant.drop_translations();
        }
        present.max(needed)
    }

    /// Sets `state` up to run the translation of its next instruction, if there can be one.
    pub(super) fn lend(
        &mut self,
        index: usize,
        state: &mut CpuState,
        arrival: Arrival,
        (slots, logging): (usize, Logging),
    ) -> Option<Lent> {
        self.bound_code(index);
        let (region, tenant) = (self.zygote.region, self.tenants[index].as_mut()?);
        let (slot, shadow) = (&tenant.stub.slot, &mut tenant.shadow);
        let translations = tenant.translations.get_or_insert_with(|| {
            tenant.own_calls.extend(Translations::mappings(region, index + 1));
            Box::new(Translations::new(region, slot, logging))
        });
        let space = Space { ram: &*self.ram, controls: Controls::of(state) };
        let mut mapper = Mapper { space, region, frames: &mut self.frames, shadow, stub: index };
        let entry = translations.enter(slot, &mut mapper, state.rip, arrival)?;
        Some(translations.lend(slot, state, entry, slots))
    }

    /// Takes the translations of the stub that has been idle longest, while there are too many.
    fn bound_code(&mut self, index: usize) {
        let size = |tenant: &super::Tenant| tenant.translations.as_ref().map_or(0, |it| it.size());
        if self.tenants.iter().flatten().map(size).sum::<usize>() > MOST_CODE {
            let others = self.tenants.iter_mut().enumerate().filter(|&(other, _)| other != index);
            let others =
                others.filter_map(|(_, tenant)| tenant.as_mut().filter(|it| size(it) != 0));
            others
                .min_by_key(|tenant| tenant.used_at)
                .into_iter()
                .for_each(super::Tenant::drop_translations);
        }
    }
}
