//! Standard input as the console's keyboard: raw mode, and putting the terminal back.

use std::io::{self, IsTerminal, Read};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::getpgrp;
use rustix::termios::{
    LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcgetpgrp, tcsetattr,
};
use sandbox::Role;
use sync::lock;

use crate::ending::Ending;
use crate::machine::Stopper;

const CTRL_C: u8 = 0x03;
/// The value that turns a terminal's special character off.
const VDISABLE: u8 = 0;
/// How long to wait before offering input again that the guest had no room for.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// The terminal's settings from before raw mode. They are global so that a panic can restore them.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// Standard input while it is connected to the guest. Dropping this restores the terminal.
pub struct Keyboard(());

impl Keyboard {
    /// Passes standard input to `receive`, which returns how many of the bytes it took.
    pub fn connect(
        receive: impl Fn(&[u8]) -> usize + Send + 'static,
        stopper: Stopper,
    ) -> Result<Self> {
        let keyboard = Self(());
        let is_terminal = io::stdin().is_terminal();
        if is_terminal {
            match tcgetpgrp(io::stdin()) {
                // A background job that touched the terminal would be suspended.
                Ok(foreground) if foreground != getpgrp() => return Ok(keyboard),
                group => enter_raw_mode(group.is_ok()).context("cannot set up the terminal")?,
            }
        }
        // A thread, because standard input may be a plain file, which epoll cannot watch.
        sandbox::spawn(Role::Stream, "keyboard", move || {
            forward_input(is_terminal, receive, &stopper)
        })
        .context("cannot start the thread that reads standard input")?;
        Ok(keyboard)
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        restore();
    }
}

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
fn enter_raw_mode(can_signal: bool) -> io::Result<()> {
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

/// Runs until the input or the run ends. A serial line has no end of file, so the guest runs on.
fn forward_input(is_terminal: bool, receive: impl Fn(&[u8]) -> usize, stopper: &Stopper) {
    let mut buffer = [0; 4096];
    while !stopper.is_stopped() {
        let mut input = match io::stdin().read(&mut buffer) {
            Ok(0) => return,
            Ok(count) => &buffer[..count],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                thread::sleep(RETRY_INTERVAL);
                continue;
            }
            Err(error) => return log::info!("cannot read standard input: {error}"),
        };
        if is_terminal && input.contains(&CTRL_C) {
            return stopper.stop(Ending::Signal(libc::SIGINT));
        }
        loop {
            input = &input[receive(input)..];
            if input.is_empty() || stopper.is_stopped() {
                break;
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }
}
