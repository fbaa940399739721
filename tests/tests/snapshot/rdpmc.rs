//! The HLT that is planted in a guest's #GP handler, to catch an RDPMC that ran natively.

use ciborium::Value;
use perfvisor_tests::{Scratch, fleet};

use crate::support::{Saved, ctl, number, perfvisor, serve, stop};

const HLT: u8 = 0xF4;
const CODE: u64 = 0x7000;
const STACK: u64 = 0x7F00;

/// The built-in guest's memory is mapped to itself.
fn read(saved: &Saved, address: u64) -> &[u8] {
    let (start, bytes) = saved.ram.iter().rfind(|(start, _)| *start <= address).unwrap();
    &bytes[(address - start) as usize..]
}

#[test]
fn the_trap_stays_out_of_a_snapshot_and_its_fault_is_still_taken_back() {
    let scratch = Scratch::new();
    let guest = perfvisor(&scratch, "--accel stand-in --vpmu lbr --memory 32M");
    let vm = serve(&scratch, guest.args(["--cmdline", "mode=time rounds=100000000000 hz=10"]));
    let saved = fleet::eventually("the trap", || {
        ctl(&scratch, "snapshot trapped").success();
        let saved = Saved::read(scratch.join("trapped"));
        let is_trapped = saved.with("vcpu/traps_rdpmc", true).sections == saved.sections;
        is_trapped.then_some(saved)
    });
    stop(vm);
    let gate = read(&saved, number(&mut saved.states("vcpu")[0], "core/idtr/base") + 13 * 16);
    let gate = u64::from_le_bytes(*gate.first_chunk().unwrap());
    let (handler, cs) = (gate >> 48 << 16 | gate & 0xFFFF, gate >> 16 & 0xFFFF);
    assert_ne!(read(&saved, handler)[0], HLT);

    // A stop just as KVM has delivered the #GP is too rare to wait for, so this stages one.
    let mut staged = [
        ("core/rip", handler),
        ("core/rflags", 2),
        ("core/gpr/1", 0),
        ("core/gpr/4", STACK),
        ("core/segments/1/selector", cs),
        ("core/segments/1/attributes", 0xA09B),
        ("core/segments/2/selector", 0),
        ("core/segments/2/attributes", 0),
    ]
    .into_iter()
    .fold(saved, |saved, (path, value)| saved.with(&format!("vcpu/{path}"), value))
    .with("vcpu/pending_event", Value::Null)
    .with("apic/nmi_pending", false)
    .with("pmu/msrs", Value::Array(Vec::new()));
    // rdpmc; mov $0x2a, %al; out %al, $0xf4; jmp .
    staged.ram.push((CODE, vec![0x0F, 0x33, 0xB0, 0x2A, 0xE6, 0xF4, 0xEB, 0xFE]));
    let frame = [0, CODE, cs, 2, STACK, 0].map(u64::to_le_bytes);
    staged.ram.push((STACK, frame.concat()));

    let status = |saved: Saved| {
        saved.write(scratch.join("staged"));
        perfvisor(&scratch, "--restore staged --accel soft --timeout 60").run().status().code()
    };
    assert_ne!(status(staged.with("vcpu/traps_rdpmc", false)), Some(2 * 0x2A + 1));
    assert_eq!(status(staged), Some(2 * 0x2A + 1));
}
