//! Perfmon through its transport, with totals that the tests move by hand.

use std::sync::Mutex;

use sync::lock;

use super::*;
use crate::mailbox::testing::Driver;
use crate::traffic::Flow;

const VCPUS: usize = 3;

struct Rig {
    driver: Driver<Perfmon>,
    vcpus: Arc<[Activity]>,
    recalled: Arc<Mutex<Vec<usize>>>,
}

impl Rig {
    fn new() -> Self {
        Self::with(Policy { allows_attributes: true })
    }

    fn with(policy: Policy) -> Self {
        let vcpus: Arc<[Activity]> = (0..VCPUS).map(|_| Activity::default()).collect();
        let recalled = Arc::<Mutex<Vec<usize>>>::default();
        let log = recalled.clone();
        let driver = Driver::new(1, |bus| {
            Perfmon::new(policy, vcpus.clone(), bus.traffic, move |vcpu| lock(&log).push(vcpu))
        });
        Self { driver, vcpus, recalled }
    }

    fn open(&mut self, source: u32, is_writable: bool) -> Result<u32> {
        self.driver.call(OP_OPEN, 0, &mut Open { source, writable: is_writable.into() })
    }

    fn close(&mut self, handle: u32) -> Result {
        self.driver.send(OP_CLOSE, handle, ())
    }

    fn add(&mut self, handle: u32, counter: u16, number: u64) -> Result {
        self.driver.send(OP_ADD_EVENT, handle, Event { counter, number, ..Event::default() })
    }

    fn set(&mut self, handle: u32, name: &str, value: u64) -> Result {
        let attribute = Attribute { name: Name::new(name).unwrap(), value };
        self.driver.send(OP_SET_ATTRIBUTE, handle, attribute)
    }

    fn configure(&mut self, handle: u32) -> Result {
        self.driver.send(OP_CONFIGURE, handle, ())
    }

    fn register(&mut self, handle: u32, unit: u64, name: &str) -> u64 {
        let mut description = Description::default();
        let mut registers = Registers { unit, ..Registers::default() };
        self.driver.call(OP_DESCRIBE, handle, &mut description).unwrap();
        self.driver.call(OP_SAMPLE, handle, &mut registers).unwrap();
        let index = description.registers.iter().position(|it| it.trimmed() == name.as_bytes());
        registers.values[index.unwrap()]
    }

    fn state(&mut self) -> [source::State; 2] {
        self.driver.function.device().sources.each_ref().map(|source| source.state.clone())
    }
}

#[test]
fn a_source_has_one_owner_and_four_slots() {
    let mut rig = Rig::new();
    let owner = rig.open(SOURCE_CORE, true).unwrap();
    assert_eq!(rig.open(SOURCE_CORE, true), Err(Errno::TXTBSY));
    rig.open(SOURCE_UNCORE, true).unwrap();
    let readers = [(); 3].map(|()| rig.open(SOURCE_CORE, false).unwrap());
    assert_eq!(rig.open(SOURCE_CORE, false), Err(Errno::MFILE));
    assert_eq!(rig.open(SOURCE_CORE, true), Err(Errno::TXTBSY));
    assert_eq!(rig.open(2, false), Err(Errno::NODEV));

    // A reader's close leaves the owner be, and a close with no open is an error.
    rig.close(readers[0]).unwrap();
    assert_eq!(rig.close(readers[0]), Err(Errno::BADF));
    assert_eq!(rig.open(SOURCE_CORE, true), Err(Errno::TXTBSY));

    // A writable open that finds no slot takes no ownership with it.
    rig.close(owner).unwrap();
    let more = [(); 2].map(|()| rig.open(SOURCE_CORE, false).unwrap());
    assert_eq!(rig.open(SOURCE_CORE, true), Err(Errno::MFILE));
    rig.close(more[0]).unwrap();
    rig.open(SOURCE_CORE, true).unwrap();
}

