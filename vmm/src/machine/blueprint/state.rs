//! The `machine` and `cpuid` sections, as they are written today.

use anyhow::{Context, Result, anyhow, ensure};
use cpuid::{Location, Microarchitecture, Override, PmuModel, Register};
use serde::{Deserialize, Serialize};
use snapshot::State;

use crate::spec::{DiskSpec, ProfilerSpec};

/// Messages quote the names of devices and of their permissions.
const LONGEST_NAME: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct MachineState {
    pub cpus: u32,
    pub memory_mib: u64,
    pub vpmu: PmuState,
    pub is_exact: bool,
    pub devices: Vec<ProfilerState>,
    pub disks: Vec<DiskState>,
    /// Each network device's tap on the host that saved it. They are only ever shown.
    pub taps: Vec<String>,
    pub has_entropy: bool,
    pub guest: GuestState,
    pub panics_by_warm_reset: bool,
    pub arch_capabilities: u64,
    /// Only a guest that is shown a real processor has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub microcode: Option<u64>,
    pub tsc_khz: u32,
}

impl State for MachineState {
    const KIND: &'static str = "machine";
    const VERSION: u32 = 2;
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestState {
    Builtin,
    Multiboot,
    Linux,
}

#[derive(Serialize, Deserialize)]
pub struct PmuState {
    has_counters: bool,
    has_pebs: bool,
    lbr: Option<LbrState>,
    model: ModelState,
}

#[derive(Serialize, Deserialize)]
struct LbrState {
    depth: usize,
    has_xsave: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ModelState {
    Generic,
    SapphireRapids,
}

impl PmuState {
    pub fn of(pmu: &PmuModel) -> Result<Self> {
        // Some faults make MSRs drop what is written to them, which is how a PMU is restored.
        if let Some(fault) = pmu.fault() {
            return Err(anyhow!("its PMU has the deliberate fault {fault}"));
        }
        let lbr = LbrState { depth: pmu.lbr_depth(), has_xsave: pmu.has_lbr_xsave() };
        let state = Self {
            has_counters: pmu.has_counters(),
            has_pebs: pmu.has_pebs(),
            lbr: pmu.has_lbr().then_some(lbr),
            model: match pmu.microarchitecture() {
                Microarchitecture::SapphireRapids => ModelState::SapphireRapids,
                _ => ModelState::Generic,
            },
        };
        ensure!(state.model()? == *pmu, "a snapshot cannot describe the PMU {pmu}");
        Ok(state)
    }

    pub fn model(&self) -> Result<PmuModel> {
        let pmu = match (self.has_counters, &self.model) {
            (false, _) => PmuModel::default(),
            (true, ModelState::Generic) => PmuModel::counters(Microarchitecture::Generic),
            (true, ModelState::SapphireRapids) => {
                PmuModel::counters(Microarchitecture::SapphireRapids)
            }
        };
        let pmu = pmu.with_pebs(self.has_pebs);
        let Some(LbrState { depth, has_xsave }) = self.lbr else { return Ok(pmu) };
        pmu.with_lbr(depth, has_xsave).with_context(|| format!("its PMU cannot have {depth} LBRs"))
    }
}

#[derive(Serialize, Deserialize)]
pub struct ProfilerState {
    pub name: String,
    pub denied: Vec<String>,
}

impl From<&ProfilerSpec> for ProfilerState {
    fn from(spec: &ProfilerSpec) -> Self {
        Self { name: spec.name.clone(), denied: spec.denied.clone() }
    }
}

impl ProfilerState {
    pub fn spec(self) -> Result<ProfilerSpec> {
        let Self { name, denied } = self;
        let is_short = denied.iter().chain([&name]).all(|name| name.len() <= LONGEST_NAME);
        ensure!(is_short, "the saved value of --device is too long");
        Ok(ProfilerSpec { name, denied })
    }
}

#[derive(Serialize, Deserialize)]
pub struct DiskState {
    /// Its path on the host that saved it. It is only ever shown.
    pub name: String,
    pub is_read_only: bool,
}

impl From<&DiskSpec> for DiskState {
    fn from(spec: &DiskSpec) -> Self {
        Self { name: spec.path.display().to_string(), is_read_only: spec.is_read_only }
    }
}

/// The table itself, and not its model, which a later release may turn into another table.
#[derive(Serialize, Deserialize)]
pub struct CpuidState {
    /// The leaf, the subleaf, EAX, EBX, ECX and EDX.
    pub leaves: Vec<[u32; 6]>,
    pub overrides: Vec<OverrideState>,
}

impl State for CpuidState {
    const KIND: &'static str = "cpuid";
    const VERSION: u32 = 2;
}

#[derive(Serialize, Deserialize)]
pub struct OverrideState {
    leaf: u32,
    subleaf: u32,
    /// From 0 for EAX to 3 for EDX.
    register: usize,
    value: u32,
}

impl From<&Override> for OverrideState {
    fn from(change: &Override) -> Self {
        let Location { leaf, subleaf, register } = change.location();
        Self { leaf, subleaf, register: register as usize, value: change.value() }
    }
}

impl TryFrom<OverrideState> for Override {
    type Error = anyhow::Error;

    fn try_from(state: OverrideState) -> Result<Self> {
        let OverrideState { leaf, subleaf, register, value } = state;
        let register = *Register::ALL.get(register).context("it changes no register of CPUID")?;
        Ok(Self::new(Location { leaf, subleaf, register }, value)?)
    }
}
