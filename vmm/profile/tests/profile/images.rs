//! Finding the image that an address belongs to.

use std::time::{Duration, Instant};

use perfvisor_profile::PerfContents;

use crate::guest::{Guest, PAGE, PRESENT, Program, USER_CODE, registers, stack_at};

const BASE: u64 = 0x5555_5555_0000;

/// A position-independent program's addresses are its file offsets.
fn map_pages(guest: &Guest, root: u64, file: u64, offsets: &[u64]) {
    offsets.iter().for_each(|offset| guest.map(root, BASE + offset, file + offset, USER_CODE));
}

#[test]
fn a_child_is_named_through_a_parent_that_is_never_sampled() {
    let (guest, program) = (Guest::new(), Program::build("server", 3 << 20, &["-pie"]));
    let decoy = Program::build("decoy", 3 << 20, &["-pie"]);
    let (near, far) = (program.address("near"), program.address("far"));
    let (decoy_file, file) =
        (guest.store(&decoy.bytes[..2 * PAGE as usize]), guest.store(&program.bytes));
    let [stranger, parent, child] = [(); 3].map(|()| guest.new_space());
    map_pages(&guest, stranger, decoy_file, &[0, near]);
    map_pages(&guest, parent, file, &[0, near]);
    map_pages(&guest, child, file, &[near, far]);

    let profiler = guest.profiler(&[&program.path, &decoy.path]);
    let (recording, start) = (profiler.record_stacks(), Instant::now());
    // The first sample is taken before its image is known, and is named afterwards.
    let mut samples = 1;
    while stack_at(&profiler, registers(child, BASE + far)) != "server;far" {
        assert!(start.elapsed() < Duration::from_secs(60), "the parent was not found");
        std::thread::sleep(Duration::from_millis(20));
        samples += 1;
    }
    assert_eq!(crate::guest::fold(recording), format!("server;far {samples}\n"));
}

#[test]
fn a_reused_page_does_not_keep_its_old_name() {
    let guest = Guest::new();
    let [old, new] = ["old", "new"].map(|name| Program::build(name, 0, &["-pie"]));
    let (near, root, file) = (old.address("near"), guest.new_space(), guest.store(&old.bytes));
    map_pages(&guest, root, file, &[0, near]);
    let profiler = guest.profiler(&[&old.path]);
    assert_eq!(stack_at(&profiler, registers(root, BASE + near)), "old;near");

    guest.write(file, &new.bytes);
    let id: String = new.build_id_note()[16..].iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(stack_at(&profiler, registers(root, BASE + near)), format!("{id};{id}+{near:#x}"));
}

#[test]
fn a_program_with_no_build_id_is_known_by_its_first_page() {
    let (guest, program) =
        (Guest::new(), Program::build("bare", 0, &["-pie", "-Wl,--build-id=none"]));
    let (far, root) = (program.address("far"), guest.new_space());
    map_pages(&guest, root, guest.store(&program.bytes), &[0, far]);
    assert_eq!(
        stack_at(&guest.profiler(&[&program.path]), registers(root, BASE + far)),
        "bare;far"
    );
}

#[test]
fn a_vmlinux_is_matched_by_build_id_and_moved_by_the_kaslr_offset() {
    const LINKED: u64 = 0xFFFF_FFFF_8020_0000;
    const TEXT: u64 = 0xFFFF_FFFF_9A40_0000;
    const PHYSICAL: u64 = 2 << 20;
    let flags = ["-static", &format!("-Wl,-Ttext={LINKED:#x}")];
    let [vmlinux, other] =
        [("vmlinux", 64), ("other", 32)].map(|(name, gap)| Program::build(name, gap, &flags));
    let guest = Guest::new();
    let root = guest.new_space();
    guest.map(root, TEXT, PHYSICAL, PRESENT);
    guest.write(PHYSICAL + PAGE, &[b"\x7FELF", other.build_id_note()].concat());
    guest.write(PHYSICAL + 2 * PAGE, vmlinux.build_id_note());
    let rip = vmlinux.address("far") - LINKED + TEXT;
    let profiler = guest.profiler(&[&other.path, &vmlinux.path]);
    assert_eq!(stack_at(&profiler, registers(root, rip)), "[kernel];far");
}

#[test]
fn page_tables_that_pass_to_another_program_are_another_process() {
    const PERF_RECORD_COMM: [u8; 6] = [3, 0, 0, 0, 0, 0];
    let guest = Guest::new();
    let programs = ["first", "second"].map(|name| Program::build(name, 0, &["-pie"]));
    let (profiler, root) =
        (guest.profiler(&[&programs[0].path, &programs[1].path]), guest.new_space());
    let recording = profiler.record_for_perf(PerfContents::Branches, tempfile::tempfile().unwrap());
    for (program, base) in programs.iter().zip([BASE, BASE + (1 << 30)]) {
        let (near, file) = (program.address("near"), guest.store(&program.bytes));
        [0, near].iter().for_each(|at| guest.map(root, base + at, file + at, USER_CODE));
        let (mut sampler, registers) = (profiler.sampler(0), registers(root, base + near));
        sampler.sample(&registers, Duration::ZERO, Duration::ZERO);
        sampler.branches(&registers, &[], Duration::ZERO);
    }
    let mut file = Vec::new();
    recording.finish().unwrap().write(&mut file).unwrap();
    let names_a_process = |name: &[u8]| {
        file.windows(24).any(|at| at.starts_with(&PERF_RECORD_COMM) && at[16..].starts_with(name))
    };
    assert!(names_a_process(b"first") && names_a_process(b"second"));
}
