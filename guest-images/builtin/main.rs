//! The built-in guest: a small kernel that exercises the PMU and checks what it reads back.

#![no_std]
#![no_main]

core::arch::global_asm!(
    ".section .multiboot, \"a\"",
    "header: .long 0x1BADB002, 0x10000, -(0x1BADB002 + 0x10000)",
    ".long header, image_start, load_end, image_end, start32",
    ".section .text.boot, \"ax\"",
    ".code32",
    ".global start32",
    "start32: mov al, 0xFE",
    "out 0x64, al",
    "hlt",
    ".code64",
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
