//! AVX-512's memory accesses under an opmask, which touch, and fault on, only what that selects.

use std::ops::Range;

use iced_x86::{Instruction, OpKind, Register};

use super::image::{Registers, Vector};
use crate::cpu::Core;
use crate::decode::Decoded;
use crate::fault::Fault;

/// How the bits of an opmask choose among the elements of a memory operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Masking {
    register: Register,
    /// The size of an element, and how many bits of the mask count.
    element: u8,
    lanes: u8,
    /// The selected elements lie side by side, as for VCOMPRESS and VEXPAND.
    is_packed: bool,
}

/// These can move data between lanes, so they read all of their operand whatever the mask.
#[rustfmt::skip]
const READ_WHOLE: [&str; 18] = [
    "Vperm", "Vpshufb", "Vpshufd", "Vpshufh", "Vpshufl", "Vshuf", "Valign", "Vpalignr", "Vpunpck",
    "Vunpck", "Vpack", "Vinsert", "Vpconflict", "Vdbpsadbw", "Vpmultishift", "Vgf2p8affine",
    "Vcvtne2", "Vpmadd",
];

impl Masking {
    /// `None` if `instruction`, whose mnemonic is `name`, uses its whole operand or has none.
    pub fn of(instruction: &Instruction, name: &str) -> Option<Self> {
        let (register, op_code, memory) =
            (instruction.op_mask(), instruction.op_code(), instruction.memory_size());
        let is_elementwise = name.starts_with("Vpmadd52") || name == "Vpshufbitqmb";
        let reads_whole = READ_WHOLE.iter().any(|start| name.starts_with(start)) && !is_elementwise
            || name.ends_with("dup")
            || is_shift(name) && instruction.op2_kind() == OpKind::Memory;
        if register == Register::None || memory.size() == 0 || reads_whole {
            return None;
        }
        let element = match op_code.can_broadcast() {
            true => op_code.broadcast_memory_size().size(),
            false => memory.element_size(),
        };
        let width = if name.contains("roadcast") {
            instruction.op0_register().size()
        } else {
            op_code.memory_size().size()
        };
        let is_packed = name.contains("compress") || name.contains("expand");
        Some(Self { register, element: element as u8, lanes: (width / element) as u8, is_packed })
    }

    /// The bytes that `mask` selects of an operand of `size` bytes, which a broadcast repeats.
    fn selected(self, mask: u64, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
        let (element, lanes) = (usize::from(self.element), usize::from(self.lanes));
        let (count, mask) = (size / element, mask & u64::MAX >> (64 - lanes));
        let is_selected = move |&n: &usize| match self.is_packed {
            true => n < mask.count_ones() as usize,
            false => (n..lanes).step_by(count).any(|lane| mask >> lane & 1 != 0),
        };
        (0..count).filter(is_selected).map(move |n| n * element..(n + 1) * element)
    }
}

/// Whether `name` is a shift of all lanes by one count, which may be in memory.
fn is_shift(name: &str) -> bool {
    ["Vpsll", "Vpsrl", "Vpsra"].iter().any(|start| name.len() == 6 && name.starts_with(start))
}

impl Core<'_> {
    pub(super) fn read_masked(
        &mut self,
        masking: Masking,
        address: u64,
        data: &mut [u8],
    ) -> Result<(), Fault> {
        let mut selected = masking.selected(self.state.opmask(masking.register), data.len());
        selected.try_for_each(|bytes| {
            self.read_bytes(address.wrapping_add(bytes.start as u64), &mut data[bytes])
        })
    }

    /// Stores all the selected elements, or none.
    pub(super) fn write_masked(
        &mut self,
        masking: Masking,
        address: u64,
        data: &[u8],
    ) -> Result<(), Fault> {
        self.write_elements(
            address,
            data,
            masking.selected(self.state.opmask(masking.register), data.len()),
        )
    }

    /// A gather or a scatter. A fault leaves the elements before it done and their bits clear.
    pub(super) fn gather_or_scatter(&mut self, decoded: &Decoded) -> Result<(), Fault> {
        let instruction = &decoded.instruction;
        let memory = u32::from(instruction.op0_register() != Register::None);
        let (register, mask) = (instruction.op_register(1 - memory), instruction.op_mask());
        let (element, index_size) =
            (instruction.memory_size().size(), if instruction.is_vsib64() { 8 } else { 4 });
        let count = (register.size() / element).min(instruction.memory_index().size() / index_size);
        let mut value: Vector = self.state.vector(register);
        for lane in 0..count {
            let (bits, bytes) = (self.state.opmask(mask), &mut value[lane * element..][..element]);
            if bits >> lane & 1 != 0 {
                let address = self.element_address(instruction, memory, lane)?;
                if memory == 0 {
                    self.write_bytes(address, bytes)?;
                } else {
                    self.read_bytes(address, bytes)?;
                    self.state.set_vector(register.number(), &value);
                }
                self.state.set_opmask(mask, bits & !(1 << lane));
            }
        }
        if memory != 0 {
            value[count * element..].fill(0);
            self.state.set_vector(register.number(), &value);
        }
        self.state.set_opmask(mask, 0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    #[test]
    fn a_mask_selects_the_bytes_that_the_manual_says() {
        let selected = |code: &[u8], mask| {
            let instruction = Decoder::new(64, code, DecoderOptions::NONE).decode();
            let masking = Masking::of(&instruction, &format!("{:?}", instruction.mnemonic()))?;
            let bytes = masking.selected(mask, instruction.memory_size().size());
            Some(bytes.map(|bytes| (bytes.start, bytes.len())).collect::<Vec<_>>())
        };
        // vmovdqu8 zmm0{k1}, [rax]; vpaddd zmm0{k1}, zmm0, [rax]{1to16}; vpmovzxbd zmm0{k1}, [rax]
        assert_eq!(
            selected(&[0x62, 0xF1, 0x7F, 0x49, 0x6F, 0], 1 << 63 | 2),
            Some(vec![(1, 1), (63, 1)])
        );
        assert_eq!(selected(&[0x62, 0xF1, 0x7D, 0x59, 0xFE, 0], 1 << 15), Some(vec![(0, 4)]));
        assert_eq!(selected(&[0x62, 0xF1, 0x7D, 0x59, 0xFE, 0], 1 << 16), Some(vec![]));
        assert_eq!(selected(&[0x62, 0xF2, 0x7D, 0x49, 0x31, 0], 1 << 15), Some(vec![(15, 1)]));
        // vbroadcasti32x4 zmm0{k1}, [rax]; vpcompressq [rax]{k1}, zmm0
        assert_eq!(selected(&[0x62, 0xF2, 0x7D, 0x49, 0x5A, 0], 1 << 13), Some(vec![(4, 4)]));
        assert_eq!(selected(&[0x62, 0xF2, 0xFD, 0x49, 0x8B, 0], 0x90), Some(vec![(0, 8), (8, 8)]));
        // vpermd zmm0{k1}, zmm0, [rax]; vpslld zmm0{k1}, zmm0, [rax]
        assert_eq!(selected(&[0x62, 0xF2, 0x7D, 0x49, 0x36, 0], 1), None);
        assert_eq!(selected(&[0x62, 0xF1, 0x7D, 0x49, 0xF2, 0], 1), None);
    }
}
