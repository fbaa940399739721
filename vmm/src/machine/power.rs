//! Has a signal ask a guest to shut down, where cutting its power could cost it data.

use std::cell::Cell;
use std::time::{Duration, Instant};

use libc::SIGQUIT;

use crate::board::Board;
use crate::diagnostics;
use crate::ending::Ending;
use crate::host::signals::SIGNAL_ECHO;

/// How long the guest gets to power off.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct PowerButton<'a> {
    board: &'a Board,
    has_writable_disk: bool,
    /// The signal that pressed it, and when.
    pressed: Cell<Option<(i32, Instant)>>,
}

impl<'a> PowerButton<'a> {
    pub fn new(board: &'a Board, has_writable_disk: bool) -> Self {
        Self { board, has_writable_disk, pressed: Cell::new(None) }
    }

    /// Returns false for a signal that should end the run at once.
    pub fn take_signal(&self, signal: i32) -> bool {
        if let Some((_, when)) = self.pressed.get() {
            return when.elapsed() < SIGNAL_ECHO;
        }
        // A paused guest may have been saved, and then its disks must stay as they are.
        let should_ask = self.has_writable_disk && signal != SIGQUIT && !self.board.is_pausing();
        if !should_ask || !self.board.press_power_button() {
            return false;
        }
        self.pressed.set(Some((signal, Instant::now())));
        diagnostics::report(format_args!(
            "pressed the guest's power button; a second signal or Ctrl-C, or {PATIENCE:?}, cuts the power"
        ));
        true
    }

    /// Cuts the power if the guest's time is up.
    pub fn look(&self) {
        if let Some((signal, _)) = self.pressed.get().filter(|(_, when)| when.elapsed() > PATIENCE)
        {
            log::warn!("the guest has not powered off, and loses what it has yet to write");
            self.board.stopper.stop(Ending::Signal(signal));
        }
    }

    /// A guest that has done as it was asked has still been ended by the signal.
    pub fn explain(&self, ending: Ending) -> Ending {
        match (ending, self.pressed.get()) {
            (Ending::PowerOff | Ending::Reset, Some((signal, _))) => Ending::Signal(signal),
            (ending, _) => ending,
        }
    }
}
