//! A stub's two seccomp filters. seccompiler can express neither a notification nor half an argument.

use std::mem::offset_of;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, SECCOMP_RET_ALLOW, SECCOMP_RET_TRAP,
    SECCOMP_RET_USER_NOTIF, seccomp_data,
};

use super::program::REPORT;

const AUDIT_ARCH_X86_64: u32 = 0xC000_003E;

/// All that a script may do once guest code can run, beside `mmap`.
const SCRIPTED: [i64; 10] = [
    libc::SYS_clock_gettime,
    libc::SYS_arch_prctl,
    libc::SYS_rt_sigreturn,
    libc::SYS_munmap,
    libc::SYS_setitimer,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_fork,
    libc::SYS_prctl,
    libc::SYS_wait4,
    libc::SYS_exit_group,
];

/// A `sock_filter`.
type Instruction = u64;

fn instruction(code: u32, if_true: usize, if_false: usize, operand: u32) -> Instruction {
    u64::from(code) | (if_true as u64) << 16 | (if_false as u64) << 24 | u64::from(operand) << 32
}

fn load(offset: usize) -> Instruction {
    instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset as u32)
}

/// Skips one of two numbers of instructions.
fn if_equal(value: u32, then: usize, otherwise: usize) -> Instruction {
    instruction(BPF_JMP | BPF_JEQ | BPF_K, then, otherwise, value)
}

fn verdict(action: u32) -> Instruction {
    instruction(BPF_RET | BPF_K, 0, 0, action)
}

/// Passes reports to the VMM. It is apart so that its listener can be sent before the other holds.
pub fn reporting() -> Vec<Instruction> {
    vec![
        load(offset_of!(seccomp_data, nr)),
        if_equal(REPORT as u32, 0, 1),
        verdict(SECCOMP_RET_USER_NOTIF),
        verdict(SECCOMP_RET_ALLOW),
    ]
}

/// Turns every call into a signal, except reports, and a script's calls that show `secret`.
pub fn confining(secret: u32) -> Vec<Instruction> {
    let upper_half = |argument: usize| offset_of!(seccomp_data, args) + 8 * argument + 4;
    let count = SCRIPTED.len();
    let mut filter = vec![
        load(offset_of!(seccomp_data, arch)),
        if_equal(AUDIT_ARCH_X86_64, 0, count + 8),
        load(offset_of!(seccomp_data, nr)),
        if_equal(REPORT as u32, count + 7, 0),
        if_equal(libc::SYS_mmap as u32, count + 3, 0),
    ];
    filter.extend((0..count).map(|n| if_equal(SCRIPTED[n] as u32, count - n, 0)));
    filter.extend([
        verdict(SECCOMP_RET_TRAP),
        load(upper_half(5)),
        if_equal(secret, 3, 2),
        // `mmap` uses all of its last argument, and only the lower half of the descriptor.
        load(upper_half(4)),
        if_equal(secret, 1, 0),
        verdict(SECCOMP_RET_TRAP),
        verdict(SECCOMP_RET_ALLOW),
    ]);
    filter
}
