//! The stateless ports through which a guest ends the run: power-off, reset, panic and exit.

use crate::access;

/// ACPI's sleep control register, for hardware-reduced platforms.
pub const SLEEP_CONTROL_PORT: u16 = 0x600;
/// ACPI's sleep status register.
pub const SLEEP_STATUS_PORT: u16 = 0x601;
/// The SLP_TYP value of the soft-off state, S5.
pub const SLEEP_TYPE_OFF: u8 = 5;
/// The chipset's reset control register, which is also ACPI's reset register.
pub const RESET_CONTROL_PORT: u16 = 0xCF9;
/// What to write to [`RESET_CONTROL_PORT`] for a reset.
pub const RESET_VALUE: u8 = SYS_RST | RST_CPU;
/// The I/O APIC's pin for the ACPI event of the power button.
pub const POWER_BUTTON_IRQ: u8 = 5;
/// The pin for the event of a new generation ID.
pub const GENERATION_IRQ: u8 = 6;
/// QEMU's pvpanic device.
pub const PVPANIC_PORT: u16 = 0x505;

const NMI_STATUS_PORT: u16 = 0x61;
const I8042_COMMAND_PORT: u16 = 0x64;
const FAST_RESET_PORT: u16 = 0x92;
const EXIT_PORT: u16 = 0xF4;

const SLP_TYP_SHIFT: u8 = 2;
const SLP_EN: u8 = 1 << 5;
const SYS_RST: u8 = 1 << 1;
const RST_CPU: u8 = 1 << 2;
const PVPANIC_PANICKED: u8 = 1 << 0;
const TIMER_2_OUTPUT: u8 = 1 << 5;
const I8042_PULSE_RESET: u8 = 0xFE;
const FAST_RESET: u8 = 1 << 0;
const A20_ENABLED: u8 = 1 << 1;

/// How the guest asks to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// It entered S5.
    PowerOff,
    /// It reset the machine.
    Reset,
    /// It reported a kernel panic.
    Panic,
    /// It wrote to the exit port. As in QEMU, the status is 2 × value + 1.
    Exit {
        /// The process's exit status.
        status: u8,
    },
}

/// The value of `port`, if it is one of these.
pub fn read(port: u16) -> Option<u8> {
    match port {
        // No NMI has a chipset error for its cause, and nobody should wait for the absent PIT.
        NMI_STATUS_PORT => Some(TIMER_2_OUTPUT),
        // Reset code first waits for the keyboard controller's input buffer to be empty.
        I8042_COMMAND_PORT => Some(0),
        FAST_RESET_PORT => Some(A20_ENABLED),
        PVPANIC_PORT => Some(PVPANIC_PANICKED),
        SLEEP_CONTROL_PORT | SLEEP_STATUS_PORT | RESET_CONTROL_PORT => Some(0),
        _ => None,
    }
}

/// What a write of `data` to `port` asks for, if anything.
pub fn request(port: u16, data: &[u8]) -> Option<Request> {
    let value = access::value_of(data) as u8;
    match port {
        EXIT_PORT => Some(Request::Exit { status: value << 1 | 1 }),
        SLEEP_CONTROL_PORT if value == SLEEP_TYPE_OFF << SLP_TYP_SHIFT | SLP_EN => {
            Some(Request::PowerOff)
        }
        RESET_CONTROL_PORT if value & RST_CPU != 0 => Some(Request::Reset),
        I8042_COMMAND_PORT if value == I8042_PULSE_RESET => Some(Request::Reset),
        FAST_RESET_PORT if value & FAST_RESET != 0 => Some(Request::Reset),
        PVPANIC_PORT if value & PVPANIC_PANICKED != 0 => Some(Request::Panic),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_documented_writes_end_the_run() {
        let cases: [(u16, &[u8], _); 13] = [
            (0xF4, &[0], Some(Request::Exit { status: 1 })),
            (0xF4, &[0x81, 1, 0, 0], Some(Request::Exit { status: 3 })),
            (0x600, &[0x34], Some(Request::PowerOff)),
            (0x600, &[0x14], None),
            (0xCF9, &[0x02], None),
            (0xCF9, &[0x0E], Some(Request::Reset)),
            (0x64, &[0xFE], Some(Request::Reset)),
            (0x64, &[0xD1], None),
            (0x92, &[0x02], None),
            (0x92, &[0x03], Some(Request::Reset)),
            (0x505, &[0x01], Some(Request::Panic)),
            (0x505, &[0x02], None),
            (0x80, &[0xFE], None),
        ];
        for (port, data, expected) in cases {
            assert_eq!(request(port, data), expected, "{data:x?} to port {port:#x}");
        }
    }
}
