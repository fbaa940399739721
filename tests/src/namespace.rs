//! A network namespace with one tap in it, which reaches nothing but a test's own guest.

use std::fs::File;
use std::process::Command;
use std::{panic, thread};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::{Missing, host, tool};

/// The namespace of the thread that is given this, and of the processes that it starts.
pub struct Namespace(());

impl Namespace {
    /// The tap's name.
    pub const TAP: &str = "tap0";
    /// The tap's address, on a /24 that is set aside for documentation.
    pub const HOST: &str = "192.0.2.1";

    /// Runs `test` in a new namespace, which goes away with the last process in it.
    pub fn run(test: impl FnOnce(&Self) + Send) -> Result<(), Missing> {
        tool("ip")?;
        File::options()
            .read(true)
            .write(true)
            .open("/dev/net/tun")
            .map_err(|error| Missing::on_this_host(format!("cannot open /dev/net/tun: {error}")))?;
        let inside = || Self::enter().map(|namespace| test(&namespace));
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|failure| panic::resume_unwind(failure))
    }

    #[allow(unsafe_code, reason = "only some flags of unshare are safe")]
    fn enter() -> Result<Self, Missing> {
        // SAFETY: the danger lies in unsharing the descriptor table, which this leaves shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.map_err(|error| {
            Missing::on_this_host(format!("a network namespace needs root: {error}"))
        })?;
        let namespace = Self(());
        namespace.ip(&format!("tuntap add {} mode tap", Self::TAP));
        namespace.ip(&format!("address add {}/24 dev {}", Self::HOST, Self::TAP));
        namespace.ip(&format!("link set {} up", Self::TAP));
        Ok(namespace)
    }

    /// Runs `ip` with these words.
    #[track_caller]
    pub fn ip(&self, words: &str) {
        host(Command::new(tool("ip").expect("it was found")).args(words.split(' '))).success();
    }
}
