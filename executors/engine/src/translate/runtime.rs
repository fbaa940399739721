//! The hand-written host code around translations: the way in, the way out, and the dispatchers.
#![allow(unsafe_code, reason = "this is where generated code is entered")]

use std::arch::naked_asm;
use std::mem::offset_of;

use super::frame::{ANCHOR, JUMP_CACHE_BITS, TARGET_BITS, bank_slot, slot, table};
use crate::code::Key;
use crate::fpu::zmm_offset;
use crate::memory::tlb::{Bank, CODE_PAGE_MARK, CODE_PAGES, Tables};
use crate::{CpuState, FpuState};

/// What [`run`] returns when a dispatcher found no translation.
pub(super) const NO_SITE: u64 = 0;

static HOST_MXCSR: u32 = 0x1F80;

/// An extension that this host lacks, of those that the glue uses or that blocks copy unchecked.
pub(super) fn lacking_extension() -> Option<&'static str> {
    let needed = [
        ("LAHF", std::arch::x86_64::__cpuid(0x8000_0001).ecx & 1 != 0),
        ("AVX", is_x86_feature_detected!("avx")),
        ("BMI1", is_x86_feature_detected!("bmi1")),
        ("BMI2", is_x86_feature_detected!("bmi2")),
        ("LZCNT", is_x86_feature_detected!("lzcnt")),
        ("POPCNT", is_x86_feature_detected!("popcnt")),
        ("MOVBE", is_x86_feature_detected!("movbe")),
        ("CMPXCHG16B", is_x86_feature_detected!("cmpxchg16b")),
    ];
    needed.into_iter().find(|&(_, is_present)| !is_present).map(|(name, _)| name)
}

/// How translated code tests RCX, without touching the flags, for the one value that passes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tests {
    /// By JRCXZ, for zero.
    Zero = 0,
    /// By LOOP, for one. That is shorter.
    One = 1,
}

impl Tests {
    /// What to add to `value` for the sum to pass.
    pub fn less(self, value: u64) -> i32 {
        self as i32 - value as i32
    }
}

/// Whether LOOP is as quick as any other branch, which it is on AMD's cores and not on Intel's.
pub(super) fn host_loops_quickly() -> bool {
    std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth")
}

/// Tells translated code where these routines are.
pub(super) fn install(tables: &mut Tables) {
    fn address(routine: unsafe extern "sysv64" fn()) -> u64 {
        routine as usize as u64
    }
    fn install_bank<const BANK: usize>(tables: &mut Tables) {
        tables.frame.dispatch[BANK] = address(dispatch::<BANK>);
        tables.frame.ret[BANK] = address(ret::<BANK>);
        let bank = &mut tables.frame.banks[BANK];
        bank.any_target = address(any_target::<BANK>) + 1;
        bank.has_targets = 1;
    }
    tables.frame.leave = address(leave);
    tables.frame.drop_shortcuts();
    install_bank::<0>(tables);
    install_bank::<1>(tables);
    install_bank::<2>(tables);
}

/// Runs translated code until it leaves, and returns the return address of the site.
///
/// `code` is an entry or a resume point of a live translation, made for these tables.
pub(super) fn run(tables: &mut Tables, state: &mut CpuState, code: u64) -> u64 {
    let CpuState { fpu, avx512, .. } = state;
    tables.frame.avx512_state = std::ptr::from_mut(avx512).expose_provenance() as u64;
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
unsafe extern "sysv64" fn enter(anchor: *mut u8, code: u64, fpu: *mut FpuState) -> u64 {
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
        "cmp qword ptr [rsp + {avx512}], 0",
        "je 2f",
        "mov rdx, [rsp + {avx512_state}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "kmovq k\\n, [rdx + 8 * \\n]",
        ".endr",
        ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
        "vmovaps zmm\\n, [rdx + {zmm16} + 64 * (\\n - 16)]",
        ".endr",
        "cmp qword ptr [rsp + {has_upper_halves}], 0",
        "je 2f",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vinsertf64x4 zmm\\n, zmm\\n, [rdx + {zmm0} + 32 * \\n], 1",
        ".endr",
        "2:",
        "mov r13, [rsp + {counts}]",
        "mov eax, [rsp + {status}]",
        // This overflows exactly if AL is one.
        "add al, 0x7F",
        "sahf",
        each_register!("mov \\host, [rsp + {gpr} + 8 * \\guest]"),
        // A RET takes this function's own entry off the host's stack of predicted returns, which
        // then matches the guest's calls again.
        "push r14",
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
        avx512 = const slot!(avx512).displacement,
        avx512_state = const slot!(avx512_state).displacement,
        has_upper_halves = const slot!(has_upper_halves).displacement,
        zmm0 = const zmm_offset(0),
        zmm16 = const zmm_offset(16),
    )
}

