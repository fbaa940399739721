//! The HLT that catches a fault which the guest's processor would not have raised.
//!
//! Under KVM, RDPMC raises #GP in the guest, and on AMD hosts a SYSRET can lead to #SS. Neither
//! exits. So a HLT is planted on the first byte of the guest's handler, which does. The engine then
//! runs that HLT as what it stands for: it takes back a fault that should not have happened, or
//! runs the displaced instruction.

use std::sync::{Arc, Mutex};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use sync::lock;

use super::segment::{is_null, rpl};
use crate::bits::gpr::{RCX, RSP};
use crate::bits::{cr4, seg};
use crate::cpu::Core;
use crate::decode::{Decoded, MAX_LENGTH};
use crate::interpret::Outcome;

use crate::{Cpu, CpuState, Exception, Ram, Segment};

const HLT: u8 = 0xF4;
/// How many places are remembered after their last holder has gone.
const OLD_HLTS: usize = 16;

struct PlantedHlt {
    physical: u64,
    /// The exception whose handler it is in.
    vector: u8,
    displaced: u8,
    /// The code that came after it.
    sequel: Sequel,
    holders: usize,
}

type Sequel = [Option<u8>; 8];

fn sequel(ram: &Ram, physical: u64) -> Sequel {
    std::array::from_fn(|index| Some(ram.host(physical + 1 + index as u64)?.load(1) as u8))
}

impl PlantedHlt {
    /// Whether the handler is still there, perhaps patched. After a kexec, a byte of the next
    /// kernel's may happen to be a HLT's.
    fn is_in_its_handler(&self, ram: &Ram) -> bool {
        let now = sequel(ram, self.physical);
        2 * now.iter().zip(self.sequel).filter(|(now, then)| **now == *then).count() >= now.len()
    }
}

/// The places in a VM's RAM where a HLT is planted, or lately was.
#[derive(Default)]
pub(crate) struct PlantedHlts(Mutex<Vec<PlantedHlt>>);

/// Keeps a HLT planted. The guest's byte comes back when the last vCPU lets go.
pub struct FaultTrap {
    ram: Arc<Ram>,
    hlts: Arc<PlantedHlts>,
    physical: u64,
}

impl Drop for FaultTrap {
    fn drop(&mut self) {
        let mut hlts = lock(&self.hlts.0);
        let Some(hlt) = hlts.iter_mut().find(|hlt| hlt.physical == self.physical) else {
            return;
        };
        hlt.holders -= 1;
        if hlt.holders == 0
            && hlt.is_in_its_handler(&self.ram)
            && let Some(host) = self.ram.host(hlt.physical)
            && host.compare_exchange(1, HLT.into(), hlt.displaced.into())
        {
            self.ram.note_write(hlt.physical, 1);
        }
    }
}

impl Cpu {
    /// Plants the HLT at `handler`, the linear address of the guest's handler for `vector`, if that
    /// is mapped.
    pub fn plant_trap(&self, vector: u8, handler: u64) -> Option<FaultTrap> {
        let (ram, planted) = (&self.engine.ram, &self.engine.planted_hlts);
        let physical = ram.translate(&self.state, handler)?;
        let host = ram.host(physical)?;
        let mut hlts = lock(&planted.0);
        if hlts.len() > OLD_HLTS {
            hlts.retain(|hlt| hlt.holders != 0);
        }
        let index = hlts.iter().position(|hlt| hlt.physical == physical).unwrap_or_else(|| {
            let sequel = Sequel::default();
            hlts.push(PlantedHlt { physical, vector, displaced: HLT, sequel, holders: 0 });
            hlts.len() - 1
        });
        let (hlt, byte) = (&mut hlts[index], host.load(1) as u8);
        if byte != HLT || hlt.holders == 0 {
            (hlt.vector, hlt.displaced) = (vector, byte);
            host.store(1, HLT.into());
            ram.note_write(physical, 1);
        }
        hlt.sequel = sequel(ram, physical);
        hlt.holders += 1;
        Some(FaultTrap { ram: ram.clone(), hlts: planted.clone(), physical })
    }

    /// The guest's own byte at `linear`, if a HLT is planted there.
    pub fn displaced_byte(&self, linear: u64) -> Option<u8> {
        let physical = self.engine.ram.translate(&self.state, linear)?;
        let hlts = lock(&self.engine.planted_hlts.0);
        let hlt = hlts.iter().find(|hlt| hlt.physical == physical && hlt.holders != 0);
        hlt.map(|hlt| hlt.displaced)
    }

    /// The exception for which a HLT is planted at `linear`, or lately was.
    pub fn trapped_vector(&self, linear: u64) -> Option<u8> {
        let physical = self.engine.ram.translate(&self.state, linear)?;
        let hlts = lock(&self.engine.planted_hlts.0);
        hlts.iter().find(|hlt| hlt.physical == physical).map(|hlt| hlt.vector)
    }

