//! The system calls, the entry point, and what `core` expects from a C library.

use core::arch::{asm, global_asm};
use core::ffi::CStr;
use core::fmt::{self, Write};

const READ: u64 = 0;
const WRITE: u64 = 1;
const OPEN: u64 = 2;
const CLOSE: u64 = 3;
pub const MMAP: u64 = 9;
pub const MUNMAP: u64 = 11;
pub const IOCTL: u64 = 16;
const ACCESS: u64 = 21;
const PIPE: u64 = 22;
const NANOSLEEP: u64 = 35;
const FORK: u64 = 57;
const EXIT: u64 = 60;
const WAIT4: u64 = 61;
const REBOOT: u64 = 169;
const SCHED_SETAFFINITY: u64 = 203;
const CLOCK_GETTIME: u64 = 228;
pub const PERF_EVENT_OPEN: u64 = 298;

global_asm!(
    ".global _start",
    "_start:",
    "    call {main}",
    include_str!("../c_library.s"),
    main = sym crate::main,
);

/// Makes a system call. An error is its positive errno.
///
/// # Safety
///
/// The call must touch only memory that its arguments rightly give it.
pub unsafe fn syscall(number: u64, arguments: &[u64]) -> Result<u64, i32> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: i64;
    // SAFETY: the kernel changes only these registers, and the caller vouches for memory.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    u64::try_from(result).map_err(|_| -result as i32)
}

pub fn pipe() -> [i32; 2] {
    let mut ends = [0; 2];
    // SAFETY: the call fills two descriptors.
    unsafe { syscall(PIPE, &[ends.as_mut_ptr() as u64]) }.expect("pipe");
    ends
}

pub fn write(file: i32, bytes: &[u8]) {
    // SAFETY: the call reads the slice.
    let _ = unsafe { syscall(WRITE, &[file as u64, bytes.as_ptr() as u64, bytes.len() as u64]) };
}

pub fn read(file: i32, bytes: &mut [u8]) {
    // SAFETY: the call fills the slice.
    let _ = unsafe { syscall(READ, &[file as u64, bytes.as_mut_ptr() as u64, bytes.len() as u64]) };
}

pub fn read_byte(file: i32) {
    read(file, &mut [0]);
}

pub fn close(file: u64) {
    // SAFETY: the call touches no memory.
    let _ = unsafe { syscall(CLOSE, &[file]) };
}

pub fn exists(path: &CStr) -> bool {
    // SAFETY: the call reads the string.
    unsafe { syscall(ACCESS, &[path.as_ptr() as u64]) }.is_ok()
}

/// Keeps this task on one CPU, if there is such a CPU.
pub fn run_on(cpu: u32) {
    let set = 1u64 << cpu;
    // SAFETY: the call reads the set.
    let _ = unsafe { syscall(SCHED_SETAFFINITY, &[0, 8, &raw const set as u64]) };
}

/// In nanoseconds.
pub fn now() -> u64 {
    const MONOTONIC: u64 = 1;
    let mut time = [0u64; 2];
    // SAFETY: the call fills the two words.
    unsafe { syscall(CLOCK_GETTIME, &[MONOTONIC, time.as_mut_ptr() as u64]) }
        .expect("clock_gettime");
    time[0] * 1_000_000_000 + time[1]
}

/// Sleeps for a hundredth of a second.
pub fn nap() {
    let time = [0u64, 10_000_000];
    // SAFETY: the call reads the two words.
    let _ = unsafe { syscall(NANOSLEEP, &[time.as_ptr() as u64]) };
}

pub fn fork() -> u64 {
    // SAFETY: the child gets a copy of all memory.
    unsafe { syscall(FORK, &[]) }.expect("fork")
}

pub fn wait() {
    const ANY_CHILD: u64 = u64::MAX;
    // SAFETY: no status is asked for, so the call touches no memory.
    unsafe { syscall(WAIT4, &[ANY_CHILD]) }.expect("wait");
}

pub fn exit() -> ! {
    loop {
        // SAFETY: the call touches no memory.
        let _ = unsafe { syscall(EXIT, &[]) };
    }
}

pub fn reboot() -> ! {
    const MAGIC: [u64; 2] = [0xFEE1_DEAD, 0x2812_1969];
    const RESTART: u64 = 0x0123_4567;
    // SAFETY: the call touches no memory.
    let _ = unsafe { syscall(REBOOT, &[MAGIC[0], MAGIC[1], RESTART]) };
    exit()
}

/// Writes one line to the kernel's log, which keeps it whole and in order with the kernel's own.
macro_rules! report {
    ($($text:tt)*) => { $crate::sys::log(format_args!($($text)*)) };
}

pub fn log(text: fmt::Arguments<'_>) {
    const O_WRONLY: u64 = 1;
    let mut line = Line { bytes: [0; 256], len: 0 };
    // Level 2, critical, reaches the console even under `quiet`.
    let _ = writeln!(line, "<2>lbr-check: {text}");
    // SAFETY: the call reads the string.
    if let Ok(file) = unsafe { syscall(OPEN, &[c"/kmsg".as_ptr() as u64, O_WRONLY]) } {
        write(file as i32, &line.bytes[..line.len]);
        close(file);
    }
}

struct Line {
    bytes: [u8; 256],
    len: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.len + text.len();
        self.bytes.get_mut(self.len..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.len = end;
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    report!("failed: {}", info.message());
    reboot()
}
