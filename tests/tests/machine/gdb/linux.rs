//! Breakpoints in Linux, and the branch stack that `perf` has it record.

use perfvisor_tests::{Kernel, Scratch, Series, Vm, need, tool};

use super::driver::{Gdb, hex, records, start};

const SCRIPT: &str = "
    grep -E ' (start_kernel|__x64_sys_sethostname)$' /proc/kallsyms > symbols
    perf record -q -j any -e cycles -c 2000000000 -o /tmp/perf.data -- sh -c '
        echo recording; until [ -e go ]; do sleep 0.1; done; busybox hostname debugged'
    busybox hostname
    exit 7";

#[test]
fn gdb_stops_in_the_kernel_and_prints_its_true_branches() {
    let (kernel, program) = (need!(Kernel::find(Series::V6_12)), need!(tool("gdb")));
    need!(tool("perf"));
    need!(tool("busybox"));
    let scratch = Scratch::new();
    let vm = || {
        let options = ["--vpmu", "lbr", "--cpus", "2", "--cmdline", "nokaslr"];
        Vm::linux(&kernel).args(options).dir(scratch.path()).shell(SCRIPT)
    };
    let mut running = start(vm().arg("--gdb-no-wait"), &scratch);
    running.wait_for("recording");
    let symbols = scratch.read("symbols");
    let address_of = |name| hex(&symbols.lines().find(|line| line.ends_with(name)).unwrap()[..16]);

    let (mut gdb, call) = (Gdb::attach(&program, &scratch), address_of("sethostname"));
    gdb.expect("info threads", "vCPU 1, ");
    gdb.run(&format!("break *{call:#x}"));
    scratch.write("go", "");
    gdb.expect("continue", &format!("Breakpoint 1, {call:#x}"));
    let listing = gdb.expect("monitor lbr", "is recording; newest first:");
    println!("{listing}");
    let stack = records(&listing);
    assert_eq!((stack.len(), stack[0].to), (32, call), "{listing}");
    gdb.assert_true(&stack);

    // The system call's first argument is in the saved RDI, and points into the caller's pages.
    let name = "*(char **)($rdi + 14 * 8)";
    gdb.expect(&format!("x/s {name}"), "\"debugged\"");
    gdb.run(&format!("set var *{name} = 'r'"));

    // Stepping shows the next branches by another route, and adds no records of its own.
    let stepped = gdb.step_through_branches(8);
    let later = records(&gdb.run("monitor lbr"));
    let jumps = later.iter().take_while(|record| **record != stack[0]).collect::<Vec<_>>();
    assert_eq!(later[jumps.len()..], stack[..32 - jumps.len()]);
    // Stepping cannot show a jump to the next instruction.
    let far = jumps.iter().filter(|it| stepped.iter().any(|&(from, _)| from == it.from));
    assert_eq!(far.map(|it| (it.from, it.to)).collect::<Vec<_>>(), stepped);
    gdb.assert_true(&later);

    gdb.run("delete");
    gdb.expect("continue", "exited with code 07");
    running.wait().exits(7).stdout_has("rebugged\n");
    assert!(!scratch.join("gdb").exists());

    // A breakpoint can be set before the kernel has mapped itself.
    let running = start(vm(), &scratch);
    let (mut gdb, early) = (Gdb::attach(&program, &scratch), address_of("start_kernel"));
    gdb.expect(&format!("x/i {early:#x}"), "Cannot access memory");
    gdb.expect("info threads", "vCPU 1, not started");
    gdb.run(&format!("break *{early:#x}"));
    gdb.expect("continue", &format!("Breakpoint 1, {early:#x}"));
    gdb.expect("kill", "killed");
    running.wait().exits(125).stderr_has("gdb has killed the guest");
}
