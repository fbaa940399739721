//! The options that describe a VM and its guest. Each value is checked as it is parsed.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use cpuid::Override;

use crate::fleet::FleetOptions;
use crate::gdb::GdbOptions;
use crate::host::resources;
use crate::peripherals::PeripheralOptions;
use crate::profilers::options::{self, DeviceConfig};
use crate::spec::{Accel, CpuidChanges, MachineSpec, MemorySize, PmuConfig, parse_cpus};

const DEFAULT_MEMORY: u64 = 512 << 20;
/// Linux takes longer to boot with each vCPU and each gibibyte, used or not.
const MAX_FOLLOWED_CPUS: u32 = 4;
/// With more, some RAM lies above 4 GiB, and Linux also clears 64 MiB of bounce buffers.
const MAX_FOLLOWED_MEMORY: u64 = 3 << 30;
const MIN_FOLLOWED_MEMORY: u64 = 256 << 20;

/// A machine and all that attaches to it, apart from what it boots.
#[derive(Clone, Debug, Args)]
pub struct MachineConfig {
    /// The guest's PMU: off, counters or lbr[,depth=8|16|24|32][,xsave=on|off][,mode=sampled|exact]
    /// [,model=generic|sapphirerapids][,pebs=on|off][,fault=NAME]
    #[arg(long, value_name = "PMU", default_value = "off")]
    pub vpmu: PmuConfig,

    #[command(flatten)]
    pub cpuid: CpuidOptions,

    /// What executes the guest
    #[arg(long, value_enum, default_value_t = Accel::Auto)]
    pub accel: Accel,

    /// The number of vCPUs [default: 1, or for a COMMAND the host's, up to 4]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = parse_cpus, allow_negative_numbers = true)]
    cpus: Option<u32>,

    /// Run the vCPUs in the engine, on this many host threads [default: one each]
    #[arg(long, value_name = "M")]
    #[arg(value_parser = parse_cpus, allow_negative_numbers = true)]
    pub threads: Option<u32>,

    /// The guest's RAM, such as 512M or 4G [default: 512M, or for a COMMAND 3/4 of the host's, up to 3G]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Option<MemorySize>,

    #[command(flatten)]
    pub peripherals: PeripheralOptions,

    #[arg(long = "device", value_name = "NAME[,POLICY...]", help = options::help())]
    pub devices: Vec<DeviceConfig>,

    /// End the run with status 124 after this long
    #[arg(long, value_name = "SECONDS")]
    #[arg(value_parser = parse_timeout, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// At exit, print to stderr what the executors and the PMU did
    #[arg(long)]
    pub stats: bool,

    /// At exit, write those figures to FILE as JSON
    #[arg(long, value_name = "FILE")]
    pub stats_json: Option<PathBuf>,

    #[command(flatten)]
    pub fleet: FleetOptions,

    #[command(flatten)]
    pub gdb: GdbOptions,
}

impl MachineConfig {
    /// Gives the guest what a program would have had on the host, unless the options say otherwise.
    pub fn sized_to_host(mut self) -> Self {
        self.cpus.get_or_insert_with(|| resources::cpus().min(MAX_FOLLOWED_CPUS));
        self.memory.get_or_insert_with(|| memory_within(resources::memory()));
        self
    }

    pub fn names_cpus(&self) -> bool {
        self.cpus.is_some()
    }

    /// The machine that these options describe.
    pub fn spec(&self) -> MachineSpec {
        MachineSpec {
            vpmu: self.vpmu,
            cpuid: self.cpuid.changes(),
            accel: self.accel,
            cpus: self.cpus.unwrap_or(1),
            threads: self.threads,
            memory: self.memory.unwrap_or(MemorySize::covering(DEFAULT_MEMORY)),
            disks: self.peripherals.disks.clone(),
            nets: self.peripherals.nets.clone(),
            has_entropy: self.peripherals.has_entropy(),
            profilers: self.devices.iter().map(DeviceConfig::spec).collect(),
        }
    }
}

/// A guest's cache fills all of its RAM in time, so some of `available` is left for Perfvisor itself.
fn memory_within(available: u64) -> MemorySize {
    MemorySize::covering((available / 4 * 3).clamp(MIN_FOLLOWED_MEMORY, MAX_FOLLOWED_MEMORY))
}

/// Changes to the guest's CPUID table.
#[derive(Clone, Debug, Default, Args)]
pub struct CpuidOptions {
    /// Set one register of one CPUID leaf, such as 0xd.15:eax=808; may be repeated
    #[arg(long = "cpuid", value_name = "LEAF.SUB:REG=VALUE")]
    pub overrides: Vec<Override>,

    /// Accept a CPUID table that --cpuid has made inconsistent
    #[arg(long)]
    pub allow_inconsistent: bool,
}

impl CpuidOptions {
    pub fn changes(&self) -> CpuidChanges {
        let Self { overrides, allow_inconsistent } = self.clone();
        CpuidChanges { overrides, allow_inconsistent }
    }
}

/// What to boot, and where its console goes.
#[derive(Debug, Args)]
pub struct GuestOptions {
    /// The kernel to boot: a bzImage, an ELF vmlinux or a Multiboot 1 image
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,

    /// The kernel's initial RAM disk
    #[arg(long, value_name = "FILE", requires = "kernel")]
    pub initrd: Option<PathBuf>,

    /// The kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub cmdline: Option<String>,

    /// Go on with the VM that `perfvisor ctl snapshot` saved in FILE
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["kernel", "initrd", "cmdline", "command"])]
    #[arg(conflicts_with_all = ["vpmu", "overrides", "cpus", "memory", "devices", "entropy"])]
    pub restore: Option<PathBuf>,

    /// Write the serial console to FILE instead of the terminal
    #[arg(long, value_name = "FILE")]
    pub console: Option<PathBuf>,
}

impl GuestOptions {
    /// The files that the guest comes from, which no output may replace.
    pub fn inputs(&self) -> impl Iterator<Item = &PathBuf> + Clone {
        [&self.kernel, &self.initrd, &self.restore].into_iter().flatten()
    }
}

pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .filter(|timeout| !timeout.is_zero())
        .ok_or("expected a number of seconds above zero, such as 60 or 0.5")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_host_between_its_bounds() {
        for (available, expected) in [(64 << 20, "256M"), (2 << 30, "1536M"), (1 << 40, "3G")] {
            assert_eq!(Ok(memory_within(available)), expected.parse());
        }
    }

    #[test]
    fn a_timeout_is_positive_and_finite() {
        assert_eq!(parse_timeout("0.25"), Ok(Duration::from_millis(250)));
        for text in ["0", "-1", "inf", "nan", "1e99", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text:?}");
        }
    }
}
