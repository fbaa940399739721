//! Boots the test guest, saves it where it holds, and has a second process run it on from the snapshot.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::host::signals::Signals;
use crate::lbr_check::{self, printable};

/// Each process's limit, which is there to end a hang.
const SECONDS: u64 = 100;
/// What Perfvisor gets to end in, after that.
const GRACE: Duration = Duration::from_secs(10);
const LARGEST_LOG: u64 = 4 << 20;
const LAST_LINES: usize = 25;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The error when a signal ends the test.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(pub i32);

/// What came of it.
pub struct Trip {
    /// The guest's console, before the snapshot and after.
    pub log: String,
    /// The `--stats-json` of the first process.
    pub statistics: serde_json::Value,
    /// What Perfvisor said, if one of its processes did not do its part.
    pub failure: Option<String>,
}

impl Trip {
    pub fn last_lines(&self) -> Vec<String> {
        let lines: Vec<_> = self.log.lines().collect();
        lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(|line| printable(line)).collect()
    }
}

/// A process of Perfvisor's. Dropping it stops it.
struct Process<'a> {
    child: Child,
    folder: &'a Path,
    started: Instant,
}

impl Drop for Process<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl<'a> Process<'a> {
    fn start(folder: &'a Path, arguments: &str) -> Result<Self> {
        let append = |name| File::options().append(true).create(true).open(folder.join(name));
        let child = Command::new(env::current_exe().context("cannot find this program's file")?)
            .args(arguments.split_whitespace())
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(append("console")?)
            .stderr(append("errors")?)
            .spawn()
            .context("cannot start a guest")?;
        Ok(Self { child, folder, started: Instant::now() })
    }

    /// Waits until the console has `text`, or else until the process ends. Returns whether all is well.
    fn wait_for(&mut self, text: Option<&str>, signals: &Signals) -> Result<bool> {
        while self.started.elapsed() < Duration::from_secs(SECONDS) + GRACE {
            thread::sleep(POLL_INTERVAL);
            if let Some(signal) = signals.take() {
                bail!(Interrupted(signal));
            }
            if let Some(status) = self.child.try_wait()? {
                return Ok(status.success() && text.is_none());
            }
            if text.is_some_and(|text| read(self.folder, "console").contains(text)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn read(folder: &Path, name: &str) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(folder.join(name))
        .and_then(|file| file.take(LARGEST_LOG).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// An error is the test's own. The guest's and the accelerator's are in the result.
pub fn make(accelerator: &str, kernel: &Path, signals: &Signals) -> Result<Trip> {
    let scratch =
        TempDir::with_prefix("perfvisor-").context("cannot make a temporary folder; set TMPDIR")?;
    let folder = scratch.path();
    std::os::unix::fs::symlink(kernel.canonicalize()?, folder.join("kernel"))
        .and_then(|()| fs::write(folder.join("initrd"), lbr_check::initramfs(true)?))
        .context("cannot write to a temporary folder; set TMPDIR")?;

    // On one thread, the two vCPUs take turns with one LBR stack.
    let threads = if accelerator == "soft" { "--threads 1" } else { "" };
    let common = format!("--accel {accelerator} {threads} --timeout {SECONDS}");
    let machine = "--vpmu lbr --cpus 2 --memory 256M --kernel kernel --initrd initrd";
    let travel = || -> Result<bool> {
        let options = "--cmdline cryptomgr.notests --api api --stats-json statistics";
        let mut first = Process::start(folder, &format!("{common} {machine} {options}"))?;
        let ctl = |action| {
            Process::start(folder, &format!("ctl --api api {action}"))?.wait_for(None, signals)
        };
        if !(first.wait_for(Some("lbr-check: holding"), signals)?
            && ctl("pause")?
            && ctl("snapshot saved")?)
        {
            return Ok(false);
        }
        kill_process(Pid::from_child(&first.child), Signal::TERM)?;
        first.wait_for(None, signals)?;

        let mut second = Process::start(folder, &format!("{common} --restore saved"))?;
        // If it has ended already, its status says why.
        let _ = second.child.stdin.as_mut().map(|console| console.write_all(b"\n"));
        second.wait_for(None, signals)
    };
    let failure = (!travel()?).then(|| {
        let errors = read(folder, "errors");
        let last = errors.lines().last().map(|line| line.trim_start_matches("perfvisor: "));
        printable(last.unwrap_or("the guest ended early"))
    });
    let statistics = serde_json::from_str(&read(folder, "statistics")).unwrap_or_default();
    Ok(Trip { log: read(folder, "console"), statistics, failure })
}
