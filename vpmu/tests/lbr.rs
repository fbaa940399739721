//! Architectural LBR through its MSRs and its XSAVE component, against a shifting reference.

use fastrand::Rng;
use perfvisor_vpmu::BranchKind::*;
use perfvisor_vpmu::Ring::{Kernel, User};
use perfvisor_vpmu::msr::*;
use perfvisor_vpmu::*;
use xsave::{Fault, LbrComponent};

const EVERYTHING: u64 = 0x7F_0007;
const USER_ONLY: u64 = 0x7F_0005;
const CALL_STACK: u64 = 0x38_000D;
/// Each kind with its bit in IA32_LBR_CTL and its type in IA32_LBR_x_INFO.
const KINDS: [(BranchKind, u32, u64); 7] = [
    (Conditional, 16, 0),
    (RelativeJump, 17, 2),
    (IndirectJump, 18, 1),
    (RelativeCall, 19, 4),
    (IndirectCall, 20, 3),
    (Return, 21, 5),
    (Other, 22, 8),
];

fn pmu(model: &str, control: u64) -> Vpmu {
    let mut pmu = Vpmu::new(&model.parse().unwrap());
    pmu.write_msr(IA32_LBR_CTL, control).unwrap();
    pmu
}

fn branch(kind: BranchKind, from: u64) -> Branch {
    Branch { from, to: from + 1, kind, from_ring: User, to_ring: User }
}

fn entries(pmu: &Vpmu) -> Vec<[u64; 3]> {
    let read = |n| {
        [IA32_LBR_0_FROM_IP, IA32_LBR_0_TO_IP, IA32_LBR_0_INFO]
            .map(|base| pmu.read_msr(base + n).unwrap())
    };
    (0..pmu.lbr_depth() as u32).map(read).collect()
}

fn sources(pmu: &Vpmu) -> Vec<u64> {
    entries(pmu).iter().map(|entry| entry[0]).take_while(|&from| from != 0).collect()
}

fn state(pmu: &mut Vpmu) -> Vec<u8> {
    let mut bytes = vec![0xAA; pmu.state_len()];
    pmu.save_state(&mut bytes).unwrap();
    bytes
}

#[test]
fn reserved_control_bits_fault() {
    let mut pmu = pmu("lbr", 0);
    let accepted = (0..64).filter(|bit| pmu.write_msr(IA32_LBR_CTL, 1 << bit).is_ok());
    assert_eq!(accepted.fold(0u64, |mask, bit| mask | 1 << bit), 0x7F_000F);
}

#[test]
fn only_listed_depths_are_accepted() {
    for (model, depths) in
        [("lbr", &[8, 16, 32][..]), ("lbr,depth=24", &[8, 16, 24]), ("lbr,depth=8", &[8])]
    {
        let mut pmu = pmu(model, 0);
        assert_eq!(pmu.read_msr(IA32_LBR_DEPTH).as_ref(), Ok(depths.last().unwrap()));
        let values = (0..300).chain([1 << 32 | 8, u64::MAX]);
        let accepted: Vec<u64> =
            values.filter(|&depth| pmu.write_msr(IA32_LBR_DEPTH, depth).is_ok()).collect();
        assert_eq!(accepted, depths);
    }
}

#[test]
fn a_depth_write_clears_the_entries_but_not_the_last_event() {
    let mut pmu = pmu("lbr", EVERYTHING);
    pmu.record(&branch(RelativeCall, 0x10));
    pmu.exception();
    pmu.record(&branch(Other, 0x20));
    pmu.write_msr(IA32_LBR_DEPTH, 32).unwrap();
    assert_eq!(entries(&pmu), [[0; 3]; 32]);
    let last_event =
        [IA32_LER_FROM_IP, IA32_LER_TO_IP, IA32_LER_INFO].map(|msr| pmu.read_msr(msr).unwrap());
    assert_eq!(last_event, [0x10, 0x11, 4 << 56]);
}

#[test]
fn entries_beyond_the_depth_fault() {
    let mut pmu = pmu("lbr", 0);
    pmu.write_msr(IA32_LBR_DEPTH, 8).unwrap();
    for base in [IA32_LBR_0_FROM_IP, IA32_LBR_0_TO_IP, IA32_LBR_0_INFO] {
        assert_eq!(pmu.read_msr(base + 7), Ok(0));
        assert_eq!(pmu.read_msr(base + 8), Err(GeneralProtection));
        assert_eq!(pmu.write_msr(base + 8, 0), Err(GeneralProtection));
    }
}

