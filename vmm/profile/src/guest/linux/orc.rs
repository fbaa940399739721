//! Steps from a kernel's frame to its caller's, by the ORC tables that objtool made for the kernel.
//!
//! See `Documentation/arch/x86/orc-unwinder.rst` and `asm/orc_types.h` in Linux.

use executor::bits::gpr::{RBP, RDI, RDX, RSP};
use rustc_hash::FxHashMap;
use vpmu::Ring;

use super::Facts;
use crate::guest::kernel::Placement;
use crate::guest::{Registers, Space};

const ENTRY_SIZE: usize = 6;
const MOST_CACHED: usize = 16_384;

// What an offset counts from.
const UNDEFINED: u8 = 0;
const PREVIOUS_SP: u8 = 1;
const DX: u8 = 2;
const DI: u8 = 3;
const BP: u8 = 4;
const SP: u8 = 5;
const R10: u8 = 6;
const R13: u8 = 7;
const BP_INDIRECT: u8 = 8;
const SP_INDIRECT: u8 = 9;

// What lies at the frame's end, counting from the number that the kernel has for the first.
const CALL: u8 = 0;
const REGISTERS: u8 = 1;
const INTERRUPT_FRAME: u8 = 2;

/// The general registers in the order of `struct pt_regs`. A word for the system call follows, and then
/// what the CPU pushes for an interrupt.
const SAVED: [usize; 15] = [15, 14, 13, 12, 5, 3, 11, 10, 9, 8, 0, 1, 2, 6, 7];
const INTERRUPT_FRAME_OFFSET: u64 = 16 * 8;
pub const PT_REGS_SIZE: u64 = INTERRUPT_FRAME_OFFSET + 5 * 8;
const KERNEL_CODE: u16 = 0x10;
const USER_32_BIT_CODE: u16 = 0x23;
const USER_CODE: u16 = 0x33;

/// Two arrays in the kernel's memory, sorted by address.
#[derive(Clone, Copy, Debug)]
pub struct OrcTable {
    pub count: u64,
    /// Each is 32 bits, and counts from its own address.
    pub addresses: u64,
    pub entries: u64,
}

impl OrcTable {
    pub fn find(&self, kernel: &Space, address: u64) -> Option<Entry> {
        let (mut low, mut high) = (0, self.count);
        while low < high {
            let middle = low + (high - low) / 2;
            let place = self.addresses.wrapping_add(4 * middle);
            let start = place.wrapping_add_signed((kernel.integer(place, 0)? as i32).into());
            if start <= address { low = middle + 1 } else { high = middle }
        }
        let place = self.entries.wrapping_add(ENTRY_SIZE as u64 * low.checked_sub(1)?);
        kernel.bytes(place).map(Entry::from)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    sp_offset: i16,
    bp_offset: i16,
    sp_base: u8,
    bp_base: u8,
    kind: u8,
}

impl From<[u8; ENTRY_SIZE]> for Entry {
    fn from([sp_low, sp_high, bp_low, bp_high, bases, kind]: [u8; ENTRY_SIZE]) -> Self {
        Self {
            sp_offset: i16::from_le_bytes([sp_low, sp_high]),
            bp_offset: i16::from_le_bytes([bp_low, bp_high]),
            sp_base: bases & 0xF,
            bp_base: bases >> 4,
            kind: kind & 7,
        }
    }
}

/// One vCPU's copies of the entries that it has needed, for the kernel at one address.
#[derive(Default)]
pub struct OrcCache(FxHashMap<(u64, u64), Option<Entry>>);

#[derive(Debug)]
pub struct Orc {
    table: OrcTable,
    /// The number of a frame that ends in a return address. Linux 6.4 changed it from 0 to 2.
    call: u8,
}

/// Where the frame before came from.
pub enum Step {
    Call,
    Interruption,
}

impl Orc {
    pub fn new(facts: &dyn Facts, placement: Placement, image: &[u8]) -> Option<Self> {
        const ENOUGH: usize = 4096;
        let addresses = facts.symbol("__start_orc_unwind_ip")?;
        let size = facts.symbol("__stop_orc_unwind_ip")?.checked_sub(addresses)?;
        let count = u32::try_from(size / 4).ok()?.into();
        let entries = facts.symbol("__start_orc_unwind")?;

        // Most entries are of ordinary calls, in frames that are measured from the stack pointer.
        let bytes = image.get(entries.checked_sub(placement.text)? as usize..)?;
        let some = bytes.as_chunks().0.iter().take(ENOUGH.min(count as usize));
        let some = some.map(|&bytes| Entry::from(bytes));
        let call = [0, 2].into_iter().find(|&kind| {
            2 * some.clone().filter(|it| (it.sp_base, it.kind) == (SP, kind)).count() > some.len()
        })?;
        Some(Self { table: OrcTable { count, addresses, entries }, call })
    }