/// Called by a site. Returns from `enter`.
#[unsafe(naked)]
unsafe extern "sysv64" fn leave() {
    naked_asm!(
        "pop rcx",
        each_register!("mov [rsp + {gpr} + 8 * \\guest], \\host"),
        "lahf",
        "seto al",
        "mov [rsp + {status}], rax",
        "mov [rsp + {target}], r14",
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
        "cmp qword ptr [rsp + {avx512}], 0",
        "je 3f",
        "mov rdx, [rsp + {avx512_state}]",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "kmovq [rdx + 8 * \\n], k\\n",
        ".endr",
        ".irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31",
        "vmovaps [rdx + {zmm16} + 64 * (\\n - 16)], zmm\\n",
        ".endr",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15",
        "vextractf64x4 [rdx + {zmm0} + 32 * \\n], zmm\\n, 1",
        ".endr",
        "3:",
        "vzeroupper",
        "2:",
        "mov rax, rcx",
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
        avx512 = const slot!(avx512).displacement,
        avx512_state = const slot!(avx512_state).displacement,
        zmm0 = const zmm_offset(0),
        zmm16 = const zmm_offset(16),
        target = const slot!(target).displacement,
        host_mxcsr = sym HOST_MXCSR,
    )
}

/// Called with a guest address in R14. Leaves if that has no translation. Otherwise it becomes a
/// recent target, whose index is returned in R15 and whose host code in RCX. The caller jumps, so
/// that the host predicts each guest branch by itself.
///
/// The return address puts the frame eight bytes further from RSP.
#[unsafe(naked)]
unsafe extern "sysv64" fn dispatch<const BANK: usize>() {
    naked_asm!(
        "mov [rsp - 8], rax",
        "lahf",
        "seto al",
        // The page's number, as in `Tlb::code_page`.
        "mov r15, r14",
        "and r15, -4096",
        "mov [rsp + 8 + {page}], r15",
        "mov ecx, r14d",
        "shr ecx, 12",
        "movzx ecx, cx",
        "add r15, [rsp + 8 + {numbers} + 8 * rcx]",
        "cmp r15, {code_pages}",
        "jae 4f",
        "test r15b, {mark}",
        "jz 4f",
        // The key, and its set in the jump cache.
        "shl r15, 12",
        "mov ecx, r14d",
        "and ecx, 4095",
        "or r15, rcx",
        "mov rcx, {factor}",
        "imul rcx, r15",
        "shr rcx, 64 - {bits}",
        "shl ecx, 5",
        "cmp r15, [rsp + 8 + {cache} + rcx]",
        "jne 3f",
        "2:",
        "mov rcx, [rsp + 16 + {cache} + rcx]",
        // Next time the branch finds it by itself.
        "mov r15d, r14d",
        "and r15d, 4095",
        "shr r15d, 12 - {target_bits}",
        "mov [rsp + 8 + {host_targets} + 8 * r15], rcx",
        "mov [rsp + 8 + {guest_targets} + 8 * r15], r14",
        "not qword ptr [rsp + 8 + {guest_targets} + 8 * r15]",
        "mov byte ptr [rsp + 8 + {has_targets}], 1",
        "add al, 0x7F",
        "sahf",
        "mov rax, [rsp - 8]",
        "ret",
        "3:",
        "add ecx, 16",
        "cmp r15, [rsp + 8 + {cache} + rcx]",
        "je 2b",
        "4:",
        "add al, 0x7F",
        "sahf",
        "mov rax, [rsp - 8]",
        "mov qword ptr [rsp], {no_site}",
        "jmp {leave}",
        no_site = const NO_SITE,
        page = const slot!(page).displacement,
        cache = const slot!(jump_cache).displacement,
        numbers = const table(BANK, offset_of!(Bank, code_offset)).displacement,
        target_bits = const TARGET_BITS,
        host_targets = const bank_slot!(BANK, host_targets).displacement,
        guest_targets = const bank_slot!(BANK, guest_targets).displacement,
        has_targets = const bank_slot!(BANK, has_targets).displacement,
        code_pages = const CODE_PAGES,
        mark = const CODE_PAGE_MARK,
        factor = const Key::HASH_FACTOR,
        bits = const JUMP_CACHE_BITS,
        leave = sym leave,
    )
}

/// Jumped to for a guest's RET that does not go where its call expected, with its target in R14.
#[unsafe(naked)]
unsafe extern "sysv64" fn ret<const BANK: usize>() {
    naked_asm!("call {dispatch}", "push rcx", "ret", dispatch = sym dispatch::<BANK>)
}

/// As with a translation, the entry is after a POP, at which calls come in.
#[unsafe(naked)]
unsafe extern "sysv64" fn any_target<const BANK: usize>() {
    naked_asm!("pop rcx", "call {dispatch}", "jmp rcx", dispatch = sym dispatch::<BANK>)
}
