//! A command on a terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::Command;

use perfvisor_tests::{Kernel, Scratch, Series, need, perfvisor, tool};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

/// The user's side of a pseudo-terminal.
struct Terminal {
    master: File,
    slave: OwnedFd,
    screen: String,
}

impl Terminal {
    fn open() -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let slave = ioctl_tiocgptpeer(&master, flags).unwrap();
        Self { master: master.into(), slave, screen: String::new() }
    }

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    fn settings(&self) -> String {
        format!("{:?}", tcgetattr(&self.slave).unwrap())
    }

    fn type_in(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        while !self.screen.contains(text) {
            let patience = Timespec { tv_sec: 500, tv_nsec: 0 };
            let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&patience));
            assert_eq!(ready, Ok(1), "never saw {text:?} in {:?}", self.screen);
            let mut bytes = [0; 4096];
            let length = self.master.read(&mut bytes).unwrap();
            self.screen.push_str(&String::from_utf8_lossy(&bytes[..length]));
        }
    }
}

#[test]
fn a_terminal_works_and_is_restored_after_ctrl_c() {
    let kernel = need!(Kernel::find(Series::V6_12));
    let setsid = need!(tool("setsid"));
    let scratch = Scratch::new();
    let mut terminal = Terminal::open();
    terminal.resize(30, 100);
    let before = terminal.settings();

    let script = r#"
        test -t 0 && test -t 1 && test -t 2 && echo "size $(stty size)"
        read -r line < /dev/tty; echo "got [$line]"
        while [ "$(stty size)" = "30 100" ]; do sleep 0.1; done; echo "size $(stty size)"
        exec cat
    "#;
    let stream = || terminal.slave.try_clone().unwrap();
    let mut vm = Command::new(setsid)
        .arg("--ctty")
        .arg(perfvisor())
        .args(["--timeout", "500", "--kernel"])
        .arg(kernel.image())
        .args(["--", "sh", "-c", script])
        .current_dir(scratch.path())
        .stdin(stream())
        .stdout(stream())
        .stderr(stream())
        .spawn()
        .unwrap();

    terminal.expect("size 30 100\r\n");
    assert_ne!(terminal.settings(), before);
    terminal.type_in("hellp\x7Fo\r");
    terminal.expect("got [hello]\r\n");
    terminal.resize(40, 120);
    terminal.expect("size 40 120\r\n");
    terminal.type_in("\x03");

    assert_eq!(vm.wait().unwrap().code(), Some(130), "{:?}", terminal.screen);
    assert_eq!(terminal.settings(), before);
}
