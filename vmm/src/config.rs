//! The shape of a machine. Each value is checked as it is parsed, so any config can be built.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::anyhow;
use clap::{Args, ValueEnum};
use cpuid::{CpuModel, CpuidTable, MAX_VCPUS, ModelError, Override, ParsePmuModelError, PmuModel};

use crate::fleet::FleetOptions;
use crate::gdb::GdbOptions;
use crate::handover::Mode;
use crate::peripherals::PeripheralOptions;
use crate::profilers::options::{self, DeviceConfig};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A machine, apart from what it boots.
#[derive(Clone, Debug, Args)]
pub struct MachineConfig {
    /// The guest's PMU: off, counters or lbr[,depth=8|16|24|32][,xsave=on|off][,mode=sampled|exact]
    /// [,model=generic|sapphirerapids][,fault=NAME]
    #[arg(long, value_name = "PMU", default_value = "off")]
    pub vpmu: PmuConfig,

    #[command(flatten)]
    pub cpuid: CpuidOptions,

    /// What executes the guest
    #[arg(long, value_enum, default_value_t = Accel::Auto)]
    pub accel: Accel,

    /// The number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = parse_cpus, allow_negative_numbers = true)]
    pub cpus: u32,

    /// Run the vCPUs in the engine, on this many host threads [default: one each]
    #[arg(long, value_name = "M")]
    #[arg(value_parser = parse_cpus, allow_negative_numbers = true)]
    pub threads: Option<u32>,

    /// The guest's RAM, such as 512M or 4G
    #[arg(long, value_name = "SIZE", default_value = "512M", allow_hyphen_values = true)]
    pub memory: MemorySize,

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
    /// The option, if any, that asks for something which KVM would undo.
    pub fn unstageable_under_kvm(&self) -> Option<String> {
        let fault = self.vpmu.model.fault().filter(|fault| fault.concerns_xsave());
        let size = self.cpuid.overrides.iter().find(|change| change.is_xsave_size());
        fault
            .map(|fault| format!("fault={fault}"))
            .or(size.map(|change| format!("--cpuid {change}")))
    }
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
    /// The table of `model`, with these changes.
    pub fn table(&self, model: &CpuModel) -> anyhow::Result<CpuidTable> {
        let model = model.clone().with_overrides(self.overrides.iter().copied());
        model.allow_inconsistent(self.allow_inconsistent).table().map_err(|error| match error {
            ModelError::Inconsistent(_) => anyhow!("{error} Or pass --allow-inconsistent."),
            error => error.into(),
        })
    }
}

/// The value of `--vpmu`: what the guest sees, and how KVM is used to provide it.
#[derive(Clone, Copy, Debug)]
pub struct PmuConfig {
    pub model: PmuModel,
    pub mode: Mode,
}

impl FromStr for PmuConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_mode = |word: &&str| word.split('=').next() == Some("mode");
        let (modes, rest): (Vec<_>, Vec<_>) = text.split(',').partition(is_mode);
        let model: PmuModel = rest.join(",").parse().map_err(|error| match error {
            ParsePmuModelError::UnknownOption(_) => format!("{error}, as well as mode"),
            error => error.to_string(),
        })?;
        let mode = match modes[..] {
            [] => Mode::default(),
            [_] if !model.has_counters() => {
                return Err("mode needs a PMU; write lbr,mode=...".into());
            }
            ["mode=sampled"] => Mode::Sampled,
            ["mode=exact"] => Mode::Exact,
            [other] => return Err(format!("{other:?} is no mode; use mode=sampled or mode=exact")),
            _ => return Err("mode is given twice; keep one".into()),
        };
        Ok(Self { model, mode })
    }
}

/// The choice of executor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Accel {
    /// The best that this host has for this guest
    Auto,
    /// KVM, with the engine taking over while the PMU has something to see
    Kvm,
    /// Perfvisor's own engine, which needs nothing from the host
    Soft,
    /// For tests: as kvm, with the engine standing in for KVM
    #[value(hide = true)]
    StandIn,
}

/// An amount of guest RAM, in whole mebibytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemorySize(u64);

impl MemorySize {
    /// Kernels load above the first mebibyte.
    const MIN: Self = Self(2 * MIB);
    /// With the gibibyte that devices take, this fills the guest's physical address space.
    const MAX: Self = Self((1 << cpuid::PHYSICAL_ADDRESS_BITS) - GIB);

    /// The smallest size that holds `bytes`.
    pub fn covering(bytes: u64) -> Self {
        Self(bytes.div_ceil(MIB).saturating_mul(MIB))
    }

    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for MemorySize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (digits, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let unit: u64 = match unit.to_ascii_lowercase().as_str() {
            "k" | "kb" | "kib" if !digits.is_empty() => 1 << 10,
            "" | "m" | "mb" | "mib" if !digits.is_empty() => MIB,
            "g" | "gb" | "gib" if !digits.is_empty() => GIB,
            _ => return Err("expected a whole number and a unit, such as 512M or 4G".into()),
        };
        match Self(digits.parse().unwrap_or(u64::MAX).saturating_mul(unit)) {
            size if size < Self::MIN => {
                Err(format!("too little memory for any guest; the least is {}", Self::MIN))
            }
            size if size > Self::MAX => {
                Err(format!("more memory than a guest can address; the most is {}", Self::MAX))
            }
            size if !size.0.is_multiple_of(MIB) => {
                Err(format!("memory comes in whole mebibytes; try {}", Self::covering(size.0)))
            }
            size => Ok(size),
        }
    }
}

impl fmt::Display for MemorySize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(GIB) {
            write!(f, "{}G", self.0 / GIB)
        } else {
            write!(f, "{}M", self.0 / MIB)
        }
    }
}

pub fn parse_cpus(text: &str) -> Result<u32, String> {
    text.parse()
        .ok()
        .filter(|count| (1..=MAX_VCPUS).contains(count))
        .ok_or_else(|| format!("expected a number from 1 to {MAX_VCPUS}"))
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
    fn memory_sizes_parse_and_print() {
        let good = [("512", "512M"), ("2048k", "2M"), ("1024MiB", "1G"), ("1023G", "1023G")];
        for (text, printed) in good {
            assert_eq!(text.parse::<MemorySize>().unwrap().to_string(), printed);
        }
        let bad = [
            ("", "such as"),
            ("G", "such as"),
            ("1.5G", "such as"),
            ("-1G", "such as"),
            ("0", "too little"),
            ("2049K", "try 3M"),
            ("1024G", "the most is 1023G"),
            ("99999999999999999999999G", "the most is"),
        ];
        for (text, hint) in bad {
            let error = text.parse::<MemorySize>().unwrap_err();
            assert!(error.contains(hint), "{text:?} gave {error:?}");
        }
    }

    #[test]
    fn the_mode_is_one_option_among_the_models() {
        let config: PmuConfig = "lbr,mode=exact,depth=8".parse().unwrap();
        assert_eq!((config.mode, config.model.lbr_depth()), (Mode::Exact, 8));
        assert_eq!("counters".parse::<PmuConfig>().unwrap().mode, Mode::Sampled);
        for (text, hint) in [
            ("lbr,mode", "use mode=sampled"),
            ("lbr,mode=fast", "use mode=sampled"),
            ("lbr,mode=exact,mode=exact", "twice"),
            ("off,mode=exact", "needs a PMU"),
            ("mode=exact", "use off, counters or lbr"),
            ("lbr,mood=exact", "as well as mode"),
        ] {
            let error = text.parse::<PmuConfig>().unwrap_err();
            assert!(error.contains(hint), "{text:?} gave {error:?}");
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
