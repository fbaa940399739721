//! Finds the instructions that would tell a guest of the host.
//!
//! Their opcodes are also common inside other instructions. So each is judged by decoding up to it
//! from some way before, by when a decoder has found the true boundaries wherever it began. A page
//! that reads as code from end to end then overrules that, since one false alarm on a hot page costs
//! an exit each time that it is entered.

use iced_x86::FlowControl::{ConditionalBranch, Next};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind};

const ESCAPE: u8 = 0x0F;
const NOP: u8 = 0x90;
const LONGEST_INSTRUCTION: usize = 15;
/// How far before an opcode the decoding begins.
const RUN_UP: usize = 64;
/// How many instructions after a weak suspect must read as code.
const RUN_ON: usize = 8;

/// How much a sequence of bytes is suspected.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Suspicion {
    /// Programs use the instruction, and other code seldom holds the bytes. Any decoding counts.
    Strong,
    /// Constants often hold the bytes, so only the likeliest decoding counts, if code follows it.
    Weak,
}

/// Judges the two bytes after an escape.
fn suspicion(opcode: u8, modrm: u8) -> Option<Suspicion> {
    let (in_memory, extension) = (modrm < 0xC0, modrm >> 3 & 7);
    match (opcode, modrm) {
        // CPUID, RDTSC; XGETBV, RDPKRU, WRPKRU, RDTSCP.
        (0xA2 | 0x31, _) | (0x01, 0xD0 | 0xEE | 0xEF | 0xF9) => Some(Suspicion::Strong),
        // XSAVE, XRSTOR, XSAVEOPT; XSAVEC; RDPID.
        (0xAE, _) if in_memory && (4..=6).contains(&extension) => Some(Suspicion::Strong),
        (0xC7, _) if extension == if in_memory { 4 } else { 7 } => Some(Suspicion::Strong),
        // The descriptor tables and other system instructions; RDPMC, SYSENTER.
        (0x00..=0x03 | 0x33 | 0x34, _) => Some(Suspicion::Weak),
        _ => None,
    }
}

/// The kinds of sensitive instruction, as bits. A host may be able to make the first two trap.
pub const READS_TSC: u8 = 1 << 0;
pub const CPUID: u8 = 1 << 1;
const OTHER: u8 = 1 << 2;

/// The kind of `instruction`, or zero if the host's own result for it is also the guest's.
#[rustfmt::skip]
pub fn kind(instruction: &Instruction) -> u8 {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Rdtsc | Rdtscp => READS_TSC,
        Cpuid => CPUID,
        Rdpid | Rdpmc | Rdpru | Rdpkru | Wrpkru | Xgetbv
        | Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64
        | Sgdt | Sidt | Sldt | Str | Smsw | Lar | Lsl | Verr | Verw
        | Sysenter | Vmcall | Vmmcall | Vmfunc => OTHER,
        _ => 0,
    }
}

/// The sensitive instructions that may lie in a page.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Findings {
    /// The offset and the kind of each.
    pub found: Vec<(usize, u8)>,
    /// Each surely begins an instruction, so it can be replaced.
    pub are_sure: bool,
}

/// A page, with NOPs after it for an instruction that runs off its end.
struct Text(Vec<u8>);

pub fn find(page: &[u8]) -> Findings {
    let text = Text([page, &[NOP; LONGEST_INSTRUCTION]].concat());
    let escapes = memchr::memchr_iter(ESCAPE, &page[..page.len() - 1]);
    let mut found: Vec<_> = escapes.filter_map(|escape| text.judge(escape)).collect();
    if found.is_empty() {
        return Findings::default();
    }
    let readings: Vec<_> = (0..LONGEST_INSTRUCTION).filter_map(|at| text.read_whole(at)).collect();
    if readings.is_empty() {
        return Findings { found, are_sure: false };
    }
    found.retain(|&(offset, _)| readings.iter().any(|starts| starts[offset]));
    // The page may begin inside an instruction, so its first bytes are never sure.
    let is_sure = |&(offset, _): &(usize, u8)| {
        offset >= RUN_UP / 2 && readings.iter().all(|starts| starts[offset])
    };
    Findings { are_sure: found.iter().all(is_sure), found }
}

