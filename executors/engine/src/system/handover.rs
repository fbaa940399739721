//! What the engine does for a VMM that also runs the vCPU natively, or shares out its thread.
//!
//! Under KVM, RDPMC raises #GP in the guest and never exits. So a HLT is planted on the first byte
//! of the guest's #GP handler, which does exit. The engine then runs that HLT as what it stands
//! for: it takes back a #GP that should not have happened, or runs the displaced instruction.

use std::sync::{Arc, Mutex};

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic};
use sync::lock;
use vpmu::Ring;

use super::segment::{is_null, rpl};
use crate::bits::gpr::{RCX, RSP};
use crate::bits::{cr4, seg};
use crate::cpu::Core;
use crate::decode::{Decoded, MAX_LENGTH};
use crate::interpret::Outcome;
use crate::{Cpu, Exception, Ram, Segment};

const HLT: u8 = 0xF4;
/// How many sites are remembered after their last holder has gone.
const OLD_SITES: usize = 16;

/// Running totals for the hand-over policy, and the switch for its test mode.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handover {
    /// PMU MSR accesses and RDPMCs.
    pub pmu_accesses: u64,
    /// RDPMCs whose #GP was taken back.
    pub stray_rdpmcs: u64,
    /// PAUSE instructions. Each one ends its slice.
    pub pauses: u64,
    /// How many HLT instructions have halted the vCPU in the engine.
    pub halts: u64,
    /// End each slice soon after the LBR stack is full.
    pub filling_stack: bool,
    /// Behave as KVM does: PMU MSRs go to the platform, and a planted HLT halts.
    pub standing_in: bool,
    /// The address of an XSAVES or XRSTORS that asked for the LBRs while standing in.
    pub escaped_xsaves: Option<u64>,
}

struct Site {
    physical: u64,
    displaced: u8,
    holders: usize,
}

/// The places in a VM's RAM where a HLT is planted, or lately was.
#[derive(Default)]
pub(crate) struct Sites(Mutex<Vec<Site>>);

/// Keeps a HLT planted. The guest's byte comes back when the last vCPU lets go.
pub struct RdpmcTrap {
    ram: Arc<Ram>,
    physical: u64,
}

impl Drop for RdpmcTrap {
    fn drop(&mut self) {
        let mut sites = lock(&self.ram.sites.0);
        let Some(site) = sites.iter_mut().find(|site| site.physical == self.physical) else {
            return;
        };
        site.holders -= 1;
        if site.holders == 0
            && let Some(host) = self.ram.host(site.physical)
            && host.compare_exchange(1, HLT.into(), site.displaced.into())
        {
            self.ram.note_write(site.physical, 1);
        }
    }
}

impl Cpu {
    /// Whether the engine is running only to collect a few branches, and should stop soon after.
    #[inline]
    pub(crate) fn is_collecting(&self) -> bool {
        self.handover.filling_stack || self.tap.is_open()
    }

    #[inline]
    pub(crate) fn has_filled_stack(&self) -> bool {
        self.handover.filling_stack && self.pmu.lbr().is_full()
    }

    /// Makes this vCPU's #GP handler exit from KVM. That takes long mode and a mapped handler.
    pub fn trap_rdpmc(&self) -> Option<RdpmcTrap> {
        let physical = self.translate(self.general_protection_handler()?)?;
        let host = self.ram.host(physical)?;
        let mut sites = lock(&self.ram.sites.0);
        if sites.len() > OLD_SITES {
            sites.retain(|site| site.holders != 0);
        }
        let index = sites.iter().position(|site| site.physical == physical).unwrap_or_else(|| {
            sites.push(Site { physical, displaced: HLT, holders: 0 });
            sites.len() - 1
        });
        let (site, byte) = (&mut sites[index], host.load(1) as u8);
        if byte != HLT || site.holders == 0 {
            site.displaced = byte;
            host.store(1, HLT.into());
            self.ram.note_write(physical, 1);
        }
        site.holders += 1;
        Some(RdpmcTrap { ram: self.ram.clone(), physical })
    }

    /// The guest's own byte at `linear`, if a HLT is planted there.
    pub fn displaced_byte(&self, linear: u64) -> Option<u8> {
        let (physical, sites) = (self.translate(linear)?, lock(&self.ram.sites.0));
        let site = sites.iter().find(|site| site.physical == physical && site.holders != 0);
        site.map(|site| site.displaced)
    }

    /// If the HLT that has just run natively was a planted one, goes back to it for the engine,
    /// and returns the ring in which the #GP was raised.
    pub fn rewind_to_trap(&mut self) -> Option<Ring> {
        let rip = self.state.rip.wrapping_sub(1);
        let physical = self.translate(rip).filter(|_| self.state.is_64_bit())?;
        lock(&self.ram.sites.0).iter().find(|site| site.physical == physical)?;
        self.state.rip = rip;
        let [_error_code, _rip, cs] = self.peek_words(self.state.gpr[RSP]).unwrap_or_default();
        Some(if rpl(cs as u16) == 0 { Ring::Kernel } else { Ring::User })
    }

    /// Drops a #GP that native execution has raised at an RDPMC, so that the engine can try it.
    pub fn cancel_rdpmc_fault(&mut self) -> bool {
        let is_stray = self.pending_exception.is_some_and(|event| event.vector == Exception::GP)
            && self.is_rdpmc(self.state.linear_rip(), self.state.bitness());
        if is_stray {
            self.pending_exception = None;
            self.handover.stray_rdpmcs += 1;
        }
        is_stray
    }

