//! Walks a chain of frame pointers.
//!
//! Code built without them keeps anything in RBP. So a link counts only if it leads up the same
//! stack, to an address in code of the same ring that comes straight after a CALL.

use executor::bits::gpr::{RBP, RSP};
use vpmu::Ring;

use super::{Registers, Space};

/// The most frames in a stack.
pub const DEEPEST: usize = 256;
/// The farthest that one frame may lie above the last.
pub const LARGEST_USER_FRAME: u64 = 8 << 20;
const LARGEST_KERNEL_FRAME: u64 = 32 << 10;

/// The instruction's address, then for each caller an address within its CALL.
pub fn walk(space: &Space, registers: &Registers) -> Vec<u64> {
    let walker = Walker::new(space, registers);
    let mut stack = vec![registers.rip];
    stack.extend(walker.unlinked_frame().map(|(_, caller)| caller));

    let before_chain = stack.len();
    let is_kernel = registers.ring == Ring::Kernel;
    let reach = if is_kernel { LARGEST_KERNEL_FRAME } else { LARGEST_USER_FRAME };
    let (mut floor, mut frame) = (registers.gpr[RSP], registers.gpr[RBP]);
    while stack.len() < DEEPEST
        && frame.is_multiple_of(walker.word)
        && frame.checked_sub(floor).is_some_and(|distance| distance <= reach)
        && let Some(above) = frame.checked_add(2 * walker.word)
        && let Some(caller) = walker.caller_at(frame + walker.word)
        && let Some(next) = walker.read_word(frame)
    {
        stack.push(caller);
        (floor, frame) = (above, next);
    }
    // A kernel with no frame pointers often points RBP at a local, beside a stale return address.
    if is_kernel && stack.len() < before_chain + 2 {
        stack.truncate(1);
    }
    stack
}

/// Where the return address is, if the code is in a prologue or at a RET.
pub fn unlinked_return_address(space: &Space, registers: &Registers) -> Option<u64> {
    Walker::new(space, registers).unlinked_frame().map(|(slot, _)| slot)
}

/// Whether there is a CALL just before `address`, if that code can be read.
pub fn follows_call(space: &Space, address: u64) -> Option<bool> {
    space.bytes(address.checked_sub(7)?).map(ends_in_call)
}

struct Walker<'a> {
    space: &'a Space<'a>,
    registers: &'a Registers,
    word: u64,
}

impl<'a> Walker<'a> {
    fn new(space: &'a Space<'a>, registers: &'a Registers) -> Self {
        Self { space, registers, word: if registers.is_64_bit { 8 } else { 4 } }
    }

    fn read_word(&self, address: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        let is_mapped = self.space.read(address, &mut bytes[..self.word as usize]);
        is_mapped.then(|| u64::from_le_bytes(bytes))
    }

    /// The call that pushed the word at `slot`, if that is a return address.
    fn caller_at(&self, slot: u64) -> Option<u64> {
        let address = self.read_word(slot)?;
        let page = self.space.page(address).ok()?;
        let is_code = page.is_executable && (page.is_user || self.registers.ring == Ring::Kernel);
        (is_code && follows_call(self.space, address)?).then(|| address - 1)
    }

    /// In a prologue and at a RET, RBP is still the caller's, and the chain would skip the caller.
    /// This gives the place of the return address, and the call.
    fn unlinked_frame(&self) -> Option<(u64, u64)> {
        let mut code = [0; 5];
        self.space.read(self.registers.rip, &mut code).then_some(())?;
        let pushed = match code {
            // ENDBR64 then PUSH RBP; PUSH RBP then MOV RBP, RSP; RET.
            [0xF3, 0x0F, 0x1E, 0xFA, 0x55] | [0x55, 0x48, 0x89, 0xE5, _] | [0xC3, ..] => 0,
            // MOV RBP, RSP.
            [0x48, 0x89, 0xE5, ..] => self.word,
            _ => return None,
        };
        let slot = self.registers.gpr[RSP].checked_add(pushed)?;
        Some((slot, self.caller_at(slot)?))
    }
}

/// Whether the bytes could end in `E8 rel32`, or in `FF /2` with any form of operand.
fn ends_in_call(bytes: [u8; 7]) -> bool {
    let is_indirect_call = |code: &[u8]| {
        let [0xFF, modrm, ref rest @ ..] = *code else { return false };
        let (mode, operation, rm) = (modrm >> 6, modrm >> 3 & 7, modrm & 7);
        let has_sib = mode != 3 && rm == 4;
        let base = if has_sib { rest.first().map_or(0, |sib| sib & 7) } else { rm };
        let displacement = match (mode, base) {
            (0, 5) | (2, _) => 4,
            (1, _) => 1,
            _ => 0,
        };
        operation == 2 && rest.len() == usize::from(has_sib) + displacement
    };
    bytes[2] == 0xE8 || (0..bytes.len()).any(|start| is_indirect_call(&bytes[start..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_call_is_known_and_a_jump_is_not() {
        let padded = |code: &[u8]| {
            let mut bytes = [0x90; 7];
            bytes[7 - code.len()..].copy_from_slice(code);
            bytes
        };
        let calls: [&[u8]; 7] = [
            &[0xE8, 1, 2, 3, 4],
            &[0xFF, 0xD0],
            &[0x41, 0xFF, 0x14, 0x24],
            &[0xFF, 0x50, 8],
            &[0xFF, 0x15, 1, 2, 3, 4],
            &[0xFF, 0x14, 0xC5, 1, 2, 3, 4],
            &[0xFF, 0x94, 0x24, 1, 2, 3, 4],
        ];
        assert!(calls.iter().all(|call| ends_in_call(padded(call))));
        let others: [&[u8]; 4] = [&[], &[0xE9, 1, 2, 3, 4], &[0xFF, 0xE0], &[0xFF, 0xD0, 0x90]];
        assert!(!others.iter().any(|other| ends_in_call(padded(other))));
    }
}
