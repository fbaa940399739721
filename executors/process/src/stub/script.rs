//! A *script*: the system calls that a stub is to make when it is next woken.

use std::ops::Range;
use std::time::Duration;

use zerocopy::{Immutable, IntoBytes};

use super::layout::{MAILBOX_FD, RAM_FD, Region, SCRIPT, SLOT_SIZE};

/// The start of a script. All but the count is for `rt_sigreturn`.
#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub calls: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    /// The address of the signal frame's `ucontext`.
    pub context: u64,
    /// RFLAGS, for the bits that `rt_sigreturn` leaves as they are.
    pub flags: u64,
}

/// One system call. The script ends at one whose result is not as expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
    pub expected: u64,
}

impl Call {
    /// A call that should return zero.
    pub fn new(number: i64, given: &[u64]) -> Self {
        let mut arguments = [0; 6];
        arguments[..given.len()].copy_from_slice(given);
        Self { number, arguments, expected: 0 }
    }

    pub fn expecting(self, expected: u64) -> Self {
        Self { expected, ..self }
    }

    pub fn with_any_result(self) -> Self {
        self.expecting(u64::MAX)
    }

    pub fn unmap(range: Range<u64>) -> Self {
        Self::new(libc::SYS_munmap, &[range.start, range.end - range.start])
    }

    /// Maps guest RAM, with its page-table entries made at once.
    pub fn map_ram(range: Range<u64>, protection: i32, physical: u64) -> Self {
        Self::map(range, protection, libc::MAP_POPULATE, RAM_FD, physical)
    }

    /// Maps the copy at `offset` in the mailbox, so that it can only be executed.
    pub fn map_copy(page: Range<u64>, offset: u64) -> Self {
        Self::map(page, libc::PROT_EXEC, 0, MAILBOX_FD, offset)
    }

    /// Makes RDTSC and RDTSCP raise #GP.
    pub fn trap_tsc() -> Self {
        Self::new(libc::SYS_prctl, &[libc::PR_SET_TSC as u64, libc::PR_TSC_SIGSEGV as u64])
    }

    /// Makes CPUID raise #GP.
    pub fn trap_cpuid() -> Self {
        const ARCH_SET_CPUID: u64 = 0x1012;
        Self::new(libc::SYS_arch_prctl, &[ARCH_SET_CPUID, 0])
    }

    /// Maps a `part` of the stub's region from its `slot` of the mailbox.
    pub fn map_own(region: Region, slot: usize, part: Range<u64>, protection: i32) -> Self {
        let offset = slot as u64 * SLOT_SIZE + part.start;
        Self::map(region.at(part.start)..region.at(part.end), protection, 0, MAILBOX_FD, offset)
    }

    fn map(range: Range<u64>, protection: i32, flags: i32, fd: u64, offset: u64) -> Self {
        let (length, flags) = (range.end - range.start, libc::MAP_SHARED | libc::MAP_FIXED | flags);
        let arguments = [range.start, length, protection as u64, flags as u64, fd, offset];
        Self::new(libc::SYS_mmap, &arguments).expecting(range.start)
    }
}

/// A script that is being put together.
pub struct Script {
    region: Region,
    pub header: Header,
    pub calls: Vec<Call>,
    /// What the calls' arguments point to.
    pub data: Vec<u8>,
}

impl Script {
    /// Where the data begins in the stub's region.
    pub const DATA: u64 = SCRIPT.end - 0x1000;
    /// The most calls in one.
    pub const MOST_CALLS: usize =
        ((Self::DATA - SCRIPT.start) as usize - size_of::<Header>()) / size_of::<Call>();

    pub fn new(region: Region) -> Self {
        Self { region, header: Header::default(), calls: Vec::new(), data: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.calls.clear();
        self.data.clear();
    }

    /// Adds a call that should return zero.
    pub fn call(&mut self, number: i64, arguments: &[u64]) {
        self.calls.push(Call::new(number, arguments));
    }

    /// Returns the address at which the stub will find `value`.
    pub fn place<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> u64 {
        let offset = self.data.len().next_multiple_of(8);
        self.data.resize(offset, 0);
        self.data.extend(value.as_bytes());
        self.region.at(Self::DATA + offset as u64)
    }

    /// Has SIGALRM come after `delay`. If `is_stale`, one that came meanwhile is dropped first.
    pub fn set_timer(&mut self, delay: Duration, is_stale: bool) {
        if is_stale {
            let (alarm, no_wait) = (self.place(&signal_bit(libc::SIGALRM)), self.place(&[0u64; 2]));
            let take = Call::new(libc::SYS_rt_sigtimedwait, &[alarm, 0, no_wait, 8]);
            self.calls.push(take.with_any_result());
        }
        // It is rounded up, and a zero would disarm the timer.
        let delay = delay + Duration::from_micros(1);
        let setting = self.place(&[0, 0, delay.as_secs(), delay.subsec_micros().into()]);
        self.call(libc::SYS_setitimer, &[libc::ITIMER_REAL as u64, setting]);
    }
}

/// A signal's bit in the kernel's sets.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}