#[test]
fn addresses_are_made_canonical() {
    let mut pmu = pmu("lbr", 0);
    pmu.write_msr(IA32_LBR_0_FROM_IP, 0x1234_8000_0000_0001).unwrap();
    pmu.write_msr(IA32_LBR_0_TO_IP, 0x1234_7000_0000_0001).unwrap();
    assert_eq!(entries(&pmu)[0], [0xFFFF_8000_0000_0001, 0x7000_0000_0001, 0]);
}

#[test]
fn a_user_filter_drops_syscall_and_hides_the_source_of_sysret() {
    let mut pmu = pmu("lbr", USER_ONLY);
    pmu.record(&Branch { to_ring: Kernel, ..branch(Other, 0x10) });
    pmu.record(&Branch { from_ring: Kernel, ..branch(Other, 0x20) });
    assert_eq!(entries(&pmu)[..2], [[u64::MAX, 0x21, 8 << 56], [0; 3]]);
}

#[test]
fn calls_lost_to_overflow_never_come_back() {
    let mut pmu = pmu("lbr,depth=8", CALL_STACK);
    (1..=10).for_each(|from| pmu.record(&branch(RelativeCall, from)));
    assert!(pmu.lbr().is_full());
    (0..5).for_each(|_| pmu.record(&branch(Return, 99)));
    assert_eq!(sources(&pmu), [5, 4, 3]);
    assert!(!pmu.lbr().is_full());
    (0..200).for_each(|_| pmu.record(&branch(Return, 99)));
    assert_eq!(entries(&pmu), [[0; 3]; 8]);
}

#[test]
fn a_pmi_freezes_the_stack_until_it_is_acknowledged() {
    for (debugctl, expected) in [(1 << 11, &[3, 1][..]), (0, &[3, 2, 1])] {
        let mut pmu = pmu("lbr", EVERYTHING);
        pmu.write_msr(IA32_DEBUGCTL, debugctl).unwrap();
        pmu.write_msr(IA32_PERFEVTSEL0, 0x53_003C).unwrap();
        pmu.write_msr(IA32_PMC0, u64::MAX).unwrap();
        pmu.record(&branch(Return, 1));
        assert!(pmu.retire(User, &Events { cycles: 1, ..Events::default() }));
        assert_eq!(pmu.is_recording(), debugctl == 0);
        pmu.record(&branch(Return, 2));
        assert_eq!(pmu.read_msr(IA32_LBR_CTL), Ok(EVERYTHING));
        pmu.write_msr(IA32_PERF_GLOBAL_STATUS_RESET, 1 << 58).unwrap();
        pmu.record(&branch(Return, 3));
        assert_eq!(sources(&pmu), expected);
    }
}

#[test]
fn a_debug_exception_and_init_clear_only_the_enable_bit() {
    for event in [Vpmu::debug_exception, Vpmu::init] {
        let mut pmu = pmu("lbr", EVERYTHING);
        pmu.record(&branch(Return, 1));
        event(&mut pmu);
        assert_eq!((pmu.read_msr(IA32_LBR_CTL), sources(&pmu)), (Ok(EVERYTHING - 1), vec![1]));
    }
}

#[test]
fn the_state_has_the_architectural_layout() {
    let mut pmu = pmu("lbr,depth=8", EVERYTHING);
    pmu.record(&branch(IndirectJump, 0x10));
    pmu.exception();
    pmu.record(&branch(Return, 0x20));
    let words: Vec<u64> =
        state(&mut pmu).as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect();
    assert_eq!(
        words[..11],
        [EVERYTHING, 8, 0x10, 0x11, 1 << 56, 0x20, 0x21, 5 << 56, 0x10, 0x11, 1 << 56]
    );
    assert_eq!(words[11..], [0; 18]);
    assert_eq!((pmu.statistics().xsaves, pmu.statistics().largest_save), (1, 232));
}

