//! The saved form of a vPMU. It is restored by WRMSR and XRSTORS, and so checked as they check.

use anyhow::{Context, Result, ensure};
use cpuid::PmuModel;
use serde::{Deserialize, Serialize};
use snapshot::{Bytes, State};
use vpmu::{LbrImage, Vpmu, msr};

use super::refused_msr;

const GENERAL_COUNTERS: u32 = 8;
const FIXED_COUNTERS: u32 = 4;
/// MSR_OFFCORE_RSP_0 and 1, MSR_PEBS_LD_LAT_THRESHOLD and MSR_PEBS_FRONTEND.
const SAPPHIRE_RAPIDS_MSRS: [u32; 4] = [0x1A6, 0x1A7, 0x3F6, 0x3F7];

#[derive(Serialize, Deserialize)]
pub struct PmuState {
    /// The number and value of each MSR that holds state, apart from those of the LBRs.
    msrs: Vec<(u32, u64)>,
    edge_detectors: u64,
    /// What XSAVES writes for component 15 alone.
    lbr_image: Option<Bytes>,
}

impl State for PmuState {
    const KIND: &'static str = "pmu";
    const VERSION: u32 = 1;
}

pub fn save(pmu: &mut Vpmu) -> PmuState {
    let general =
        (0..GENERAL_COUNTERS).flat_map(|n| [msr::IA32_PERFEVTSEL0 + n, msr::IA32_A_PMC0 + n]);
    let fixed = (0..FIXED_COUNTERS).map(|n| msr::IA32_FIXED_CTR0 + n);
    let controls = [
        msr::IA32_FIXED_CTR_CTRL,
        msr::IA32_PERF_GLOBAL_CTRL,
        msr::IA32_PERF_GLOBAL_STATUS,
        msr::IA32_DEBUGCTL,
        msr::IA32_XSS,
        msr::IA32_DS_AREA,
        msr::MSR_PEBS_DATA_CFG,
        msr::IA32_PEBS_ENABLE,
    ];
    let all = general.chain(fixed).chain(controls).chain(SAPPHIRE_RAPIDS_MSRS);
    PmuState {
        // Those that the model lacks raise #GP.
        msrs: all.filter_map(|msr| Some((msr, pmu.read_msr(msr).ok()?))).collect(),
        edge_detectors: pmu.edge_detectors(),
        lbr_image: (pmu.model().has_lbr())
            .then(|| Bytes::from(LbrImage::new(pmu.lbr_mut()).as_bytes())),
    }
}

pub fn restore(state: PmuState, model: &PmuModel) -> Result<Vpmu> {
    let mut pmu = Vpmu::new(model);
    for (msr, value) in state.msrs {
        let is_status = msr == msr::IA32_PERF_GLOBAL_STATUS;
        let writable = if is_status { msr::IA32_PERF_GLOBAL_STATUS_SET } else { msr };
        pmu.write_msr(writable, value).map_err(|_| refused_msr(msr, value))?;
    }
    pmu.set_edge_detectors(state.edge_detectors).context("an absent counter has an edge")?;
    ensure!(state.lbr_image.is_some() == model.has_lbr(), "the LBRs do not fit the PMU {model}");
    if let Some(bytes) = state.lbr_image {
        LbrImage::from_bytes(&bytes)
            .and_then(|image| image.restore(pmu.lbr_mut()))
            .context("XRSTORS refuses the image of the LBRs")?;
    }
    Ok(pmu)
}

#[cfg(test)]
mod tests {
    use vpmu::{Branch, BranchKind, Events, Ring};

    use super::*;

    /// `Vpmu`'s equality covers every field, so state that no MSR shows cannot be left out.
    #[test]
    fn any_state_that_a_guest_can_reach_comes_back() {
        const EDGES_OF_BRANCHES: u64 = 0x47_00C4;
        let mut rng = fastrand::Rng::with_seed(8);
        for model in ["off", "counters", "lbr,depth=16,xsave=off", "lbr,model=sapphirerapids"] {
            let model = model.parse::<PmuModel>().unwrap().with_pebs(model != "counters");
            let mut pmu = Vpmu::new(&model);
            // Until this is first written, `Vpmu` has not decoded it, which no guest can tell.
            let _ = pmu.write_msr(msr::IA32_FIXED_CTR_CTRL, 0);
            let ranges: Vec<_> = pmu.msr_ranges().collect();
            for _ in 0..3000 {
                let values = [rng.u64(..) >> rng.u32(..64), 1 << rng.u32(..64), EDGES_OF_BRANCHES];
                let range = ranges[rng.usize(..ranges.len())].clone();
                let _ = pmu.write_msr(rng.u32(range), values[rng.usize(..3)]);
                let (from_ring, to_ring, kind) = (Ring::User, Ring::User, BranchKind::Return);
                pmu.record(&Branch { from: rng.u64(..1 << 47), to: 1, kind, from_ring, to_ring });
                // A PMI would show in the statistics, which belong to a process and are not saved.
                let mut next = pmu.clone();
                let mut events = Events { cycles: 1, instructions: 1, ..Events::default() };
                events.branches = rng.u64(..2);
                if !next.retire(Ring::User, &events) && !next.is_pebs_due() {
                    pmu = next;
                }
                assert_eq!(restore(save(&mut pmu), &model).unwrap(), pmu);
            }
        }
    }
}
