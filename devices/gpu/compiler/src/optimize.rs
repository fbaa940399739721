//! Removes the copies, jumps and dead values that lowering leaves, so that a profile shows the
//! shader's work and not the compiler's. No instruction moves, so each keeps its line.

use std::collections::{HashMap, HashSet};

use gpu_isa::{Alu, Instruction, Operand, Register};

use crate::builder::Step;

pub fn optimize(mut code: Vec<Step>) -> Vec<Step> {
    propagate_copies(&mut code);
    loop {
        let length = code.len();
        for pass in [dead_values, needless_moves, needless_jumps] {
            let unwanted = pass(&mut code);
            remove(&mut code, &unwanted);
        }
        if code.len() == length {
            return code;
        }
    }
}

fn as_move(instruction: Instruction) -> Option<(Register, Operand)> {
    match instruction {
        Instruction::Alu { operation: Alu::Move, destination, sources: [source, ..] } => {
            Some((destination, source))
        }
        _ => None,
    }
}

fn targets(code: &[Step]) -> HashSet<usize> {
    code.iter().filter_map(|step| step.instruction.target()).map(|target| target as usize).collect()
}

/// How often each register is read. An atomic may read its destination.
fn reads(code: &[Step]) -> HashMap<Register, usize> {
    let mut reads = HashMap::new();
    for &Step { instruction, .. } in code {
        let is_atomic = matches!(instruction, Instruction::Atomic { .. });
        let compared = instruction.destination().filter(|_| is_atomic);
        for register in instruction.source_registers().into_iter().chain(compared) {
            *reads.entry(register).or_default() += 1;
        }
    }
    reads
}

/// Reads a move's source in place of its destination, until either changes or paths join.
fn propagate_copies(code: &mut [Step]) {
    let targets = targets(code);
    let mut copies: HashMap<Register, (Operand, usize)> = HashMap::new();
    let mut last_writes: HashMap<Register, usize> = HashMap::new();
    for (index, Step { instruction, .. }) in code.iter_mut().enumerate() {
        if targets.contains(&index) {
            copies = HashMap::new();
        }
        for source in instruction.sources_mut() {
            let Operand::Register(register) = source else { continue };
            match copies.get(register) {
                Some((Operand::Register(original), at)) if last_writes.get(original) > Some(at) => {
                }
                Some(&(original, _)) => *source = original,
                None => {}
            }
        }
        if let Some(destination) = instruction.destination() {
            last_writes.insert(destination, index);
            match as_move(*instruction) {
                Some((_, source)) => copies.insert(destination, (source, index)),
                None => copies.remove(&destination),
            };
        }
    }
}

/// Values that nothing reads. Going backwards finds a whole chain of them at once.
fn dead_values(code: &mut [Step]) -> Vec<bool> {
    let mut reads = reads(code);
    let mut dead = vec![false; code.len()];
    for (index, step) in code.iter().enumerate().rev() {
        let destination = step.instruction.destination();
        if destination.is_some_and(|register| reads.get(&register).is_none_or(|&n| n == 0)) {
            dead[index] = true;
            for register in step.instruction.source_registers() {
                reads.entry(register).and_modify(|count| *count -= 1);
            }
        }
    }
    dead
}

/// Turns `t = a + b; v = t` into `v = a + b`.
fn needless_moves(code: &mut [Step]) -> Vec<bool> {
    let (reads, targets) = (reads(code), targets(code));
    let mut needless = vec![false; code.len()];
    for index in 1..code.len() {
        if let Some((variable, Operand::Register(value))) = as_move(code[index].instruction)
            && reads[&value] == 1
            && !targets.contains(&index)
            && !needless[index - 1]
            && let Some(destination) = code[index - 1].instruction.destination_mut()
            && *destination == value
        {
            *destination = variable;
            needless[index] = true;
        }
    }
    needless
}

/// Jumps to the next instruction, jumps that a branch can make itself, and code that nothing reaches.
fn needless_jumps(code: &mut [Step]) -> Vec<bool> {
    let targets = targets(code);
    let mut needless = vec![false; code.len()];
    let mut is_reached = true;
    for index in 0..code.len() {
        is_reached |= targets.contains(&index);
        let instruction = code[index].instruction;
        let next = index as u32 + 1;
        // The last instruction stays, as the validator wants the code to end with one like it.
        if (!is_reached && index + 1 < code.len()) || instruction.target() == Some(next) {
            needless[index] = true;
        } else if let Instruction::Jump { target: far } = instruction
            && index > 0
            && !targets.contains(&index)
            && !needless[index - 1]
            && let Instruction::Branch { when, target, .. } = &mut code[index - 1].instruction
            && *target == next
        {
            (*when, *target) = (!*when, far);
            needless[index] = true;
        } else if matches!(instruction, Instruction::Jump { .. } | Instruction::Exit) {
            is_reached = false;
        }
    }
    needless
}

fn remove(code: &mut Vec<Step>, unwanted: &[bool]) {
    let mut new_indices = Vec::with_capacity(code.len());
    let mut kept = Vec::with_capacity(code.len());
    for (&step, &is_unwanted) in code.iter().zip(unwanted) {
        new_indices.push(kept.len() as u32);
        if !is_unwanted {
            kept.push(step);
        }
    }
    for target in kept.iter_mut().filter_map(|step| step.instruction.target_mut()) {
        *target = new_indices[*target as usize];
    }
    *code = kept;
}
