//! Runs a dispatch: deals its workgroups to the compute units, and picks the wave that issues.
//!
//! A unit holds one workgroup at a time. The units take turns, and so do the waves of each, in an
//! order that depends on the kernel alone: being sampled or time-sliced does not change it.

mod memory;
mod wave;

use abi::gpu::{self, Dispatch, Sample, UNITS};
use abi::profiler::{HWPM_CYCLES, HWPM_DISPATCHES, SMPC_WAVES, SMPC_WORKGROUPS};
use gpu_isa::{Class, INSTRUCTION_BYTES, Instruction, Kernel, Lanes, WAVE_LANES};
use zerocopy::IntoBytes;

use self::wave::{Surroundings, Wave};
use crate::context::Buffers;
use crate::counts::Counts;
use crate::state::{GridState, Restored, WorkgroupState, check, fill};

/// The most instructions that a wave issues before the next unit's turn.
const TURN_CYCLES: u64 = 64;
/// Zeroing this much of a new workgroup takes the host about as long as a cycle.
const SETUP_BYTES_PER_CYCLE: u64 = 256;

/// A dispatch, and how far it has got.
#[derive(Clone)]
pub struct Grid {
    pub dispatch: Dispatch,
    workgroup_bytes: u64,
    /// The workgroups begun.
    launched: u64,
    units: [Option<Workgroup>; UNITS],
    /// The unit whose turn it is, and the cycles left of that turn.
    unit: usize,
    turn_left: u64,
    cycles: u64,
    /// The effort of setting up workgroups that `run` has yet to report.
    setup_effort: u64,
}

#[derive(Clone)]
struct Workgroup {
    id: [u32; 3],
    shared: Vec<u32>,
    waves: Vec<Wave>,
    /// The wave that issues next. It is never one that has ended or that waits.
    current: usize,
}

fn waves_per_group(kernel: &Kernel) -> usize {
    (kernel.workgroup_lanes() as usize).div_ceil(WAVE_LANES)
}

/// Place number `index` in a box of `size`, counted with X fastest.
fn coordinates(index: u64, size: [u32; 3]) -> [u32; 3] {
    let [width, height, _] = size.map(u64::from);
    [index % width, index / width % height, index / width / height].map(|axis| axis as u32)
}

impl Workgroup {
    fn new(id: [u32; 3], kernel: &Kernel) -> Self {
        let waves = (0..waves_per_group(kernel)).map(|index| Wave::new(kernel, index)).collect();
        Self { id, shared: vec![0; kernel.shared_bytes as usize / 4], waves, current: 0 }
    }

    /// Moves on to the next wave that can run, and returns whether there is one. A barrier opens
    /// when no wave can, so waves that have ended do not hold it up.
    fn next_wave(&mut self) -> bool {
        if !self.waves.iter().any(Wave::can_run) {
            self.waves.iter_mut().for_each(Wave::pass_barrier);
        }
        let mut order = (self.current + 1..self.waves.len()).chain(0..=self.current);
        order.find(|&index| self.waves[index].can_run()).map(|next| self.current = next).is_some()
    }

    fn save(&self) -> WorkgroupState {
        WorkgroupState {
            id: self.id,
            shared: self.shared.as_bytes().to_vec().into(),
            waves: self.waves.iter().map(Wave::save).collect(),
            current: self.current,
        }
    }

    fn restore(saved: &WorkgroupState, kernel: &Kernel, groups: [u32; 3]) -> Restored<Self> {
        const PART: &str = "a workgroup";
        let mut workgroup = Self { current: saved.current, ..Self::new(saved.id, kernel) };
        check(saved.id.iter().zip(groups).all(|(&place, count)| place < count), PART)?;
        check(saved.waves.len() == workgroup.waves.len(), PART)?;
        fill(&mut workgroup.shared, &saved.shared, PART)?;
        for (wave, saved) in workgroup.waves.iter_mut().zip(&saved.waves) {
            wave.restore(saved, kernel)?;
        }
        check(workgroup.waves.get(saved.current).is_some_and(Wave::can_run), PART)?;
        Ok(workgroup)
    }
}

impl Grid {
    pub fn new(dispatch: Dispatch, kernel: &Kernel) -> Self {
        let lane_words = (kernel.registers + kernel.private_bytes / 4) as usize;
        let wave_bytes = size_of::<Wave>() + lane_words * size_of::<Lanes>();
        let bytes = waves_per_group(kernel) * wave_bytes + kernel.shared_bytes as usize;
        Self {
            dispatch,
            workgroup_bytes: bytes as u64,
            launched: 0,
            units: Default::default(),
            unit: UNITS - 1,
            turn_left: 0,
            cycles: 0,
            setup_effort: 0,
        }
    }

    fn workgroups(&self) -> u64 {
        self.dispatch.groups.iter().map(|&count| u64::from(count)).product()
    }

    /// The device memory that its waves take while it runs.
    pub fn memory_bytes(&self) -> u64 {
        self.workgroup_bytes * self.workgroups().min(UNITS as u64)
    }

    pub fn is_finished(&self) -> bool {
        self.launched == self.workgroups() && self.units.iter().all(Option::is_none)
    }

    pub fn cycles_until_watchdog(&self) -> u64 {
        self.dispatch.watchdog_cycles - self.cycles
    }

