//! Page tables, stacks and ELF files that a guest has made up.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use perfvisor_profile::{
    Memory, Paging, PerfContents, Profiler, Registers, SampleLabels, Settings,
};
use vpmu::{Branch, BranchKind, Ring};

use crate::guest::{Guest, PAGE, Program, RAM_SIZE, USER_CODE, pointers, registers, stack_at};

/// More reads of RAM than any one sample may make.
const MOST_READS: u64 = 25_000;

thread_local!(static READS: Cell<u64> = const { Cell::new(0) });

struct Counted(Arc<Guest>);

impl Memory for Counted {
    fn read(&self, address: u64, data: &mut [u8]) -> bool {
        READS.set(READS.get() + 1);
        self.0.read(address, data)
    }

    fn ranges(&self) -> Vec<Range<u64>> {
        self.0.ranges()
    }
}

fn extreme(random: &mut Rng) -> u64 {
    let edges = [0, 1 << 47, 0xFFFF_FFFF_8000_0000, 0xFFFF_FFFF_C000_0000, random.u64(..1 << 47)];
    edges[random.usize(..edges.len())].wrapping_add_signed(random.i64(-2048..2048) * 8)
}

fn damage(bytes: &mut [u8], region: Range<usize>, random: &mut Rng) {
    for _ in 0..random.usize(..4) {
        let at = random.usize(region.start..region.end - 8) & !1;
        let value = [extreme(random), random.u64(..64)][random.usize(..2)].to_le_bytes();
        let length = 1 << random.usize(..4);
        bytes[at..at + length].copy_from_slice(&value[..length]);
    }
}

#[test]
fn random_tables_stacks_and_headers_cost_a_bounded_number_of_reads() {
    const PAGES: u64 = 64;
    let program = Program::build("program", 0, &["-pie"]);
    for seed in 0..40 {
        let (mut random, guest) = (Rng::with_seed(seed), Guest::new());
        for page in 0..PAGES {
            // Mostly entries that lead to other such pages, so that walks go deep and form loops.
            let words = (0..PAGE / 8).map(|_| match random.u8(..16) {
                0 => extreme(&mut random),
                1 => random.u64(..2 * RAM_SIZE),
                _ => random.u64(..PAGES) * PAGE + USER_CODE,
            });
            let mut bytes: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
            if page % 4 == 3 {
                bytes[..1024].copy_from_slice(&program.bytes[..1024]);
                damage(&mut bytes, 16..640, &mut random);
            }
            guest.write(page * PAGE, &bytes);
        }
        let settings = Settings { hz: 99, budget: Some(0.01), labels: Vec::new() };
        let profiler = Profiler::start(Arc::new(Counted(guest)), Arc::default(), settings, || ());
        let profiler = profiler.unwrap();
        let stacks = profiler.record_stacks();
        let branches =
            profiler.record_for_perf(PerfContents::Branches, tempfile::tempfile().unwrap());
        let mut sampler = profiler.sampler(0);
        for _ in 0..100 {
            let (rip, rsp) = (extreme(&mut random), extreme(&mut random));
            // One kernel is enough: each costs a copy of its image.
            let rip = if seed == 0 || rip >> 63 == 0 { rip } else { rip | 0x4000_0000 };
            let ring = Ring::from_cpl(random.u8(..2));
            let registers = Registers {
                gpr: pointers(rsp, rsp.wrapping_add(random.u64(..4) * 8)),
                paging: [Paging::FourLevel, Paging::Off, Paging::Legacy]
                    [random.usize(..12).saturating_sub(9)],
                is_64_bit: random.u8(..8) != 0,
                ring,
                ..registers(random.u64(..PAGES + 1) * PAGE, rip)
            };
            let run = [(); 32].map(|()| {
                let [from, to] = [(); 2].map(|()| extreme(&mut random) >> 17);
                Branch { from, to, kind: BranchKind::Other, from_ring: ring, to_ring: ring }
            });
            READS.set(0);
            sampler.sample(&registers, Duration::from_millis(1), Duration::ZERO);
            sampler.branches(&registers, &run, Duration::ZERO);
            assert!(READS.get() < MOST_READS, "seed {seed}: {} reads", READS.get());
        }
        let (stacks, branches) = (stacks.finish(), branches.finish().unwrap());
        assert_eq!((stacks.samples(), branches.samples()), (100, 100));
        stacks.write_pprof(SampleLabels::All, &mut io::sink()).unwrap();
        stacks.write_flame_graph(&mut io::sink()).unwrap();
        branches.write(&mut io::sink()).unwrap();
    }
}

#[test]
fn a_stack_that_loops_or_never_ends_is_cut_off() {
    const CODE: u64 = 0x1000;
    const STACK: u64 = 0x2000;
    let guest = Guest::new();
    let root = guest.new_space();
    guest.map(root, CODE, guest.store(&[0xE8; 64]), USER_CODE);
    let stack = guest.store(&[0]);
    guest.map(root, STACK, stack, USER_CODE);
    let profiler = guest.profiler(&[]);
    for (step, frames) in [(0, 2), (16, 256)] {
        for frame in (0..PAGE).step_by(16) {
            let link = [STACK + frame + step, CODE + 16].map(u64::to_le_bytes);
            guest.write(stack + frame, link.as_flattened());
        }
        let found =
            stack_at(&profiler, Registers { gpr: pointers(STACK, STACK), ..registers(root, CODE) });
        assert_eq!(found.matches(';').count(), frames, "{found}");
    }
}

#[test]
fn a_damaged_file_on_the_host_only_loses_its_names() {
    let program = Program::build("program", 0, &["-pie"]);
    let (guest, far) = (Guest::new(), program.address("far"));
    let (root, file) = (guest.new_space(), guest.store(&program.bytes));
    [0, far].iter().for_each(|&offset| guest.map(root, offset, file + offset, USER_CODE));
    let (mut random, length, mut named) = (Rng::with_seed(1), program.bytes.len(), 0);
    for round in 0..1500 {
        let mut bytes = program.bytes.clone();
        // The headers are at the front, and the symbols and sections at the back.
        let region = if round % 4 == 0 { 16..512 } else { length - 1200..length };
        damage(&mut bytes, region, &mut random);
        std::fs::write(&program.path, bytes).unwrap();
        let stack = stack_at(&guest.profiler(&[&program.path]), registers(root, far));
        named += usize::from(stack == "program;far");
    }
    assert!((500..1500).contains(&named), "{named}");
}
