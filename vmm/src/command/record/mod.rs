//! `perfvisor record`: from a program to a `perf.data` with its branches, with no perf involved.
//!
//! The init opens the event and sends the kernel's records. They go into a file that has no name
//! until it is whole, so a guest that is stopped from outside still leaves a recording.

mod advice;
mod event;
mod spool;
mod tally;

use std::fs::File;
use std::io::{Read, Write};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use clap::Args;
use devices::GuestRam;
use link::{Job, KernelLayout, Link, Stream};
use profile::kallsyms::Symbol;
use profile::perf_file;
use sync::lock;
use vm_memory::{Bytes, GuestAddress};

use self::event::Event;
use self::spool::{KernelImage, Spool};
use super::modules::Module;
use super::names::Names;
use crate::config::MachineConfig;
use crate::diagnostics;
use crate::host::atomic_file::{AtomicFile, Draft};
use crate::machine::Machine;

const LARGEST_KERNEL: u64 = 128 << 20;

/// What `perfvisor record` takes beside the options of any COMMAND.
#[derive(Debug, Args)]
pub struct RecordOptions {
    /// The file to write, which replaces an earlier recording in one step
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    output: PathBuf,

    /// Count every taken branch, and sample on those: slower, truer, and the same from run to run
    #[arg(long)]
    pub exact: bool,

    /// Take a sample every N cycles, or with --exact every N taken branches
    #[arg(short, long, value_name = "N", value_parser = event::parse_period)]
    count: Option<NonZeroU32>,
}

/// The files of a recording, which are known to be writable.
pub struct Destination<'a> {
    options: &'a RecordOptions,
    data: AtomicFile,
    kallsyms: AtomicFile,
}

impl RecordOptions {
    /// Checks all that can be checked before there is a guest.
    pub fn prepare(&self, config: &MachineConfig) -> Result<Destination<'_>> {
        ensure!(config.vpmu.model.lbr_depth() != 0, "a recording needs LBRs; leave --vpmu out");
        let prepare = |path: &Path| {
            AtomicFile::prepare(path).with_context(|| {
                format!("cannot write {path:?}; give -o a path in a writable folder")
            })
        };
        let (data, kallsyms) = (prepare(&self.output)?, prepare(&self.kallsyms_path())?);
        let mut start = Vec::new();
        if let Ok(old) = File::open(&self.output) {
            let _ = old.take(perf_file::MAGIC.len() as u64).read_to_end(&mut start);
        }
        ensure!(
            start.is_empty() || start == perf_file::MAGIC,
            "{:?} is not a recording; give -o another path, or remove that file",
            self.output
        );
        Ok(Destination { options: self, data, kallsyms })
    }

    fn kallsyms_path(&self) -> PathBuf {
        self.output.with_added_extension("kallsyms")
    }

    fn failure(&self) -> String {
        format!("cannot write {:?}; any earlier recording there is whole", self.output)
    }
}

/// A recording that is under way.
pub struct Recording<'a> {
    destination: &'a Destination<'a>,
    draft: Draft<'a>,
    recorder: Arc<Recorder>,
    ram: GuestRam,
    cpus: u32,
}

/// The part of a recording that the session's threads use.
pub struct Recorder {
    spool: Mutex<Spool>,
}

impl Destination<'_> {
    /// Has `job` recorded, on the event that suits `machine`.
    pub fn begin(
        &self,
        job: &mut Job,
        machine: &Machine,
        modules: &[Module],
    ) -> Result<Recording<'_>> {
        let event = match (self.options.exact, machine.runs_natively()) {
            (true, _) => Event::UserBranches,
            (false, false) => Event::Branches,
            (false, true) => Event::Cycles { khz: machine.clock().khz().into() },
        };
        let attribute = event.attribute(self.options.count);
        job.perf_event = Some(attribute.clone());
        let draft = self.data.private_draft().with_context(|| self.options.failure())?;
        let file = draft.file().try_clone().with_context(|| self.options.failure())?;
        let paths =
            modules.iter().filter_map(|module| Some((module.name.clone(), module.path.clone()?)));
        let recorder =
            Arc::new(Recorder { spool: Mutex::new(Spool::new(file, attribute, paths.collect())) });
        Ok(Recording {
            destination: self,
            draft,
            recorder,
            ram: machine.ram(),
            cpus: machine.spec().cpus,
        })
    }
}

impl Recorder {
    /// Takes the guest's records, until they end.
    pub fn receive(&self, link: &Link, kernel: KernelLayout) -> Result<()> {
        let mut spool = lock(&self.spool);
        spool.begin(kernel);
        let received = link.receive_stream(Stream::Samples, &mut *spool);
        if received.is_err() {
            spool.abandon();
        }
        received.context("cannot keep the samples; any earlier recording is whole")
    }
}

impl Recording<'_> {
    pub fn recorder(&self) -> Arc<Recorder> {
        Arc::clone(&self.recorder)
    }

    /// Once the guest has stopped: writes the files if the program has run, and says what comes next.
    pub fn finish(self, mut names: Names) -> Result<()> {
        let Destination { options, kallsyms, .. } = self.destination;
        let spool = lock(&self.recorder.spool);
        let Some(layout) = spool.kernel() else { return Ok(()) };

        // The guest would take a second to print its symbols.
        let mut image =
            vec![0; layout.last.saturating_sub(layout.start).min(LARGEST_KERNEL) as usize];
        let _ = self.ram.read(&mut image, GuestAddress(layout.start));
        let symbols = profile::kallsyms::decode(&image).unwrap_or_default();
        let kernel = KernelImage::new(&image, &symbols);

        let command = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let written = spool.finish(&kernel, self.cpus, command.collect());
        written.and_then(|()| self.draft.commit()).with_context(|| options.failure())?;
        if !symbols.is_empty() && !options.exact {
            let path = options.kallsyms_path();
            let written = kallsyms.replace(|out| {
                symbols.iter().try_for_each(|Symbol { address, kind, name }| {
                    writeln!(out, "{address:016x} {} {name}", char::from(*kind))
                })
            });
            written.with_context(|| format!("cannot write {path:?}"))?;
            names.kallsyms = Some(path);
        }
        diagnostics::report(advice::conclude(spool.tally(), options, &names));
        Ok(())
    }
}
