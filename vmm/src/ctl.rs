//! `perfvisor ctl`: pauses, resumes or saves a running VM, or runs a command in it, through its API.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::{Args, Subcommand};
use snapshot::{FormatError, MAX_RAM_RUN, Reader};

use crate::api::client::{self, Body};
use crate::api::{Endpoint, paths};
use crate::command::exec;
use crate::ending::Ending;
use crate::host::atomic_file::AtomicFile;

#[derive(Debug, Args)]
#[command(subcommand_value_name = "ACTION", subcommand_help_heading = "Actions")]
#[command(disable_help_subcommand = true)]
pub struct Options {
    /// The VM's --api
    #[arg(long, value_name = "ADDR|PATH")]
    api: Endpoint,

    /// The VM's --api-token-file, if it has one
    #[arg(long, value_name = "FILE")]
    api_token_file: Option<PathBuf>,

    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Run another command beside the guest's COMMAND, with its directory and environment
    Exec {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Stop the guest and its clock
    Pause,
    /// Let a paused guest go on
    Resume,
    /// Save the VM, for --restore; it then goes on, unless it was paused
    Snapshot {
        /// The file to write, which replaces an earlier snapshot in one step
        file: PathBuf,
    },
}

impl Options {
    pub fn run(&self) -> Result<Ending> {
        match &self.action {
            Action::Exec { command } => {
                return exec::run(
                    self.post(paths::EXEC)?.into_inner().into_inner().into(),
                    command,
                );
            }
            Action::Pause => drop(self.post(paths::PAUSE)?),
            Action::Resume => drop(self.post(paths::RESUME)?),
            Action::Snapshot { file } => {
                self.save(file).with_context(|| format!("cannot save to {file:?}"))?;
            }
        }
        Ok(Ending::Status(0))
    }

    fn post(&self, path: &str) -> Result<Body> {
        client::post(&self.api, self.api_token_file.as_deref(), path)
    }

    fn save(&self, path: &Path) -> Result<()> {
        let place = AtomicFile::prepare(path)?;
        if let Ok(old) = File::open(path)
            && old.metadata()?.len() != 0
            && let Err(FormatError::NotASnapshot) = Reader::new(BufReader::new(old))
        {
            bail!("that file is not a snapshot; name another, or remove it");
        }
        let draft = place.private_draft()?;
        let body = self.post(paths::SNAPSHOT)?;
        let mut copy = Download::new(body, draft.file());
        // The old snapshot gives way only to one that is known to be whole.
        let checked = Reader::new(BufReader::with_capacity(MAX_RAM_RUN, &mut copy))
            .and_then(Reader::skip_to_end);
        let written = copy.write_error.take();
        drop(copy);
        let failure = match (written, checked) {
            (None, Ok(())) => match draft.commit() {
                Ok(()) => return Ok(()),
                Err(error) => anyhow!(error),
            },
            (Some(error), _) => anyhow!(error),
            (None, Err(FormatError::Truncated(_))) => anyhow!("the VM stopped sending"),
            (None, Err(error)) => anyhow!(error).context("the VM's answer cannot be used"),
        };
        bail!("{failure:#}; any earlier snapshot there is whole")
    }
}

/// Writes what is read through it to a file, and shows a terminal how far it is.
struct Download<'a> {
    body: Body,
    file: &'a File,
    size: u64,
    write_error: Option<io::Error>,
    /// `None` if stderr is no terminal.
    shown_percent: Option<u64>,
}

impl<'a> Download<'a> {
    fn new(body: Body, file: &'a File) -> Self {
        let shown_percent = io::stderr().is_terminal().then_some(0);
        Self { size: body.limit(), body, file, write_error: None, shown_percent }
    }
}

impl Read for Download<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.body.read(buffer)?;
        if let Err(error) = self.file.write_all(&buffer[..count]) {
            return Err(self.write_error.insert(error).kind().into());
        }
        let percent = (self.size - self.body.limit()).saturating_mul(100) / self.size.max(1);
        if let Some(shown) = self.shown_percent.as_mut().filter(|shown| **shown != percent) {
            *shown = percent;
            let mebibytes = self.size.div_ceil(1 << 20);
            let _ = write!(io::stderr(), "\rperfvisor: saved {percent}% of {mebibytes} MiB");
        }
        Ok(count)
    }
}

impl Drop for Download<'_> {
    fn drop(&mut self) {
        if self.shown_percent.is_some_and(|percent| percent != 0) {
            let _ = writeln!(io::stderr());
        }
    }
}
