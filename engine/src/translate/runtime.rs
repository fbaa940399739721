//! The hand-written host code around translations: the way in, the way out, and the dispatchers.
#![allow(unsafe_code, reason = "this is where generated code is entered")]

use std::arch::naked_asm;
use std::mem::offset_of;

use super::frame::{ANCHOR, Counts, JUMP_CACHE_BITS, JUMP_CACHE_HASH, slot, table};
use crate::FpuState;
use crate::memory::tlb::{Bank, Tables};

/// What [`run`] returns when a dispatcher found no translation, or no budget.
pub(super) const NO_SITE: u32 = u32::MAX;

static HOST_MXCSR: u32 = 0x1F80;

/// Whether this host has every instruction that the glue uses or that blocks copy unchecked.
pub(super) fn host_is_suitable() -> bool {
    let has_lahf = std::arch::x86_64::__cpuid(0x8000_0001).ecx & 1 != 0;
    has_lahf
        && is_x86_feature_detected!("avx")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("lzcnt")
        && is_x86_feature_detected!("popcnt")
        && is_x86_feature_detected!("movbe")
        && is_x86_feature_detected!("cmpxchg16b")
}

/// Tells translated code where these routines are.
pub(super) fn install(tables: &mut Tables) {
    let address = |routine: unsafe extern "sysv64" fn()| routine as usize as u64;
    tables.frame.leave = address(leave);
    tables.frame.dispatchers = [
        [address(branch::<0>), address(dispatch::<0>)],
        [address(branch::<1>), address(dispatch::<1>)],
        [address(branch::<2>), address(dispatch::<2>)],
    ];
}

/// Runs translated code until it leaves, and returns the number of the site at which it did.
///
/// `code` is an entry or a resume point of a live translation, made for these tables.
pub(super) fn run(tables: &mut Tables, fpu: &mut FpuState, code: u64) -> u32 {
    let anchor = offset_of!(Tables, frame) + ANCHOR;
    // SAFETY: a `Translator` exists only on a suitable host, after `install`, and is this module's
    // only caller. Its code holds nothing but glue and allow-listed instructions, each encoded
    // afresh. Their memory operands lie in `tables`, or in a page of guest RAM that the TLB gave
    // for that very access. Nothing in it can fault: alignment, divisors and the SIMD exception
    // masks are checked first. `leave` restores the stack and the callee-saved registers.
    unsafe { enter(std::ptr::from_mut(tables).cast::<u8>().add(anchor), code, fpu) }
}

/// Repeats a line for each guest register that lives in a host register (see `frame::home`).
macro_rules! each_register {
    ($line:literal) => {
        concat!(
            ".macro one host, guest\n",
            $line,
            "\n.endm\n",
            "one rax, 0\n one r9, 1\n one rdx, 2\n one rbx, 3\n one r10, 4\n one rbp, 5\n",
            "one rsi, 6\n one rdi, 7\n one r8, 8\n one r12, 12\n one r11, 13\n",
            ".purgem one",
        )
    };
}

#[unsafe(naked)]
unsafe extern "sysv64" fn enter(anchor: *mut u8, code: u64, fpu: *mut FpuState) -> u32 {
    naked_asm!(
        "push rbx", "push rbp", "push r12", "push r13", "push r14", "push r15",
        "mov [rdi + {host_rsp}], rsp",
        "mov rsp, rdi",
        "mov r14, rsi",
        "mov [rsp + {fpu}], rdx",
        "cmp qword ptr [rsp + {sse}], 0",
        "je 2f",
        "ldmxcsr [rdx + {mxcsr}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vmovaps xmm\\n, [rdx + {xmm} + 16 * \\n]",
        "vinsertf128 ymm\\n, ymm\\n, [rdx + {ymm_high} + 16 * \\n], 1",
        ".endr",
        "2:",
        "mov r13, [rsp + {counts}]",
        "mov eax, [rsp + {status}]",
        // This overflows exactly if AL is one.
        "add al, 0x7F",
        "sahf",
        each_register!("mov \\host, [rsp + {gpr} + 8 * \\guest]"),
        "jmp r14",
        host_rsp = const slot!(host_rsp).displacement,
        fpu = const slot!(fpu).displacement,
        sse = const slot!(sse).displacement,
        counts = const slot!(counts).displacement,
        status = const slot!(status_flags).displacement,
        gpr = const slot!(gpr).displacement,
        mxcsr = const FpuState::MXCSR,
        xmm = const FpuState::XMM,
        ymm_high = const FpuState::YMM_HIGH,
    )
}

