//! A block device that is backed by a test's own file.

use std::path::Path;
use std::process::Command;

use crate::{Missing, host, tool};

/// A loop device, for as long as this lives.
pub struct LoopDevice(String);

impl LoopDevice {
    /// Puts `file` behind a free device, which takes root.
    pub fn attach(file: &Path) -> Result<Self, Missing> {
        let made = host(Command::new(tool("losetup")?).args(["--find", "--show"]).arg(file));
        let reason = || Missing::on_this_host(format!("no loop device: {}", made.stderr().trim()));
        made.status().success().then(|| Self(made.stdout().trim().into())).ok_or_else(reason)
    }

    /// The device's node.
    pub fn path(&self) -> &str {
        &self.0
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = tool("losetup").map(|it| Command::new(it).args(["--detach", &self.0]).status());
    }
}
