//! A perf event on one CPU, and the ring in which the kernel puts its records.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap};

const PAGE: usize = 4096;
/// Room for 2,500 samples. The kernel says so in a record if it has to drop any.
const DATA_SIZE: usize = 2 << 20;
// In `struct perf_event_mmap_page`, which is the first page.
const DATA_HEAD: usize = 1024;
const DATA_TAIL: usize = 1032;

/// It stays mapped for the guest's life.
pub struct Ring {
    event: OwnedFd,
    mapping: *mut u8,
}

impl Ring {
    /// Opens the event for the calling thread.
    pub fn open(attributes: &[u8], cpu: usize) -> io::Result<Self> {
        const CLOSE_ON_EXEC: libc::c_ulong = 1 << 3;
        const THIS_THREAD: libc::c_long = 0;
        const NO_GROUP: libc::c_long = -1;
        // The kernel reads a page at most, and may write the size that it wants.
        let mut page = attributes.to_vec();
        page.resize(PAGE, 0);
        // SAFETY: the call touches only `page`.
        let result = unsafe {
            let call = libc::SYS_perf_event_open;
            libc::syscall(call, page.as_mut_ptr(), THIS_THREAD, cpu, NO_GROUP, CLOSE_ON_EXEC)
        };
        if result < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and nobody else's.
        let event = unsafe { OwnedFd::from_raw_fd(result as i32) };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks unused addresses.
        let mapping = unsafe {
            mmap(ptr::null_mut(), PAGE + DATA_SIZE, access, MapFlags::SHARED, &event, 0)
        }?;
        Ok(Self { event, mapping: mapping.cast() })
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both positions are aligned words of the mapping.
        unsafe { AtomicU64::from_ptr(self.mapping.add(offset).cast()) }
    }

    /// Appends whole records.
    pub fn drain_into(&mut self, records: &mut Vec<u8>) {
        let head = self.position(DATA_HEAD).load(Ordering::Acquire);
        let tail = self.position(DATA_TAIL).load(Ordering::Relaxed);
        let (start, length) = (tail as usize % DATA_SIZE, ((head - tail) as usize).min(DATA_SIZE));
        let before_wrap = length.min(DATA_SIZE - start);
        for (offset, length) in [(start, before_wrap), (0, length - before_wrap)] {
            // SAFETY: this lies in the data pages, where the kernel leaves it alone until the tail moves.
            records.extend_from_slice(unsafe {
                slice::from_raw_parts(self.mapping.add(PAGE + offset), length)
            });
        }
        self.position(DATA_TAIL).store(head, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
