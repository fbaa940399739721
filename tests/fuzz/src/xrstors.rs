//! XRSTORS and XRSTOR on damaged images, as a guest and a snapshot can supply them.

use choices::Rng;
use vpmu::{LbrImage, Vpmu, msr};
use xsave::{
    AVX, Fault, FpuImage, HEADER, INITIAL_FPU, LBR, MAX_AREA_SIZE, MXCSR_MASK, Mode, Request,
    Restore, RestoreOp, SSE, Save, SaveOp, X87,
};

const MXCSR: usize = 24;
const EVERYTHING: Request =
    Request { mask: u64::MAX, xcr0: X87 | SSE | AVX, xss: LBR, mode: Mode::RexW };

/// All that the instructions move.
#[derive(Clone, Debug, PartialEq)]
struct Core {
    fpu: FpuImage,
    pmu: Vpmu,
}

impl Core {
    fn save(&self, op: SaveOp, request: Request) -> Result<Vec<u8>, Fault> {
        let (mut area, mut pmu) = (vec![0; MAX_AREA_SIZE], self.pmu.clone());
        Save::new(op, request, &self.fpu, &pmu).store(&self.fpu, &mut pmu, &mut area)?;
        Ok(area)
    }

    /// Restores `area`, and checks what must hold whether or not that faults.
    fn restore(&mut self, op: RestoreOp, request: Request, area: &[u8]) -> Result<(), Fault> {
        let restore = Restore::new(op, request, area[HEADER].try_into().unwrap(), &self.pmu)?;
        let before = self.clone();
        let outcome = restore.load(area, &mut self.fpu, &mut self.pmu);
        if outcome.is_err() {
            assert!(self.fpu == before.fpu && self.pmu.lbr() == before.pmu.lbr(), "{outcome:?}");
        }

        // An emulator fetches only the bytes that are announced, so no others may matter.
        let mut fetched = vec![0xA5; restore.extent().min(area.len())];
        for range in restore.ranges().filter(|range| range.end <= area.len()) {
            fetched[range.clone()].copy_from_slice(&area[range]);
        }
        let mut twin = before;
        assert_eq!(restore.load(&fetched, &mut twin.fpu, &mut twin.pmu), outcome);
        assert_eq!(*self, twin);

        // The engine hands this image to the host's own XRSTOR, which must not fault.
        let mxcsr = u32::from_le_bytes(*self.fpu[MXCSR..].first_chunk().unwrap());
        let (in_use, reserved) = self.fpu[HEADER].split_first().unwrap();
        assert!(mxcsr & !MXCSR_MASK == 0 && in_use >> 3 == 0 && reserved == [0; 63]);
        check_lbrs(&self.pmu);
        outcome
    }
}

/// No image may put a value in an LBR register that WRMSR could not have put there.
fn check_lbrs(pmu: &Vpmu) {
    let arrays = [msr::IA32_LBR_0_FROM_IP, msr::IA32_LBR_0_TO_IP, msr::IA32_LBR_0_INFO];
    let entries = arrays.into_iter().flat_map(|first| (first..).take(pmu.lbr_depth()));
    let others =
        [msr::IA32_LBR_CTL, msr::IA32_LER_FROM_IP, msr::IA32_LER_TO_IP, msr::IA32_LER_INFO];
    let mut copy = pmu.clone();
    for register in entries.chain(others) {
        if let Ok(value) = pmu.read_msr(register) {
            assert_eq!(copy.write_msr(register, value), Ok(()), "{register:#x}");
        }
    }
    assert_eq!(copy.lbr(), pmu.lbr());
}

fn request(rng: &mut Rng) -> Request {
    Request {
        mask: if rng.bool() { u64::MAX } else { rng.u64(..) },
        xcr0: [X87 | SSE | AVX, X87 | SSE, X87][rng.usize(..3)],
        xss: [LBR, LBR, 0][rng.usize(..3)],
        mode: [Mode::RexW, Mode::Long, Mode::Legacy][rng.usize(..3)],
    }
}

/// Overwrites a few bytes, mostly in the fields that are checked, and now and then cuts `area` short.
fn damage(rng: &mut Rng, area: &mut Vec<u8>) {
    let fields = [0..32, HEADER.start..HEADER.start + 24, 576..640, 832..896, 0..area.len()];
    for _ in 0..rng.u8(..6) {
        let field = rng.choice(&fields).unwrap().clone();
        let (at, byte) = (rng.usize(field), rng.u8(..) >> rng.u8(..8));
        area.get_mut(at).into_iter().for_each(|place| *place = byte);
    }
    if rng.u8(..8) == 0 {
        area.truncate(rng.usize(HEADER.end..=area.len()));
    }
}

/// The harness. Returns how each of the guest's instructions ended.
pub fn fuzz(input: &[u8]) -> Vec<Result<(), Fault>> {
    let rng = &mut Rng::from_bytes(input);
    let mut core = Core { fpu: INITIAL_FPU, pmu: Vpmu::new(&crate::msr::model(rng)) };
    let mut outcomes = Vec::new();
    while rng.has_input() {
        (0..rng.u8(..4)).for_each(|_| crate::msr::step(rng, &mut core.pmu));
        let mut saved_by = request(rng);
        let mut restored_by = if rng.bool() { saved_by } else { request(rng) };
        if !core.pmu.model().has_lbr_xsave() {
            (saved_by.xss, restored_by.xss) = (0, 0);
        }
        let op = [SaveOp::Xsaves, SaveOp::Xsaves, SaveOp::Xsavec, SaveOp::Xsave][rng.usize(..4)];
        let Ok(mut area) = core.save(op, saved_by) else { continue };
        damage(rng, &mut area);
        let op = [RestoreOp::Xrstors, RestoreOp::Xrstors, RestoreOp::Xrstor][rng.usize(..3)];
        outcomes.push(core.restore(op, restored_by, &area));

        if core.pmu.model().has_lbr() {
            let mut image = LbrImage::new(core.pmu.lbr_mut()).as_bytes().to_vec();
            damage(rng, &mut image);
            let _ = LbrImage::from_bytes(&image).and_then(|it| it.restore(core.pmu.lbr_mut()));
            check_lbrs(&core.pmu);
        }
    }

    // Whatever was loaded survives a move to another core of the same depth.
    if core.pmu.model().has_lbr_xsave() && core.pmu.model().fault().is_none() {
        let area = core.save(SaveOp::Xsaves, EVERYTHING).unwrap();
        let mut other = Core { fpu: INITIAL_FPU, pmu: Vpmu::new(core.pmu.model()) };
        other.pmu.write_msr(msr::IA32_LBR_DEPTH, core.pmu.lbr_depth() as u64).unwrap();
        other.restore(RestoreOp::Xrstors, EVERYTHING, &area).unwrap();
        assert_eq!(other.save(SaveOp::Xsaves, EVERYTHING), Ok(area));
    }
    outcomes
}

#[test]
fn damaged_images_load_or_fault_in_every_way() {
    let outcomes: Vec<_> = choices::inputs(100, 1024).flat_map(|input| fuzz(&input)).collect();
    for fault in [
        Fault::NotCompacted,
        Fault::ComponentNotEnabled,
        Fault::ComponentNotInFormat,
        Fault::ReservedHeaderBytes,
        Fault::ReservedMxcsrBits,
        Fault::UnsupportedLbrState,
        Fault::AreaTooShort,
    ] {
        assert!(outcomes.contains(&Err(fault)), "no image raised {fault:?}");
    }
    assert!(outcomes.iter().flatten().count() > outcomes.len() / 4);
}
