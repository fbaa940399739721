//! What a PC's firmware does about a reset: its entry point, and the flag in which Linux says why.

use anyhow::Result;
use devices::GuestRam;
use devices::system_control::{RESET_CONTROL_PORT, RESET_VALUE};
use vm_memory::{Bytes, GuestAddress};

use crate::layout::{RESET_VECTOR, WARM_BOOT_FLAG};

/// What Linux puts in [`WARM_BOOT_FLAG`] before any kind of reset.
const WARM_BOOT: u16 = 0x1234;
const COLD_BOOT: u16 = 0;
/// What is there until then.
const NO_RESET_YET: u16 = 0xFFFF;

/// `mov dx, PORT; mov al, VALUE; out dx, al; hlt; jmp` back to the HLT, in real mode.
const RESET_CODE: [u8; 9] = {
    let [low, high] = RESET_CONTROL_PORT.to_le_bytes();
    [0xBA, low, high, 0xB0, RESET_VALUE, 0xEE, 0xF4, 0xEB, 0xFD]
};

/// How the guest marks a reset as the end of a panic.
///
/// Distributions build pvpanic as a module, so it misses the panics that matter most, those before
/// the root is mounted. Every Linux can be told to make only a panic's reset a warm one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PanicSignal {
    None,
    WarmReset,
}

impl PanicSignal {
    /// Whether the reset that the guest has just asked for ends a panic.
    pub fn is_raised(self, ram: &GuestRam) -> bool {
        self == Self::WarmReset && flag(ram) == Some(WARM_BOOT)
    }

    /// Whether Linux has begun a reset, so that a triple fault is its means and no crash.
    pub fn expects_reset(self, ram: &GuestRam) -> bool {
        // In a snapshot that lacks the code, the flag was zero from the start.
        let code = ram.read_obj::<[u8; RESET_CODE.len()]>(GuestAddress(RESET_VECTOR));
        self == Self::WarmReset
            && code.is_ok_and(|code| code == RESET_CODE)
            && matches!(flag(ram), Some(WARM_BOOT | COLD_BOOT))
    }
}

fn flag(ram: &GuestRam) -> Option<u16> {
    ram.read_obj(GuestAddress(WARM_BOOT_FLAG)).ok()
}

/// Makes a jump to the firmware reset the machine.
pub fn install(ram: &GuestRam) -> Result<()> {
    ram.write_slice(&RESET_CODE, GuestAddress(RESET_VECTOR))?;
    Ok(ram.write_obj(NO_RESET_YET, GuestAddress(WARM_BOOT_FLAG))?)
}
