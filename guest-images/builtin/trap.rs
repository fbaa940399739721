//! Exceptions, and tasks that run in ring 3 until they yield.

use core::arch::{asm, global_asm};
use core::mem::offset_of;

use crate::tables::{self, Processor, TaskStateSegment};

pub const VECTORS: usize = 32;

global_asm!(
    include_str!("trap.s"),
    VECTORS = const VECTORS,
    USER_CODE = const tables::USER_CODE,
    USER_DATA = const tables::USER_DATA,
    TSS_RSP0 = const offset_of!(TaskStateSegment, rsp0),
    fatal = sym fatal,
);

unsafe extern "C" {
    fn fatal_entries();
    pub fn general_protection();
    pub fn task_yielded();
    fn resume_task(context: &mut Context, tss: &mut TaskStateSegment, argument: usize) -> usize;
    /// WRMSR, returning false if it raised #GP.
    pub safe fn probe_wrmsr(msr: u32, value: u64) -> bool;
    safe fn probe_rdpmc(counter: u32, value: &mut u64) -> bool;
}

pub fn fatal_entry(vector: usize) -> *const () {
    (fatal_entries as *const ()).wrapping_byte_add(16 * vector)
}

extern "C" fn fatal(vector: u32, frame: &[u64; 2]) -> ! {
    let has_error_code = matches!(vector, 8 | 10..=14 | 17);
    panic!("exception {vector} at {:#x}", frame[usize::from(has_error_code)])
}

/// RDPMC, or `None` if it raised #GP.
pub fn rdpmc(counter: u32) -> Option<u64> {
    let mut value = 0;
    probe_rdpmc(counter, &mut value).then_some(value)
}

#[repr(C)]
struct Context {
    rip: u64,
    rsp: u64,
}

/// A ring-3 thread of execution, on one of its processor's two user stacks.
pub struct Task {
    context: Context,
    argument: usize,
}

pub type TaskEntry = extern "C" fn(usize) -> !;

impl Task {
    /// The task owns user stack number `stack` until its last `resume`.
    pub fn new(cpu: &mut Processor, stack: usize, entry: TaskEntry, argument: usize) -> Self {
        // A function expects the alignment that a CALL leaves.
        let rsp = cpu.user_stacks[stack].top() - 8;
        Self { context: Context { rip: entry as usize as u64, rsp }, argument }
    }

    /// Runs the task until it yields, and returns the value it yielded.
    pub fn resume(&mut self, cpu: &mut Processor) -> usize {
        // SAFETY: the context is a function's entry or a `yield_to_kernel`, with its own stack.
        unsafe { resume_task(&mut self.context, &mut cpu.tss, self.argument) }
    }
}

/// Makes the kernel's [`Task::resume`] return `value`. Always inlined, to add no call record.
///
/// The way in is INT3, since a KVM without hardware support may deliver neither SYSCALL nor INT n.
#[inline(always)]
pub fn yield_to_kernel(value: usize) {
    // SAFETY: the kernel keeps only RIP and RSP; all else is saved here or declared clobbered.
    unsafe {
        asm!(
            "push rbx", "push rbp", "int3", "pop rbp", "pop rbx",
            inout("rax") value => _,
            out("r12") _, out("r13") _, out("r14") _, out("r15") _, clobber_abi("C"),
        );
    }
}

/// Calls `work` in ring 3.
pub fn in_ring_3<T>(cpu: &mut Processor, work: impl FnOnce() -> T) -> T {
    extern "C" fn entry(work: usize) -> ! {
        // SAFETY: `in_ring_3` passes this pointer, and waits while it is in use.
        unsafe { (*(work as *mut &mut dyn FnMut()))() };
        loop {
            yield_to_kernel(0);
        }
    }
    let (mut work, mut result) = (Some(work), None);
    let mut call: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
    Task::new(cpu, 0, entry, &raw mut call as usize).resume(cpu);
    result.expect("the work yielded before its end")
}