impl Text {
    fn length(&self) -> usize {
        self.0.len() - LONGEST_INSTRUCTION
    }

    /// The instructions from `start` to the page's end, each with its offset. An invalid one takes a byte.
    fn decode(&self, start: usize) -> impl Iterator<Item = (usize, Instruction)> {
        let (mut decoder, mut at) = (Decoder::new(64, &self.0, DecoderOptions::NONE), start);
        std::iter::from_fn(move || {
            decoder.set_position(at).ok().filter(|()| at < self.length())?;
            decoder.set_ip(at as u64);
            let (start, instruction) = (at, decoder.decode());
            at += if instruction.is_invalid() { 1 } else { instruction.len() };
            Some((start, instruction))
        })
    }

    /// Whether the `instruction` at `offset` is one that data often reads as, and programs seldom hold.
    fn is_odd(&self, (offset, instruction): &(usize, Instruction)) -> bool {
        let is_privileged = instruction.is_privileged() && instruction.mnemonic() != Mnemonic::Hlt;
        let is_whole = offset + instruction.len() <= self.length();
        is_whole && (instruction.is_invalid() || is_privileged || self.0[*offset..][..2] == [0, 0])
    }

    /// The sensitive instruction whose opcode may begin at `escape`.
    fn judge(&self, escape: usize) -> Option<(usize, u8)> {
        let suspicion = suspicion(self.0[escape + 1], self.0[escape + 2])?;
        let first = escape.saturating_sub(RUN_UP);
        let mut starts = match suspicion {
            Suspicion::Strong => first..(first + LONGEST_INSTRUCTION).min(escape + 1),
            Suspicion::Weak => first..first + usize::from(escape >= RUN_UP / 2),
        };
        let mut decoded = 0u128;
        let (offset, kind) = starts.find_map(|start| {
            let mut is_new = |offset: usize| {
                let before = decoded;
                decoded |= 1 << (offset - first);
                decoded != before
            };
            let run_up = self.decode(start).take_while(|it| it.0 <= escape && is_new(it.0));
            let (offset, last) = run_up.last().filter(|it| it.0 + it.1.len() > escape)?;
            Some((offset, kind(&last))).filter(|&(_, kind)| kind != 0)
        })?;
        (suspicion == Suspicion::Strong || self.leads_on(offset)).then_some((offset, kind))
    }

    /// Whether what follows the instruction at `offset` reads as code, up to a jump or a return.
    fn leads_on(&self, offset: usize) -> bool {
        for next in self.decode(offset).skip(1).take(RUN_ON) {
            // Small numbers are full of zero bytes.
            if self.is_odd(&next) || self.0[next.0] == 0 {
                return false;
            } else if !matches!(next.1.flow_control(), Next | ConditionalBranch) {
                break;
            }
        }
        true
    }

    /// Where the instructions begin, if all of the page from `start` on reads as a compiler's code.
    ///
    /// Data among code is nearly certain to decode as something that no program holds, or to put a
    /// branch's target inside an instruction.
    fn read_whole(&self, start: usize) -> Option<Vec<bool>> {
        let (mut starts, mut targets) = (vec![false; self.length()], Vec::new());
        let mut instructions = self.decode(start);
        while let Some(next @ (at, instruction)) = instructions.next() {
            // Linkers fill the gaps between sections with zeros.
            let zeros = self.0[at..].iter().take_while(|&&byte| byte == 0).count();
            if zeros != 0 && (at + zeros).is_multiple_of(4) {
                instructions = self.decode(at + zeros);
                continue;
            } else if self.is_odd(&next) {
                return None;
            }
            starts[at] = true;
            let is_whole = at + instruction.len() <= self.length();
            if is_whole && instruction.op0_kind() == OpKind::NearBranch64 {
                targets.push(instruction.near_branch64() as usize);
            }
        }
        let is_start = |&offset: &usize| starts.get(offset).is_none_or(|&is_start| is_start);
        targets.iter().all(is_start).then_some(starts)
    }
}

