//! A pseudo-terminal, for tests of what a user sees and types.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

/// A silence that only a hang reaches, even on a loaded machine.
const PATIENCE_SECONDS: u32 = 500;
const SECOND: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The user's side of a pseudo-terminal.
pub struct Terminal {
    master: File,
    slave: OwnedFd,
    screen: String,
}

impl Terminal {
    /// Opens a new one, which is no process's controlling terminal.
    pub fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
        Self { master: master.into(), slave, screen: String::new() }
    }

    /// Starts `command` with all three of its standard streams on the terminal.
    #[track_caller]
    pub fn spawn(&self, command: &mut Command) -> Child {
        let stream = || self.slave.try_clone().unwrap();
        command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap()
    }

    /// Changes the window's size.
    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// The terminal's modes, in a form to compare.
    pub fn settings(&self) -> String {
        format!("{:?}", tcgetattr(&self.slave).unwrap())
    }

    /// Presses `keys`.
    pub fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    /// All that [`expect`](Self::expect) has read so far.
    pub fn screen(&self) -> &str {
        &self.screen
    }

    /// Reads until `text` has appeared.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        self.expect_while(text, || true);
    }

    /// The same, but gives up at a silence in which `is_running` is false.
    #[track_caller]
    pub fn expect_while(&mut self, text: &str, mut is_running: impl FnMut() -> bool) {
        let mut silent_seconds = 0;
        while !self.screen.contains(text) {
            let was_running = is_running();
            if poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&SECOND)) != Ok(1) {
                silent_seconds += 1;
                let has_hope = was_running && silent_seconds < PATIENCE_SECONDS;
                assert!(has_hope, "never saw {text:?} in {:?}", self.screen);
                continue;
            }
            silent_seconds = 0;
            let mut bytes = [0; 4096];
            let length = self.master.read(&mut bytes).unwrap();
            self.screen.push_str(&String::from_utf8_lossy(&bytes[..length]));
        }
    }
}
