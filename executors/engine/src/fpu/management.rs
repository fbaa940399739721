//! FXSAVE, FXRSTOR and the XSAVE family: the `xsave` crate's semantics, applied to guest memory.

use std::ops::Range;

use iced_x86::Mnemonic;
use xsave::{HEADER, MAX_AREA_SIZE, Mode, Request, Restore, RestoreOp, Save, SaveOp};

use super::image::Fields;
use super::op::Management;
use crate::bits::gpr::{RAX, RCX, RDX};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;

/// What FXSAVE and FXRSTOR move. Their area is an XSAVE area that ends before its header.
const LEGACY_COMPONENTS: u64 = xsave::X87 | xsave::SSE;
const LEGACY_ALIGNMENT: u64 = 16;
const XSTATE_BV: Range<usize> = HEADER.start..HEADER.start + 8;

impl From<xsave::Fault> for Fault {
    fn from(_: xsave::Fault) -> Self {
        Self::GP
    }
}

impl Core<'_> {
    pub(super) fn manage_state(
        &mut self,
        instruction: Management,
        decoded: &Decoded,
    ) -> Result<(), Fault> {
        if matches!(instruction, Management::Xsaves | Management::Xrstors | Management::Xsetbv) {
            Fault::GP.unless(self.state.cpl() == 0)?;
        }
        if matches!(instruction, Management::Xsaves | Management::Xrstors) {
            let mask = self.component_bitmap();
            self.note_supervisor_xsave(decoded, mask);
        }
        let names_xcr0 = self.state.gpr[RCX] as u32 == 0;
        match instruction {
            Management::Fxsave => self.fxsave(decoded),
            Management::Fxrstor => self.fxrstor(decoded),
            Management::Xsave => self.xsave(SaveOp::Xsave, decoded),
            Management::Xsavec => self.xsave(SaveOp::Xsavec, decoded),
            Management::Xsaves => self.xsave(SaveOp::Xsaves, decoded),
            Management::Xrstor => self.xrstor(RestoreOp::Xrstor, decoded),
            Management::Xrstors => self.xrstor(RestoreOp::Xrstors, decoded),
            Management::Xgetbv => {
                Fault::GP.unless(names_xcr0)?;
                self.state.gpr[RAX] = self.state.xcr0 & 0xFFFF_FFFF;
                self.state.gpr[RDX] = self.state.xcr0 >> 32;
                Ok(())
            }
            Management::Xsetbv => {
                let value = self.component_bitmap();
                let valid = xsave::is_valid_xcr0(value, self.cpuid.supported_xcr0());
                Fault::GP.unless(names_xcr0 && valid)?;
                self.state.xcr0 = value;
                self.end_slice();
                Ok(())
            }
        }
    }

    fn fxsave(&mut self, decoded: &Decoded) -> Result<(), Fault> {
        let address = self.area_address(decoded, LEGACY_ALIGNMENT)?;
        self.state.fpu.mark_in_use();
        let request = self.legacy_request(decoded);
        let save = Save::new(SaveOp::Xsave, request, &self.state.fpu.0, &xsave::NoLbr);
        let mut area = [0; HEADER.end];
        save.store(&self.state.fpu.0, &mut xsave::NoLbr, &mut area)?;
        let ranges = || save.ranges().filter(|range| range.start < HEADER.start);
        self.probe_ranges(address, ranges())?;
        self.write_ranges(address, ranges(), &area)
    }

    fn fxrstor(&mut self, decoded: &Decoded) -> Result<(), Fault> {
        let address = self.area_address(decoded, LEGACY_ALIGNMENT)?;
        let mut header = [0; HEADER.end - HEADER.start];
        header[0] = LEGACY_COMPONENTS as u8;
        let request = self.legacy_request(decoded);
        self.restore(&Restore::new(RestoreOp::Xrstor, request, &header, &*self.pmu)?, address)
    }

    fn xsave(&mut self, op: SaveOp, decoded: &Decoded) -> Result<(), Fault> {
        let address = self.area_address(decoded, xsave::ALIGNMENT)?;
        self.state.fpu.mark_in_use();
        let avx512 = self.host_fpu.avx512_layout.map(|layout| (layout, &self.state.avx512.0));
        let save =
            Save::with_avx512(op, self.request(decoded), &self.state.fpu.0, &*self.pmu, avx512);
        self.probe_ranges(address, save.ranges())?;
        let mut area = [0; MAX_AREA_SIZE];
        if op == SaveOp::Xsave {
            self.read_ranges(address, [XSTATE_BV], &mut area)?;
        }
        if save.requested() & xsave::LBR != 0 {
            self.note_lbr_read();
            self.settle_pmu();
        }
        save.store(&self.state.fpu.0, self.pmu, &mut area)?;
        save.store_avx512(&self.state.avx512.0, &mut area);
        self.write_ranges(address, save.ranges(), &area)
    }

    fn xrstor(&mut self, op: RestoreOp, decoded: &Decoded) -> Result<(), Fault> {
        let address = self.area_address(decoded, xsave::ALIGNMENT)?;
        let mut header = [0; HEADER.end - HEADER.start];
        self.read_bytes(address.wrapping_add(HEADER.start as u64), &mut header)?;
        let (request, layout) = (self.request(decoded), self.host_fpu.avx512_layout);
        self.restore(&Restore::with_avx512(op, request, &header, &*self.pmu, layout)?, address)
    }

    fn restore(&mut self, restore: &Restore, address: u64) -> Result<(), Fault> {
        let mut area = [0; MAX_AREA_SIZE];
        self.read_ranges(address, restore.ranges(), &mut area)?;
        if restore.requested() & xsave::LBR != 0 {
            // LBR_CTL is part of the state, so recording may start or stop here.
            self.settle_pmu();
            self.end_slice();
        }
        self.state.fpu.mark_in_use();
        restore.load(&area, &mut self.state.fpu.0, self.pmu)?;
        restore.load_avx512(&area, &mut self.state.avx512.0);
        self.state.fpu.mark_in_use();
        self.state.fpu.normalize_x87();
        self.state.fpu.clear_x87_padding();
        Ok(())
    }

    fn area_address(&self, decoded: &Decoded, alignment: u64) -> Result<u64, Fault> {
        let address = self.address(decoded);
        Fault::GP.unless(address.is_multiple_of(alignment))?;
        Ok(address)
    }

    /// EDX:EAX.
    fn component_bitmap(&self) -> u64 {
        self.state.gpr[RDX] << 32 | self.state.gpr[RAX] & 0xFFFF_FFFF
    }

    fn request(&self, decoded: &Decoded) -> Request {
        use Mnemonic::{Fxrstor64, Fxsave64, Xrstor64, Xrstors64, Xsave64, Xsavec64, Xsaves64};
        let mode = match decoded.instruction.mnemonic() {
            Fxsave64 | Fxrstor64 | Xsave64 | Xsavec64 | Xsaves64 | Xrstor64 | Xrstors64 => {
                Mode::RexW
            }
            _ if self.state.is_64_bit() => Mode::Long,
            _ => Mode::Legacy,
        };
        Request { mask: self.component_bitmap(), xcr0: self.state.xcr0, xss: self.pmu.xss(), mode }
    }

    fn legacy_request(&self, decoded: &Decoded) -> Request {
        Request { mask: LEGACY_COMPONENTS, xcr0: LEGACY_COMPONENTS, ..self.request(decoded) }
    }

    fn read_ranges(
        &mut self,
        address: u64,
        ranges: impl IntoIterator<Item = Range<usize>>,
        area: &mut [u8],
    ) -> Result<(), Fault> {
        ranges.into_iter().try_for_each(|range| {
            self.read_bytes(address.wrapping_add(range.start as u64), &mut area[range])
        })
    }

    fn probe_ranges(
        &mut self,
        address: u64,
        mut ranges: impl Iterator<Item = Range<usize>>,
    ) -> Result<(), Fault> {
        ranges.try_for_each(|range| {
            self.check_write(address.wrapping_add(range.start as u64), range.len())
        })
    }

    fn write_ranges(
        &mut self,
        address: u64,
        mut ranges: impl Iterator<Item = Range<usize>>,
        area: &[u8],
    ) -> Result<(), Fault> {
        ranges.try_for_each(|range| {
            self.write_bytes(address.wrapping_add(range.start as u64), &area[range])
        })
    }
}
