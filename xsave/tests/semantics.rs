//! The XSAVE family against the manual, and seeded properties of the bytes that it touches.

use fastrand::Rng;
use perfvisor_xsave::*;

const ALL: u64 = X87 | SSE | AVX;
const MXCSR: usize = 24;
const XMM0: usize = 160;
const XMM8: usize = 288;

/// A component 15 that is just bytes.
#[derive(Clone, Debug, PartialEq)]
struct Bytes(Vec<u8>);

impl LbrComponent for Bytes {
    fn state_len(&self) -> usize {
        self.0.len()
    }

    fn save_state(&mut self, bytes: &mut [u8]) -> Result<(), Fault> {
        bytes.copy_from_slice(&self.0);
        Ok(())
    }

    fn restore_state(&mut self, bytes: Option<&[u8]>) -> Result<(), Fault> {
        self.0 = bytes.map_or(vec![0; self.0.len()], <[u8]>::to_vec);
        Ok(())
    }
}

fn request(mask: u64) -> Request {
    Request { mask, xcr0: ALL, xss: LBR, mode: Mode::RexW }
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}

fn set_word(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    (0..len).map(|_| rng.u8(..)).collect()
}

/// Random registers. Components outside `in_use` hold stale bytes.
fn random_fpu(rng: &mut Rng, in_use: u64) -> FpuImage {
    let mut fpu = INITIAL_FPU;
    for range in [0..26, 32..416, AVX_AREA] {
        rng.fill(&mut fpu[range]);
    }
    set_word(&mut fpu, HEADER.start, in_use);
    fpu
}

fn random_request(rng: &mut Rng) -> Request {
    Request {
        mask: rng.u64(..),
        xcr0: [X87, X87 | SSE, ALL][rng.usize(..3)],
        xss: [0, LBR][rng.usize(..2)],
        mode: [Mode::Legacy, Mode::Long, Mode::RexW][rng.usize(..3)],
    }
}

fn saved(op: SaveOp, request: Request, fpu: &FpuImage, lbr: &mut Bytes) -> Vec<u8> {
    let mut area = vec![0; MAX_AREA_SIZE];
    Save::new(op, request, fpu, lbr).store(fpu, lbr, &mut area).unwrap();
    area
}

/// The registers as software sees them.
fn visible(fpu: &FpuImage) -> Vec<u8> {
    let area = saved(SaveOp::Xsave, request(ALL), fpu, &mut Bytes(vec![]));
    [&area[..HEADER.start], &area[AVX_AREA]].concat()
}

fn restore(
    op: RestoreOp,
    request: Request,
    area: &[u8],
    fpu: &mut FpuImage,
    lbr: &mut Bytes,
) -> Result<(), Fault> {
    Restore::new(op, request, area[HEADER].try_into().unwrap(), lbr)?.load(area, fpu, lbr)
}

#[test]
fn sizes_are_the_architectural_ones() {
    assert_eq!([8, 16, 24, 32].map(lbr_size), [232, 424, 616, 808]);
    assert_eq!((standard_size(X87 | SSE), standard_size(ALL)), (576, 832));
    assert_eq!((compacted_size(LBR, 808), compacted_size(ALL | LBR, 808)), (1384, 1640));
}

#[test]
fn xcr0_needs_x87_and_avx_needs_sse() {
    let valid: Vec<u64> = (0..16).filter(|&value| is_valid_xcr0(value, ALL)).collect();
    assert_eq!(valid, [1, 3, 7]);
    assert!(!is_valid_xcr0(ALL, X87 | SSE));
}

#[test]
fn lbr_state_follows_the_header_or_the_room_for_avx() {
    let mut lbr = Bytes(vec![7; 808]);
    for (mask, start) in [(LBR, 576), (LBR | AVX, 832)] {
        let save = Save::new(SaveOp::Xsaves, request(mask), &INITIAL_FPU, &lbr);
        assert_eq!(save.ranges().collect::<Vec<_>>(), [512..528, start..start + 808]);
        let area = saved(SaveOp::Xsaves, request(mask), &INITIAL_FPU, &mut lbr);
        assert_eq!((word(&area, 512), word(&area, 520)), (LBR, COMPACTED | mask));
    }
}

#[test]
fn only_xsaves_with_the_xss_bit_stores_lbr_state() {
    let lbr = Bytes(vec![7; 808]);
    let disabled = Request { xss: 0, ..request(LBR) };
    for (op, request) in
        [(SaveOp::Xsave, request(LBR)), (SaveOp::Xsavec, request(LBR)), (SaveOp::Xsaves, disabled)]
    {
        let save = Save::new(op, request, &INITIAL_FPU, &lbr);
        assert_eq!(save.requested(), 0);
        assert!(save.extent() <= HEADER.end);
    }
}