/// Whether such an opcode may straddle two pages, given two bytes from each.
pub fn straddles([a, b]: [u8; 2], [c, d]: [u8; 2]) -> bool {
    let is_strong = |escape, opcode, modrm| {
        escape == ESCAPE && suspicion(opcode, modrm) == Some(Suspicion::Strong)
    };
    is_strong(b, c, d) || is_strong(a, b, c) && !matches!(b, 0xA2 | 0x31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page_with(at: usize, code: &[u8]) -> Vec<u8> {
        let mut page = [0x48, 0x89, 0xC3, 0x90].repeat(1024);
        page[at..][..code.len()].copy_from_slice(code);
        page
    }

    fn holds_sensitive(page: &[u8]) -> bool {
        !find(page).found.is_empty()
    }

    #[test]
    fn only_plain_code_is_trusted_enough_to_patch() {
        let page = page_with(2048, &[0x0F, 0xA2, 0x90, 0x90]);
        assert_eq!(find(&page), Findings { found: vec![(2048, CPUID)], are_sure: true });
        // A jump over data that swallows the start of `mov eax, 0x9090A20F`.
        let page = page_with(2044, &[0xEB, 0x01, 0xB0, 0xB8, 0x0F, 0xA2, 0x90, 0x90]);
        assert_eq!(find(&page), Findings { found: vec![(2048, CPUID)], are_sure: false });
    }

    #[test]
    fn data_and_cut_instructions_raise_no_alarm() {
        let small_numbers = [3u32, 15, 6, 0x10F, 0x20F, 0].map(u32::to_le_bytes).concat();
        assert!(!holds_sensitive(&page_with(2048, &small_numbers)));
        assert!(!holds_sensitive(&page_with(4092, &[0xE8, 0x9F, 0x0F, 0x00])));
        // A decoder that begins inside these never finds their boundaries: mov ax, 0xB866.
        let misleading = [&[0x66, 0xB8, 0x66, 0xB8].repeat(40)[..], &[0xB0, 0x0F, 0x31, 0xC0]];
        assert!(!holds_sensitive(&page_with(2048, &misleading.concat())));
    }

    #[test]
    fn an_opcode_counts_only_at_an_instruction() {
        let (cpuid, rdpid, sgdt) = ([0x0F, 0xA2], [0xF3, 0x0F, 0xC7, 0xF8], [0x0F, 0x01, 0x00]);
        for code in [&cpuid[..], &rdpid, &sgdt, &[0x0F, 0x01, 0xD0], &[0x0F, 0xC7, 0x20]] {
            for at in [64, 2048, 4092] {
                assert!(holds_sensitive(&page_with(at, code)), "{code:x?} at {at}");
            }
            let constant = [&[0x48, 0xB8], code, &[0; 6]].concat();
            assert!(!holds_sensitive(&page_with(2048, &constant[..10])), "{code:x?}");
        }
        assert!(holds_sensitive(&page_with(0, &cpuid)));
        let (rdseed, clwb) = ([0x0F, 0xC7, 0xF8], [0x66, 0x0F, 0xAE, 0x30]);
        assert!(!holds_sensitive(&page_with(2048, &rdseed)));
        assert!(!holds_sensitive(&page_with(2048, &clwb)));
    }

    #[test]
    fn an_opcode_is_seen_across_pages() {
        assert!(straddles([0x90, 0x0F], [0xA2, 0x90]) && straddles([0x0F, 0x01], [0xF9, 0x90]));
        assert!(!straddles([0x90, 0x0F], [0x84, 0x10]));
    }
}
