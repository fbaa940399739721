//! The APICs, driven through their registers as a guest drives them.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use sync::lock;

use super::local::{LVT_MASKED, LVT_TIMER_DEADLINE, LVT_TIMER_PERIODIC, lvt};
use super::registers::*;
use super::*;
use crate::{Msi, MsiSink};

/// The crystal ticks once in 2.5 TSC ticks.
const RATIO: CrystalRatio = CrystalRatio {
    tsc_ticks: NonZeroU32::new(5).unwrap(),
    crystal_ticks: NonZeroU32::new(2).unwrap(),
};
const LVT_TIMER: u32 = LVT + lvt::TIMER as u32;
const LVTPC: u32 = LVT + lvt::PERFORMANCE_COUNTERS as u32;
const LVT_ERROR: u32 = LVT + lvt::ERROR as u32;
const DIVIDE_BY_1: u64 = 0b1011;
const DIVIDE_BY_16: u64 = 0b0011;

struct Rig {
    bus: ApicBus,
    notified: Arc<Mutex<Vec<usize>>>,
    now: u64,
}

impl Rig {
    fn xapic() -> Self {
        let notified = Arc::new(Mutex::new(Vec::new()));
        let sink = notified.clone();
        let bus = ApicBus::new(4, RATIO, move |index| lock(&sink).push(index));
        let rig = Self { bus, notified, now: 0 };
        (0..4).for_each(|cpu| rig.write_page(cpu, SVR, 0x1FF));
        rig
    }

    fn x2apic() -> Self {
        let rig = Self::xapic();
        (0..4).for_each(|cpu| rig.bus.apic(cpu).set_base_msr(0xFEE0_0C00).unwrap());
        rig
    }

    fn write_page(&self, cpu: usize, register: u32, value: u32) {
        let offset = u64::from(register) * 16;
        let broadcast = self.bus.apic(cpu).write_page(offset, &value.to_le_bytes(), self.now);
        self.pass_on(broadcast);
    }

    fn write(&self, cpu: usize, register: u32, value: u64) -> Option<Broadcast> {
        let broadcast = self.bus.apic(cpu).write_msr(0x800 + register, value, self.now).unwrap();
        self.pass_on(broadcast);
        broadcast
    }

    fn pass_on(&self, broadcast: Option<Broadcast>) {
        if let Some(Broadcast::Ipi(message)) = broadcast {
            self.bus.deliver(message);
        }
    }

    fn read(&self, cpu: usize, register: u32) -> u64 {
        self.bus.apic(cpu).read_msr(0x800 + register, self.now).unwrap()
    }

    fn acknowledge(&self, cpu: usize) -> Option<u8> {
        self.bus.apic(cpu).acknowledge_interrupt()
    }

    fn run_to(&mut self, now: u64) {
        self.now = now;
        self.bus.apic(0).advance(now);
    }

    fn take_notified(&self) -> Vec<usize> {
        std::mem::take(&mut lock(&self.notified))
    }
}

#[test]
fn interrupts_nest_by_priority_class() {
    let rig = Rig::x2apic();
    rig.write(0, SELF_IPI, 0x31);
    assert_eq!(rig.acknowledge(0), Some(0x31));
    rig.write(0, SELF_IPI, 0x3F);
    assert_eq!(rig.acknowledge(0), None, "the same class is in service");
    rig.write(0, SELF_IPI, 0x40);
    assert_eq!(rig.acknowledge(0), Some(0x40));
    assert_eq!(rig.read(0, PPR), 0x40);

    rig.write(0, EOI, 0);
    rig.write(0, EOI, 0);
    rig.bus.apic(0).set_cr8(3);
    assert_eq!(rig.acknowledge(0), None, "the TPR blocks it");
    rig.write(0, TPR, 0x2F);
    assert_eq!(rig.acknowledge(0), Some(0x3F));
}

