//! PC sampling: traces, the requests that manage them, and their rings.
//!
//! Each method has one sampler, which its traces share. Its settings are those of the traces, and
//! it runs while one of them does, so there are no counts that could fall out of step.

mod sampler;
mod saving;

use std::collections::VecDeque;

use abi::gpu::*;
use zerocopy::{FromBytes, IntoBytes};

use self::sampler::Sampler;
use crate::handles::Handles;
use crate::{Errno, FreeMemory, Result, require};

const SAMPLE_BYTES: u64 = size_of::<Sample>() as u64;

/// In the order in which a query lists them.
const FORMATS: [Format; METHODS] = [
    Format {
        interval: 0,
        minimum: 256,
        maximum: 1 << 31,
        flags: POWER_OF_TWO,
        method: METHOD_STOCHASTIC,
        unit: UNIT_CYCLES,
    },
    Format {
        interval: 0,
        minimum: 16,
        // The longest that can be counted in nanoseconds.
        maximum: u64::MAX / 1000,
        flags: 0,
        method: METHOD_HOST_TRAP,
        unit: UNIT_MICROSECONDS,
    },
];

/// The settings that `wanted` asks for. Its output fields play no part.
fn settings_for(wanted: &Format) -> Result<Format> {
    let offers_it = |format: &&Format| {
        (format.method, format.unit) == (wanted.method, wanted.unit)
            && (format.minimum..=format.maximum).contains(&wanted.interval)
    };
    let format = FORMATS.iter().find(offers_it).ok_or(Errno::OPNOTSUPP)?;
    require(format.flags & POWER_OF_TWO == 0 || wanted.interval.is_power_of_two(), Errno::INVAL)?;
    Ok(Format { interval: wanted.interval, ..*format })
}

#[derive(Clone)]
struct Trace {
    /// The context that made it, and whose waves it sees.
    owner: u32,
    settings: Format,
    is_running: bool,
    ring: VecDeque<Sample>,
    capacity: usize,
    produced: u64,
    lost: u64,
}

impl Trace {
    fn is_readable(&self) -> bool {
        self.ring.len() >= self.capacity.div_ceil(2)
    }

    /// Returns whether this made the ring worth reading.
    fn push(&mut self, sample: Sample) -> bool {
        let was_readable = self.is_readable();
        self.produced += 1;
        if self.ring.len() < self.capacity {
            self.ring.push_back(sample);
        } else {
            self.lost += 1;
        }
        self.is_readable() && !was_readable
    }
}

#[derive(Clone, Default)]
pub struct Samplers {
    traces: Handles<Trace>,
    running: Vec<Sampler>,
    /// How many samplers have been started, which seeds the next.
    starts: u64,
}

impl Samplers {
    pub fn memory_bytes(&self) -> u64 {
        self.traces.values().map(|trace| trace.capacity as u64 * SAMPLE_BYTES).sum()
    }

    pub fn request(
        &mut self,
        owner: u32,
        request: &mut Sampling,
        formats: &mut [u8],
        free: FreeMemory,
        now: u64,
    ) -> Result {
        require(request.gpu_id == ID && request.flags & !QUERY_FULL == 0, Errno::INVAL)?;
        match request.op {
            SAMPLING_QUERY => self.query(request, formats),
            SAMPLING_CREATE => self.create(owner, request, formats, free),
            SAMPLING_DESTROY => {
                require(!self.trace(owner, request.trace_id)?.is_running, Errno::BUSY)?;
                self.traces.remove(&request.trace_id);
                Ok(())
            }
            SAMPLING_START => self.start(owner, request.trace_id, now),
            SAMPLING_STOP => {
                let trace = self.trace(owner, request.trace_id)?;
                require(std::mem::take(&mut trace.is_running), Errno::ALREADY)?;
                self.stop_idle_samplers();
                Ok(())
            }
            _ => Err(Errno::INVAL),
        }
    }

    fn trace(&mut self, owner: u32, id: u32) -> Result<&mut Trace> {
        self.traces.get_mut(&id).filter(|trace| trace.owner == owner).ok_or(Errno::INVAL)
    }

    fn in_force(&self, method: u32) -> Option<Format> {
        self.traces.values().map(|trace| trace.settings).find(|format| format.method == method)
    }

