//! Fits a kernel and its initrd into the RAM below the device hole.

use std::ops::Range;

use anyhow::{Result, bail};
use devices::GuestRam;
use vm_memory::{Bytes, GuestAddress};

use super::Boot;
use crate::layout::{DEVICE_HOLE, KERNEL_START, low_ram_end};
use crate::spec::MemorySize;

const PAGE_SIZE: u64 = 0x1000;

/// A part of a kernel, and where it goes.
pub struct Segment<'a> {
    /// The physical addresses that it takes. What `bytes` does not fill stays zero.
    pub range: Range<u64>,
    pub bytes: &'a [u8],
}

/// Copies the segments to their places, and the initrd as high below `initrd_limit` as it can go.
/// Returns where that is.
pub fn place(
    boot: &Boot,
    segments: &[Segment<'_>],
    initrd_limit: u64,
    memory: MemorySize,
    ram: &GuestRam,
) -> Result<Option<Range<u64>>> {
    for Segment { range, bytes } in segments {
        if range.start < KERNEL_START || range.end > DEVICE_HOLE.start {
            return Err(boot.kernel.unbootable(format_args!(
                "it loads at {:#x} to {:#x}, and kernels must lie between 1 MiB and 3 GiB",
                range.start, range.end
            )));
        }
        if bytes.len() as u64 > range.end - range.start {
            return Err(boot.kernel.unbootable("a segment is larger in the file than in memory"));
        }
    }
    let kernel_end = segments.iter().map(|segment| segment.range.end).max().unwrap_or(KERNEL_START);
    let initrd = boot.initrd.as_ref().filter(|initrd| !initrd.bytes.is_empty());
    let initrd_size = initrd.map_or(0, |initrd| initrd.bytes.len() as u64);
    let footprint =
        kernel_end.next_multiple_of(PAGE_SIZE) + initrd_size.next_multiple_of(PAGE_SIZE);

    let ceiling = initrd_limit.min(DEVICE_HOLE.start) / PAGE_SIZE * PAGE_SIZE;
    if let Some(initrd) = initrd.filter(|_| footprint > ceiling) {
        let (name, ceiling) = (&initrd.name, MemorySize::covering(ceiling));
        bail!("the initrd {name} is too large: it must fit below {ceiling} beside the kernel");
    }
    let least = MemorySize::covering(footprint);
    if memory < least {
        let (name, rest) = (&boot.kernel.file.name, initrd.map_or("", |_| " with its initrd"));
        bail!(
            "too little memory: the kernel {name}{rest} needs at least {least}, and the guest has \
             {memory}; raise --memory"
        );
    }

    for segment in segments {
        ram.write_slice(segment.bytes, GuestAddress(segment.range.start))?;
    }
    let Some(initrd) = initrd else { return Ok(None) };
    let start = low_ram_end(memory).min(ceiling) - initrd_size.next_multiple_of(PAGE_SIZE);
    ram.write_slice(&initrd.bytes, GuestAddress(start))?;
    Ok(Some(start..start + initrd_size))
}
