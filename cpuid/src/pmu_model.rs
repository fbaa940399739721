//! The one description of a guest's PMU, and its spelling on the command line.

use std::fmt;
use std::str::FromStr;

use crate::Fault;

const DEFAULT_DEPTH: usize = 32;
const DEPTHS: [usize; 4] = [8, 16, 24, 32];

/// The processor that a guest is told it has, which decides the events that perf knows by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Microarchitecture {
    /// A model that no kernel knows, with the architectural events alone.
    #[default]
    Generic,
    /// Sapphire Rapids, with the MSRs that extend its event selects.
    SapphireRapids,
}

/// What PMU a guest has. The default is none.
///
/// It parses from, and prints as, `off`, `counters` or `lbr[,depth=8|16|24|32][,xsave=on|off]`.
/// The last two also take `,model=generic|sapphirerapids`, and `lbr` takes `,fault=NAME`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PmuModel {
    counters: bool,
    /// Zero without Architectural LBR.
    lbr_depth: usize,
    lbr_xsave: bool,
    pebs: bool,
    microarchitecture: Microarchitecture,
    fault: Option<Fault>,
}

impl PmuModel {
    /// The width of every counter, in bits.
    pub const COUNTER_WIDTH: u32 = 48;

    /// A PMU with counters and no LBRs.
    pub fn counters(microarchitecture: Microarchitecture) -> Self {
        Self { counters: true, microarchitecture, ..Self::default() }
    }

    /// The same PMU with `depth` LBRs. `None` if it has no counters, or no PMU has that depth.
    pub fn with_lbr(self, depth: usize, has_xsave: bool) -> Option<Self> {
        let is_valid = self.counters && DEPTHS.contains(&depth);
        is_valid.then_some(Self { lbr_depth: depth, lbr_xsave: has_xsave, ..self })
    }

    /// The same PMU with or without precise events, if it has counters. A parsed model has none,
    /// since their records need the executor's help: see `Vpmu::write_pebs`.
    #[must_use]
    pub fn with_pebs(self, has_pebs: bool) -> Self {
        Self { pebs: has_pebs && self.counters, ..self }
    }

    /// Whether there is PEBS, with its debug store.
    pub fn has_pebs(&self) -> bool {
        self.pebs
    }

    /// Whether there is a PMU at all.
    pub fn has_counters(&self) -> bool {
        self.counters
    }

    /// The number of general-purpose counters.
    pub fn general_counters(&self) -> usize {
        match self.fault {
            Some(Fault::OneCounter) => 1,
            _ if self.counters => 8,
            _ => 0,
        }
    }

    /// The number of fixed-function counters.
    pub fn fixed_counters(&self) -> usize {
        if self.counters && self.fault != Some(Fault::NoFixedCounters) { 3 } else { 0 }
    }

    /// Whether there is Architectural LBR.
    pub fn has_lbr(&self) -> bool {
        self.lbr_depth != 0
    }

    /// The greatest LBR depth, which is also the depth after reset. Zero without LBRs.
    pub fn lbr_depth(&self) -> usize {
        if self.fault == Some(Fault::Depth64) { 64 } else { self.lbr_depth }
    }

    /// How many bytes of LBR state XSAVES moves while IA32_LBR_DEPTH is `depth`.
    pub fn lbr_state_size(&self, depth: usize) -> usize {
        let size = xsave::lbr_size(depth);
        self.fault.map_or(size, |fault| fault.lbr_state_size(size))
    }

    /// The depths that IA32_LBR_DEPTH accepts: bit n stands for 8 x (n + 1).
    ///
    /// They are the greatest depth and the powers of two below it, as on Intel's processors.
    pub fn lbr_depth_mask(&self) -> u8 {
        let greatest = if self.fault == Some(Fault::DepthMaskZero) { 0 } else { self.lbr_depth() };
        (0..8)
            .filter(|bit| {
                let depth: usize = 8 * (bit + 1);
                depth == greatest || depth < greatest && depth.is_power_of_two()
            })
            .fold(0, |mask, bit| mask | 1 << bit)
    }

    /// Whether XSAVES and XRSTORS can move the LBR state.
    pub fn has_lbr_xsave(&self) -> bool {
        self.lbr_xsave
    }

    /// The processor that the PMU belongs to.
    pub fn microarchitecture(&self) -> Microarchitecture {
        self.microarchitecture
    }

    /// What is deliberately wrong with the PMU.
    pub fn fault(&self) -> Option<Fault> {
        self.fault
    }