#[test]
fn xsave_keeps_the_header_bits_that_were_not_requested() {
    let mut area = vec![0xFF; 832];
    let save = Save::new(SaveOp::Xsave, request(SSE), &INITIAL_FPU, &NoLbr);
    save.store(&INITIAL_FPU, &mut NoLbr, &mut area).unwrap();
    assert_eq!((word(&area, 512), word(&area, 520)), (!SSE, u64::MAX));
    assert_eq!(word(&area, MXCSR), 0xFFFF_0000_1F80);
    assert_eq!(word(&area, XMM0), 0);
}

#[test]
fn a_changed_mxcsr_puts_sse_in_use_for_the_compacted_format() {
    let mut fpu = random_fpu(&mut Rng::with_seed(1), 0);
    fpu[MXCSR..MXCSR + 2].copy_from_slice(&[0x81, 0x1F]);
    let area = saved(SaveOp::Xsavec, request(ALL), &fpu, &mut Bytes(vec![]));
    assert_eq!((word(&area, 512), area[MXCSR], word(&area, XMM0)), (SSE, 0x81, 0));
}

#[test]
fn mxcsr_is_loaded_from_a_standard_area_and_initialised_from_a_compacted_one() {
    let mut area = vec![0; 832];
    area[MXCSR] = 0x3F;
    for (xcomp_bv, mask, expected) in
        [(0, AVX, 0x3F), (COMPACTED | ALL, SSE, 0x1F80), (COMPACTED | ALL, AVX, 0x1F81)]
    {
        set_word(&mut area, 520, xcomp_bv);
        let mut fpu = INITIAL_FPU;
        fpu[MXCSR] = 0x81;
        restore(RestoreOp::Xrstor, request(mask), &area, &mut fpu, &mut Bytes(vec![])).unwrap();
        assert_eq!(word(&fpu, MXCSR) as u32, expected);
    }
}

#[test]
fn x87_pointers_are_32_bits_without_rex_w() {
    let fpu = random_fpu(&mut Rng::with_seed(2), X87);
    let area = saved(
        SaveOp::Xsave,
        Request { mode: Mode::Long, ..request(X87) },
        &fpu,
        &mut Bytes(vec![]),
    );
    assert_eq!([word(&area, 8), word(&area, 16)], [8, 16].map(|at| word(&fpu, at) & 0xFFFF_FFFF));
}

#[test]
fn legacy_mode_leaves_the_upper_eight_registers_alone() {
    let legacy = Request { mode: Mode::Legacy, ..request(ALL) };
    let mut area = vec![0; 832];
    for (in_use, xstate_bv) in [(ALL, 0), (ALL, SSE), (0, SSE)] {
        set_word(&mut area, 512, xstate_bv);
        let mut fpu = random_fpu(&mut Rng::with_seed(3), in_use);
        let before = visible(&fpu);
        restore(RestoreOp::Xrstor, legacy, &area, &mut fpu, &mut Bytes(vec![])).unwrap();
        assert_eq!(visible(&fpu)[XMM8..416], before[XMM8..416]);
        assert_eq!(visible(&fpu)[XMM0..XMM8], [0; 128]);
    }
}

#[test]
fn bad_areas_fault_and_change_nothing() {
    use RestoreOp::{Xrstor, Xrstors};
    let cases: [(_, &[(usize, u64)], _); 9] = [
        (Xrstors, &[], Fault::NotCompacted),
        (Xrstors, &[(520, COMPACTED | 8)], Fault::ComponentNotEnabled),
        (Xrstor, &[(520, COMPACTED | LBR)], Fault::ComponentNotEnabled),
        (Xrstor, &[(512, LBR)], Fault::ComponentNotEnabled),
        (Xrstors, &[(512, SSE), (520, COMPACTED | X87)], Fault::ComponentNotInFormat),
        (Xrstors, &[(520, COMPACTED), (568, 1)], Fault::ReservedHeaderBytes),
        (Xrstor, &[(520, 1)], Fault::ReservedHeaderBytes),
        (Xrstor, &[(528, 1)], Fault::ReservedHeaderBytes),
        (
            Xrstors,
            &[(512, SSE), (520, COMPACTED | SSE), (MXCSR, 1 << 16)],
            Fault::ReservedMxcsrBits,
        ),
    ];
    for (op, words, fault) in cases {
        let mut area = vec![0; MAX_AREA_SIZE];
        words.iter().for_each(|&(at, value)| set_word(&mut area, at, value));
        let before = (random_fpu(&mut Rng::with_seed(4), ALL), Bytes(vec![7; 232]));
        let (mut fpu, mut lbr) = before.clone();
        assert_eq!(
            restore(op, request(u64::MAX), &area, &mut fpu, &mut lbr),
            Err(fault),
            "{words:x?}"
        );
        assert_eq!((fpu, lbr), before);
    }
}

