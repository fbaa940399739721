//! Text output on the first serial port.

use core::fmt;

use crate::x86;

const THR: u16 = 0x3F8;
const LSR: u16 = 0x3FD;
const LSR_THR_EMPTY: u8 = 1 << 5;

pub struct Console;

impl fmt::Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            while x86::in8(LSR) & LSR_THR_EMPTY == 0 {}
            x86::out8(THR, byte);
        }
        Ok(())
    }
}

macro_rules! print {
    ($($argument:tt)*) => {{
        // The console never fails.
        let _ = core::fmt::write(&mut $crate::console::Console, format_args!($($argument)*));
    }};
}

macro_rules! println {
    () => { print!("\n") };
    ($($argument:tt)*) => { print!("{}\n", format_args!($($argument)*)) };
}
