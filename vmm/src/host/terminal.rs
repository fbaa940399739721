//! The terminal on standard input: raw mode, and putting it back.

use std::io;
use std::sync::Mutex;

use anyhow::{Context, Result};
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcsetattr,
};
use sync::lock;

pub const CTRL_C: u8 = 0x03;
/// The value that turns a terminal's special character off.
const VDISABLE: u8 = 0;

/// The terminal's settings from before raw mode. They are global so that a panic can restore them.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// The terminal while a guest's own terminal does all the work. Dropping this restores it.
pub struct RawMode(());

impl RawMode {
    /// Passes every byte through unchanged, in both directions.
    pub fn enter() -> Result<Self> {
        let mut settings = tcgetattr(io::stdin()).context("cannot read the terminal's settings")?;
        *lock(&SAVED) = Some(settings.clone());
        settings.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &settings)
            .context("cannot set up the terminal")?;
        Ok(Self(()))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore();
    }
}

/// Takes the terminal out of raw mode, if it is in it.
///
/// A signal handler may call this: the lock is never held over a system call or an allocation.
pub fn restore() {
    let saved = lock(&SAVED).take();
    if let Some(saved) = saved {
        // This fails only if the terminal has gone away.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &saved);
    }
}

/// Gives the guest every key but Ctrl-C. A terminal that `can_signal` us turns that into SIGINT.
pub fn enter_raw_mode(can_signal: bool) -> io::Result<()> {
    let saved = tcgetattr(io::stdin())?;
    let mut raw = saved.clone();
    raw.make_raw();
    // Our own messages, and those of small guests, end in a bare newline.
    raw.output_modes = saved.output_modes;
    raw.local_modes.set(LocalModes::ISIG, can_signal);
    raw.special_codes[SpecialCodeIndex::VINTR] = CTRL_C;
    raw.special_codes[SpecialCodeIndex::VQUIT] = VDISABLE;
    raw.special_codes[SpecialCodeIndex::VSUSP] = VDISABLE;
    *lock(&SAVED) = Some(saved);
    Ok(tcsetattr(io::stdin(), OptionalActions::Now, &raw)?)
}