    /// The entry for an address in the kernel's own image.
    pub fn find(&self, kernel: &Space, address: u64, cache: &mut OrcCache) -> Option<Entry> {
        if cache.0.len() >= MOST_CACHED {
            cache.0.clear();
        }
        let key = (self.table.entries, address);
        *cache.0.entry(key).or_insert_with(|| self.table.find(kernel, address))
    }

    /// The entry for code that the kernel has generated, which keeps a frame pointer.
    pub fn frame_pointer_entry(&self) -> Entry {
        Entry { sp_offset: 16, bp_offset: -16, sp_base: BP, bp_base: PREVIOUS_SP, kind: self.call }
    }

    /// Changes `frame` to the one before it, unless there is none or it cannot be found.
    pub fn step(&self, kernel: &Space, entry: Entry, frame: &mut Registers) -> Option<Step> {
        let Entry { sp_offset, bp_offset, sp_base, bp_base, kind } = entry;
        let plus = |base: u64, offset: i16| base.wrapping_add_signed(offset.into());
        let (gpr, mut previous) = (frame.gpr, *frame);
        let end = match sp_base {
            SP => plus(gpr[RSP], sp_offset),
            BP => plus(gpr[RBP], sp_offset),
            SP_INDIRECT => plus(kernel.word(gpr[RSP], 0)?, sp_offset),
            BP_INDIRECT => kernel.word(plus(gpr[RBP], sp_offset), 0)?,
            DX => gpr[RDX],
            DI => gpr[RDI],
            R10 => gpr[10],
            R13 => gpr[13],
            _ => return None,
        };
        // With the old numbers, the bit above them means something else.
        let step = match (if self.call == 0 { kind & 3 } else { kind }).checked_sub(self.call)? {
            CALL => {
                (previous.rip, previous.gpr[RSP]) = (kernel.word(plus(end, -8), 0)?, end);
                Step::Call
            }
            REGISTERS => restore_all(kernel, end, &mut previous).map(|()| Step::Interruption)?,
            INTERRUPT_FRAME => resume(kernel, end, &mut previous).map(|()| Step::Interruption)?,
            _ => return None,
        };
        match bp_base {
            UNDEFINED => {}
            PREVIOUS_SP => previous.gpr[RBP] = kernel.word(plus(end, bp_offset), 0)?,
            BP => previous.gpr[RBP] = kernel.word(plus(gpr[RBP], bp_offset), 0)?,
            _ => return None,
        }
        *frame = previous;
        Some(step)
    }
}

/// Loads the `struct pt_regs` at `address`.
pub fn restore_all(kernel: &Space, address: u64, frame: &mut Registers) -> Option<()> {
    let bytes: [u8; 8 * SAVED.len()] = kernel.bytes(address)?;
    for (register, &value) in SAVED.into_iter().zip(bytes.as_chunks().0) {
        frame.gpr[register] = u64::from_le_bytes(value);
    }
    resume(kernel, address.wrapping_add(INTERRUPT_FRAME_OFFSET), frame)
}

/// Does as IRET would with the frame at `address`.
fn resume(kernel: &Space, address: u64, frame: &mut Registers) -> Option<()> {
    let bytes: [u8; 32] = kernel.bytes(address)?;
    let [rip, cs, _, rsp] = bytes.as_chunks().0.first_chunk()?.map(u64::from_le_bytes);
    (frame.ring, frame.is_64_bit) = match cs as u16 {
        KERNEL_CODE => (Ring::Kernel, true),
        USER_CODE => (Ring::User, true),
        USER_32_BIT_CODE => (Ring::User, false),
        _ => return None,
    };
    (frame.rip, frame.gpr[RSP]) = (rip, rsp);
    Some(())
}
