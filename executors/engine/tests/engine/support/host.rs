//! Runs a generated program on the host CPU.
//!
//! Every program ends in an exception. A signal handler notes the registers and sends the thread
//! back into `enter`, so a fault is an outcome to compare like any other.
#![allow(unsafe_code)]

use std::arch::naked_asm;
use std::mem::offset_of;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{io, ptr};

use super::program::Program;
use super::state::{CODE, CODE_SIZE, DATA, DATA_SIZE, DF, FPU_SIZE, GS_BASE, Outcome, UserState};

/// What `enter` and the signal handler exchange.
#[repr(C, align(64))]
struct Context {
    fpu: [u8; FPU_SIZE],
    gpr: [u64; 16],
    rflags: u64,
    rip: u64,
    vector: u64,
    /// Where the thread goes on after the program.
    resume_rip: u64,
    resume_rsp: u64,
}

/// Guarded by `OWNER`, like the memory at `CODE` and `DATA`.
static mut CONTEXT: Context = Context {
    fpu: [0; FPU_SIZE],
    gpr: [0; 16],
    rflags: 0,
    rip: 0,
    vector: 0,
    resume_rip: 0,
    resume_rsp: 0,
};
static OWNER: Mutex<()> = Mutex::new(());

/// The right to run programs, which one thread has at a time.
pub struct HostCpu {
    _owner: MutexGuard<'static, ()>,
}

impl HostCpu {
    /// Waits for the other tests. Says why, and returns `None`, if this host cannot be the oracle.
    pub fn acquire() -> Option<Self> {
        static PREPARE: Once = Once::new();
        const ARCH_SET_GS: libc::c_int = 0x1001;
        if !is_x86_feature_detected!("xsave") {
            skip::because("the oracle needs a host CPU with XSAVE");
            return None;
        }
        PREPARE.call_once(prepare_process);
        // SAFETY: neither Rust nor the C library uses GS on x86-64 Linux.
        let result = unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, GS_BASE) };
        assert_eq!(result, 0, "cannot set the GS base: {}", io::Error::last_os_error());
        Some(Self { _owner: OWNER.lock().unwrap_or_else(PoisonError::into_inner) })
    }

    pub fn run(&mut self, program: &Program, start: &UserState) -> Outcome {
        let code = program.bytes();
        assert!(code.len() <= CODE_SIZE && start.data.len() == DATA_SIZE);
        // SAFETY: this thread holds `OWNER`, and the copies fit the mapping. Only the generator
        // can make a `Program`, whose instructions reach no memory but `DATA` and end in UD2.
        unsafe {
            ptr::copy_nonoverlapping(code.as_ptr(), CODE as *mut u8, code.len());
            ptr::copy_nonoverlapping(start.data.as_ptr(), DATA as *mut u8, DATA_SIZE);
            (CONTEXT.fpu, CONTEXT.gpr) = (start.fpu, start.gpr);
            (CONTEXT.rflags, CONTEXT.rip) = (start.rflags, CODE);
            enter();
            let data = std::slice::from_raw_parts(DATA as *const u8, DATA_SIZE).to_vec();
            let state =
                UserState { gpr: CONTEXT.gpr, rflags: CONTEXT.rflags, fpu: CONTEXT.fpu, data };
            Outcome { vector: CONTEXT.vector as u8, rip: CONTEXT.rip, state }
        }
    }
}

fn prepare_process() {
    // SAFETY: MAP_FIXED_NOREPLACE fails rather than replace a mapping.
    let mapped = unsafe {
        libc::mmap(
            CODE as *mut libc::c_void,
            CODE_SIZE + DATA_SIZE,
            libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE,
            -1,
            0,
        )
    };
    assert_eq!(mapped as u64, CODE, "cannot map the program: {}", io::Error::last_os_error());
    for signal in [libc::SIGILL, libc::SIGFPE, libc::SIGSEGV, libc::SIGBUS] {
        // SAFETY: the handler has the signature that SA_SIGINFO asks for. It runs on the alternate
        // stack that Rust gives each thread, because the program's RSP can be anything.
        let result = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_exception as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, ptr::null_mut())
        };
        assert_eq!(result, 0);
    }
}

extern "C" fn on_exception(signal: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    use libc::{REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    use libc::{REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
    const IN_ENCODING_ORDER: [i32; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    // SAFETY: the kernel passes a valid context. Only the holder of `OWNER` runs code at `CODE`.
    unsafe {
        let registers = &mut (*context).uc_mcontext.gregs;
        let rip = registers[libc::REG_RIP as usize] as u64;
        if !(CODE..DATA).contains(&rip) {
            // A real crash, perhaps the engine's: let it happen again, fatally.
            libc::signal(signal, libc::SIG_DFL);
            return;
        }
        CONTEXT.gpr = IN_ENCODING_ORDER.map(|index| registers[index as usize] as u64);
        CONTEXT.rflags = registers[libc::REG_EFL as usize] as u64;
        CONTEXT.vector = registers[libc::REG_TRAPNO as usize] as u64;
        CONTEXT.rip = rip;
        registers[libc::REG_RIP as usize] = CONTEXT.resume_rip as i64;
        registers[REG_RSP as usize] = CONTEXT.resume_rsp as i64;
        registers[libc::REG_EFL as usize] &= !(DF as i64);
    }
}

/// Loads `CONTEXT` and jumps to the program. Returns once the handler has seen it end.
#[unsafe(naked)]
unsafe extern "sysv64" fn enter() {
    naked_asm!(
        ".irp register, rbx, rbp, r12, r13, r14, r15",
        "push \\register",
        ".endr",
        "lea r15, [rip + {context}]",
        "lea rax, [rip + 2f]",
        "mov [r15 + {resume_rip}], rax",
        "mov [r15 + {resume_rsp}], rsp",
        "mov eax, 7",
        "xor edx, edx",
        "xrstor64 [r15]",
        "push qword ptr [r15 + {rflags}]",
        "popfq",
        "lea r15, [r15 + {gpr} - 8]",
        ".irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15",
        "lea r15, [r15 + 8]",
        "mov \\register, [r15]",
        ".endr",
        "jmp [rip + {context} + {rip}]",
        "2:",
        "mov eax, 7",
        "xor edx, edx",
        "xsave64 [rip + {context}]",
        "fninit",
        "push 0x1F80",
        "ldmxcsr [rsp]",
        "pop rax",
        ".irp register, r15, r14, r13, r12, rbp, rbx",
        "pop \\register",
        ".endr",
        "ret",
        context = sym CONTEXT,
        gpr = const offset_of!(Context, gpr),
        rflags = const offset_of!(Context, rflags),
        rip = const offset_of!(Context, rip),
        resume_rip = const offset_of!(Context, resume_rip),
        resume_rsp = const offset_of!(Context, resume_rsp),
    )
}