#[test]
fn x2apic_ipis_reach_their_destinations() {
    let rig = Rig::x2apic();
    let cases: [(u64, &[usize]); 8] = [
        (2 << 32, &[2]),
        (9 << 32, &[]),
        (0xFFFF_FFFF << 32, &[0, 1, 2, 3]),
        (0b1001 << 32 | 1 << 11, &[0, 3]),
        (0x1_0001 << 32 | 1 << 11, &[]),
        (1 << 18, &[1]),
        (2 << 18, &[0, 1, 2, 3]),
        (3 << 18, &[0, 2, 3]),
    ];
    for (destination, expected) in cases {
        rig.write(1, ICR, destination | 0x50);
        assert_eq!(rig.take_notified(), expected, "ICR {destination:#x}");
    }
}

#[test]
fn xapic_logical_ipis_follow_the_flat_and_cluster_models() {
    let rig = Rig::xapic();
    for (cpu, logical_id) in [0x11, 0x12, 0x21, 0x22].into_iter().enumerate() {
        rig.write_page(cpu, LDR, logical_id << 24);
    }
    let send = |command: u32| {
        rig.write_page(0, ICR_HIGH, 0x21 << 24);
        rig.write_page(0, ICR, 1 << 11 | command);
        rig.take_notified()
    };
    assert_eq!(send(0x50), [0, 2, 3]);

    rig.write_page(0, TPR, 0x20);
    assert_eq!(send(0x150), [2], "lowest priority");

    (0..4).for_each(|cpu| rig.write_page(cpu, DFR, 0));
    assert_eq!(send(0x50), [2]);
}

#[test]
fn init_then_sipi_starts_a_cpu_once() {
    let rig = Rig::x2apic();
    for command in [0xC500, 0x8500, 0x069A, 0x069B] {
        rig.write(0, ICR, 1 << 32 | command);
    }
    let mut apic = rig.bus.apic(1);
    assert_eq!(apic.take_startup(), None, "the INIT comes first");
    assert!(apic.take_init());
    assert_eq!(apic.take_startup(), Some(0x9A));
    assert_eq!(apic.take_startup(), None);
    assert_eq!(apic.base_msr(), 0xFEE0_0C00, "INIT keeps the mode");
    assert_eq!(apic.read_msr(0x800 + SVR, 0), Ok(0xFF));
}

#[test]
fn lvtpc_masks_itself_on_delivery() {
    let rig = Rig::x2apic();
    let raise = || {
        let mut apic = rig.bus.apic(0);
        apic.raise_pmi();
        apic.take_nmi()
    };
    assert!(!raise(), "it is masked after a reset");
    rig.write(0, LVTPC, 0x400);
    assert!(raise());
    assert_eq!(rig.read(0, LVTPC), u64::from(0x400 | LVT_MASKED));
    assert!(!raise());

    rig.write(0, LVTPC, 0xE0);
    assert!(!raise());
    assert_eq!(rig.acknowledge(0), Some(0xE0));
}

#[test]
fn a_one_shot_timer_counts_crystal_ticks() {
    let mut rig = Rig::x2apic();
    rig.write(0, LVT_TIMER, 0xEC);
    rig.write(0, DIVIDE_CONFIGURATION, DIVIDE_BY_16);
    rig.write(0, INITIAL_COUNT, 100);
    assert_eq!(rig.bus.apic(0).timer_deadline(), Some(4000));

    rig.run_to(2000);
    assert_eq!(rig.read(0, CURRENT_COUNT), 50);
    rig.write(0, DIVIDE_CONFIGURATION, DIVIDE_BY_1);
    rig.run_to(2124);
    assert_eq!(rig.acknowledge(0), None);
    rig.run_to(2125);
    assert_eq!(rig.acknowledge(0), Some(0xEC));
    assert_eq!(rig.read(0, CURRENT_COUNT), 0);
    assert_eq!(rig.bus.apic(0).timer_deadline(), None);
}

