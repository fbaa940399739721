//! Harnesses for the readers of what a guest can make up: BTF, its kernel's structures, unwind tables and
//! DWARF. Each returns how far its input got.

use std::cell::RefCell;
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use choices::Rng;
use executor::bits::gpr::RSP;
use gimli::UnwindContext;
use vpmu::Ring;

use crate::elf::Header;
use crate::guest::kernel::Placement;
use crate::guest::linux::btf::Btf;
use crate::guest::linux::{Facts, Linux};
use crate::guest::{Memory, Paging, Registers, Space};
use crate::symbols::source::DebugInfo;
use crate::unwind::call_frames::Step;
use crate::unwind::tables::from_bytes;

/// More reads of RAM than the readers of one sample may make.
const MOST_READS: u64 = 40_000;
const RAM_SIZE: usize = 512;

fn registers(rip: u64, gpr: [u64; 16], ring: Ring) -> Registers {
    Registers { rip, gpr, tss: rip, cr3: 0, paging: Paging::Off, ring, is_64_bit: true }
}

/// Any bytes as BTF. Returns how many questions it answers.
pub fn btf(input: &[u8]) -> usize {
    let Some(btf) = Btf::parse(input) else { return 0 };
    let paths = ["task.pid", "task.link.next", "task.absent", "task.link.next.next"];
    let answers = paths.map(|path| btf.offset(path)).into_iter();
    answers.chain([btf.size("task"), btf.constant("flags.dirty")]).flatten().count()
}

/// `struct task { int pid; struct { link_t link; }; }`, where that nameless member also holds itself.
pub fn btf_seed() -> Vec<u8> {
    const STRINGS: &str = "\0task\0pid\0link\0next\0flags\0dirty\0";
    let name = |name: &str| STRINGS.find(name).unwrap_or(0) as u32;
    let info = |kind: u32, count: u32| kind << 24 | count;
    let types: [&[u32]; 6] = [
        &[0, info(1, 0), 4, 32],
        &[name("task"), info(4, 2), 24, name("pid"), 1, 32, 0, 3, 64],
        &[0, info(4, 2), 16, name("link"), 4, 0, 0, 3, 0],
        &[name("link"), info(8, 0), 5],
        &[0, info(4, 1) | 1 << 31, 16, name("next"), 1, 64],
        &[name("flags"), info(6, 1), 4, name("dirty"), 3],
    ];
    let size = 4 * types.concat().len() as u32;
    let words =
        [&[0x1_EB9F, 24, 0, size, size, STRINGS.len() as u32][..], &types.concat()].concat();
    words.into_iter().flat_map(u32::to_le_bytes).chain(STRINGS.bytes()).collect()
}

/// RAM that repeats without end, so that every pointer leads somewhere and most lists are loops.
struct Endless {
    /// Twice over.
    bytes: Vec<u8>,
    reads: AtomicU64,
}

impl Memory for Endless {
    fn read(&self, address: u64, data: &mut [u8]) -> bool {
        assert!(self.reads.fetch_add(1, Relaxed) < MOST_READS, "a reader does not stop");
        let start = address as usize % RAM_SIZE;
        data.chunks_mut(RAM_SIZE)
            .for_each(|it| it.copy_from_slice(&self.bytes[start..][..it.len()]));
        true
    }

    fn ranges(&self) -> Vec<Range<u64>> {
        Vec::new()
    }
}

/// A kernel whose symbols and layouts are whatever the input says.
struct MadeUp {
    random: RefCell<Rng>,
    /// How many addresses most pointers are among. With few, they often agree.
    spread: u64,
}

impl MadeUp {
    fn number(&self) -> u64 {
        let random = &mut *self.random.borrow_mut();
        // Where they agree most, few are wild.
        match random.u8(..if self.spread == 2 { 255 } else { 32 }) {
            0 => random.u64(..),
            1 => random.i64(-64..0) as u64,
            2..8 => random.u64(..512) | 0xFFFF_FFFF_C000_0000,
            8..16 => random.u64(..512),
            _ => 8 * random.u64(..self.spread),
        }
    }
}

impl Facts for MadeUp {
    fn symbol(&self, name: &str) -> Option<u64> {
        Some(if name == "__start_orc_unwind" { 0 } else { self.number() })
    }

