//! Boots the kernel once for each row, several at a time, each in a process of its own.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use super::Options;
use super::observation::Observation;
use super::rows::Row;
use crate::host::signals::Signals;
use crate::lbr_check;

pub const INITRAMFS: &str = "probe.cpio";
/// An oops ends the run, and the cipher self-tests would only take time.
const CMDLINE: &str = "loglevel=7 oops=panic cryptomgr.notests";
/// A guest that prints more than this is stopped, as one that hangs.
const MAX_LOG_BYTES: u64 = 16 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The error when a signal ends the check.
#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {0}")]
pub struct Interrupted(pub i32);

/// Runs the boots of one check, and shows their progress on stderr.
pub struct Booter<'a> {
    options: &'a Options,
    scratch: TempDir,
    logs: PathBuf,
    jobs: usize,
    signals: Signals,
    done: usize,
    total: usize,
}

/// A guest that runs. Dropping it stops the guest.
struct Guest {
    index: usize,
    process: Child,
    started: Instant,
    is_flooding: bool,
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl<'a> Booter<'a> {
    pub fn new(options: &'a Options, jobs: usize, total: usize) -> Result<Self> {
        let signals = Signals::catch().context("cannot catch signals")?;
        let scratch = TempDir::with_prefix("perfvisor-")
            .context("cannot make a temporary folder; set TMPDIR")?;
        let logs = options.logs.as_deref().unwrap_or(scratch.path()).to_owned();
        fs::create_dir_all(&logs)
            .and_then(|()| fs::write(logs.join(INITRAMFS), lbr_check::initramfs(false)?))
            .with_context(|| format!("cannot write to {}", logs.display()))?;
        Ok(Self { options, scratch, logs, jobs, signals, done: 0, total })
    }

    pub fn boot_one(&mut self, row: &Row, timeout: Duration) -> Result<Observation> {
        Ok(self.boot_all(std::slice::from_ref(row), timeout)?.remove(0))
    }

    /// What each row's guest did, in the order of `rows`.
    pub fn boot_all(&mut self, rows: &[Row], timeout: Duration) -> Result<Vec<Observation>> {
        let mut waiting = 0..rows.len();
        let mut running: Vec<Guest> = Vec::new();
        let mut observations = vec![None; rows.len()];
        loop {
            let before = running.len();
            for index in waiting.by_ref().take(self.jobs - before) {
                running.push(self.start(index, &rows[index], timeout)?);
            }
            if running.is_empty() {
                return Ok(observations.into_iter().flatten().collect());
            }
            self.show(&running, rows);
            let guest = self.wait_for_one(&mut running, rows)?;
            let row = &rows[guest.index];
            let slot = &mut observations[guest.index];
            let observation = slot.insert(self.observe(guest, row)?);
            self.done += 1;
            self.total = self.total.max(self.done);
            if !io::stderr().is_terminal() {
                let seconds = observation.duration.as_secs_f64();
                let _ = writeln!(
                    io::stderr(),
                    "[{}/{}] {} took {seconds:.1} s",
                    self.done,
                    self.total,
                    row.name
                );
            }
        }
    }

    fn start(&self, index: usize, row: &Row, timeout: Duration) -> Result<Guest> {
        let log = self.log(row);
        let console =
            File::create(&log).with_context(|| format!("cannot create {}", log.display()))?;
        let process = Command::new(env::current_exe().context("cannot find this program's file")?)
            .args(arguments(row, &self.options.kernel, &self.logs))
            .args(["--seccomp", &self.options.seccomp.to_string()])
            .args(["--timeout", &timeout.as_secs_f64().to_string(), "--stats-json"])
            .arg(self.file(row, "json"))
            .stdin(Stdio::null())
            .stdout(console)
            .stderr(File::create(self.file(row, "err"))?)
            .spawn()
            .context("cannot start a guest; lower --jobs")?;
        Ok(Guest { index, process, started: Instant::now(), is_flooding: false })
    }

    fn wait_for_one(&self, running: &mut Vec<Guest>, rows: &[Row]) -> Result<Guest> {
        loop {
            thread::sleep(POLL_INTERVAL);
            if let Some(signal) = self.signals.take() {
                bail!(Interrupted(signal));
            }
            for (position, guest) in running.iter_mut().enumerate() {
                if guest.process.try_wait()?.is_some() {
                    return Ok(running.remove(position));
                }
                if !guest.is_flooding
                    && fs::metadata(self.log(&rows[guest.index]))?.len() > MAX_LOG_BYTES
                {
                    guest.is_flooding = true;
                    guest.process.kill()?;
                }
            }
        }
    }

    fn observe(&self, mut guest: Guest, row: &Row) -> Result<Observation> {
        let read = |path: PathBuf| {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_LOG_BYTES).read_to_end(&mut bytes)?;
            io::Result::Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let (status, log, errors) =
            (guest.process.wait()?, read(self.log(row))?, read(self.file(row, "err"))?);
        let statistics =
            read(self.file(row, "json")).ok().and_then(|json| serde_json::from_str(&json).ok());
        let cause =
            errors.lines().last().map(|line| line.trim_start_matches("perfvisor: ").to_owned());
        let duration = guest.started.elapsed();
        match statistics {
            Some(statistics) => {
                Ok(Observation::new(&log, status.code(), cause, statistics, duration))
            }
            None if guest.is_flooding => {
                let cause = Some("it flooded its console".to_owned());
                Ok(Observation::new(&log, None, cause, Default::default(), duration))
            }
            // The guest never ran, or Perfvisor died under it: that says nothing about the kernel.
            None => bail!(
                cause.unwrap_or_else(|| format!("the guest for {} ended with {status}", row.name))
            ),
        }
    }

    /// On a terminal, one line that names the guests which run.
    fn show(&self, running: &[Guest], rows: &[Row]) {
        if io::stderr().is_terminal() {
            let names: Vec<_> = running.iter().map(|guest| rows[guest.index].name).collect();
            let _ = write!(
                io::stderr(),
                "\r\x1b[K[{}/{}] booting {:.60}",
                self.done,
                self.total,
                names.join(", ")
            );
        }
    }

    fn log(&self, row: &Row) -> PathBuf {
        self.logs.join(format!("{}.log", row.name))
    }

    fn file(&self, row: &Row, extension: &str) -> PathBuf {
        self.scratch.path().join(row.name).with_extension(extension)
    }
}

impl Drop for Booter<'_> {
    fn drop(&mut self) {
        if io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

/// What `perfvisor` is given to boot one row, with the initramfs in `folder`.
pub fn arguments(row: &Row, kernel: &Path, folder: &Path) -> Vec<OsString> {
    let cmdline = format!("{CMDLINE} {}", row.cmdline);
    let words = ["--accel", "soft", "--vpmu", &row.vpmu, "--cmdline", cmdline.trim_end()];
    let file = |flag: &str, path: &Path| OsString::from_iter([flag.as_ref(), path.as_os_str()]);
    let files = [file("--kernel=", kernel), file("--initrd=", &folder.join(INITRAMFS))];
    words.map(OsString::from).into_iter().chain(files).collect()
}
