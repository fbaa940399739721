//! What `core` expects from a C library, and the ways this guest ends.

use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicBool, Ordering};

use crate::x86;

core::arch::global_asm!(include_str!("../c_library.s"));

/// Static memory that is too large for a stack, handed out once.
pub struct Reserved<T> {
    value: UnsafeCell<T>,
    taken: AtomicBool,
}

// SAFETY: `take` gives the value to one caller only.
unsafe impl<T: Send> Sync for Reserved<T> {}

impl<T> Reserved<T> {
    pub const fn new(value: T) -> Self {
        Self { value: UnsafeCell::new(value), taken: AtomicBool::new(false) }
    }

    #[expect(clippy::mut_from_ref, reason = "the flag makes the reference unique")]
    pub fn take(&'static self) -> &'static mut T {
        assert!(!self.taken.swap(true, Ordering::Relaxed));
        // SAFETY: the flag was clear, so no other reference was ever made.
        unsafe { &mut *self.value.get() }
    }
}

/// Ends the run: with status 0 by a reset, or with status 3 through the exit port.
pub fn exit(success: bool) -> ! {
    const KEYBOARD_COMMAND: u16 = 0x64;
    const PULSE_RESET: u8 = 0xFE;
    const EXIT_PORT: u16 = 0xF4;
    if success {
        x86::out8(KEYBOARD_COMMAND, PULSE_RESET);
    } else {
        x86::out8(EXIT_PORT, 1);
    }
    x86::halt_for_ever()
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo) -> ! {
    println!("\nThe built-in guest failed: {}", info.message());
    exit(false)
}
