//! What a snapshot holds of the GPU. These structs are a file format, and never change.
//!
//! Only what cannot be worked out again is here. Each part restores itself by the checks that a
//! guest's commands get, and by the invariants that its own code relies on. Words are little-endian.

use abi::gpu::{MAX_CONTEXTS, MEMORY_BYTES};
use serde::{Deserialize, Serialize};
use snapshot::{Bytes, Section, State, StateError};
use zerocopy::{FromBytes, IntoBytes};

use crate::context::Context;
use crate::handles::Handles;
use crate::sampling::Samplers;
use crate::schedule::Scheduler;
use crate::{FreeMemory, Gpu};

/// No run counts this far, and from below it no run can overflow.
pub const COUNT_LIMIT: u64 = 1 << 63;

#[derive(Serialize, Deserialize)]
struct GpuState {
    /// The device's clock, in nanoseconds.
    now: u64,
    contexts: HandlesState<ContextState>,
    scheduler: SchedulerState,
    profilers: HandlesState<ProfilerState>,
    sampling: SamplingState,
}

impl State for GpuState {
    const KIND: &'static str = "gpu-profiler";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
pub struct HandlesState<T> {
    pub last: u32,
    pub objects: Vec<(u32, T)>,
}

#[derive(Serialize, Deserialize)]
pub struct ContextState {
    pub buffers: HandlesState<Bytes>,
    /// Code objects.
    pub kernels: HandlesState<Bytes>,
    pub queue: Vec<DispatchState>,
    /// How far the first dispatch has got.
    pub progress: Option<GridState>,
    pub was_reset: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DispatchState {
    pub id: u64,
    pub kernel: u32,
    pub groups: [u32; 3],
    pub buffers: [u32; 16],
    pub watchdog_cycles: u64,
}

#[derive(Serialize, Deserialize)]
pub struct GridState {
    pub launched: u64,
    pub units: [Option<WorkgroupState>; 4],
    pub unit: usize,
    pub turn_left: u64,
    pub cycles: u64,
}

#[derive(Serialize, Deserialize)]
pub struct WorkgroupState {
    pub id: [u32; 3],
    pub shared: Bytes,
    pub waves: Vec<WaveState>,
    pub current: usize,
}

#[derive(Serialize, Deserialize)]
pub struct WaveState {
    /// The PC and the lanes of each path, the highest PC first. The last is the active one.
    pub paths: Vec<(u32, u32)>,
    pub is_at_barrier: bool,
    pub registers: Bytes,
    pub private: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct SchedulerState {
    pub resident: Option<u32>,
    pub slice_left: u64,
    pub last_dispatch_id: u64,
}

#[derive(Serialize, Deserialize)]
pub struct ProfilerState {
    /// A `SCOPE_` of the ABI.
    pub scope: u32,
    pub is_initialised: bool,
    pub context: Option<u32>,
    /// The `RESERVE_` flags of each resource that is held.
    pub hwpm: Option<u32>,
    pub smpc: Option<u32>,
    pub stream: Option<StreamState>,
    pub registers: Option<RegistersState>,
}

#[derive(Serialize, Deserialize)]
pub struct StreamState {
    pub ring: Bytes,
    pub put: u64,
    pub unread: u64,
    pub produced: u64,
    pub lost: u64,
    pub has_overflowed: bool,
}

#[derive(Serialize, Deserialize)]
pub struct RegistersState {
    pub hwpm: Option<CountersState>,
    pub smpc: Option<CountersState>,
    pub stream_interval: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct CountersState {
    pub is_enabled: bool,
    /// Of 64 bits each, in the order of their registers.
    pub counters: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct SamplingState {
    pub traces: HandlesState<TraceState>,
    pub running: Vec<SamplerState>,
    pub starts: u64,
}

#[derive(Serialize, Deserialize)]
pub struct TraceState {
    pub owner: u32,
    pub method: u32,
    pub unit: u32,
    pub interval: u64,
    pub is_running: bool,
    pub ring_bytes: u64,
    /// The unread `Sample`s of the ABI, the oldest first.
    pub samples: Bytes,
    pub produced: u64,
    pub lost: u64,
}

#[derive(Serialize, Deserialize)]
pub struct SamplerState {
    pub method: u32,
    pub pick: u64,
    pub cycles_until_due: u64,
    pub random_state: u64,
    /// A host trap's next tick.
    pub deadline: Option<u64>,
}

pub type Restored<T = ()> = Result<T, StateError>;

/// The error for a `part` that no GPU could have saved.
pub fn invalid(part: &str) -> StateError {
    StateError::new(format_args!("its GPU has {part} that is not valid"))
}

pub fn check(is_valid: bool, part: &str) -> Restored {
    if is_valid { Ok(()) } else { Err(invalid(part)) }
}

/// Fills `values` from `bytes`, which must be just enough.
pub fn fill<T: FromBytes + IntoBytes>(values: &mut [T], bytes: &[u8], part: &str) -> Restored {
    check(size_of_val(values) == bytes.len(), part)?;
    values.as_mut_bytes().copy_from_slice(bytes);
    Ok(())
}

impl FreeMemory {
    /// Sets aside the memory of a restored object.
    pub(crate) fn take(&mut self, bytes: u64) -> Restored {
        self.0 = self.0.checked_sub(bytes).ok_or_else(|| invalid("a total of memory"))?;
        Ok(())
    }
}

impl Gpu {
    /// The whole state at time `now`, with any dispatch as far as it has got.
    pub fn save(&self, now: u64) -> Section {
        Section::new(&GpuState {
            now,
            contexts: self.contexts.save(Context::save),
            scheduler: self.scheduler.save(),
            profilers: self.profilers.save(),
            sampling: self.samplers.save(),
        })
    }

    /// Takes on an untrusted saved state, and returns the time to go on from.
    ///
    /// The policy and the VM's name stay this GPU's. After an error, nothing has changed.
    pub fn restore(&mut self, section: &Section) -> Result<u64, StateError> {
        let GpuState { now, contexts, scheduler, profilers, sampling } = section.decode()?;
        check(now < COUNT_LIMIT, "a time")?;
        let (policy, free) = (self.policy, &mut FreeMemory(MEMORY_BYTES));
        let contexts =
            Handles::restore(contexts, MAX_CONTEXTS, |_, it| Context::restore(it, free))?;
        *self = Self {
            policy,
            scheduler: Scheduler::restore(&scheduler)?,
            profilers: self.profilers.restored(profilers, &contexts, policy, free)?,
            samplers: Samplers::restore(sampling, &contexts, policy, free)?,
            contexts,
        };
        Ok(now)
    }
}
