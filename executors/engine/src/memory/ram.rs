//! Guest RAM, and the only pointers into it that the engine holds.
#![allow(unsafe_code, reason = "guest RAM is shared with other threads and reached by pointer")]

use std::any::Any;
use std::arch::asm;
use std::sync::Arc;

use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use super::huge_pages::HugePages;
use super::watch::CodeWatch;
use super::{PAGE_SHIFT, PAGE_SIZE};

struct Region {
    start: u64,
    /// Whole pages only.
    length: u64,
    host: usize,
}

/// A VM's RAM, shared by its vCPUs.
pub struct Ram {
    regions: Vec<Region>,
    pub(crate) watch: Arc<CodeWatch>,
    pub(super) huge_pages: HugePages,
    /// Keeps the mappings behind `regions` alive.
    _memory: Box<dyn Any + Send + Sync>,
}

impl Ram {
    /// Wraps `memory`. Regions that do not start on a page boundary are not treated as RAM.
    pub fn new<B: Bitmap + Send + Sync + 'static>(memory: GuestMemoryMmap<B>) -> Arc<Self> {
        let regions: Vec<_> = memory
            .iter()
            .filter(|region| region.start_addr().0 % PAGE_SIZE == 0)
            .map(|region| Region {
                start: region.start_addr().0,
                length: region.len() & !(PAGE_SIZE - 1),
                host: region.as_ptr().expose_provenance(),
            })
            .collect();
        let end = regions.iter().map(|region| region.start + region.length).max().unwrap_or(0);
        let watch = Arc::new(CodeWatch::new((end >> PAGE_SHIFT) as usize));
        let is_shared = memory.iter().any(|region| region.file_offset().is_some());
        let huge_pages = HugePages::new(if is_shared { end } else { 0 });
        Arc::new(Self { regions, watch, huge_pages, _memory: Box::new(memory) })
    }

    /// Tells the vCPUs that the host has written these bytes, in case they hold code.
    pub fn note_write(&self, address: u64, length: usize) {
        self.watch.wrote(address, length as u64);
    }

    /// Says that guest code may write RAM unseen while the engine runs, as another vCPU does
    /// under KVM. Each serialising instruction then has cached code checked against memory.
    pub fn expect_unseen_writes(&self) {
        self.watch.expect_unseen_writes();
    }

    /// Work for a spare thread, if there is any: having the host clear RAM before the guest comes to it.
    pub fn preparer(&self) -> Option<impl FnOnce() + Send + use<>> {
        self.huge_pages.helper()
    }

    /// The watch on the pages that hold code, which an executor that maps RAM itself must keep too.
    pub fn watch(&self) -> Arc<CodeWatch> {
        self.watch.clone()
    }

    /// One more than the highest page frame number.
    pub(crate) fn pages(&self) -> usize {
        self.watch.pages()
    }

    /// The bytes from physical `address` to the end of its page, if that page is RAM.
    #[inline]
    pub(crate) fn host(&self, address: u64) -> Option<HostPtr> {
        self.regions.iter().find_map(|region| {
            let offset = address.wrapping_sub(region.start);
            (offset < region.length).then(|| HostPtr(region.host + offset as usize))
        })
    }
}

/// A pointer into a page of guest RAM, good up to that page's end.
///
/// One comes only from [`Ram::host`], directly or through the TLB, and is used only by the `Engine`
/// that keeps that `Ram` alive. Every access is checked against the page's end. Scalar accesses
/// are single host instructions, so the guest gets the host's memory ordering, which is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct HostPtr(usize);

impl HostPtr {
    /// # Safety
    /// `address` must lie in a page for which `Ram::host` gave this `Engine` a pointer.
    #[inline(always)]
    pub(super) unsafe fn from_address(address: u64) -> Self {
        Self(address as usize)
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    /// The byte at `offset` in the same page.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        let mask = PAGE_SIZE as usize - 1;
        Self(self.0 & !mask | offset & mask)
    }

