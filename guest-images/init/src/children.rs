//! The init's children. It inherits every orphan, so one thread reaps all, and hands out the statuses.

use std::io;
use std::process::Command;
use std::sync::{Mutex, mpsc};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use sync::lock;

const SIGNAL_BASE: i32 = 128;

/// Each command that is running, and where its status goes.
static COMMANDS: Mutex<Vec<(Pid, mpsc::Sender<u8>)>> = Mutex::new(Vec::new());

/// A command that leads a process group.
pub struct Child {
    pub pid: Pid,
    /// Gets the status, as a shell would show it.
    pub status: mpsc::Receiver<u8>,
}

pub fn spawn(command: &mut Command) -> io::Result<Child> {
    let mut commands = lock(&COMMANDS);
    let (pid, (sender, status)) = (Pid::from_child(&command.spawn()?), mpsc::channel());
    commands.push((pid, sender));
    Ok(Child { pid, status })
}

pub fn running() -> Vec<Pid> {
    lock(&COMMANDS).iter().map(|(pid, _)| *pid).collect()
}

/// Signals a command's process group, unless the command has ended.
pub fn signal(pid: Pid, signal: Signal) {
    if running().contains(&pid) {
        let _ = rustix::process::kill_process_group(pid, signal);
    }
}

/// Reaps children as long as there are any, and `goes_on` says so.
pub fn reap_while(goes_on: impl Fn() -> bool) {
    // `Command::spawn` reaps a child that cannot execute its program, so none is taken unlocked.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    while goes_on()
        && matches!(rustix::process::waitid(WaitId::All, peek), Ok(_) | Err(Errno::INTR))
    {
        let mut commands = lock(&COMMANDS);
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            let by_signal = status.terminating_signal().map(|signal| SIGNAL_BASE + signal);
            for (_, sender) in commands.extract_if(.., |(leader, _)| *leader == pid) {
                let _ = sender.send(status.exit_status().or(by_signal).unwrap_or_default() as u8);
            }
        }
    }
}