    /// The same PMU with its LBRs reachable through MSRs alone.
    pub(crate) fn without_lbr_xsave(self) -> Self {
        Self { lbr_xsave: false, ..self }
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), ParsePmuModelError> {
        let bad_value = |expected| ParsePmuModelError::BadValue {
            key: key.to_owned(),
            value: value.to_owned(),
            expected,
        };
        match key {
            "depth" | "xsave" | "fault" if !self.has_lbr() => {
                return Err(ParsePmuModelError::NeedsLbr(key.to_owned()));
            }
            "model" if !self.counters => return Err(ParsePmuModelError::NeedsLbr(key.to_owned())),
            "model" => {
                self.microarchitecture = match value {
                    "generic" => Microarchitecture::Generic,
                    "sapphirerapids" => Microarchitecture::SapphireRapids,
                    _ => return Err(bad_value("generic or sapphirerapids")),
                };
            }
            "fault" => {
                let fault = Fault::ALL.iter().find(|fault| fault.name() == value);
                self.fault =
                    Some(*fault.ok_or_else(|| bad_value("a name that `perfvisor faults` lists"))?);
            }
            "depth" => {
                let depth = value.parse().ok().filter(|depth| DEPTHS.contains(depth));
                self.lbr_depth = depth.ok_or_else(|| bad_value("8, 16, 24 or 32"))?;
            }
            "xsave" => {
                self.lbr_xsave = match value {
                    "on" => true,
                    "off" => false,
                    _ => return Err(bad_value("on or off")),
                };
            }
            _ => return Err(ParsePmuModelError::UnknownOption(key.to_owned())),
        }
        Ok(())
    }
}

/// Why a string is not a [`PmuModel`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ParsePmuModelError {
    /// The first word is not a kind of PMU.
    #[error("{0:?} is not a kind of PMU; use off, counters or lbr")]
    UnknownKind(String),
    /// An option does not exist.
    #[error("there is no option {0:?}; the options are depth, xsave, model and fault")]
    UnknownOption(String),
    /// An option was given for a kind of PMU that it does not apply to.
    #[error("{0} does not apply to this kind of PMU; write lbr,{0}=...")]
    NeedsLbr(String),
    /// An option was given twice.
    #[error("{0} is given twice; keep one")]
    Repeated(String),
    /// A fault was given with an option that undoes it.
    #[error("fault={0} cannot go with {1}; remove that option")]
    Conflict(Fault, &'static str),
    /// An option has a value that it cannot take.
    #[error("{key} cannot be {value:?}; use {expected}")]
    BadValue {
        /// The option.
        key: String,
        /// What was given.
        value: String,
        /// What may be given.
        expected: &'static str,
    },
}

impl FromStr for PmuModel {
    type Err = ParsePmuModelError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut words = text.split(',');
        let mut model = match words.next().unwrap_or_default() {
            "off" => Self::default(),
            "counters" => Self { counters: true, ..Self::default() },
            "lbr" => Self {
                counters: true,
                lbr_depth: DEFAULT_DEPTH,
                lbr_xsave: true,
                ..Self::default()
            },
            other => return Err(ParsePmuModelError::UnknownKind(other.to_owned())),
        };
        let mut seen = Vec::new();
        for option in words {
            let (key, value) = option.split_once('=').unwrap_or((option, ""));
            if seen.contains(&key) {
                return Err(ParsePmuModelError::Repeated(key.to_owned()));
            }
            model.set(key, value)?;
            seen.push(key);
        }
        match model.fault {
            Some(fault) if fault.concerns_xsave() && !model.lbr_xsave => {
                Err(ParsePmuModelError::Conflict(fault, "xsave=off"))
            }
            Some(fault @ Fault::Depth64) if seen.contains(&"depth") => {
                Err(ParsePmuModelError::Conflict(fault, "depth"))
            }
            _ => Ok(model),
        }
    }
}

impl fmt::Display for PmuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.has_lbr() {
            f.write_str("lbr")?;
            if self.lbr_depth != DEFAULT_DEPTH {
                write!(f, ",depth={}", self.lbr_depth)?;
            }
            if !self.lbr_xsave {
                f.write_str(",xsave=off")?;
            }
        } else {
            f.write_str(if self.counters { "counters" } else { "off" })?;
        }
        if self.microarchitecture == Microarchitecture::SapphireRapids {
            f.write_str(",model=sapphirerapids")?;
        }
        self.fault.map_or(Ok(()), |fault| write!(f, ",fault={fault}"))
    }
}
