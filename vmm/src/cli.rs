//! The command line.

use std::path::PathBuf;
use std::process;

use clap::{Arg, ArgAction, Args, Parser, Subcommand};

use crate::command::{CommandOptions, RecordOptions, connector, fetch};
use crate::config::{GuestOptions, MachineConfig};
use crate::host::seccomp::Seccomp;
use crate::{diagnostics, ending};

const AFTER_HELP: &str = "\
Examples:
  perfvisor record -- ./prog                      Record a program's branches in perf.data
  perfvisor --vpmu lbr                            Run the built-in guest
  perfvisor --vpmu lbr --kernel K --initrd F      Boot a kernel, its console on this terminal
  perfvisor --vpmu lbr -- perf record -b ./prog   Run a host program in a guest

Exit status:
  0    The guest powered off or reset; with a COMMAND, the status is the command's
  124  --timeout ran out
  125  Perfvisor failed: bad input, a triple fault or a guest panic";

/// Run a virtual machine that has an Intel PMU with Architectural LBR, on any x86-64 Linux host.
#[derive(Debug, Parser)]
#[command(name = "perfvisor", version, after_help = AFTER_HELP, args_override_self = true)]
#[command(subcommand_value_name = "TOOL", subcommand_help_heading = "Tools")]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Cli {
    #[command(flatten)]
    pub machine: MachineConfig,

    #[command(flatten, next_help_heading = None)]
    pub guest: GuestOptions,

    #[command(flatten)]
    pub command: CommandOptions,

    #[command(subcommand)]
    pub tool: Option<Tool>,

    /// Confine each thread to the system calls that it needs
    #[arg(long, value_enum, default_value_t = Seccomp::On)]
    pub seccomp: Seccomp,

    /// Say more on stderr; -vv adds what the guest does that the machine ignores
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub verbose: u8,
}

/// What Perfvisor can do besides running a guest.
#[derive(Debug, Subcommand)]
pub enum Tool {
    /// Run a program, and write its branches to a perf.data for BOLT, AutoFDO or perf report
    Record(Box<Record>),
    /// Boot a kernel on good and on faulty LBR hardware, and judge its sanity checks
    CheckKernel(crate::check_kernel::Options),
    /// Show a guest's CPUID table, or check anyone's
    #[command(subcommand)]
    Cpuid(crate::cpuid_tool::CpuidTool),
    /// Pause, resume or save a running VM, or run a command in it
    Ctl(crate::ctl::Options),
    /// List the faults that --vpmu lbr,fault=NAME can stage
    Faults,
    /// Say what this host's KVM can do, and what `--accel auto` will pick; or test each accelerator
    Doctor(crate::self_test::Options),
    /// Cache a Debian cloud kernel for `-- COMMAND`, and print its path; needs no root
    FetchKernel {
        /// The series to fetch [default: 6.12, or else the Debian release's own]
        #[arg(value_parser = fetch::parse_series)]
        series: Option<String>,
    },
    /// Write out vprof and the source of the devices' driver, for a guest of your own
    GuestTools {
        /// Where to put them
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Print a script that completes Perfvisor's arguments in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// Print the manual page; `perfvisor man | man -l -` shows it
    Man,
    #[command(name = connector::TOOL, hide = true)]
    Connector { ports: Vec<u16> },
}

/// The options of `perfvisor record`: its own, and those of any COMMAND with other defaults.
#[derive(Debug, Args)]
#[command(args_override_self = true, mut_args(adapt_to_record))]
#[command(
    after_help = "It also takes the other options of `perfvisor -- COMMAND`, such as --share and --cpus."
)]
pub struct Record {
    #[command(flatten)]
    own: RecordOptions,
    #[command(flatten)]
    machine: MachineConfig,
    #[command(flatten, next_help_heading = None)]
    guest: GuestOptions,
    #[command(flatten)]
    command: CommandOptions,
    #[arg(long, value_enum, default_value_t = Seccomp::On)]
    seccomp: Seccomp,
}

fn adapt_to_record(argument: Arg) -> Arg {
    match argument.get_id().as_str() {
        "output" | "exact" | "count" => argument,
        "command" => (argument.last(false).trailing_var_arg(true).required(true))
            .value_name("PROGRAM")
            .help("The program to record, with its arguments"),
        "vpmu" => (argument.default_value("lbr").hide(true)).default_value_if(
            "exact",
            "true",
            "lbr,mode=exact",
        ),
        // Each CPU counts for itself, so a program that moved between them would not repeat.
        "cpus" => argument.default_value_if("exact", "true", "1").hide(true),
        _ => argument.hide(true),
    }
}

impl Cli {
    /// Parses the process's arguments. Bad ones end it as any other bad input does.
    pub fn parse_or_exit() -> Self {
        Self::try_parse().map(Self::unfold_record).unwrap_or_else(|error| {
            if !error.use_stderr() {
                error.exit();
            }
            let message = error.to_string();
            diagnostics::report(message.trim_start_matches("error: ").trim_end());
            process::exit(ending::FAILURE.into())
        })
    }

    /// Turns `perfvisor record` into the run of a COMMAND that it is.
    fn unfold_record(self) -> Self {
        let Some(Tool::Record(record)) = self.tool else { return self };
        let Record { own, machine, guest, mut command, seccomp } = *record;
        command.record = Some(own);
        Self { machine, guest, command, tool: None, seccomp, verbose: self.verbose }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }
}