#[test]
fn an_event_is_checked_in_order() {
    let mut rig = Rig::new();
    let [owner, reader] = [true, false].map(|it| rig.open(SOURCE_CORE, it).unwrap());
    const UNKNOWN: u64 = 0x100 | CORE_HALTS;
    rig.add(owner, 3, CORE_HALTS).unwrap();
    assert_eq!(rig.add(reader, 20, UNKNOWN), Err(Errno::BADF));
    assert_eq!(rig.add(owner, 10, UNKNOWN), Err(Errno::RANGE));
    assert_eq!(rig.add(owner, 1, UNKNOWN), Err(Errno::NODEV));
    assert_eq!(rig.add(owner, 3, UNKNOWN), Err(Errno::ALREADY));
    assert_eq!(rig.add(owner, 4, UNKNOWN), Err(Errno::INVAL));
    assert_eq!(rig.add(owner, 4, 0), Err(Errno::INVAL));
    rig.configure(owner).unwrap();
    assert_eq!(rig.add(owner, 20, UNKNOWN), Err(Errno::BUSY));

    let uncore = rig.open(SOURCE_UNCORE, true).unwrap();
    (0..16).for_each(|counter| rig.add(uncore, counter, UNCORE_PORT_ACCESSES).unwrap());
    assert_eq!(rig.add(uncore, 0, UNCORE_PORT_ACCESSES), Err(Errno::NOSPC));
}

#[test]
fn an_attribute_is_checked_in_order() {
    let mut rig = Rig::new();
    let [owner, reader] = [true, false].map(|it| rig.open(SOURCE_CORE, it).unwrap());
    assert_eq!(rig.set(reader, "NONE", 0), Err(Errno::BADF));
    assert_eq!(rig.set(owner, "UPMECM0", 0), Err(Errno::NODATA));
    rig.set(owner, "PMCR2", 0).unwrap();
    assert_eq!(rig.set(owner, "PMCR2", 1), Err(Errno::ALREADY));
    rig.configure(owner).unwrap();
    assert_eq!(rig.set(owner, "NONE", 0), Err(Errno::BUSY));

    let mut rig = Rig::with(Policy { allows_attributes: false });
    let owner = rig.open(SOURCE_CORE, true).unwrap();
    assert_eq!(rig.set(owner, "NONE", 0), Err(Errno::PERM));
    rig.configure(owner).unwrap();
    assert_eq!(rig.set(owner, "PMCR2", 0), Err(Errno::BUSY));
}

#[test]
fn a_failed_configure_leaves_the_config_editable_and_the_registers_at_rest() {
    let mut rig = Rig::new();
    let owner = rig.open(SOURCE_CORE, true).unwrap();
    rig.add(owner, 2, CORE_EXITS).unwrap();
    rig.set(owner, "PMCR2", 1 << 40).unwrap();
    assert_eq!(rig.configure(owner), Err(Errno::INVAL));
    assert_eq!(["PMCR0", "PMESR0", "PMCR2"].map(|name| rig.register(owner, 0, name)), [3, 0, 0]);
    rig.add(owner, 3, CORE_HALTS).unwrap();
}

#[test]
fn each_selector_has_a_byte_of_its_own() {
    let mut rig = Rig::new();
    let [core, uncore] = [SOURCE_CORE, SOURCE_UNCORE].map(|it| rig.open(it, true).unwrap());
    (2..10).for_each(|counter| rig.add(core, counter, counter.into()).unwrap());
    for (counter, event) in [(0, 1), (1, 2), (7, 3), (8, 4), (15, 9)] {
        rig.add(uncore, counter, event).unwrap();
    }
    rig.configure(core).and(rig.configure(uncore)).unwrap();
    let values = ["PMCR0", "PMESR0", "PMESR1"].map(|name| rig.register(core, 2, name));
    assert_eq!(values, [0x3FF, 0x0504_0302, 0x0908_0706]);
    let values = ["UPMCR0", "UPMESR0", "UPMESR1"].map(|name| rig.register(uncore, 0, name));
    assert_eq!(values, [0x8183, 0x0300_0000_0000_0201, 0x0900_0000_0000_0004]);
}

#[test]
fn a_counter_counts_only_while_it_is_configured_and_is_never_cleared() {
    let mut rig = Rig::new();
    let [owner, reader] = [true, false].map(|it| rig.open(SOURCE_CORE, it).unwrap());
    rig.add(owner, 2, CORE_BRANCHES).unwrap();
    rig.vcpus[1].publish(Total::Branches, 100);
    rig.vcpus[1].publish(Total::Instructions, 700);
    assert_eq!(["PMC1", "PMC2"].map(|name| rig.register(reader, 1, name)), [700, 0]);

    rig.configure(owner).unwrap();
    assert_eq!(rig.configure(owner), Err(Errno::BUSY));
    rig.vcpus[1].publish(Total::Branches, 130);
    assert_eq!([0, 1, 2].map(|unit| rig.register(reader, unit, "PMC2")), [0, 30, 0]);

    // The next owner finds the registers at rest.
    rig.close(owner).unwrap();
    let owner = rig.open(SOURCE_CORE, true).unwrap();
    rig.vcpus[1].publish(Total::Branches, 500);
    let values = ["PMCR0", "PMESR0", "PMC1", "PMC2"].map(|name| rig.register(owner, 1, name));
    assert_eq!(values, [3, 0, 700, 30]);
    rig.add(owner, 2, CORE_NMIS).and(rig.configure(owner)).unwrap();
    rig.vcpus[1].count(Total::Nmis);
    assert_eq!(rig.register(reader, 1, "PMC2"), 31);
}

