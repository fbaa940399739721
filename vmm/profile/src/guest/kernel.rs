//! Finds where KASLR has put Linux, and which build it is.

use std::ops::Range;

use memchr::memmem;

use super::{Memory, PAGE_SIZE, Space};

/// Where x86-64 Linux maps its own image, and nothing else.
pub const IMAGE_WINDOW: Range<u64> = 0xFFFF_FFFF_8000_0000..0xFFFF_FFFF_C000_0000;
/// The address of `_text` without KASLR. Profiles give kernel addresses as if it were there.
pub const LINKED_TEXT: u64 = 0xFFFF_FFFF_8100_0000;
/// The kernel starts on a boundary of this size.
const ALIGNMENT: u64 = 2 << 20;
const LARGEST_IMAGE: u64 = 128 << 20;

/// Where a kernel is. Its image is contiguous in physical memory too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    /// The linear address of `_text`.
    pub text: u64,
    pub physical: u64,
    pub length: u64,
}

impl Placement {
    /// Linux unmaps all of the window that lies before `_text`, as one of its first acts.
    pub fn find(space: &Space) -> Option<Self> {
        space.kernel_entry()?;
        let mut mapped = IMAGE_WINDOW
            .step_by(ALIGNMENT as usize)
            .filter_map(|address| space.page(address).ok().map(|page| (address, page.physical)));
        let (text, physical) = mapped.next()?;
        let last = mapped.last().map_or(text, |(address, _)| address);
        Some(Self { text, physical, length: (last - text + ALIGNMENT).min(LARGEST_IMAGE) })
    }

    /// Where a linear address is in RAM, if it lies in this kernel.
    pub fn physical_of(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.text).filter(|&offset| offset < self.length)?;
        Some(self.physical + offset)
    }

    /// A copy of the image, or of as much of it as is in RAM.
    pub fn read(&self, memory: &dyn Memory) -> Vec<u8> {
        let ram = memory.ranges().into_iter().find(|ram| ram.contains(&self.physical));
        let mut image =
            vec![0; ram.map_or(0, |ram| self.length.min(ram.end - self.physical)) as usize];
        memory.read(self.physical, &mut image);
        image
    }
}

/// Whether a kernel unwinds by ORC tables, which it does only if it keeps no frame pointers. The
/// unwinder names the tables' section in a warning.
pub fn lacks_frame_pointers(image: &[u8]) -> bool {
    memmem::find(image, b".orc_unwind").is_some()
}

/// The build id in a kernel's image.
pub fn build_id(image: &[u8]) -> Option<&[u8]> {
    const SHA1_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
    const SHA1_SIZE: usize = 20;
    // The vDSOs come first. Each is an ELF file, with a build id of its own in its first page.
    let is_in_vdso = |at: usize| image[at - at % PAGE_SIZE as usize..].starts_with(b"\x7FELF");
    let at = memmem::find_iter(image, SHA1_NOTE).find(|&at| at % 4 == 0 && !is_in_vdso(at))?;
    image[at + SHA1_NOTE.len()..].get(..SHA1_SIZE)
}