    fn query(&self, request: &mut Sampling, out: &mut [u8]) -> Result {
        request.version = SAMPLING_VERSION;
        let list: Vec<_> = if self.traces.is_empty() || request.flags & QUERY_FULL != 0 {
            FORMATS.into()
        } else {
            FORMATS.iter().filter_map(|format| self.in_force(format.method)).collect()
        };
        let capacity = std::mem::replace(&mut request.format_count, list.len() as u32);
        if request.formats == 0 || capacity == 0 {
            return Ok(());
        }
        require(capacity >= request.format_count, Errno::NOSPC)?;
        list.write_to_prefix(out).map_err(|_| Errno::FAULT)
    }

    fn create(
        &mut self,
        owner: u32,
        request: &mut Sampling,
        formats: &mut [u8],
        free: FreeMemory,
    ) -> Result {
        require(request.format_count == 1, Errno::INVAL)?;
        let wanted = Format::read_from_bytes(formats).map_err(|_| Errno::FAULT)?;
        let settings = settings_for(&wanted)?;
        require(request.ring_bytes.is_multiple_of(SAMPLE_BYTES), Errno::INVAL)?;
        if let Some(other) = self.in_force(settings.method).filter(|&other| other != settings) {
            formats.copy_from_slice(other.as_bytes());
            return Err(Errno::EXIST);
        }

        let bytes = if request.ring_bytes == 0 { DEFAULT_RING_BYTES } else { request.ring_bytes };
        free.check(bytes)?;
        let capacity = (bytes / SAMPLE_BYTES) as usize;
        let ring = VecDeque::with_capacity(capacity);
        let trace =
            Trace { owner, settings, is_running: false, ring, capacity, produced: 0, lost: 0 };
        request.trace_id = self.traces.add(trace, MAX_TRACES)?;
        Ok(())
    }

    fn start(&mut self, owner: u32, id: u32, now: u64) -> Result {
        let trace = self.trace(owner, id)?;
        require(!std::mem::replace(&mut trace.is_running, true), Errno::ALREADY)?;
        let settings = trace.settings;
        if !self.running.iter().any(|sampler| sampler.method() == settings.method) {
            self.starts += 1;
            self.running.push(Sampler::new(&settings, self.starts, now));
        }
        Ok(())
    }

    fn stop_idle_samplers(&mut self) {
        self.running.retain(|sampler| {
            let mut traces = self.traces.values();
            traces.any(|trace| trace.is_running && trace.settings.method == sampler.method())
        });
    }

    pub fn forget_context(&mut self, owner: u32) {
        self.traces.retain(|_, trace| trace.owner != owner);
        self.stop_idle_samplers();
    }

    pub fn is_readable(&self, owner: u32) -> bool {
        self.traces.values().any(|trace| trace.owner == owner && trace.is_readable())
    }

    pub fn read(&mut self, owner: u32, read: &mut ReadSamples, out: &mut [u8]) -> Result {
        let trace = self.trace(owner, read.trace_id)?;
        let slots = out.chunks_exact_mut(size_of::<Sample>());
        let count = slots.len().min(trace.ring.len()).min(read.count as usize);
        for (slot, sample) in slots.zip(trace.ring.drain(..count)) {
            slot.copy_from_slice(sample.as_bytes());
        }
        (read.count, read.produced, read.lost) = (count as u32, trace.produced, trace.lost);
        Ok(())
    }

    /// How many cycles may run before a sampler wants to see a wave.
    pub fn cycles_until_due(&self) -> u64 {
        self.running.iter().map(Sampler::cycles_until_due).min().unwrap_or(u64::MAX)
    }

    pub fn advance(&mut self, cycles: u64) {
        self.running.iter_mut().for_each(|sampler| sampler.advance(cycles));
    }

    /// Shows a wave of context `running` to the samplers that are due. Returns whether some ring
    /// has just become worth reading.
    pub fn take(&mut self, running: u32, mut sample: Sample, now: u64) -> bool {
        sample.timestamp = now;
        let mut should_notify = false;
        for sampler in &mut self.running {
            let Some(sample) = sampler.consider(sample) else { continue };
            for trace in self.traces.values_mut() {
                let is_same_method = trace.settings.method == sampler.method();
                if trace.is_running && trace.owner == running && is_same_method {
                    should_notify |= trace.push(sample);
                }
            }
        }
        should_notify
    }
}
