//! Descriptor tables and the loading of segment registers.
//!
//! Loads are checked as the manual says. Limits and types are not checked on each access: no
//! 64-bit guest depends on that, and its start-up code uses flat segments.

use iced_x86::Mnemonic;

use crate::bits::seg::{CS, GS, SS};
use crate::bits::{cr4, rflags};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::alu::when;
use crate::interpret::{Outcome, stack_operand_size};
use crate::memory::{Privilege, is_canonical};
use crate::{DescriptorTable, Exception, Segment};

/// System descriptor types.
pub(super) mod kind {
    pub const TSS_16: u16 = 0x1;
    pub const LDT: u16 = 0x2;
    pub const BUSY: u16 = 0x2;
    pub const CALL_GATE_16: u16 = 0x4;
    pub const TASK_GATE: u16 = 0x5;
    pub const TSS: u16 = 0x9;
    pub const CALL_GATE: u16 = 0xC;
}

/// The selector's bit that chooses the LDT.
const TI: u16 = 1 << 2;
/// Where the type field lies in a descriptor.
const TYPE_BYTE: u64 = 5;

pub(super) fn is_null(selector: u16) -> bool {
    selector & !3 == 0
}

pub(super) fn rpl(selector: u16) -> u8 {
    selector as u8 & 3
}

impl Core<'_> {
    /// Reads from a system table, at a linear address that wraps outside long mode.
    pub(super) fn read_table(&mut self, base: u64, offset: u64, size: u8) -> Result<u64, Fault> {
        self.read_as(self.table_address(base, offset), size, Privilege::Implicit)
    }

    fn table_address(&self, base: u64, offset: u64) -> u64 {
        base.wrapping_add(offset) & if self.state.long_mode() { u64::MAX } else { u32::MAX.into() }
    }

    /// Reads a field of the TSS, if it lies within the limit.
    pub(super) fn read_tss(&mut self, offset: u64, size: u8) -> Result<Option<u64>, Fault> {
        let tr = self.state.tr;
        let fits = offset + u64::from(size) - 1 <= tr.limit.into();
        fits.then(|| self.read_table(tr.base, offset, size)).transpose()
    }

    /// The linear address of a descriptor of `size` bytes, if it lies within its table.
    fn descriptor_address(&self, selector: u16, size: u32) -> Option<u64> {
        let (base, limit) = match selector & TI {
            0 => (self.state.gdtr.base, self.state.gdtr.limit.into()),
            _ => (self.state.ldtr.base, self.state.ldtr.limit),
        };
        let offset = u32::from(selector & !7);
        let fits = !is_null(selector) && offset + size - 1 <= limit;
        fits.then(|| self.table_address(base, offset.into()))
    }

    /// The descriptor that `selector` names. A null or out-of-range one raises #GP.
    pub(super) fn descriptor(&mut self, selector: u16) -> Result<Segment, Fault> {
        let address = self.descriptor_address(selector, 8);
        let address = address.ok_or(Fault::selector(Exception::GP, selector))?;
        Ok(Segment::from_descriptor(selector, self.read_table(address, 0, 8)?))
    }

    /// Sets bits of a descriptor's type, in the table and in `segment`.
    fn set_type_bits(&mut self, mut segment: Segment, bits: u16) -> Result<Segment, Fault> {
        if !segment.has(bits)
            && let Some(address) = self.descriptor_address(segment.selector, 8)
        {
            segment.attributes |= bits;
            let address = self.table_address(address, TYPE_BYTE);
            self.write_as(address, 1, segment.attributes.into(), Privilege::Implicit)?;
        }
        Ok(segment)
    }

    /// The last steps of loading a code or data segment: it must be `allowed` and present.
    pub(super) fn admit(
        &mut self,
        segment: Segment,
        allowed: bool,
        absent: u8,
    ) -> Result<Segment, Fault> {
        Fault::selector(Exception::GP, segment.selector).unless(allowed)?;
        Fault::selector(absent, segment.selector).unless(segment.has(Segment::P))?;
        self.set_type_bits(segment, Segment::ACCESSED)
    }

    /// A segment register's value after a real-mode load, which changes only the base.
    pub(super) fn real_mode_segment(&self, register: usize, selector: u16) -> Segment {
        Segment { selector, base: u64::from(selector) << 4, ..self.state.segments[register] }
    }

    /// Checks `selector` as the stack of ring `cpl`. 64-bit kernels may have a null one.
    pub(super) fn stack_segment(
        &mut self,
        selector: u16,
        cpl: u8,
        long: bool,
    ) -> Result<Segment, Fault> {
        if is_null(selector) && long && cpl != 3 && rpl(selector) == cpl {
            return Ok(Segment::null(selector, cpl));
        }
        let segment = self.descriptor(selector)?;
        let allowed = segment.is_writable() && rpl(selector) == cpl && segment.dpl() == cpl;
        self.admit(segment, allowed, Exception::SS)
    }

    fn load_segment(&mut self, register: usize, selector: u16) -> Outcome {
        let cpl = self.state.cpl();
        self.state.segments[register] = match register {
            CS => return Err(Fault::UD),
            _ if !self.state.protected_mode() => self.real_mode_segment(register, selector),
            SS => self.stack_segment(selector, cpl, self.state.is_64_bit())?,
            _ if is_null(selector) => Segment::null(selector, 0),
            _ => {
                let segment = self.descriptor(selector)?;
                let allowed = segment.is_readable() && segment.is_visible_from(cpl);
                self.admit(segment, allowed, Exception::NP)?
            }
        };
        Ok(())
    }

    /// Checks and reads the descriptor of an LDT or a TSS, which is 16 bytes in long mode.
    fn system_segment(&mut self, selector: u16, kinds: &[u16]) -> Result<Segment, Fault> {
        let refused = Fault::selector(Exception::GP, selector);
        refused.unless(selector & TI == 0)?;
        let mut segment = self.descriptor(selector)?;
        refused.unless(segment.system_kind().is_some_and(|kind| kinds.contains(&kind)))?;
        Fault::selector(Exception::NP, selector).unless(segment.has(Segment::P))?;
        if self.state.long_mode() {
            let address = self.descriptor_address(selector, 16).ok_or(refused)?;
            segment.base |= self.read_table(address, 8, 4)? << 32;
            refused.unless(is_canonical(segment.base))?;
        }
        Ok(segment)
    }

    /// Reads a memory operand that holds an offset and then a selector.
    pub(super) fn far_pointer(
        &mut self,
        decoded: &Decoded,
        operand: usize,
    ) -> Result<(u16, u64), Fault> {
        let (address, size) = (self.address(decoded), decoded.operands[operand].size - 2);
        let offset = self.read(address, size)?;
        Ok((self.read(address.wrapping_add(size.into()), 2)? as u16, offset))
    }
}

