//! `--profile`: records the whole run, and writes each file when it ends.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use profile::{PerfContents, PerfRecording, Profiler, SampleLabels, StackProfile, StackRecording};

use crate::host::atomic_file::AtomicFile;

type StackWriter = fn(&StackProfile, &mut dyn Write) -> io::Result<()>;

#[derive(Clone, Copy, Debug)]
enum Format {
    Stacks(StackWriter),
    Perf(PerfContents),
}

const FORMATS: [(&str, Format); 5] = [
    (".pb.gz", Format::Stacks(|profile, out| profile.write_pprof(SampleLabels::All, out))),
    (".svg", Format::Stacks(StackProfile::write_flame_graph)),
    (".folded", Format::Stacks(StackProfile::write_folded)),
    (".stacks.data", Format::Perf(PerfContents::Stacks)),
    (".data", Format::Perf(PerfContents::Branches)),
];

/// One value of `--profile`.
#[derive(Clone, Debug)]
pub struct Output {
    path: PathBuf,
    format: Format,
}

impl Output {
    pub fn new(path: PathBuf) -> Result<Self, &'static str> {
        let name = path.as_os_str().as_bytes();
        let found = FORMATS.iter().find(|(extension, _)| name.ends_with(extension.as_bytes()));
        let (_, format) = *found.ok_or(
            "the name gives the format: end it in .pb.gz (pprof), .svg (a flame graph), .folded, \
             .data (perf, with branches) or .stacks.data (perf, with call stacks)",
        )?;
        Ok(Self { path, format })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// An output that is known to be writable.
pub struct Destination {
    output: Output,
    place: AtomicFile,
}

impl Destination {
    pub fn open(output: &Output) -> Result<Self> {
        let place = AtomicFile::prepare(&output.path).with_context(|| {
            format!("cannot write {:?}; give --profile a path in a writable folder", output.path)
        })?;
        Ok(Self { output: output.clone(), place })
    }

    fn write(
        &self,
        samples: u64,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let path = &self.output.path;
        self.place.replace(|out| fill(out)).with_context(|| failure(path))?;
        if samples == 0 {
            log::warn!("{path:?} has no samples; run the guest for longer, or raise --profile-hz");
        } else {
            log::info!("wrote {samples} samples to {path:?}");
        }
        Ok(())
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write the profile {path:?}")
}

pub struct ProfileFiles {
    profiler: Profiler,
    /// One recording serves every format of call stacks.
    stacks: Option<StackRecording>,
    stack_files: Vec<(Destination, StackWriter)>,
    perf_files: Vec<(Destination, PerfRecording)>,
}

impl ProfileFiles {
    pub fn start(destinations: Vec<Destination>, profiler: &Profiler) -> Result<Self> {
        let (mut stack_files, mut perf_files) = (Vec::new(), Vec::new());
        for file in destinations {
            match file.output.format {
                Format::Stacks(writer) => stack_files.push((file, writer)),
                Format::Perf(contents) => {
                    let spool =
                        file.place.scratch_file().with_context(|| failure(&file.output.path))?;
                    perf_files.push((file, profiler.record_for_perf(contents, spool)));
                }
            }
        }
        let stacks = (!stack_files.is_empty()).then(|| profiler.record_stacks());
        Ok(Self { profiler: profiler.clone(), stacks, stack_files, perf_files })
    }

    /// Writes every file that it can, and returns the first failure.
    pub fn finish(self) -> Result<()> {
        let mut results = Vec::new();
        if let Some(profile) = self.stacks.map(StackRecording::finish) {
            for (file, writer) in self.stack_files {
                results.push(file.write(profile.samples(), |out| writer(&profile, out)));
            }
        }
        for (file, recording) in self.perf_files {
            let profile = recording.finish().with_context(|| failure(&file.output.path));
            results
                .push(profile.and_then(|data| file.write(data.samples(), |out| data.write(out))));
        }
        let totals = self.profiler.totals();
        if totals.lost != 0 {
            log::warn!(
                "{} of {} samples were lost; lower --profile-hz",
                totals.lost,
                totals.samples
            );
        }
        let mut failures = results.into_iter().filter_map(Result::err);
        let first = failures.next();
        failures.for_each(|error| log::error!("{error:#}"));
        first.map_or(Ok(()), Err)
    }
}
