//! Linux's ioctl request numbers, as its `_IO` macros make them on x86.

const WRITE: u32 = 1;
const READ: u32 = 2;

const fn request(direction: u32, group: u8, number: u8, size: usize) -> u32 {
    assert!(size < 1 << 14, "an ioctl's argument has a 14-bit size");
    direction << 30 | (size as u32) << 16 | (group as u32) << 8 | number as u32
}

/// `_IO`: no argument.
pub const fn none(group: u8, number: u8) -> u32 {
    request(0, group, number, 0)
}

/// `_IOR`: the driver fills in a `T`.
pub const fn read<T>(group: u8, number: u8) -> u32 {
    request(READ, group, number, size_of::<T>())
}

/// `_IOW`: the driver is given a `T`.
pub const fn write<T>(group: u8, number: u8) -> u32 {
    request(WRITE, group, number, size_of::<T>())
}

/// `_IOWR`: the driver is given a `T`, and updates it.
pub const fn read_write<T>(group: u8, number: u8) -> u32 {
    request(READ | WRITE, group, number, size_of::<T>())
}

/// `_IOC_SIZE`: the size of `request`'s argument.
pub const fn size(request: u32) -> usize {
    (request >> 16 & 0x3FFF) as usize
}

/// `_IOC_NR`: the number of `request` within its group.
pub const fn number(request: u32) -> u32 {
    request & 0xFF
}