#[test]
fn a_deadline_is_by_the_cpus_own_tsc_and_only_where_that_mode_is_offered() {
    const DEADLINE_MODE: u64 = LVT_TIMER_DEADLINE as u64 | 0xEC;
    const AHEAD: u64 = 500;
    let mut rig = Rig::x2apic();
    rig.write(0, LVT_TIMER, DEADLINE_MODE);
    assert_eq!(rig.read(0, LVT_TIMER), 0xEC);
    assert!(rig.bus.apic(0).set_tsc_deadline(1, 0, 0).is_err());

    rig.bus.apic(0).add_deadline_mode();
    rig.write(0, INITIAL_COUNT, 100);
    rig.write(0, LVT_TIMER, DEADLINE_MODE);
    assert_eq!(rig.bus.apic(0).timer_deadline(), None);
    rig.bus.apic(0).set_tsc_deadline(3000, AHEAD, 0).unwrap();
    rig.write(0, INITIAL_COUNT, 1);
    rig.write(0, DIVIDE_CONFIGURATION, DIVIDE_BY_16);
    assert_eq!(rig.bus.apic(0).tsc_deadline(AHEAD), Ok(3000));

    let mut restored = LocalApic::new(0, RATIO);
    restored.add_deadline_mode();
    restored.restore(&rig.bus.apic(0).save(), 0).unwrap();
    assert_eq!(restored, *rig.bus.apic(0));

    rig.run_to(2499);
    assert_eq!(rig.acknowledge(0), None);
    rig.run_to(2500);
    assert_eq!(rig.acknowledge(0), Some(0xEC));
    assert_eq!(rig.bus.apic(0).tsc_deadline(AHEAD), Ok(0));
    rig.write(0, EOI, 0);
    rig.bus.apic(0).set_tsc_deadline(1, AHEAD, 2500).unwrap();
    assert_eq!(rig.acknowledge(0), Some(0xEC), "one in the past is due at once");
}

#[test]
fn a_periodic_timer_keeps_its_phase_and_asks_for_no_idle_wake_ups() {
    let mut rig = Rig::x2apic();
    rig.write(0, LVT_TIMER, u64::from(LVT_TIMER_PERIODIC | 0xEC));
    rig.write(0, DIVIDE_CONFIGURATION, DIVIDE_BY_1);
    rig.write(0, INITIAL_COUNT, 40);
    rig.run_to(1030);
    assert_eq!(rig.bus.apic(0).timer_deadline(), None, "its vector is already requested");
    assert_eq!(rig.acknowledge(0), Some(0xEC));
    assert_eq!(rig.bus.apic(0).timer_deadline(), Some(1100));
}

#[test]
fn only_a_level_triggered_eoi_is_broadcast() {
    let rig = Rig::x2apic();
    for (data, expected) in [(0x0041, None), (0xC041, Some(Broadcast::EndOfInterrupt(0x41)))] {
        rig.bus.send(Msi { address: 0xFEE0_2000, data });
        assert_eq!(rig.acknowledge(2), Some(0x41));
        assert_eq!(rig.write(2, EOI, 0), expected);
    }
}

#[test]
fn a_software_disabled_apic_takes_only_nmis() {
    let rig = Rig::x2apic();
    rig.write(0, SVR, 0xFF);
    rig.write(0, LVT_TIMER, 0xEC);
    assert_eq!(rig.read(0, LVT_TIMER), u64::from(LVT_MASKED | 0xEC));
    rig.write(1, ICR, 0x050);
    rig.write(1, ICR, 0x400);
    assert_eq!(rig.acknowledge(0), None);
    assert!(rig.bus.apic(0).take_nmi());
}

#[test]
fn an_illegal_vector_sets_the_esr() {
    let rig = Rig::x2apic();
    rig.write(0, LVT_ERROR, 0xFE);
    rig.write(0, ICR, 1 << 18 | 3);
    assert_eq!(rig.read(0, ESR), 0);
    rig.write(0, ESR, 0);
    assert_eq!(rig.read(0, ESR), 0x60);
    assert_eq!(rig.acknowledge(0), Some(0xFE));
}

