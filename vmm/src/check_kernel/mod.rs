//! `perfvisor check-kernel`: boots a kernel on good and on faulty LBR hardware, and judges it.

mod boots;
mod observation;
mod report;
mod rows;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::boots::{Booter, Interrupted};
use self::observation::Observation;
use self::report::{Judged, Report};
use self::rows::Row;
use crate::boot::{Format, Kernel};
use crate::ending::Ending;
use crate::host::seccomp::Seccomp;
use crate::{config, cpuid_tool, diagnostics};

/// A faulty boot that takes this many times as long as the good one has hung.
const PATIENCE: u32 = 10;
const LEAST_PATIENCE: Duration = Duration::from_secs(60);
/// For the first boot, of whose length nothing is known.
const FIRST_TIMEOUT: Duration = Duration::from_secs(300);

const AFTER_HELP: &str = "\
Exit status:
  0    No row fails
  1    A row fails
  125  The kernel cannot be judged: it is unreadable, does not boot, or has no Architectural LBR";

#[derive(Debug, Args)]
#[command(after_help = AFTER_HELP)]
pub struct Options {
    /// A bzImage or an ELF vmlinux
    kernel: PathBuf,

    /// Run only these rows: depth-8, depth-16, depth-24, depth-32, xsave-off, noxsaves, or a fault
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = rows::named)]
    only: Vec<Row>,

    /// Fail the known gaps too
    #[arg(long)]
    strict: bool,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// Also write the result to FILE as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Keep each row's console log, and lbr-check's initramfs, in DIR
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,

    /// How many guests run at once [default: one for each CPU]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,

    /// How long one boot may take [default: ten times as long as the first]
    #[arg(long, value_name = "SECONDS", value_parser = config::parse_timeout)]
    timeout: Option<Duration>,

    /// The sandbox of each guest's process
    #[arg(long, value_enum, default_value_t = Seccomp::On)]
    seccomp: Seccomp,
}

pub fn run(options: &Options) -> Result<Ending> {
    // A report from an earlier run must not outlive this one, however it ends.
    let junit = options
        .junit
        .as_deref()
        .map(|path| report::create_junit(path, &options.kernel))
        .transpose()?;
    let selected = |row: &Row| {
        options.only.is_empty() || options.only.iter().any(|only| only.name == row.name)
    };
    let rows: Vec<_> = rows::all().filter(selected).collect();
    let report = match judge(options, &rows) {
        Ok(report) => report,
        Err(error) if let Some(&Interrupted(signal)) = error.downcast_ref() => {
            return Ok(Ending::Signal(signal));
        }
        Err(error) => Report { options, rows: Vec::new(), obstacle: Some(format!("{error:#}")) },
    };
    if let Some(file) = junit {
        report.write_junit(file).context("cannot write the file for --junit")?;
    }
    let text = if options.json { report.json() } else { report.table()? };
    let ending = cpuid_tool::print(&text, report.status());
    report.obstacle.iter().for_each(diagnostics::report);
    ending
}

fn judge<'a>(options: &'a Options, rows: &[Row]) -> Result<Report<'a>> {
    let name = options.kernel.display();
    let is_stream =
        fs::metadata(&options.kernel).is_ok_and(|file| !file.is_file() && !file.is_dir());
    ensure!(!is_stream, "{name} is read once for each row; save it as a file");
    let format = Kernel::read(&options.kernel)?.format();
    ensure!(
        !matches!(format, Format::Multiboot { .. }),
        "{name} is a Multiboot image; give a Linux kernel"
    );

    // Good hardware comes first, whatever was asked for: a kernel without LBRs survives every fault.
    let control = rows::control();
    let others: Vec<_> = rows.iter().filter(|row| row.name != control.name).cloned().collect();
    let jobs = options.jobs.or(thread::available_parallelism().ok()).map_or(1, usize::from);
    let mut booter = Booter::new(options, jobs, 1 + others.len())?;
    let first_timeout = options.timeout.unwrap_or(FIRST_TIMEOUT);
    let first = booter.boot_one(&control, first_timeout)?;
    // A kernel that dies of good LBRs alone does boot, and fails.
    if !first.reached_init && !booter.boot_one(&rows::without_lbr(), first_timeout)?.reached_init {
        anyhow::bail!(
            "{name} does not boot: {}. It needs an initramfs, ELF programs, printk and a console on an \
             8250 serial port; --logs DIR keeps what it printed",
            first.last_words()
        );
    }
    if first.lacks_arch_lbr() {
        let obstacle = format!(
            "{name} has no Architectural LBR; Linux has had it since 5.9, with CONFIG_CPU_SUP_INTEL"
        );
        let rows = rows.iter().map(|row| Judged::not_applicable(row.clone())).collect();
        return Ok(Report { options, rows, obstacle: Some(obstacle) });
    }

    let timeout = options
        .timeout
        .unwrap_or((first.duration * PATIENCE).clamp(LEAST_PATIENCE, FIRST_TIMEOUT * 2));
    let mut observations = booter.boot_all(&others, timeout)?.into_iter();
    let observed = |row: &Row| -> Option<(Row, Observation)> {
        Some((
            row.clone(),
            if row.name == control.name { first.clone() } else { observations.next()? },
        ))
    };
    let rows = rows.iter().filter_map(observed).map(|(row, seen)| Judged::new(row, seen)).collect();
    Ok(Report { options, rows, obstacle: None })
}