pub(super) fn move_to_segment(core: &mut Core, decoded: &Decoded) -> Outcome {
    let (register, selector) = (decoded.instruction.op0_register().number(), core.get(decoded, 1)?);
    core.load_segment(register, selector as u16)?;
    if register == SS {
        core.cast_shadow();
        core.hold_debug_traps();
    }
    Ok(())
}

pub(super) fn move_from_segment(core: &mut Core, decoded: &Decoded) -> Outcome {
    let selector = core.state.segments[decoded.instruction.op1_register().number()].selector;
    core.set(decoded, 0, selector.into())
}

pub(super) fn push(core: &mut Core, decoded: &Decoded) -> Outcome {
    let selector = core.state.segments[decoded.instruction.op0_register().number()].selector;
    core.push(stack_operand_size(decoded), selector.into())
}

pub(super) fn pop(core: &mut Core, decoded: &Decoded) -> Outcome {
    let (register, size) =
        (decoded.instruction.op0_register().number(), stack_operand_size(decoded));
    let selector = core.read_stack(0, size)?;
    core.load_segment(register, selector as u16)?;
    core.move_stack(size.into());
    if register == SS {
        core.cast_shadow();
        core.hold_debug_traps();
    }
    Ok(())
}

/// LDS, LES, LSS, LFS and LGS.
pub(super) fn load_far_pointer(core: &mut Core, decoded: &Decoded, register: usize) -> Outcome {
    let (selector, offset) = core.far_pointer(decoded, 1)?;
    core.load_segment(register, selector)?;
    core.set(decoded, 0, offset)
}

/// The size of the base address in the operand of LGDT and its kin.
fn table_base_size(core: &Core) -> u8 {
    if core.state.is_64_bit() { 8 } else { 4 }
}

pub(super) fn load_table(core: &mut Core, decoded: &Decoded) -> Outcome {
    use iced_x86::Code::{Lgdt_m1632_16, Lidt_m1632_16};
    core.require_ring_0()?;
    let address = core.address(decoded);
    let limit = core.read(address, 2)? as u16;
    let mut base = core.read(address.wrapping_add(2), table_base_size(core))?;
    if matches!(decoded.instruction.code(), Lgdt_m1632_16 | Lidt_m1632_16) {
        base &= 0xFF_FFFF;
    }
    Fault::GP.unless(is_canonical(base))?;
    match decoded.instruction.mnemonic() {
        Mnemonic::Lgdt => core.state.gdtr = DescriptorTable { base, limit },
        _ => core.state.idtr = DescriptorTable { base, limit },
    }
    core.serialize();
    Ok(())
}

