//! Port I/O and its permission check.

use crate::bits::gpr::RAX;
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;
use crate::interpret::Outcome;

/// Where a TSS holds the offset of its I/O permission bitmap.
const TSS_IO_MAP: u64 = 0x66;

impl Core<'_> {
    fn check_port(&mut self, port: u16, size: u8) -> Outcome {
        if self.state.cpl() > self.state.iopl() {
            let bitmap = self.read_tss(TSS_IO_MAP, 2)?.ok_or(Fault::GP)?;
            let denied = self.read_tss(bitmap + u64::from(port / 8), 2)?.ok_or(Fault::GP)?;
            Fault::GP.unless(denied >> (port % 8) & ((1 << size) - 1) == 0)?;
        }
        self.end_slice();
        Ok(())
    }

    pub(crate) fn port_in(&mut self, port: u16, size: u8) -> Result<u64, Fault> {
        self.check_port(port, size)?;
        let mut bytes = [0; 8];
        self.platform.port_read(port, &mut bytes[..size.into()]);
        Ok(u64::from_le_bytes(bytes))
    }

    pub(crate) fn port_out(&mut self, port: u16, size: u8, value: u64) -> Outcome {
        self.check_port(port, size)?;
        self.platform.port_write(port, &value.to_le_bytes()[..size.into()]);
        Ok(())
    }
}

pub(super) fn input(core: &mut Core, decoded: &Decoded) -> Outcome {
    let port = core.get(decoded, 1)? as u16;
    let value = core.port_in(port, decoded.size())?;
    core.set_register(RAX, decoded.size(), value);
    Ok(())
}

pub(super) fn output(core: &mut Core, decoded: &Decoded) -> Outcome {
    let port = core.get(decoded, 0)? as u16;
    core.port_out(port, decoded.operands[1].size, core.state.gpr[RAX])
}