#[test]
fn a_restore_never_writes_the_depth() {
    let mut pmu = pmu("lbr", EVERYTHING);
    pmu.record(&branch(Return, 1));
    pmu.exception();
    let saved = state(&mut pmu);
    pmu.write_msr(IA32_LBR_DEPTH, 16).unwrap();
    pmu.record(&branch(Return, 2));

    pmu.restore_state(None).unwrap();
    assert!(pmu.lbr().is_initial());
    pmu.restore_state(Some(&saved)).unwrap();
    assert_eq!(entries(&pmu), [[0; 3]; 16]);
    assert_eq!(
        (pmu.read_msr(IA32_LBR_CTL), pmu.read_msr(IA32_LER_FROM_IP)),
        (Ok(EVERYTHING), Ok(1))
    );
}

#[test]
fn an_unsupported_state_faults_and_changes_nothing() {
    let mut pmu = pmu("lbr", EVERYTHING);
    pmu.record(&branch(Return, 1));
    let before = pmu.lbr().clone();
    for (byte, value) in [(0, 0x10), (8, 33), (9, 1)] {
        let mut bytes = state(&mut pmu);
        bytes[byte] = value;
        assert_eq!(pmu.restore_state(Some(&bytes)), Err(Fault::UnsupportedLbrState));
        assert_eq!(pmu.lbr(), &before);
    }
}

#[test]
fn an_image_carries_its_depth_and_refuses_another_model() {
    let mut vcpu = pmu("lbr", EVERYTHING);
    vcpu.write_msr(IA32_LBR_DEPTH, 16).unwrap();
    vcpu.record(&branch(Return, 1));
    let image = LbrImage::from_bytes(LbrImage::new(vcpu.lbr_mut()).as_bytes()).unwrap();
    let mut core = LbrStack::new(vcpu.model());
    image.restore(&mut core).unwrap();
    assert_eq!(&core, vcpu.lbr());
    assert!(image.restore(&mut LbrStack::new(&"lbr,depth=8".parse().unwrap())).is_err());
    assert!(LbrImage::from_bytes(&[0; 617]).is_err());
}

/// The manual's description, moving every entry.
fn reference_record(
    stack: &mut Vec<[u64; 3]>,
    control: u64,
    branch: &Branch,
    (_, bit, info): (BranchKind, u32, u64),
) {
    let ring_enabled = |ring| control & if ring == Kernel { 2 } else { 4 } != 0;
    if control & 1 == 0 || !ring_enabled(branch.to_ring) || control >> bit & 1 == 0 {
        return;
    }
    if control & 8 != 0 && branch.kind == Return {
        stack.remove(0);
        stack.push([0; 3]);
    } else {
        stack.pop();
        let from = if ring_enabled(branch.from_ring) { branch.from } else { u64::MAX };
        stack.insert(0, [from, branch.to, info << 56]);
    }
}

/// Four vCPUs take turns on one live stack, and each must match its own reference.
#[test]
fn random_runs_match_the_reference_across_switches() {
    let mut rng = Rng::with_seed(1);
    let mut core = pmu("lbr,depth=24", 0);
    let mut vcpus = vec![(LbrImage::new(core.lbr_mut()), 0, vec![[0; 3]; 24]); 4];
    for _ in 0..2000 {
        let (image, control, reference) = &mut vcpus[rng.usize(..4)];
        image.restore(core.lbr_mut()).unwrap();
        match rng.u8(..10) {
            0 => {
                *reference = vec![[0; 3]; 8 * rng.usize(1..=3)];
                core.write_msr(IA32_LBR_DEPTH, reference.len() as u64).unwrap();
            }
            1..4 => {
                *control = [CALL_STACK, (rng.u64(..) | rng.u64(..)) & 0x7F_000F][rng.usize(..2)];
                core.write_msr(IA32_LBR_CTL, *control).unwrap();
            }
            _ => {}
        }
        for _ in 0..rng.usize(..150) {
            let kind = KINDS[rng.usize(..KINDS.len())];
            let [from_ring, to_ring] = [(); 2].map(|()| Ring::from_cpl(rng.u8(..4)));
            let branch = Branch { from_ring, to_ring, ..branch(kind.0, rng.u64(1..1 << 46)) };
            let before = reference.clone();
            reference_record(reference, *control, &branch, kind);
            assert!(*reference == before || core.records(to_ring, kind.0) && core.is_recording());
            core.record(&branch);
        }
        assert_eq!(entries(&core), *reference);
        image.save(core.lbr_mut());
    }
}