#[test]
fn attributes_filter_events() {
    let mut rig = Rig::new();
    let [core, uncore] = [SOURCE_CORE, SOURCE_UNCORE].map(|it| rig.open(it, true).unwrap());
    rig.add(core, 2, CORE_EXITS).and(rig.add(core, 3, CORE_INTERRUPTS)).unwrap();
    rig.set(core, "PMCR2", PMCR2_NO_PORT | PMCR2_NO_HALT).unwrap();
    rig.set(core, "OPMAT0", 0xF0E0).unwrap();
    rig.add(uncore, 0, UNCORE_MMIO_ACCESSES).unwrap();
    rig.set(uncore, "UPMECM0", UPMECM0_NO_READ).unwrap();
    rig.configure(core).and(rig.configure(uncore)).unwrap();

    let kinds = [Total::PortAccesses, Total::MmioAccesses, Total::MsrAccesses, Total::Halts];
    for (kind, count) in kinds.into_iter().zip([1, 20, 300, 4000]) {
        rig.vcpus[0].publish(kind, count);
    }
    [0x20, 0xE0, 0xEC, 0xEC, 0xFD].into_iter().for_each(|it| rig.vcpus[0].count_interrupt(it));
    rig.driver.bus.traffic.add(Flow::MmioReads, 5);
    rig.driver.bus.traffic.add(Flow::MmioWrites, 7);
    assert_eq!(["PMC2", "PMC3"].map(|name| rig.register(core, 0, name)), [320, 3]);
    assert_eq!(rig.register(uncore, 0, "UPMC0"), 7);
}

#[test]
fn specify_returns_the_config_in_the_order_of_its_making() {
    let mut rig = Rig::new();
    let [owner, reader] = [true, false].map(|it| rig.open(SOURCE_CORE, it).unwrap());
    let labelled = Event { name: [b'x'; 32], number: CORE_HALTS, counter: 9, padding: [0; 6] };
    rig.driver.send(OP_ADD_EVENT, owner, labelled).and(rig.add(owner, 2, CORE_NMIS)).unwrap();
    rig.set(owner, "OPMAT0", 5).unwrap();

    let mut config = Config::default();
    assert_eq!(rig.driver.call(OP_SPECIFY, reader, &mut config), Err(Errno::BADF));
    rig.driver.call(OP_SPECIFY, owner, &mut config).unwrap();
    assert_eq!((config.event_count, config.attribute_count), (2, 1));
    assert_eq!([config.events[0].counter, config.events[1].counter], [9, 2]);
    assert_eq!(config.events[0].name[30..], [b'x', 0]);
    assert_eq!(config.attributes[0].value, 5);
}

#[test]
fn a_unit_must_exist() {
    let mut rig = Rig::new();
    assert_eq!(rig.driver.send(OP_SYNC, 0, VCPUS as u32), Err(Errno::RANGE));
    rig.driver.send(OP_SYNC, 0, 2u32).unwrap();
    assert_eq!(*lock(&rig.recalled), [2]);

    let reader = rig.open(SOURCE_UNCORE, false).unwrap();
    let second = Registers { unit: 1, ..Registers::default() };
    assert_eq!(rig.driver.send(OP_SAMPLE, reader, second), Err(Errno::RANGE));
    assert_eq!(rig.driver.send(99, reader, ()), Err(Errno::NOTSUP));
}

#[test]
fn a_reset_releases_everything() {
    let mut rig = Rig::new();
    let fresh = rig.state();
    let owner = rig.open(SOURCE_CORE, true).unwrap();
    rig.add(owner, 2, CORE_HALTS).and(rig.configure(owner)).unwrap();
    rig.open(SOURCE_UNCORE, false).unwrap();
    rig.driver.reset();
    assert_eq!(rig.state(), fresh);
}

