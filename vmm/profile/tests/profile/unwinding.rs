//! Unwinding by `.eh_frame` in a guest whose kernel says nothing of its processes.

use perfvisor_profile::Registers;

use crate::guest::{Guest, PAGE, Program, USER_CODE, pointers, registers, stack_at};

const BASE: u64 = 0x5555_5555_0000;
const STACK: u64 = 0x7FFF_0000_0000;

#[test]
fn the_tables_come_from_the_hosts_file_or_from_the_pages_that_are_mapped() {
    let program = Program::build("program", 0, &["-pie"]);
    let (near, far) = (program.address("near"), program.address("far"));
    let stack_of = |files: &[_], mapped: u64| {
        let guest = Guest::new();
        let (root, file) = (guest.new_space(), guest.store(&program.bytes));
        (0..mapped)
            .for_each(|page| guest.map(root, BASE + page * PAGE, file + page * PAGE, USER_CODE));
        let words = [BASE + far + 1, BASE + near + 1, 0].map(u64::to_le_bytes);
        guest.map(root, STACK, guest.store(words.as_flattened()), USER_CODE | 1 << 63);
        let registers = Registers { gpr: pointers(STACK, 0), ..registers(root, BASE + near) };
        stack_at(&guest.profiler(files), registers)
    };
    // The tables are in the third page.
    assert_eq!(stack_of(&[&*program.path], 2), "program;near;far;near");
    assert_eq!([2, 3].map(|pages| stack_of(&[], pages).matches(';').count()), [1, 3]);
}