    /// Whether an access to `msr` is the vPMU's to serve. It is counted if so.
    pub(super) fn reaches_pmu(&mut self, msr: u32) -> bool {
        let reaches = self.pmu.handles_msr(msr) && !self.handover.standing_in;
        self.handover.pmu_accesses += u64::from(reaches);
        reaches
    }

    /// Notes an XSAVES or XRSTORS, from its handler, with the components that it asks for.
    pub(crate) fn note_supervisor_xsave(&mut self, decoded: &Decoded, mask: u64) {
        if self.handover.standing_in && mask & xsave::LBR != 0 {
            self.handover.escaped_xsaves = Some(self.state.rip.wrapping_sub(decoded.length.into()));
        }
    }

    fn general_protection_handler(&self) -> Option<u64> {
        const GATE: u16 = 16 * Exception::GP as u16;
        let idt = self.state.idtr;
        let [low, high] = self.peek_words(idt.base.wrapping_add(GATE.into()))?;
        let is_usable = self.state.long_mode() && idt.limit >= GATE + 15 && low >> 47 & 1 != 0;
        is_usable.then_some(high << 32 | low >> 48 << 16 | low & 0xFFFF)
    }

    fn peek_words<const N: usize>(&self, linear: u64) -> Option<[u64; N]> {
        let mut words = [[0; 8]; N];
        let is_mapped = self.peek(linear, words.as_flattened_mut()) == 8 * N;
        is_mapped.then(|| words.map(u64::from_le_bytes))
    }

    /// Decodes the instruction at `linear`, as if it began with `first` where that is given.
    fn peek_instruction(&self, linear: u64, bitness: u32, first: Option<u8>) -> Instruction {
        let mut bytes = [0; MAX_LENGTH];
        let mapped = self.peek(linear, &mut bytes);
        bytes[0] = first.unwrap_or(bytes[0]);
        Decoder::new(bitness, &bytes[..mapped], DecoderOptions::NONE).decode()
    }

    fn is_rdpmc(&self, linear: u64, bitness: u32) -> bool {
        self.peek_instruction(linear, bitness, None).mnemonic() == Mnemonic::Rdpmc
    }
}

impl Core<'_> {
    /// Runs the HLT before RIP as what it stands for, unless it is the guest's own.
    pub(super) fn run_planted_hlt(&mut self) -> Option<Outcome> {
        if self.handover.standing_in || !self.state.is_64_bit() {
            return None;
        }
        let rip = self.state.rip.wrapping_sub(1);
        let (displaced, is_planted) = {
            let sites = lock(&self.ram.sites.0);
            sites.first()?;
            let physical = self.translate(rip)?;
            let site = sites.iter().find(|site| site.physical == physical)?;
            // The HLT may have been taken out since it was fetched.
            let byte = self.ram.host(physical)?.load(1) as u8;
            let is_planted = byte == HLT && site.holders != 0;
            (if is_planted { site.displaced } else { byte }, is_planted)
        };
        if displaced == HLT {
            return None;
        }
        self.end_slice();
        if is_planted && self.take_back_rdpmc_fault().is_some() {
            return Some(Ok(()));
        }
        let decoded = Decoded::new(&self.peek_instruction(rip, 64, Some(displaced)));
        if decoded.instruction.mnemonic() == Mnemonic::Hlt {
            return None;
        }
        self.state.rip = rip.wrapping_add(decoded.length.into());
        Some((decoded.handler)(self, &decoded))
    }

    /// Returns to the RDPMC in the #GP frame on the stack, if the vPMU would have allowed it.
    fn take_back_rdpmc_fault(&mut self) -> Option<()> {
        let [error_code, rip, cs, rflags, rsp, ss] = self.peek_words(self.state.gpr[RSP])?;
        let (cs, ss) = (cs as u16, ss as u16);
        let is_allowed = (rpl(cs) == 0 || self.state.cr4 & cr4::PCE != 0)
            && self.pmu.rdpmc(self.state.gpr[RCX] as u32).is_ok();
        if error_code != 0 || !is_allowed {
            return None;
        }
        let code = self.descriptor(cs).ok()?;
        let base = if code.has(Segment::L) { 0 } else { code.base };
        if !self.is_rdpmc(base.wrapping_add(rip), 64) {
            return None;
        }
        let stack = if is_null(ss) { Ok(Segment::null(ss, rpl(cs))) } else { self.descriptor(ss) };
        self.state.segments[seg::SS] = stack.ok()?;
        self.state.segments[seg::CS] = code;
        (self.state.rip, self.state.rflags, self.state.gpr[RSP]) = (rip, rflags, rsp);
        self.handover.stray_rdpmcs += 1;
        self.handover.pmu_accesses += 1;
        // An interrupt that came first may have left records that end in the handler.
        if self.pmu.is_recording() && !self.pmu.call_stack_mode() {
            self.pmu.lbr_mut().clear();
        }
        Some(())
    }
}

pub(super) fn pause(core: &mut Core, _: &Decoded) -> Outcome {
    core.handover.pauses += 1;
    core.end_slice();
    Ok(())
}