/// A configured core source, an uncore one that is half set up, and a reader.
fn at_work() -> (Rig, [u32; 2]) {
    let mut rig = Rig::new();
    rig.open(SOURCE_CORE, false).unwrap();
    let owners = [SOURCE_CORE, SOURCE_UNCORE].map(|source| rig.open(source, true).unwrap());
    rig.add(owners[0], 2, CORE_EXITS).unwrap();
    rig.set(owners[0], "PMCR2", PMCR2_NO_PORT).unwrap();
    rig.configure(owners[0]).unwrap();
    rig.add(owners[1], 0, UNCORE_DMA_WRITE_BYTES).unwrap();
    rig.vcpus[2].publish(Total::Instructions, 1000);
    rig.vcpus[2].publish(Total::Halts, 30);
    (rig, owners)
}

#[test]
fn restored_counters_go_on_from_their_values_whatever_the_totals() {
    let ((mut old, [core, uncore]), mut rig) = (at_work(), Rig::new());
    rig.vcpus[2].publish(Total::Halts, 500);
    let section = old.driver.function.device().save();
    rig.driver.function.device().restore(&section).unwrap();
    assert_eq!(rig.driver.function.device().save(), section);

    rig.vcpus[2].publish(Total::Instructions, 7);
    rig.vcpus[2].count(Total::Halts);
    rig.vcpus[2].count(Total::PortAccesses);
    assert_eq!(["PMC1", "PMC2"].map(|name| rig.register(core, 2, name)), [1007, 31]);
    assert_eq!(rig.add(core, 3, CORE_HALTS), Err(Errno::BUSY));
    assert_eq!(rig.add(uncore, 0, UNCORE_GPU_DISPATCHES), Err(Errno::ALREADY));

    let mut strict = Rig::with(Policy { allows_attributes: false });
    assert!(strict.driver.function.device().restore(&section).is_err());
}

#[test]
fn a_tampered_state_is_refused_or_works() {
    let (mut accepted, mut refused) = (0, 0);
    for section in at_work().0.driver.function.device().save().tampered() {
        let mut rig = Rig::new();
        if rig.driver.function.device().restore(&section).is_err() {
            refused += 1;
            continue;
        }
        accepted += 1;
        for handle in 1..=2 * MAX_OPENS as u32 {
            let _ = rig.configure(handle);
            let _ = rig.driver.send(OP_SPECIFY, handle, Config::default());
            let _ = rig.driver.send(OP_SAMPLE, handle, Registers::default());
            let _ = rig.close(handle);
        }
        assert!(rig.open(SOURCE_CORE, true).is_ok() && rig.open(SOURCE_UNCORE, true).is_ok());
    }
    assert!(accepted > 10 && refused > 10, "{accepted} accepted, {refused} refused");
}

/// Commands of any kind, where a refusal must change nothing. Returns how many of each were taken.
pub fn fuzz(input: &[u8]) -> [u32; 12] {
    let (mut rig, mut random) = (Rig::new(), choices::Rng::from_bytes(input));
    let mut accepted = [0; 12];
    while random.has_input() {
        let (op, handle, before) = (random.u32(..12), random.u32(..10), rig.state());
        let mut small =
            |limit| if random.u8(..8) == 0 { random.u64(..) } else { random.u64(..limit) };
        let outcome = match (op, small(4)) {
            (_, 0) => {
                let mut noise: Vec<u8> = (0..small(64) % 300).map(|_| small(3) as u8).collect();
                rig.driver.call(op, handle, &mut noise[..]).map(drop)
            }
            (OP_OPEN, _) => rig.open(small(2) as u32, small(2) == 1).map(drop),
            (OP_ADD_EVENT, _) => rig.add(handle, small(18) as u16, small(11)),
            (OP_SET_ATTRIBUTE, _) => {
                rig.set(handle, ["PMCR2", "OPMAT0", "UPMECM0"][small(3) as usize % 3], small(4))
            }
            (OP_SAMPLE, _) => {
                rig.driver.send(op, handle, Registers { unit: small(4), ..Registers::default() })
            }
            (OP_DESCRIBE, _) => rig.driver.send(op, handle, Description::default()),
            (OP_SPECIFY, _) => rig.driver.send(op, handle, Config::default()),
            (OP_SYNC, _) => rig.driver.send(op, handle, small(4) as u32),
            _ => rig.driver.send(op, handle, ()),
        };
        match outcome {
            Ok(()) => accepted[op as usize] += 1,
            Err(error) => assert_eq!(rig.state(), before, "op {op} failed with {error}"),
        }
    }
    accepted
}

#[test]
fn random_commands_never_panic_and_a_refusal_changes_nothing() {
    let accepted = choices::inputs(1, 512 << 10).map(|input| fuzz(&input)).next().unwrap();
    assert!(accepted[1..10].iter().all(|&count| count > 20), "{accepted:?}");
}
