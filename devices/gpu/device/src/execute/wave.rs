//! A wave: 32 lanes that share an instruction stream, part at branches and meet again.
//!
//! The lanes with the lowest PC run, and the others are parked until those catch up. That needs no
//! stack, so there is no nesting for the validator to check and no depth for a kernel to exceed.

use abi::gpu::Dispatch;
use abi::profiler::*;
use gpu_isa::{Class, Instruction, Kernel, Lanes, Operand, Register, Special, WAVE_LANES};
use zerocopy::IntoBytes;

use super::coordinates;
use super::memory::Memory;
use crate::context::Buffers;
use crate::counts::{ChipCounts, UnitCounts};
use crate::state::{Restored, WaveState, check, fill};

/// Everything outside a wave that its instructions can see or change.
pub struct Surroundings<'a> {
    pub kernel: &'a Kernel,
    pub dispatch: &'a Dispatch,
    pub workgroup: [u32; 3],
    pub buffers: &'a mut Buffers,
    pub shared: &'a mut [u32],
    pub chip: &'a mut ChipCounts,
    pub unit: &'a mut UnitCounts,
}

/// Some lanes, and the index of their next instruction.
#[derive(Clone, Copy, Default)]
struct Path {
    pc: u32,
    lanes: u32,
}

#[derive(Clone)]
pub struct Wave {
    /// The local index of lane 0.
    first_lane: u32,
    /// It has no lanes once the wave has ended.
    active: Path,
    /// Paths with PCs above the active one's, the highest first. No lane is in two.
    parked: Vec<Path>,
    is_at_barrier: bool,
    registers: Vec<Lanes>,
    /// Each lane's private memory in turn.
    private: Vec<u32>,
}

