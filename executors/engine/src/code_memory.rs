//! Memory for the host code that the engine generates.
//!
//! One memfd is mapped twice, once writable and once executable, so that no address is ever both
//! and adding code takes no system call.
#![allow(unsafe_code, reason = "maps memory and writes to it by pointer")]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{self, NonNull};

/// Each piece of code starts on an instruction-fetch boundary.
const ALIGNMENT: usize = 16;
pub(crate) const HUGE_PAGE: usize = 2 << 20;
pub(crate) const MADV_COLLAPSE: libc::c_int = 25;

/// A bounded buffer of executable code. Its owner either appends to it, or places code itself.
pub(crate) struct CodeMemory {
    writable: Mapping,
    executable: Mapping,
    used: usize,
}

impl CodeMemory {
    /// Reserves `capacity` bytes. The host backs a page only once it is written.
    pub(crate) fn new(capacity: usize) -> io::Result<Self> {
        // SAFETY: the name is a C string, and the call touches no other memory.
        let fd = unsafe { libc::memfd_create(c"perfvisor-code".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        file.set_len(capacity as u64)?;
        Ok(Self {
            writable: Mapping::new(&file, capacity, libc::PROT_READ | libc::PROT_WRITE)?,
            executable: Mapping::new(&file, capacity, libc::PROT_READ | libc::PROT_EXEC)?,
            used: 0,
        })
    }

    /// Adds `code` and returns the address at which it runs, or `None` if it does not fit.
    pub(crate) fn append(&mut self, code: &[u8]) -> Option<NonNull<u8>> {
        if code.len() > self.writable.len.saturating_sub(self.used) {
            return None;
        }
        let offset = self.used;
        self.write(offset, code);
        self.used = (offset + code.len()).next_multiple_of(ALIGNMENT).min(self.writable.len);
        Some(self.executable.at(offset, code.len()))
    }

    pub(crate) fn write(&mut self, offset: usize, code: &[u8]) {
        let destination = self.writable.at(offset, code.len());
        // SAFETY: the range lies within the mapping. No reference into that is ever made, so
        // `code` cannot overlap it.
        unsafe { ptr::copy_nonoverlapping(code.as_ptr(), destination.as_ptr(), code.len()) };
    }

    pub(crate) fn read<const N: usize>(&self, offset: usize) -> [u8; N] {
        // SAFETY: the range lies within the mapping, and only `&mut self` writes to that.
        unsafe { self.writable.at(offset, N).cast().read() }
    }

    /// As `write`, for code that may be right already.
    pub(crate) fn patch<const N: usize>(&mut self, offset: usize, code: [u8; N]) {
        // A needless store into code would still cost the host its pipeline.
        if self.read(offset) != code {
            self.write(offset, &code);
        }
    }

    /// The address at which the code `offset` bytes in runs.
    #[inline]
    pub(crate) fn address(&self, offset: usize) -> u64 {
        self.executable.at(offset, 1).as_ptr().expose_provenance() as u64
    }

    /// Asks for the huge page that holds `offset` to be one, since a large guest's code outruns
    /// the host's instruction TLB. Kernels before 6.1 refuse, which costs only speed.
    pub(crate) fn make_huge(&mut self, offset: usize) {
        // The kernel also refuses while none of it is backed.
        self.write(offset, &self.read::<1>(offset));
        self.executable.advise(offset, MADV_COLLAPSE);
    }

    /// Gives the huge page that holds `offset` back to the host. Its code may not be run again.
    pub(crate) fn release(&mut self, offset: usize) {
        self.writable.advise(offset, libc::MADV_REMOVE);
    }

    /// Makes all the space available again. No address returned so far may be run afterwards.
    pub(crate) fn clear(&mut self) {
        self.used = 0;
    }
}

/// One shared mapping of a whole file.
struct Mapping {
    /// The address range that holds it, with padding.
    room: NonNull<u8>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to the thread that made it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// The mapping starts on a huge page's boundary.
    fn new(file: &File, len: usize, protection: libc::c_int) -> io::Result<Self> {
        let (padded, anonymous) = (len + HUGE_PAGE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let room =
            unsafe { libc::mmap(ptr::null_mut(), padded, libc::PROT_NONE, anonymous, -1, 0) };
        let Some(room) = NonNull::new(room.cast::<u8>()).filter(|_| room != libc::MAP_FAILED)
        else {
            return Err(io::Error::last_os_error());
        };
        // SAFETY: the padding keeps an aligned range of `len` bytes within `room`, which is ours.
        unsafe {
            let mapping = Self { room, start: room.add(room.align_offset(HUGE_PAGE)), len };
            let (start, flags) =
                (mapping.start.as_ptr().cast(), libc::MAP_SHARED | libc::MAP_FIXED);
            match libc::mmap(start, len, protection, flags, file.as_raw_fd(), 0) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                _ => Ok(mapping),
            }
        }
    }

    /// Where `length` bytes at `offset` lie. They must be within the mapping.
    #[inline]
    fn at(&self, offset: usize, length: usize) -> NonNull<u8> {
        assert!(offset <= self.len && length <= self.len - offset);
        // SAFETY: that has just been checked.
        unsafe { self.start.add(offset) }
    }

    /// Advises the kernel on the huge page that holds `offset`.
    fn advise(&mut self, offset: usize, advice: libc::c_int) {
        let start = self.at(offset / HUGE_PAGE * HUGE_PAGE, HUGE_PAGE);
        // SAFETY: the range lies within the mapping, which stays, and to which there is no reference.
        unsafe { libc::madvise(start.as_ptr().cast(), HUGE_PAGE, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and its owner is going away.
        unsafe { libc::munmap(self.room.as_ptr().cast(), self.len + HUGE_PAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `mov eax, value; ret`
    fn returning(value: u8) -> [u8; 6] {
        [0xB8, value, 0, 0, 0, 0xC3]
    }

    fn call(entry: NonNull<u8>) -> u32 {
        // SAFETY: the tests pass only what `returning` made, which has this signature.
        unsafe { std::mem::transmute::<NonNull<u8>, extern "sysv64" fn() -> u32>(entry)() }
    }

    #[test]
    fn fills_up_and_starts_again() {
        let mut memory = CodeMemory::new(4096).unwrap();
        let entries: Vec<_> = (0..=255).map(|n| memory.append(&returning(n)).unwrap()).collect();
        assert!(entries.iter().map(|&entry| call(entry)).eq(0..=255));
        assert_eq!(memory.append(&returning(0)), None);

        memory.clear();
        let entry = memory.append(&returning(42)).unwrap();
        assert_eq!((entry, call(entry)), (entries[0], 42));
    }
}
