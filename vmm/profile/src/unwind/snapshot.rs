//! Copies what it takes to unwind user code later, while the vCPU stands still.
//!
//! That is the stack, and what is mapped wherever a word of it points at code. The process may be
//! gone before the copy is unwound.

use std::sync::Arc;

use executor::bits::gpr::{RBP, RDI, RSP};

use crate::guest::linux::Linux;
use crate::guest::stack::{self, DEEPEST, LARGEST_USER_FRAME};
use crate::guest::{PAGE_SIZE, Registers, Space, is_user_address};
use crate::images::{Locator, Region};

const LARGEST_COPY: u64 = 256 << 10;
/// An epilogue's tables can name a place that the stack pointer has passed.
const RED_ZONE: u64 = 128;
/// Linux maps nothing below this, so a smaller word is only a number.
const LOWEST_CODE: u64 = PAGE_SIZE;

pub struct Snapshot {
    pub registers: Registers,
    /// The process's page tables, and its kernel.
    pub root: u64,
    pub linux: Option<Arc<Linux>>,
    pub code: Vec<Region>,
    /// The addresses that can be frame pointers, since a return address lies above each.
    pub links: Vec<u64>,
    /// Where the return address is, if the code has yet to link its frame or has unlinked it.
    pub unlinked: Option<u64>,
    start: u64,
    bytes: Vec<u8>,
    /// The words of the links that lie past the copy.
    beyond: Vec<(u64, u64)>,
}

impl Snapshot {
    pub fn take(registers: &Registers, locator: &mut Locator) -> Self {
        let (space, rsp) = (&{ locator.space }, registers.gpr[RSP]);
        let mut snapshot = Self {
            registers: *registers,
            root: space.root,
            linux: locator.linux().cloned(),
            code: Vec::new(),
            links: Vec::new(),
            unlinked: stack::unlinked_return_address(space, registers),
            start: rsp.saturating_sub(RED_ZONE) & !7,
            bytes: Vec::new(),
            beyond: Vec::new(),
        };
        locator.code_at(registers.rip);
        if is_user_address(rsp) {
            snapshot.copy(space, locator.top_of_stack(rsp));
            snapshot.scan(space, locator);
        }
        snapshot.code = locator.code().to_vec();
        snapshot
    }

    /// A stack with a known `top` may have pages in it that were never touched.
    fn copy(&mut self, space: &Space, top: Option<u64>) {
        let end = top.unwrap_or(u64::MAX).min(self.start + LARGEST_COPY);
        self.bytes.reserve(top.map_or(0, |_| end.saturating_sub(self.start) as usize));
        let mut address = self.start;
        while address < end {
            let (next, copied) =
                ((address + 1).next_multiple_of(PAGE_SIZE).min(end), self.bytes.len());
            self.bytes.resize(copied + (next - address) as usize, 0);
            let is_mapped = space.read(address, &mut self.bytes[copied..]);
            if !is_mapped && top.is_none() && next > self.registers.gpr[RSP] {
                return self.bytes.truncate(copied);
            }
            address = next;
        }
    }

    fn scan(&mut self, space: &Space, locator: &mut Locator) {
        let copy = self.start..self.start + self.bytes.len() as u64;
        let reach =
            copy.end + if self.bytes.len() as u64 == LARGEST_COPY { LARGEST_USER_FRAME } else { 0 };
        let mut pointers = vec![self.registers.gpr[RBP]];
        let words = self.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        for (slot, word) in copy.clone().step_by(8).zip(words) {
            if (slot..reach).contains(&word) {
                pointers.push(word);
            } else if word >= LOWEST_CODE && is_user_address(word) && !copy.contains(&word) {
                locator.code_at(word - 1);
            }
        }
        // Some code keeps its return address in a register: vfork's, for one.
        locator.code_at(self.registers.gpr[RDI].wrapping_sub(1));

        pointers.sort_unstable();
        pointers.dedup();
        let mut tries = 0..2 * DEEPEST;
        for mut link in pointers.into_iter().filter(|&link| (copy.start..reach).contains(&link)) {
            let read = |this: &Self, address| this.word(address).or_else(|| space.word(address, 0));
            while let Some(caller) = read(self, link + 8)
                && (link + 16 <= copy.end || tries.next().is_some())
                && locator.has_code_at(caller.wrapping_sub(1))
                && tries.next().is_some()
                && stack::follows_call(space, caller) != Some(false)
                && let Some(next) = read(self, link)
            {
                self.links.push(link);
                if link + 16 <= copy.end {
                    break;
                }
                self.beyond.extend([(link, next), (link + 8, caller)]);
                if !(link + 16..link + LARGEST_USER_FRAME).contains(&next) {
                    break;
                }
                link = next;
            }
        }
    }

    /// The word that was at `address` in the stack.
    pub fn word(&self, address: u64) -> Option<u64> {
        let rest = self.bytes.get(address.checked_sub(self.start)? as usize..).unwrap_or_default();
        match rest.first_chunk() {
            Some(&bytes) => Some(u64::from_le_bytes(bytes)),
            None => self.beyond.iter().find(|word| word.0 == address).map(|word| word.1),
        }
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        self.bytes.capacity() + size_of_val(&*self.code) + size_of_val(&*self.beyond)
    }
}