    /// If a turn is over, gives the next to a unit with work. The grid must not be finished.
    fn begin_turn(&mut self, kernel: &Kernel, counts: &mut Counts) {
        while self.turn_left == 0 {
            self.unit = (self.unit + 1) % UNITS;
            if self.units[self.unit].is_none() && self.launched < self.workgroups() {
                let id = coordinates(self.launched, self.dispatch.groups);
                self.units[self.unit] = Some(Workgroup::new(id, kernel));
                counts.chip[HWPM_DISPATCHES] += u64::from(self.launched == 0);
                counts.units[self.unit][SMPC_WORKGROUPS] += 1;
                counts.units[self.unit][SMPC_WAVES] += waves_per_group(kernel) as u64;
                self.launched += 1;
                self.setup_effort += self.workgroup_bytes / SETUP_BYTES_PER_CYCLE;
            }
            if self.units[self.unit].is_some() {
                self.turn_left = TURN_CYCLES;
            }
        }
    }

    /// Runs at least one cycle and at most `limit`. Returns the effort: cycles, plus setting up.
    pub fn run(
        &mut self,
        kernel: &Kernel,
        buffers: &mut Buffers,
        limit: u64,
        counts: &mut Counts,
    ) -> u64 {
        let mut effort = 0;
        while effort < limit && !self.is_finished() {
            self.begin_turn(kernel, counts);
            let workgroup = self.units[self.unit].as_mut().expect("a turn has a workgroup");
            let wave = &mut workgroup.waves[workgroup.current];
            let mut surroundings = Surroundings {
                kernel,
                dispatch: &self.dispatch,
                workgroup: workgroup.id,
                buffers,
                shared: &mut workgroup.shared,
                chip: &mut counts.chip,
                unit: &mut counts.units[self.unit],
            };
            let cycles = wave.run(&mut surroundings, self.turn_left.min(limit - effort));
            self.turn_left = if wave.can_run() { self.turn_left - cycles } else { 0 };
            if self.turn_left == 0 && !workgroup.next_wave() {
                self.units[self.unit] = None;
            }
            self.cycles += cycles;
            counts.chip[HWPM_CYCLES] += cycles;
            effort += cycles + std::mem::take(&mut self.setup_effort);
        }
        effort
    }

    /// Describes the wave that issues in the next cycle.
    pub fn sample(&mut self, kernel: &Kernel, counts: &mut Counts) -> Sample {
        self.begin_turn(kernel, counts);
        let workgroup = self.units[self.unit].as_ref().expect("a turn has a workgroup");
        let (slot, wave) = (workgroup.current as u32, &workgroup.waves[workgroup.current]);
        let kind = instruction_type(kernel.code[wave.pc() as usize], wave);
        let state = gpu::SNAPSHOT_VALID | gpu::SNAPSHOT_ISSUED | kind << gpu::SNAPSHOT_TYPE_SHIFT;
        let live_waves = workgroup.waves.iter().filter(|wave| wave.active_lanes() != 0).count();
        Sample {
            pc: u64::from(self.dispatch.kernel) << 32 | u64::from(wave.pc() * INSTRUCTION_BYTES),
            lane_mask: wave.active_lanes().into(),
            workgroup: workgroup.id,
            wave_in_group: slot,
            hardware_id: slot | (self.unit as u32) << gpu::HARDWARE_UNIT_SHIFT,
            snapshot: [state, live_waves as u32, 0],
            timestamp: 0,
            correlation_id: self.dispatch.id,
        }
    }

    pub fn save(&self) -> GridState {
        let Self { launched, unit, turn_left, cycles, .. } = *self;
        let units = self.units.each_ref().map(|unit| unit.as_ref().map(Workgroup::save));
        GridState { launched, units, unit, turn_left, cycles }
    }

    /// Takes a new grid as far as the saved one had got.
    pub fn restore(&mut self, saved: GridState, kernel: &Kernel) -> Restored {
        let GridState { launched, units, unit, turn_left, cycles } = saved;
        (self.launched, self.unit, self.turn_left, self.cycles) =
            (launched, unit, turn_left, cycles);
        for (unit, saved) in self.units.iter_mut().zip(&units) {
            let restore = |saved| Workgroup::restore(saved, kernel, self.dispatch.groups);
            *unit = saved.as_ref().map(restore).transpose()?;
        }
        let resident = self.units.iter().flatten().count() as u64;
        let is_valid = (resident..=self.workgroups()).contains(&launched)
            && self.units.get(unit).is_some_and(|unit| unit.is_some() || turn_left == 0)
            && turn_left <= TURN_CYCLES
            && cycles < self.dispatch.watchdog_cycles
            && !self.is_finished();
        check(is_valid, "a running dispatch")
    }
}

fn instruction_type(instruction: Instruction, wave: &Wave) -> u32 {
    match (instruction, instruction.class()) {
        (Instruction::Branch { condition, when, .. }, _) => match wave.lanes_where(condition, when)
        {
            0 => gpu::TYPE_BRANCH_NOT_TAKEN,
            _ => gpu::TYPE_BRANCH_TAKEN,
        },
        (_, Class::Branch) => gpu::TYPE_JUMP,
        (_, Class::Integer | Class::Float) => gpu::TYPE_ALU,
        (_, Class::Shared) => gpu::TYPE_SHARED,
        (_, Class::Buffer | Class::Private) => gpu::TYPE_FLAT,
        (_, Class::Barrier) => gpu::TYPE_BARRIER,
        (_, Class::Exit) => gpu::TYPE_OTHER,
    }
}