    /// Whether the next instruction is RDPMC.
    pub fn is_at_rdpmc(&self) -> bool {
        self.engine.ram.is_rdpmc(&self.state, self.state.linear_rip(), self.state.bitness())
    }
}

impl Ram {
    /// Decodes the instruction at `linear`, as if it began with `first` where that is given.
    fn peek_instruction(
        &self,
        state: &CpuState,
        linear: u64,
        bitness: u32,
        first: Option<u8>,
    ) -> Instruction {
        let mut bytes = [0; MAX_LENGTH];
        let mapped = self.peek(state, linear, &mut bytes);
        bytes[0] = first.unwrap_or(bytes[0]);
        Decoder::new(bitness, &bytes[..mapped], DecoderOptions::NONE).decode()
    }

    fn is_rdpmc(&self, state: &CpuState, linear: u64, bitness: u32) -> bool {
        self.peek_instruction(state, linear, bitness, None).mnemonic() == Mnemonic::Rdpmc
    }
}

impl Core<'_> {
    /// Runs the HLT before RIP as what it stands for, unless it is the guest's own.
    pub(super) fn run_planted_hlt(&mut self) -> Option<Outcome> {
        if self.is_standing_in() || !self.state.is_64_bit() {
            return None;
        }
        let rip = self.state.rip.wrapping_sub(1);
        let (displaced, vector) = {
            let hlts = lock(&self.planted_hlts.0);
            hlts.first()?;
            let physical = self.ram.translate(self.state, rip)?;
            let hlt = hlts.iter().find(|hlt| hlt.physical == physical)?;
            // The HLT may have been taken out since it was fetched.
            let byte = self.ram.host(physical)?.load(1) as u8;
            let is_planted = byte == HLT && hlt.holders != 0;
            if is_planted { (hlt.displaced, Some(hlt.vector)) } else { (byte, None) }
        };
        if displaced == HLT {
            return None;
        }
        self.end_slice();
        let taken_back = match vector {
            Some(Exception::GP) => self.take_back_rdpmc_fault(),
            Some(Exception::SS) => self.take_back_stack_fault(),
            _ => None,
        };
        if taken_back.is_some() {
            // An interrupt that came first may have left records that end in the handler.
            if self.pmu.is_recording() && !self.pmu.call_stack_mode() {
                self.pmu.lbr_mut().clear();
            }
            return Some(Ok(()));
        }
        let decoded =
            Decoded::new(&self.ram.peek_instruction(self.state, rip, 64, Some(displaced)));
        if decoded.instruction.mnemonic() == Mnemonic::Hlt {
            return None;
        }
        self.state.rip = rip.wrapping_add(decoded.length.into());
        Some((decoded.handler)(self, &decoded))
    }

    /// Returns to the RDPMC in the #GP frame on the stack, if the vPMU would have allowed it.
    fn take_back_rdpmc_fault(&mut self) -> Option<()> {
        let [error_code, rip, cs, rflags, rsp, ss] =
            self.ram.peek_words(self.state, self.state.gpr[RSP])?;
        let (cs, ss) = (cs as u16, ss as u16);
        let is_allowed = (rpl(cs) == 0 || self.state.cr4 & cr4::PCE != 0)
            && self.pmu.rdpmc(self.state.gpr[RCX] as u32).is_ok();
        if error_code != 0 || !is_allowed {
            return None;
        }
        let code = self.descriptor(cs).ok()?;
        let base = if code.has(Segment::L) { 0 } else { code.base };
        if !self.ram.is_rdpmc(self.state, base.wrapping_add(rip), 64) {
            return None;
        }
        let stack = if is_null(ss) { Ok(Segment::null(ss, rpl(cs))) } else { self.descriptor(ss) };
        self.state.segments[seg::SS] = stack.ok()?;
        self.state.segments[seg::CS] = code;
        (self.state.rip, self.state.rflags, self.state.gpr[RSP]) = (rip, rflags, rsp);
        self.totals.stray_rdpmcs += 1;
        self.totals.pmu_accesses += 1;
        Some(())
    }

    /// Returns to the 32-bit code in the #SS frame on the stack, if SYSRET gave it its SS. Intel's
    /// makes that segment flat, and no access to it can fault.
    fn take_back_stack_fault(&mut self) -> Option<()> {
        let [error_code, rip, cs, rflags, rsp, ss] =
            self.ram.peek_words(self.state, self.state.gpr[RSP])?;
        let (cs, stack) = (cs as u16, self.state.sysret_stack());
        if error_code != 0 || rpl(cs) != 3 || ss as u16 != stack.selector {
            return None;
        }
        let code = self.descriptor(cs).ok().filter(|code| !code.has(Segment::L))?;
        if self.descriptor(stack.selector).ok()?.limit != stack.limit {
            return None;
        }
        (self.state.segments[seg::CS], self.state.segments[seg::SS]) = (code, stack);
        (self.state.rip, self.state.rflags, self.state.gpr[RSP]) = (rip, rflags, rsp);
        // The engine so runs the instruction, which cannot then come back here for ever.
        self.cast_shadow();
        Some(())
    }
}