#[test]
fn a_short_slice_is_an_error() {
    let save = Save::new(SaveOp::Xsave, request(ALL), &INITIAL_FPU, &NoLbr);
    assert_eq!(save.store(&INITIAL_FPU, &mut NoLbr, &mut [0; 831]), Err(Fault::AreaTooShort));
}

#[test]
fn a_save_writes_all_of_its_ranges_and_nothing_else() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..500 {
        let op = [SaveOp::Xsave, SaveOp::Xsavec, SaveOp::Xsaves][rng.usize(..3)];
        let in_use = rng.u64(..8);
        let (fpu, mut lbr) = (random_fpu(&mut rng, in_use), Bytes(noise(&mut rng, 424)));
        let save = Save::new(op, random_request(&mut rng), &fpu, &lbr);
        let [zeros, ones] = [0x00, 0xFF].map(|fill| {
            let mut area = vec![fill; 1300];
            area[512..520].fill(0);
            save.store(&fpu, &mut lbr, &mut area).unwrap();
            area
        });
        for at in 0..zeros.len() {
            let claims = save.ranges().filter(|range| range.contains(&at)).count();
            assert_eq!(claims, usize::from(zeros[at] == ones[at]), "byte {at} of {save:?}");
            assert!(claims == 1 || (zeros[at], ones[at]) == (0x00, 0xFF));
        }
    }
}

#[test]
fn a_restore_needs_only_its_ranges_and_undoes_a_save() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..500 {
        let (save, op) = [
            (SaveOp::Xsave, RestoreOp::Xrstor),
            (SaveOp::Xsavec, RestoreOp::Xrstor),
            (SaveOp::Xsaves, RestoreOp::Xrstors),
        ][rng.usize(..3)];
        let in_use = rng.u64(..8);
        let (fpu, mut lbr) = (random_fpu(&mut rng, in_use), Bytes(noise(&mut rng, 424)));
        let area = saved(save, request(u64::MAX), &fpu, &mut lbr);

        let plan =
            Restore::new(op, request(u64::MAX), area[HEADER].try_into().unwrap(), &lbr).unwrap();
        let mut sparse = noise(&mut rng, plan.extent());
        plan.ranges().for_each(|range| sparse[range.clone()].copy_from_slice(&area[range]));
        let (mut other_fpu, mut other_lbr) = (random_fpu(&mut rng, ALL), Bytes(vec![1; 424]));
        plan.load(&sparse, &mut other_fpu, &mut other_lbr).unwrap();

        assert_eq!(visible(&other_fpu), visible(&fpu));
        assert_eq!(other_lbr == lbr, op == RestoreOp::Xrstors);
    }
}

#[test]
fn no_area_leaves_an_image_that_the_host_would_refuse() {
    let mut rng = Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..5000 {
        let mut area = noise(&mut rng, 1700);
        area[HEADER].fill(0);
        set_word(&mut area, 512, rng.u64(..) & rng.u64(..) & (ALL | LBR));
        set_word(&mut area, 520, [0, COMPACTED | rng.u64(..) & (ALL | LBR)][rng.usize(..2)]);
        area[MXCSR + 2..MXCSR + 4].fill(rng.u8(..4) / 3);
        let op = [RestoreOp::Xrstor, RestoreOp::Xrstors][rng.usize(..2)];
        let mut fpu = random_fpu(&mut rng, ALL);
        let result =
            restore(op, random_request(&mut rng), &area, &mut fpu, &mut Bytes(vec![0; 808]));
        accepted += usize::from(result.is_ok());
        assert_eq!(word(&fpu, 512) & !ALL, 0);
        assert_eq!(fpu[520..HEADER.end], [0; 56]);
        assert_eq!(word(&fpu, MXCSR) as u32 & !MXCSR_MASK, 0);
    }
    assert!(accepted > 500, "only {accepted} areas were valid");
}
