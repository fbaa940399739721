//! Saves and restores the traces and their samplers.

use std::collections::{BTreeSet, VecDeque};

use abi::gpu::{Format, MAX_TRACES, Sample};
use zerocopy::IntoBytes;

use super::{SAMPLE_BYTES, Sampler, Samplers, Trace, settings_for};
use crate::context::Context;
use crate::handles::Handles;
use crate::state::{COUNT_LIMIT, Restored, SamplingState, TraceState, check, fill, invalid};
use crate::{FreeMemory, Policy};

const TRACE: &str = "a trace";
const SAMPLER: &str = "a sampler";

impl Trace {
    fn save(&self) -> TraceState {
        let Self { owner, settings, is_running, produced, lost, .. } = *self;
        let (older, newer) = self.ring.as_slices();
        TraceState {
            owner,
            method: settings.method,
            unit: settings.unit,
            interval: settings.interval,
            is_running,
            ring_bytes: self.capacity as u64 * SAMPLE_BYTES,
            samples: [older.as_bytes(), newer.as_bytes()].concat().into(),
            produced,
            lost,
        }
    }

    fn restore(saved: &TraceState, free: &mut FreeMemory) -> Restored<Self> {
        let TraceState {
            owner,
            method,
            unit,
            interval,
            is_running,
            ring_bytes,
            produced,
            lost,
            ..
        } = *saved;
        let wanted = Format { method, unit, interval, ..Format::default() };
        let settings = settings_for(&wanted).map_err(|_| invalid(TRACE))?;
        let is_valid = ring_bytes.is_multiple_of(SAMPLE_BYTES)
            && ring_bytes >= SAMPLE_BYTES.max(saved.samples.len() as u64)
            && lost <= produced
            && produced < COUNT_LIMIT;
        check(is_valid, TRACE)?;
        free.take(ring_bytes)?;
        let capacity = (ring_bytes / SAMPLE_BYTES) as usize;
        let mut ring = VecDeque::with_capacity(capacity);
        ring.resize(saved.samples.len() / size_of::<Sample>(), Sample::default());
        fill(ring.make_contiguous(), &saved.samples, TRACE)?;
        Ok(Self { owner, settings, is_running, ring, capacity, produced, lost })
    }
}

impl Samplers {
    pub fn save(&self) -> SamplingState {
        SamplingState {
            traces: self.traces.save(Trace::save),
            running: self.running.iter().map(Sampler::save).collect(),
            starts: self.starts,
        }
    }

    pub fn restore(
        saved: SamplingState,
        contexts: &Handles<Context>,
        policy: Policy,
        free: &mut FreeMemory,
    ) -> Restored<Self> {
        let traces = Handles::restore(saved.traces, MAX_TRACES, |_, trace| {
            check(policy.pc_sampling && contexts.contains_key(&trace.owner), TRACE)?;
            Trace::restore(&trace, free)
        })?;
        let mut samplers = Self { traces, running: Vec::new(), starts: saved.starts };
        let mut settings = samplers.traces.values().map(|trace| trace.settings);
        check(settings.all(|it| samplers.in_force(it.method) == Some(it)), TRACE)?;

        let running = samplers.traces.values().filter(|trace| trace.is_running);
        let mut unserved: BTreeSet<_> = running.map(|trace| trace.settings.method).collect();
        for sampler in &saved.running {
            let settings =
                samplers.in_force(sampler.method).filter(|it| unserved.remove(&it.method));
            samplers
                .running
                .push(Sampler::restore(sampler, &settings.ok_or_else(|| invalid(SAMPLER))?)?);
        }
        check(unserved.is_empty() && saved.starts < COUNT_LIMIT, SAMPLER)?;
        Ok(samplers)
    }
}
