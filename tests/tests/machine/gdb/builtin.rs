//! Each way of executing a guest, under the debugger.

use perfvisor_tests::{Scratch, Vm, kvm, need, tool};

use super::driver::{Gdb, records, start};

const HLT: u8 = 0xF4;

/// The guest's code and data, from its Multiboot header to the end that the header gives.
fn image(gdb: &mut Gdb, scratch: &Scratch) -> Vec<u8> {
    let file = scratch.join("image");
    gdb.run(&format!("dump binary memory {} 0x100000 *(int*)0x100014", file.display()));
    std::fs::read(file).unwrap()
}

/// Breaks into a ring-3 workload that is being sampled, which KVM runs natively until then.
fn debug_a_workload(arguments: &[&str]) {
    let (program, scratch) = (need!(tool("gdb")), Scratch::new());
    let vm = Vm::new().args(["--vpmu", "lbr", "--cmdline", "mode=time rounds=1000000000 hz=2"]);
    let running = start(vm.args(arguments), &scratch);
    let mut gdb = Gdb::attach(&program, &scratch);
    let loaded = image(&mut gdb, &scratch);
    gdb.run_and_interrupt();
    while gdb.value("$cs") & 3 != 3 {
        gdb.run_and_interrupt();
    }

    // Native execution has planted a HLT in the #GP handler, which gdb is not shown.
    let mut bytes = loaded.into_iter().zip(image(&mut gdb, &scratch));
    assert_eq!(bytes.position(|(before, now)| now == HLT && before != HLT), None);

    // An indirect branch is the interpreter's dispatch, which comes round again and again.
    gdb.step_through_branches(40);
    let stack = records(&gdb.run("monitor lbr"));
    let again = stack.iter().find(|record| record.kind.starts_with("indirect")).unwrap().from;
    gdb.run(&format!("break *{again:#x}"));
    gdb.run("ignore 1 20");
    gdb.expect("continue", "Breakpoint 1, ");
    assert_eq!(gdb.value("$pc"), again);
    let stack = records(&gdb.run("monitor lbr"));
    assert_eq!(stack.len(), 32);
    gdb.assert_true(&stack);
    gdb.run("delete");

    // The workload has no use for this register, so it keeps its value through either executor.
    gdb.run("set $xmm15.v2_int64[1] = 0x1122334455667788");
    gdb.run_and_interrupt();
    assert_eq!(gdb.value("$xmm15.v2_int64[1]"), 0x1122_3344_5566_7788);
    gdb.run("kill");
    running.wait().exits(125).stderr_has("gdb has killed the guest");
}

#[test]
fn in_the_engine() {
    debug_a_workload(&["--accel", "soft"]);
}

#[test]
fn on_kvm() {
    need!(kvm());
    debug_a_workload(&["--accel", "kvm"]);
}

#[test]
fn in_a_host_process() {
    need!(perfvisor_tests::stubs());
    debug_a_workload(&["--accel", "process"]);
}

#[test]
fn on_the_stand_in() {
    debug_a_workload(&["--accel", "stand-in"]);
}

/// Each vCPU climbs a call stack in its own copy of a program, under one kernel.
#[test]
fn each_vcpu_is_a_thread_with_its_own_stack() {
    let program = need!(tool("gdb"));
    for threads in ["3", "1"] {
        let scratch = Scratch::new();
        let vm = Vm::new().args(["--vpmu", "lbr", "--cpus", "3", "--threads", threads]);
        let _running = start(vm.args(["--cmdline", "mode=switch rounds=1000000000"]), &scratch);
        let mut gdb = Gdb::attach(&program, &scratch);
        let mut callees = Vec::new();
        while callees.len() < 3 {
            gdb.run_and_interrupt();
            let stack = records(&gdb.run(&format!("monitor lbr {}", callees.len())));
            callees.extend(stack.get(1).map(|_| stack[0].to));
        }
        assert!(callees[0] != callees[1] && callees[1] != callees[2]);

        // A task soon traps to the kernel, at the same place on every vCPU.
        gdb.run(&format!("tbreak *{:#x}", callees[2]));
        gdb.expect("continue", "Thread 3 hit Temporary breakpoint");
        while gdb.value("$cs") & 3 != 0 {
            gdb.run("stepi");
        }
        gdb.run("break *$pc");
        for (index, callee) in callees.iter().enumerate() {
            gdb.run(&format!("condition 2 $_thread == {}", index + 1));
            gdb.expect("continue", &format!("Thread {} hit Breakpoint 2", index + 1));
            let stack = gdb.expect("monitor lbr", &format!("vCPU {index} is recording its call"));
            assert_eq!(records(&stack)[0].to, *callee);
        }

        gdb.run("delete\nset scheduler-locking on\nthread 1");
        let others = gdb.run("thread apply 2 3 info registers");
        gdb.run_and_interrupt();
        assert_eq!(gdb.run("thread apply 2 3 info registers"), others);
    }
}
