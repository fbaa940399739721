//! The plain specification that a machine is built from.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::anyhow;
use clap::ValueEnum;
use cpuid::{
    CpuModel, CpuidTable, Feature, Features, MAX_VCPUS, ModelError, Override, ParsePmuModelError,
    PmuModel,
};
use devices::virtio::net::Mac;

use handover::Mode;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A machine, apart from what it boots.
///
/// The machine only records the devices, for its snapshots. Whoever builds it plugs them in.
#[derive(Clone, Debug)]
pub struct MachineSpec {
    pub vpmu: PmuConfig,
    pub cpuid: CpuidChanges,
    pub accel: Accel,
    pub cpus: u32,
    /// The host threads that the vCPUs share in the engine. `None` gives each its own.
    pub threads: Option<u32>,
    pub memory: MemorySize,
    pub disks: Vec<DiskSpec>,
    pub nets: Vec<NetSpec>,
    pub has_entropy: bool,
    pub profilers: Vec<ProfilerSpec>,
}

impl MachineSpec {
    /// Whether a core cycle is a tick of run time, and not an instruction.
    pub fn cycles_are_time(&self) -> bool {
        self.vpmu.mode == Mode::Sampled && self.accel != Accel::Soft
    }

    /// Those of the `available` features that the guest gets. Staged XSAVE sizes mean the same on
    /// every host, so a guest that has any gets no AVX-512.
    pub fn offer(&self, available: Features) -> Features {
        match self.unstageable_under_kvm() {
            Some(_) => available.without(Feature::Avx512f),
            None => available,
        }
    }

    /// The option, if any, that asks for something which KVM would undo.
    pub fn unstageable_under_kvm(&self) -> Option<String> {
        let fault = self.vpmu.model.fault().filter(|fault| fault.concerns_xsave());
        let size = self.cpuid.overrides.iter().find(|change| change.is_xsave_size());
        fault
            .map(|fault| format!("fault={fault}"))
            .or(size.map(|change| format!("--cpuid {change}")))
    }
}

/// A virtio disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DiskSpec {
    pub path: PathBuf,
    pub is_read_only: bool,
}

/// A virtio network device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetSpec {
    pub tap: String,
    pub mac: Option<Mac>,
}

/// A profiler device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProfilerSpec {
    pub name: String,
    /// The permissions that the host withholds from the guest.
    pub denied: Vec<String>,
}

/// Changes to the guest's CPUID table.
#[derive(Clone, Debug)]
pub struct CpuidChanges {
    pub overrides: Vec<Override>,
    pub allow_inconsistent: bool,
}

impl CpuidChanges {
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
        let has_key = |key| move |word: &&str| word.split('=').next() == Some(key);
        let (modes, rest): (Vec<_>, Vec<_>) = text.split(',').partition(has_key("mode"));
        let (pebs, rest): (Vec<_>, Vec<_>) = rest.into_iter().partition(has_key("pebs"));
        let model: PmuModel = rest.join(",").parse().map_err(|error| match error {
            ParsePmuModelError::UnknownOption(_) => format!("{error}, as well as mode and pebs"),
            error => error.to_string(),
        })?;
        let model = model.with_pebs(match pebs[..] {
            [] | ["pebs=on"] => true,
            ["pebs=off"] => false,
            _ => return Err("give pebs once, as pebs=on or pebs=off".into()),
        });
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
    /// User code in confined host processes, and the rest in the engine
    Process,
    /// Perfvisor's own engine, which needs nothing from the host
    Soft,
    /// For tests: as kvm, with the engine standing in for KVM
    #[cfg(feature = "testing")]
    #[value(hide = true)]
    StandIn,
}

impl Accel {
    /// Whether that is certain, so that whatever the engine can stage there holds.
    pub fn runs_ring_0_in_engine(self) -> bool {
        matches!(self, Self::Soft | Self::Process)
    }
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
}
