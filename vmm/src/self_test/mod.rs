//! `perfvisor doctor --test`: boots Linux under each accelerator that this host has, and checks what its
//! PMU gives.

mod checks;
mod report;
mod trip;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use kvm::HostKvm;
use process::HostProcess;

use self::checks::Check;
use self::report::{Report, Section};
use self::trip::Interrupted;
use crate::accel::trial;
use crate::boot::{Format, Kernel};
use crate::command::{fetch, kernel};
use crate::ending::Ending;
use crate::host::signals::Signals;
use crate::spec::Accel;

/// The options of `perfvisor doctor`.
#[derive(Debug, Args)]
pub struct Options {
    /// Boot Linux under each accelerator, check its branches, counts and snapshots, and exit 1 on a failure
    #[arg(long)]
    pub test: bool,

    /// Print the results as JSON
    #[arg(long, requires = "test")]
    json: bool,

    /// The kernel to boot [default: as for a COMMAND, or else Debian's is fetched]
    #[arg(long, value_name = "FILE", requires = "test")]
    kernel: Option<PathBuf>,

    /// Test only this accelerator
    #[arg(long, value_enum, requires = "test")]
    accel: Option<Accel>,
}

pub fn run(options: &Options) -> Result<Ending> {
    ensure!(
        options.accel != Some(Accel::Auto),
        "--accel auto is none of its own; leave --accel out"
    );
    let path = match options.kernel.clone().map_or_else(kernel::find_default, Ok) {
        Ok(path) => path,
        Err(_) => fetch::fetch_kernel(None)
            .context("there is no kernel to test with; name one with --kernel")?,
    };
    let image = Kernel::read(&path)?;
    ensure!(
        matches!(image.format(), Format::BzImage | Format::Vmlinux),
        "{} is a Multiboot image, and the test needs Linux; name another --kernel",
        path.display()
    );
    let mut report = Report::new(image.release());
    let signals = Signals::catch().context("cannot catch signals")?;

    let all = [Accel::Kvm, Accel::Process, Accel::Soft];
    for accel in options.accel.as_ref().map_or(&all[..], std::slice::from_ref) {
        let name =
            accel.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let (start, mut section) = (Instant::now(), Section::new(&name));
        match open(*accel) {
            Err(reason) if options.accel.is_some() => {
                bail!("--accel {name} cannot be tested: {reason:#}")
            }
            Err(reason) => section.skipped = Some(format!("{reason:#}")),
            Ok(kvm) => {
                let _ = writeln!(io::stderr(), "Testing --accel {name}...");
                let built_in = kvm.as_ref().map_or_else(|| trial::check(&name), trial::retry);
                let trip = match trip::make(&name, &path, &signals) {
                    Err(error) if let Some(&Interrupted(signal)) = error.downcast_ref() => {
                        return Ok(Ending::Signal(signal));
                    }
                    trip => trip?,
                };
                section.checks.push(Check::of_built_in_guest(built_in));
                section.checks.extend(checks::of(&trip, *accel));
                section.console = (!section.has_passed()).then(|| trip.last_lines());
            }
        }
        section.seconds = start.elapsed().as_secs_f64();
        report.add(section);
    }

    let text = if options.json {
        format!("{:#}\n", serde_json::to_value(&report)?)
    } else {
        report.to_string()
    };
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Ok(Ending::Signal(libc::SIGPIPE))
        }
        result => result
            .context("cannot write the report")
            .map(|()| Ending::Status((!report.passed).into())),
    }
}

/// Says why the host cannot run Linux under `accel`, if it cannot. For KVM, it gives that.
fn open(accel: Accel) -> Result<Option<HostKvm>> {
    match accel {
        Accel::Kvm => {
            let host = HostKvm::open()?;
            match host.weakness(&"lbr".parse().expect("a valid PMU")) {
                Some(weakness) => bail!(weakness),
                None => Ok(Some(host)),
            }
        }
        Accel::Process => HostProcess::probe().map(|_| None),
        _ => Ok(None),
    }
}