    #[inline(always)]
    fn checked(self, length: usize) -> *mut u8 {
        assert!(length <= PAGE_SIZE as usize - self.0 % PAGE_SIZE as usize);
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Reads a little-endian value of 1, 2, 4 or 8 bytes.
    #[inline(always)]
    pub fn load(self, size: u8) -> u64 {
        let pointer = self.checked(size.into());
        let value: u64;
        macro_rules! load {
            ($text:literal) => {
                asm!($text, out(reg) value, in(reg) pointer, options(nostack, preserves_flags))
            };
        }
        // SAFETY: `size` bytes are mapped, and no arm reads more. Assembly may race with writers.
        unsafe {
            match size {
                8 => load!("mov {}, [{}]"),
                4 => load!("mov {:e}, [{}]"),
                2 => load!("movzx {:e}, word ptr [{}]"),
                _ => load!("movzx {:e}, byte ptr [{}]"),
            }
        }
        value
    }

    /// Writes the low 1, 2, 4 or 8 bytes of `value`.
    #[inline(always)]
    pub fn store(self, size: u8, value: u64) {
        let pointer = self.checked(size.into());
        macro_rules! store {
            ($text:literal) => {
                asm!($text, in(reg) pointer, in(reg) value, options(nostack, preserves_flags))
            };
        }
        // SAFETY: `size` bytes are mapped, no arm writes more, and no reference points at them.
        unsafe {
            match size {
                8 => store!("mov [{}], {}"),
                4 => store!("mov [{}], {:e}"),
                2 => store!("mov [{}], {:x}"),
                _ => store!("mov [{}], {:l}"),
            }
        }
    }

    /// Atomically stores `new` if the `size` bytes hold `expected`, and says whether they did.
    pub fn compare_exchange(self, size: u8, expected: u64, new: u64) -> bool {
        let pointer = self.checked(size.into());
        let exchanged: u8;
        macro_rules! exchange {
            ($text:literal) => {
                asm!($text, "sete {}", in(reg) pointer, in(reg) new, lateout(reg_byte) exchanged,
                    inout("rax") expected => _, options(nostack))
            };
        }
        // SAFETY: as in `store`.
        unsafe {
            match size {
                8 => exchange!("lock cmpxchg [{}], {}"),
                4 => exchange!("lock cmpxchg [{}], {:e}"),
                2 => exchange!("lock cmpxchg [{}], {:x}"),
                _ => exchange!("lock cmpxchg [{}], {:l}"),
            }
        }
        exchanged != 0
    }

    /// CMPXCHG16B on aligned memory. Returns the value that was there.
    pub fn compare_exchange_16(self, expected: u128, new: u128) -> u128 {
        assert!(self.0.is_multiple_of(16));
        let pointer = self.checked(16);
        let (mut low, mut high) = (expected as u64, (expected >> 64) as u64);
        // SAFETY: 16 aligned bytes are mapped. RBX, which the compiler reserves, is put back.
        unsafe {
            asm!("xchg rsi, rbx", "lock cmpxchg16b [rdi]", "mov rbx, rsi",
                in("rdi") pointer, inout("rsi") new as u64 => _, in("rcx") (new >> 64) as u64,
                inout("rax") low, inout("rdx") high, options(nostack));
        }
        u128::from(high) << 64 | u128::from(low)
    }

    #[inline]
    pub fn read(self, data: &mut [u8]) {
        // SAFETY: the source is mapped and is not the host's own buffer. A racing guest write
        // can only change which bytes are copied.
        unsafe { self.checked(data.len()).copy_to_nonoverlapping(data.as_mut_ptr(), data.len()) }
    }

    #[inline]
    pub fn write(self, data: &[u8]) {
        // SAFETY: as in `read`, with the roles swapped.
        unsafe { self.checked(data.len()).copy_from_nonoverlapping(data.as_ptr(), data.len()) }
    }

    /// Copies `length` bytes here from `source`, as `memmove` does.
    pub fn copy_from(self, source: HostPtr, length: usize) {
        // SAFETY: both ranges are mapped guest RAM, to which no reference points.
        unsafe { self.checked(length).copy_from(source.checked(length), length) }
    }

    /// Stores the low `size` bytes of `value`, `count` times in a row.
    pub fn fill(self, size: u8, value: u64, count: usize) {
        let length = count * usize::from(size);
        let pointer = self.checked(length);
        let bytes = value.to_le_bytes();
        if bytes[..size.into()].iter().all(|&byte| byte == bytes[0]) {
            // SAFETY: the range is mapped guest RAM, to which no reference points.
            unsafe { pointer.write_bytes(bytes[0], length) }
        } else {
            (0..length).step_by(size.into()).for_each(|at| Self(self.0 + at).store(size, value));
        }
    }
}
