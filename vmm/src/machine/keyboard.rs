//! Standard input as the serial console's keyboard.

use std::io::{self, IsTerminal, Read};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use sandbox::Role;

use crate::board::Stopper;
use crate::host::terminal::{self, CTRL_C, enter_raw_mode};

/// How long to wait before offering input again that the guest had no room for.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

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
        terminal::restore();
    }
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
            // As a terminal that can signal us would have it.
            let _ = signal_hook::low_level::raise(libc::SIGINT);
            continue;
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