/// The numbers of the lanes in `mask`, lowest first.
pub fn lanes_in(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then_some(mask.trailing_zeros() as usize % WAVE_LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Each lane's bit. Testing against a table vectorises where shifting by the lane does not.
const LANE_BITS: Lanes = {
    let mut bits = [0; WAVE_LANES];
    let mut lane = 0;
    while lane < WAVE_LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

fn counter(class: Class) -> Option<usize> {
    match class {
        Class::Integer => Some(SMPC_INTEGER),
        Class::Float => Some(SMPC_FLOAT),
        Class::Buffer => Some(SMPC_BUFFER),
        Class::Shared => Some(SMPC_SHARED),
        Class::Private => Some(SMPC_PRIVATE),
        Class::Branch => Some(SMPC_BRANCHES),
        Class::Barrier => Some(SMPC_BARRIERS),
        Class::Exit => None,
    }
}

impl Wave {
    /// Wave number `index` of a workgroup. The last may have fewer than 32 lanes.
    pub fn new(kernel: &Kernel, index: usize) -> Self {
        let first_lane = (index * WAVE_LANES) as u32;
        let unused_lanes = u32::BITS.saturating_sub(kernel.workgroup_lanes() - first_lane);
        Self {
            first_lane,
            active: Path { pc: 0, lanes: u32::MAX >> unused_lanes },
            parked: Vec::new(),
            is_at_barrier: false,
            registers: vec![[0; WAVE_LANES]; kernel.registers as usize],
            private: vec![0; kernel.private_bytes as usize / 4 * WAVE_LANES],
        }
    }

    pub fn save(&self) -> WaveState {
        let paths = self.parked.iter().chain([&self.active]).filter(|path| path.lanes != 0);
        WaveState {
            paths: paths.map(|path| (path.pc, path.lanes)).collect(),
            is_at_barrier: self.is_at_barrier,
            registers: self.registers.as_bytes().to_vec().into(),
            private: self.private.as_bytes().to_vec().into(),
        }
    }

    /// Takes a new wave as far as the saved one had got.
    pub fn restore(&mut self, saved: &WaveState, kernel: &Kernel) -> Restored {
        const PART: &str = "a wave";
        let (mut unplaced, mut above) = (self.active.lanes, kernel.code.len() as u32);
        for &(pc, lanes) in &saved.paths {
            check(pc < above && lanes != 0 && lanes & !unplaced == 0, PART)?;
            (unplaced, above) = (unplaced & !lanes, pc);
            self.parked.push(Path { pc, lanes });
        }
        self.active = self.parked.pop().unwrap_or_default();
        self.is_at_barrier = saved.is_at_barrier;
        fill(&mut self.registers, &saved.registers, PART)?;
        fill(&mut self.private, &saved.private, PART)
    }

    pub fn pc(&self) -> u32 {
        self.active.pc
    }

    pub fn active_lanes(&self) -> u32 {
        self.active.lanes
    }

    pub fn can_run(&self) -> bool {
        self.active.lanes != 0 && !self.is_at_barrier
    }

    pub fn pass_barrier(&mut self) {
        self.is_at_barrier = false;
    }

    /// Issues up to `limit` instructions, and returns how many.
    pub fn run(&mut self, around: &mut Surroundings<'_>, limit: u64) -> u64 {
        let mut issued = 0;
        while issued < limit && self.can_run() {
            let instruction = &around.kernel.code[self.active.pc as usize];
            around.unit[SMPC_LANE_INSTRUCTIONS] += u64::from(self.active.lanes.count_ones());
            if let Some(counter) = counter(instruction.class()) {
                around.unit[counter] += 1;
            }
            self.active.pc += 1;
            self.execute(instruction, around);
            if let Some(joining) = self.parked.pop_if(|path| path.pc == self.active.pc) {
                self.active.lanes |= joining.lanes;
            }
            issued += 1;
        }
        around.unit[SMPC_INSTRUCTIONS] += issued;
        issued
    }

    #[inline(always)]
    fn execute(&mut self, instruction: &Instruction, around: &mut Surroundings<'_>) {
        let lanes = self.active.lanes;
        match *instruction {
            Instruction::Exit => self.active = self.parked.pop().unwrap_or_default(),
            Instruction::Barrier => self.is_at_barrier = true,
            Instruction::Jump { target } => self.send(lanes, target),
            Instruction::Branch { condition, when, target } => {
                let taken = self.lanes_where(condition, when);
                around.unit[SMPC_DIVERGENT_BRANCHES] += u64::from(taken != 0 && taken != lanes);
                self.send(taken, target);
            }
            Instruction::Alu { operation, destination, sources: [a, b, c] } => {
                let mut results = [0; WAVE_LANES];
                let [mut spare_a, mut spare_b, mut spare_c] = [None; 3];
                let sources = [
                    self.borrow(a, &mut spare_a),
                    self.borrow(b, &mut spare_b),
                    self.borrow(c, &mut spare_c),
                ];
                operation.evaluate_wave(sources, &mut results);
                self.write(destination, &results);
            }
            Instruction::Special { destination, value } => {
                self.write(destination, &self.special(value, around));
            }
            Instruction::Size { destination, space } => {
                let bytes = Memory::of(space, around, &mut self.private).size_bytes();
                self.write(destination, &[bytes; WAVE_LANES]);
            }
            Instruction::Load { destination, address } => {
                let bases = self.read(address.base);
                let memory = Memory::of(address.space, around, &mut self.private);
                let words = &mut self.registers[destination as usize];
                memory.load(lanes, &bases, address.offset, words);
            }
            Instruction::Store { address, value } => {
                let (bases, values) = (self.read(address.base), self.read(value));
                let memory = Memory::of(address.space, around, &mut self.private);
                memory.store(lanes, &bases, address.offset, &values);
            }
            Instruction::Atomic { operation, destination, address, value } => {
                around.unit[SMPC_ATOMICS] += 1;
                let (bases, values) = (self.read(address.base), self.read(value));
                let memory = Memory::of(address.space, around, &mut self.private);
                let words = &mut self.registers[destination as usize];
                memory.update(operation, lanes, &bases, address.offset, &values, words);
            }
        }
    }

    /// A source's value in every lane. A literal is spread over `spare`.
    #[inline(always)]
    fn borrow<'a>(&'a self, source: Operand, spare: &'a mut Option<Lanes>) -> &'a Lanes {
        match source {
            Operand::Register(register) => &self.registers[register as usize],
            Operand::ZERO => &[0; WAVE_LANES],
            Operand::Literal(word) => spare.insert([word; WAVE_LANES]),
        }
    }

    fn read(&self, source: Operand) -> Lanes {
        *self.borrow(source, &mut None)
    }

    #[inline(always)]
    fn write(&mut self, destination: Register, values: &Lanes) {
        let (register, lanes) = (&mut self.registers[destination as usize], self.active.lanes);
        if lanes == u32::MAX {
            *register = *values;
            return;
        }
        for lane in 0..WAVE_LANES {
            let kept = u32::from(lanes & LANE_BITS[lane] == 0).wrapping_neg();
            register[lane] = register[lane] & kept | values[lane] & !kept;
        }
    }

    /// The active lanes in which `condition != 0` equals `when`.
    pub fn lanes_where(&self, condition: Operand, when: bool) -> u32 {
        let values = self.read(condition).into_iter().zip(LANE_BITS);
        let nonzero = values.fold(0, |mask, (value, bit)| mask | if value != 0 { bit } else { 0 });
        self.active.lanes & if when { nonzero } else { !nonzero }
    }

    /// Sends some of the active lanes to `target`, and makes the lowest PC the active one.
    fn send(&mut self, lanes: u32, target: u32) {
        if lanes != 0 {
            self.park(Path { pc: self.active.pc, lanes: self.active.lanes & !lanes });
            self.park(Path { pc: target, lanes });
            self.active = self.parked.pop().unwrap_or_default();
        }
    }

    fn park(&mut self, path: Path) {
        if path.lanes != 0 {
            match self.parked.binary_search_by(|parked| path.pc.cmp(&parked.pc)) {
                Ok(same) => self.parked[same].lanes |= path.lanes,
                Err(place) => self.parked.insert(place, path),
            }
        }
    }

    fn special(&self, value: Special, around: &Surroundings<'_>) -> Lanes {
        let indices: Lanes = std::array::from_fn(|lane| self.first_lane + lane as u32);
        let size = around.kernel.workgroup_size;
        match value {
            Special::LocalIndex => indices,
            Special::LocalId(axis) => indices.map(|at| coordinates(at.into(), size)[axis as usize]),
            Special::GroupId(axis) => [around.workgroup[axis as usize]; WAVE_LANES],
            Special::GroupCount(axis) => [around.dispatch.groups[axis as usize]; WAVE_LANES],
        }
    }
}