    fn offset(&self, _: &str) -> Option<u64> {
        Some(self.number())
    }

    fn size(&self, _: &str) -> Option<u64> {
        Some(self.number())
    }

    fn constant(&self, _: &str) -> Option<u64> {
        self.random.borrow_mut().choice([3, 3, 3, 4, 63, 64])
    }
}

/// Any layouts, and any memory under them. Returns how many things each reader found.
pub fn linux(input: &[u8]) -> [usize; 6] {
    const ORDINARY_ORC_ENTRY: [u8; 6] = [8, 0, 0, 0, 5, 2];
    let mut random = Rng::from_bytes(input);
    let facts = MadeUp { spread: 2 << random.u8(..6), random: random.into() };
    let placement = Placement { text: 0, physical: 0, length: 512 };
    let linux = Linux::new(placement, &ORDINARY_ORC_ENTRY.repeat(64), &facts);
    let bytes: Vec<_> = (0..RAM_SIZE / 8).flat_map(|_| facts.number().to_le_bytes()).collect();
    let memory = Endless { bytes: bytes.repeat(2), reads: 0.into() };
    let kernel = Space::new(&memory, Paging::Off, 0);
    let (mut found, mut cgroups, mut orc) = ([0; 6], Default::default(), Default::default());
    for _ in 0..8 {
        memory.reads.store(0, Relaxed);
        let [structure, address] = [(); 2].map(|()| facts.number());
        let registers = registers(address, [(); 16].map(|()| facts.number()), Ring::Kernel);
        let task = linux.tasks.as_ref().and_then(|it| it.current(&kernel, structure, &mut cgroups));
        let stack = linux.unwind(&kernel, &registers, task.as_ref(), &mut orc);
        let area = linux.mappings.as_ref().and_then(|it| it.area(&kernel, structure, address));
        let page = linux.page_cache.as_ref().and_then(|it| it.page(&kernel, structure, address));
        let module = linux.modules.as_ref().and_then(|it| it.at(&kernel, address));
        let program = linux.bpf_programs.as_ref().and_then(|it| it.at(&kernel, address));
        module.as_ref().zip(linux.modules.as_ref()).map(|(it, all)| all.symbols(&kernel, it));
        let has = [
            task.is_some(),
            stack.addresses.len() > 1,
            area.is_some(),
            page.is_some(),
            module.is_some(),
            program.is_some(),
        ];
        found.iter_mut().zip(has).for_each(|(count, has)| *count += usize::from(has));
    }
    found
}

/// The first addresses of a file's code.
fn code_of(file: &[u8]) -> Option<(u64, impl Iterator<Item = u64>)> {
    let Header { base, code, .. } = Header::parse(file)?;
    Some((base, (code[0].start..code[0].end).step_by(3).take(96)))
}

/// Any file as one with `.eh_frame`. Returns at how many addresses it has a caller.
pub fn call_frames(input: &[u8]) -> usize {
    let Some((base, addresses)) = code_of(input) else { return 0 };
    let Some(mut tables) = from_bytes(base, input) else { return 0 };
    let mut context = UnwindContext::new();
    let has_caller = |&address: &u64| {
        let mut frame = registers(address, [address.wrapping_neg(); 16], Ring::User);
        frame.gpr[RSP] = address << 3;
        let step = tables.step(address, &mut frame, &|at| Some(!at), (&mut context, &mut 1));
        matches!(step, Step::Call | Step::Interruption)
    };
    addresses.filter(has_caller).count()
}

/// Any file as one with DWARF. Returns at how many addresses it has an inlined function.
pub fn dwarf(input: &[u8]) -> usize {
    let Some(((_, addresses), info)) = code_of(input).zip(DebugInfo::read(input)) else { return 0 };
    addresses.filter(|&address| info.frames(address).len() > 1).count()
}

/// What the C compiler makes of `source`, as a small library.
fn compile(source: &str, language: &str, flags: &str) -> Vec<u8> {
    let script = format!(
        "out=$(mktemp) && cc -x {language} - -shared -nostdlib -Wl,-z,separate-code,-z,noexecstack \
         {flags} -o $out && cat $out && rm $out"
    );
    let mut compiler = Command::new("sh");
    compiler.args(["-c", &script]).stdin(std::process::Stdio::piped());
    let mut compiler = compiler.stdout(std::process::Stdio::piped()).spawn().expect("sh");
    let mut input = compiler.stdin.take().expect("a pipe");
    std::io::Write::write_all(&mut input, source.as_bytes()).expect("cc reads");
    drop(input);
    let output = compiler.wait_with_output().expect("cc ends");
    assert!(output.status.success(), "cc failed");
    output.stdout
}