/// Jumped to with a site's number in ECX. Returns from `enter`.
#[unsafe(naked)]
unsafe extern "sysv64" fn leave() {
    naked_asm!(
        each_register!("mov [rsp + {gpr} + 8 * \\guest], \\host"),
        "lahf",
        "seto al",
        "mov [rsp + {status}], rax",
        "mov [rsp + {counts}], r13",
        "cmp qword ptr [rsp + {sse}], 0",
        "je 2f",
        "mov rdx, [rsp + {fpu}]",
        "stmxcsr [rdx + {mxcsr}]",
        "ldmxcsr [rip + {host_mxcsr}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vmovaps [rdx + {xmm} + 16 * \\n], xmm\\n",
        "vextractf128 [rdx + {ymm_high} + 16 * \\n], ymm\\n, 1",
        ".endr",
        "vzeroupper",
        "2:",
        "mov eax, ecx",
        "mov rsp, [rsp + {host_rsp}]",
        "pop r15", "pop r14", "pop r13", "pop r12", "pop rbp", "pop rbx",
        "ret",
        host_rsp = const slot!(host_rsp).displacement,
        fpu = const slot!(fpu).displacement,
        sse = const slot!(sse).displacement,
        counts = const slot!(counts).displacement,
        status = const slot!(status_flags).displacement,
        gpr = const slot!(gpr).displacement,
        mxcsr = const FpuState::MXCSR,
        xmm = const FpuState::XMM,
        ymm_high = const FpuState::YMM_HIGH,
        host_mxcsr = sym HOST_MXCSR,
    )
}

#[unsafe(naked)]
unsafe extern "sysv64" fn leave_undispatched() {
    naked_asm!("mov ecx, {no_site}", "jmp {leave}", no_site = const NO_SITE, leave = sym leave)
}

/// Defines a dispatcher. It is called with a guest address in R14, and returns in RCX the host
/// code to jump to: the caller jumps, so that the host predicts each guest branch by itself.
/// The return address moves the frame eight bytes further from RSP.
macro_rules! dispatcher {
    ($name:ident, [$($first:literal),*], $($operands:tt)*) => {
        #[unsafe(naked)]
        unsafe extern "sysv64" fn $name<const BANK: usize>() {
            naked_asm!(
                "mov [rsp - 8], rax",
                "lahf",
                "seto al",
                $($first,)*
                "test r13, r13",
                "jns 4f",
                "mov r15, r14",
                "and r15, -4096",
                "mov [rsp + 8 + {page}], r15",
                "mov ecx, r14d",
                "shr ecx, 12",
                "movzx ecx, cx",
                "add r15, [rsp + 8 + {tags} + 8 * rcx]",
                "jnz 4f",
                "mov r15, [rsp + 8 + {keys} + 8 * rcx]",
                "add r15, r14",
                "mov rcx, {hash}",
                "imul rcx, r15",
                "shr rcx, 64 - {bits}",
                "shl ecx, 5",
                "cmp r15, [rsp + 8 + {cache} + rcx]",
                "jne 3f",
                "2:",
                "mov rcx, [rsp + 16 + {cache} + rcx]",
                "5:",
                "add al, 0x7F",
                "sahf",
                "mov rax, [rsp - 8]",
                "ret",
                "3:",
                "add ecx, 16",
                "cmp r15, [rsp + 8 + {cache} + rcx]",
                "je 2b",
                "4:",
                "mov [rsp + 8 + {target}], r14",
                "lea rcx, [rip + {leave}]",
                "jmp 5b",
                page = const slot!(page).displacement,
                target = const slot!(target).displacement,
                cache = const slot!(jump_cache).displacement,
                tags = const table(BANK, offset_of!(Bank, execute_tag)).displacement,
                keys = const table(BANK, offset_of!(Bank, key_offset)).displacement,
                hash = const JUMP_CACHE_HASH,
                bits = const JUMP_CACHE_BITS,
                leave = sym leave_undispatched,
                $($operands)*
            )
        }
    };
}

dispatcher!(dispatch, [],);

// This one first logs a taken branch, whose `LoggedBranch` constant is in R15.
dispatcher!(
    branch,
    [
        "rorx rcx, r13, {taken_shift}",
        "movzx ecx, cx",
        "add r15, [rsp + 8 + {page}]",
        "mov [rsp + 8 + {log} + 8 * rcx], r15",
        "mov [rsp + 8 + {log_targets} + 8 * rcx], r14"
    ],
    taken_shift = const Counts::TAKEN_SHIFT,
    log = const slot!(log).displacement,
    log_targets = const slot!(log_targets).displacement,
);
