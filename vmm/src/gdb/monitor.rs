//! gdb's `monitor` commands.

use crate::lbr_report;
use crate::vcpu::Vcpu;

const HELP: &str = "\
monitor lbr      the branch stack of the vCPU that stopped, newest first
monitor lbr N    that of vCPU N, which is thread N + 1";

/// Carries out `command`. `current` is the vCPU that stopped.
pub fn answer(command: &str, vcpus: &mut [Vcpu], current: usize) -> String {
    let index = match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["lbr"] => Some(current),
        ["lbr", number] => number.parse().ok(),
        [] | ["help"] => return HELP.into(),
        _ => return format!("No such command. There are:\n{HELP}"),
    };
    let last = vcpus.len() - 1;
    match index.and_then(|index| vcpus.get_mut(index)) {
        Some(vcpu) => branch_stack(vcpu),
        None => format!("No such vCPU. They are numbered from 0 to {last}."),
    }
}

fn branch_stack(vcpu: &mut Vcpu) -> String {
    let (index, pmu) = (vcpu.index(), &vcpu.cpu().pmu);
    let records = lbr_report::records(pmu);
    let state = match (pmu.is_recording(), records.is_empty()) {
        _ if pmu.lbr_depth() == 0 => return "The guest has no LBRs; use --vpmu lbr.".into(),
        (true, false) if pmu.call_stack_mode() => "recording its call stack; innermost first:",
        (true, false) => "recording; newest first:",
        (false, false) => "not recording; what it last recorded, newest first:",
        (true, true) => {
            "recording, and has no records. Under KVM, set a breakpoint or use --vpmu lbr,mode=exact."
        }
        (false, true) => "not recording, and has no records. Run `perf record -b` in the guest.",
    };
    format!("vCPU {index} is {state}{records}")
}