/// Libraries with unwind tables and DWARF, in each form that is read.
pub fn elf_seeds() -> Vec<Vec<u8>> {
    const SOURCE: &str = "extern void (*g)(void *);
        static inline void inner(int n) { g(__builtin_alloca(n)); }
        static inline void outer(int n) { g(&n); g(0); }
        void f(int n) { outer(n); inner(n); }";
    let forms = ["-gdwarf-5", "-gdwarf-4 -Wl,--no-eh-frame-hdr", "-g -gz"];
    forms.map(|flags| compile(SOURCE, "c", &format!("-O2 -fPIC {flags}"))).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn damaged(seed: &[u8], rounds: u64) -> impl Iterator<Item = Vec<u8>> {
        let places: Vec<_> =
            (0..seed.len()).filter(|&at| seed[at.saturating_sub(4)..=at] != [0; 5]).collect();
        (0..rounds).map(move |round| {
            let (mut random, mut bytes) = (Rng::with_seed(round), seed.to_vec());
            for _ in 0..random.usize(1..12) {
                let at = places[random.usize(..places.len())];
                bytes[at] = [0, 0xFF, random.u8(..8), random.u8(..)][random.usize(..4)];
            }
            bytes
        })
    }

    #[test]
    fn btf_is_read_and_its_damage_does_no_harm() {
        let seed = btf_seed();
        let sound = Btf::parse(&seed).unwrap();
        let offsets = ["task.pid", "task.link.next", "task.absent"].map(|path| sound.offset(path));
        assert_eq!(offsets, [Some(4), Some(16), None]);
        assert_eq!((sound.size("task"), sound.constant("flags.dirty")), (Some(24), Some(3)));
        assert!(damaged(&seed, 5000).map(|input| btf(&input)).sum::<usize>() > 1000);
    }

    #[test]
    fn made_up_kernel_structures_cost_a_bounded_number_of_reads() {
        let all = choices::inputs(400, 1024).map(|input| linux(&input));
        let found = all.fold([0; 6], |sum, one| std::array::from_fn(|at| sum[at] + one[at]));
        assert!(!found.contains(&0), "{found:?}");
    }

    #[test]
    fn damaged_unwind_tables_and_dwarf_do_no_harm() {
        for seed in elf_seeds() {
            assert!(call_frames(&seed) > 5 && dwarf(&seed) > 5);
            let reached =
                damaged(&seed, 1000).filter(|input| call_frames(input) + dwarf(input) != 0);
            assert!(reached.count() > 300);
        }
    }

    #[test]
    fn an_expression_that_loops_is_cut_off() {
        let function = |expression| {
            let source =
                format!(".cfi_startproc\n.cfi_escape 0x0F, {expression}\n.fill 9\n.cfi_endproc\n");
            call_frames(&compile(&source, "assembler", ""))
        };
        // The stack pointer plus 8, and a jump to itself.
        assert_eq!([function("2, 0x77, 8"), function("3, 0x2F, 0xFD, 0xFF")], [3, 0]);
    }

    #[test]
    fn endless_inlining_does_not_overflow_the_stack() {
        let nested = |depth| {
            let source = format!(
                ".fill 9
                 .section .debug_abbrev
                 .byte 1, 0x11, 1, 0x11, 1, 0x12, 0x0B, 0, 0, 2, 0x2E, 1, 0x11, 1, 0x12, 0x0B, 0, 0
                 .byte 3, 0x1D, 1, 0x11, 1, 0x12, 0x0B, 0, 0, 0
                 .section .debug_info
                 .macro entry kind; .byte \\kind; .quad 0x1000; .byte 9; .endm
                 .long 2f - 1f; 1: .short 4; .long 0; .byte 8
                 entry 1; entry 2; .rept {depth}; entry 3; .endr; .fill {depth} + 2; 2:\n"
            );
            dwarf(&compile(&source, "assembler", ""))
        };
        assert_eq!([nested(3), nested(100_000)], [3, 0]);
    }
}