#[test]
fn illegal_msr_accesses_are_refused() {
    let mut apic = LocalApic::new(0, RATIO);
    assert_eq!(apic.read_msr(0x800 + ID, 0), Err(InvalidAccess), "not in x2APIC mode");
    assert_eq!(apic.set_base_msr(0xFEE0_0400), Err(InvalidAccess));
    assert_eq!(apic.set_base_msr(0xFEE0_0801), Err(InvalidAccess));
    assert_eq!(apic.page_offset(0xFEE0_0020), Some(0x20));

    apic.set_base_msr(0xFEE0_0D00).unwrap();
    assert_eq!(apic.page_offset(0xFEE0_0020), None);
    assert_eq!(apic.set_base_msr(0xFEE0_0900), Err(InvalidAccess), "no way back but by disabling");
    for register in [EOI, DFR, ICR_HIGH, SELF_IPI, 0x40] {
        assert_eq!(apic.read_msr(0x800 + register, 0), Err(InvalidAccess));
    }
    for (register, value) in [(ID, 0), (VERSION, 0), (LDR, 0), (EOI, 1), (TPR, 256), (SVR, 1 << 32)]
    {
        assert_eq!(apic.write_msr(0x800 + register, value, 0), Err(InvalidAccess));
    }
}

/// Accesses and messages of any kind, which must yield no illegal vector and no stale deadline.
/// Returns how many interrupts were taken.
pub fn fuzz(input: &[u8]) -> usize {
    let mut rng = choices::Rng::from_bytes(input);
    let mut rig = if rng.bool() { Rig::xapic() } else { Rig::x2apic() };
    let mut acknowledged = 0;
    while rng.has_input() {
        rig.now += rng.u64(..1 << 40) >> rng.u32(..40);
        let value = rng.u64(..) >> rng.u32(..64);
        let mut data = value.to_le_bytes();
        let data = &mut data[..[1, 2, 4, 4, 4, 8][rng.usize(..6)]];
        let offset = rng.u64(..0x42) * 16 + if rng.u8(..8) == 0 { rng.u64(..16) } else { 0 };
        let msr = 0x800 + rng.u32(..0x42);

        let mut apic = rig.bus.apic(rng.usize(..4));
        apic.advance(rig.now);
        assert!(apic.timer_deadline().is_none_or(|deadline| deadline > rig.now));
        let mut broadcast = None;
        match rng.u8(..9) {
            0 | 1 => broadcast = apic.write_page(offset, data, rig.now),
            2 | 3 => broadcast = apic.write_msr(msr, value, rig.now).unwrap_or(None),
            4 => apic.read_page(offset, data, rig.now),
            5 => _ = (apic.read_msr(msr, rig.now), apic.set_base_msr(value << 8)),
            6 => apic.raise_pmi(),
            7 => _ = (apic.take_nmi(), apic.take_init(), apic.take_startup()),
            _ => {
                let (pending, vector) = (apic.pending_interrupt(), apic.acknowledge_interrupt());
                assert_eq!(vector, pending);
                assert!(vector.is_none_or(|vector| vector >= 16 && vector >> 4 > apic.cr8()));
                acknowledged += usize::from(vector.is_some());
            }
        }
        drop(apic);
        rig.pass_on(broadcast);
        if rng.bool() {
            rig.bus.send(Msi { address: 0xFEE0_0000 | rng.u64(..1 << 20), data: rng.u32(..) });
        }
    }
    acknowledged
}

#[test]
fn random_accesses_never_yield_an_illegal_vector_or_a_stale_deadline() {
    assert!(choices::inputs(200, 16 << 10).map(|input| fuzz(&input)).sum::<usize>() > 0);
}
