//! Finds the instructions that would tell a guest of the host.
//!
//! Their opcodes are also common inside other instructions. So each is judged by decoding up to it
//! from some way before, by when a decoder has found the true boundaries wherever it began.

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, Mnemonic, OpKind};

const ESCAPE: u8 = 0x0F;
const LONGEST_INSTRUCTION: usize = 15;
/// How far before an opcode the decoding begins.
const RUN_UP: usize = 64;

/// How much a sequence of bytes is suspected.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Suspicion {
    /// Programs use the instruction, and other code seldom holds the bytes. Any decoding counts.
    Strong,
    /// Constants often hold the bytes, so only the likeliest decoding counts.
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

/// The offset and the kind of each sensitive instruction that may lie in `page`.
pub fn find(page: &[u8]) -> Vec<(usize, u8)> {
    let mut decoder = Decoder::new(64, page, DecoderOptions::NONE);
    let judge = |escape: usize| {
        let modrm = page.get(escape + 2).copied().unwrap_or(0xC0);
        let first = escape.saturating_sub(RUN_UP);
        let mut starts = match suspicion(page[escape + 1], modrm)? {
            Suspicion::Strong => first..first + LONGEST_INSTRUCTION,
            Suspicion::Weak => first..first + usize::from(escape >= RUN_UP / 2),
        };
        let mut decoded = 0u128;
        starts.find_map(|mut at| {
            while at <= escape && decoded >> (at - first) & 1 == 0 {
                decoded |= 1 << (at - first);
                decoder.set_position(at).ok()?;
                let (start, instruction) = (at, decoder.decode());
                // One that runs off the page is judged by its opcode alone.
                let is_cut = at == escape && decoder.last_error() == DecoderError::NoMoreBytes;
                at += if instruction.is_invalid() { 1 } else { instruction.len() };
                let kind = if is_cut { OTHER } else { kind(&instruction) };
                if at > escape && kind != 0 {
                    return Some((start, kind));
                }
            }
            None
        })
    };
    memchr::memchr_iter(ESCAPE, &page[..page.len() - 1]).filter_map(judge).collect()
}

/// Whether all of `page` reads as a compiler's code, with an instruction at each of `offsets`.
///
/// Data among code is nearly certain to decode as something that no program holds, or to put a
/// branch's target inside an instruction.
pub fn are_surely_instructions(page: &[u8], offsets: &[usize]) -> bool {
    let mut decoder = Decoder::new(64, page, DecoderOptions::NONE);
    let mut sweep = |mut at: usize| {
        let (mut starts, mut targets) = (vec![false; page.len()], Vec::new());
        while at < page.len() {
            // Linkers fill the gaps between sections with zeros.
            let zeros = page[at..].iter().take_while(|&&byte| byte == 0).count();
            if zeros != 0 && (at + zeros).is_multiple_of(4) {
                at += zeros;
                continue;
            }
            decoder.set_position(at).ok()?;
            decoder.set_ip(at as u64);
            let instruction = decoder.decode();
            starts[at] = true;
            if decoder.last_error() == DecoderError::NoMoreBytes {
                break;
            }
            let is_odd = instruction.is_privileged() && instruction.mnemonic() != Mnemonic::Hlt;
            if instruction.is_invalid() || is_odd || zeros > 1 {
                return None;
            }
            if instruction.op0_kind() == OpKind::NearBranch64 {
                targets.push(instruction.near_branch64() as usize);
            }
            at += instruction.len();
        }
        let is_start = |&offset: &usize| starts.get(offset).is_none_or(|&is_start| is_start);
        targets.iter().chain(offsets).all(is_start).then_some(())
    };
    // The page may begin inside an instruction, so its first bytes are never sure.
    offsets.iter().all(|&offset| offset >= RUN_UP / 2)
        && (0..LONGEST_INSTRUCTION).any(|start| sweep(start).is_some())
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
        !find(page).is_empty()
    }

    #[test]
    fn only_plain_code_is_trusted_enough_to_patch() {
        let page = page_with(2048, &[0x0F, 0xA2, 0x90, 0x90]);
        assert_eq!(find(&page), [(2048, CPUID)]);
        assert!(are_surely_instructions(&page, &[2048]));
        // A jump over data that swallows the start of `mov eax, 0x9090A20F`.
        let page = page_with(2044, &[0xEB, 0x01, 0xB0, 0xB8, 0x0F, 0xA2, 0x90, 0x90]);
        assert_eq!(find(&page), [(2048, CPUID)]);
        assert!(!are_surely_instructions(&page, &[2048]));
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