pub(super) fn store_table(core: &mut Core, decoded: &Decoded) -> Outcome {
    let is_gdt = decoded.instruction.mnemonic() == Mnemonic::Sgdt;
    let table = if is_gdt { core.state.gdtr } else { core.state.idtr };
    let image = (u128::from(table.base) << 16 | u128::from(table.limit)).to_le_bytes();
    core.write_bytes(core.address(decoded), &image[..2 + usize::from(table_base_size(core))])
}

/// The selector operand of LLDT or LTR.
fn privileged_selector(core: &mut Core, decoded: &Decoded) -> Result<u16, Fault> {
    Fault::UD.unless(core.state.protected_mode())?;
    core.require_ring_0()?;
    Ok(core.get(decoded, 0)? as u16)
}

pub(super) fn lldt(core: &mut Core, decoded: &Decoded) -> Outcome {
    core.state.ldtr = match privileged_selector(core, decoded)? {
        selector if is_null(selector) => Segment::null(selector, 0),
        selector => core.system_segment(selector, &[kind::LDT])?,
    };
    Ok(())
}

pub(super) fn ltr(core: &mut Core, decoded: &Decoded) -> Outcome {
    let selector = privileged_selector(core, decoded)?;
    let tss = core.system_segment(selector, &[kind::TSS])?;
    core.state.tr = core.set_type_bits(tss, kind::BUSY)?;
    Ok(())
}

/// SLDT and STR.
pub(super) fn store_system_selector(core: &mut Core, decoded: &Decoded) -> Outcome {
    Fault::UD.unless(core.state.protected_mode())?;
    let is_ldt = decoded.instruction.mnemonic() == Mnemonic::Sldt;
    let segment = if is_ldt { core.state.ldtr } else { core.state.tr };
    core.set(decoded, 0, segment.selector.into())
}

/// LAR, LSL, VERR and VERW, which report a bad selector in ZF and not by a fault.
pub(super) fn inspect(core: &mut Core, decoded: &Decoded) -> Outcome {
    Fault::UD.unless(core.state.protected_mode())?;
    let mnemonic = decoded.instruction.mnemonic();
    let selector = core.get(decoded, decoded.instruction.op_count() as usize - 1)? as u16;
    let descriptor = match core.descriptor_address(selector, 8) {
        Some(address) => core.read_table(address, 0, 8)?,
        None => 0,
    };
    let segment = Segment::from_descriptor(selector, descriptor);
    let has_limit = segment
        .system_kind()
        .is_none_or(|kind| kind == kind::LDT || kind & !kind::BUSY == kind::TSS);
    let suits = match mnemonic {
        Mnemonic::Verr => segment.is_readable(),
        Mnemonic::Verw => segment.is_writable(),
        Mnemonic::Lsl => has_limit,
        _ => has_limit || segment.system_kind() == Some(kind::CALL_GATE),
    };
    let valid = suits && segment.is_visible_from(core.state.cpl());
    core.state.set_flags(rflags::ZF, when(valid, rflags::ZF));
    match mnemonic {
        Mnemonic::Lsl if valid => core.set(decoded, 0, segment.limit.into()),
        Mnemonic::Lar if valid => core.set(decoded, 0, descriptor >> 32 & 0x00FF_FF00),
        _ => Ok(()),
    }
}

pub(super) fn swapgs(core: &mut Core, _: &Decoded) -> Outcome {
    core.require_ring_0()?;
    let state = &mut core.state;
    std::mem::swap(&mut state.segments[GS].base, &mut state.kernel_gs_base);
    Ok(())
}

/// RDFSBASE and RDGSBASE.
pub(super) fn read_base(core: &mut Core, decoded: &Decoded, register: usize) -> Outcome {
    Fault::UD.unless(core.state.cr4 & cr4::FSGSBASE != 0)?;
    core.set(decoded, 0, core.state.segments[register].base)
}

/// WRFSBASE and WRGSBASE.
pub(super) fn write_base(core: &mut Core, decoded: &Decoded, register: usize) -> Outcome {
    Fault::UD.unless(core.state.cr4 & cr4::FSGSBASE != 0)?;
    let base = core.get(decoded, 0)?;
    Fault::GP.unless(is_canonical(base))?;
    core.state.segments[register].base = base;
    Ok(())
}
