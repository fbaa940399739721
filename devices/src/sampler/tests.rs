//! The sampler through its transport, with samples that the tests take by hand.

use zerocopy::{FromBytes, IntoBytes};

use super::*;
use crate::mailbox::testing::{Driver, RAM_SIZE};

/// One cycle is one nanosecond.
const TSC_KHZ: u32 = 1_000_000;
const INTERVAL: u64 = 100_000;
const UNIT: u32 = 1;
const PARAMETER: u64 = 0x1000;
const TABLES: [u64; 2] = [0x2000, 0x3000];
const BLOCKS: [u64; 3] = [0x9000, 0x5000, 0x7000];
const PER_BLOCK: u64 = 126;
const EVERYTHING: Policy = Policy { allows_basic: true, allows_diagnostic: true };
const RUNNING: Controls = Controls {
    enabled: BASIC,
    active: BASIC,
    interval: INTERVAL,
    table_entry: TABLES[0],
    data_entry: BLOCKS[0],
    parameter_address: PARAMETER,
    vector: 1,
    reserved: [0; 6],
};

struct Rig {
    driver: Driver<Sampler>,
    producer: Producer,
    recalled: Arc<Mutex<Vec<usize>>>,
    /// The number of the next sample, which is also its address.
    taken: u64,
}

impl Rig {
    /// A reserved device, and a ring of three blocks in two tables.
    fn new(policy: Policy) -> Self {
        let recalled = Arc::<Mutex<Vec<usize>>>::default();
        let log = recalled.clone();
        let mut driver = Driver::new(2, |bus| {
            Sampler::new(bus, policy, TSC_KHZ, move |vcpu| lock(&log).push(vcpu))
        });
        driver.send(OP_RESERVE, 0, ()).unwrap();
        let producer = driver.function.device().producers().remove(UNIT as usize);
        let rig = Self { driver, producer, recalled, taken: 0 };
        rig.write(TABLES[0], &[BLOCKS[0], BLOCKS[1], TABLES[1] | TABLE_LINK]);
        rig.write(TABLES[1], &[BLOCKS[2], TABLES[0] | TABLE_LINK]);
        rig
    }

    fn write(&self, address: u64, words: &[u64]) {
        self.driver.bus.ram.write_slice(words.as_bytes(), GuestAddress(address)).unwrap();
    }

    fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> T {
        let mut value = T::new_zeroed();
        self.driver.bus.ram.read_slice(value.as_mut_bytes(), GuestAddress(address)).unwrap();
        value
    }

    fn set(&mut self, controls: Controls) -> Result {
        self.driver.send(OP_SET_CONTROLS, UNIT, controls)
    }

    fn query(&mut self) -> Information {
        let mut information = Information::default();
        self.driver.call(OP_QUERY, UNIT, &mut information).unwrap();
        information
    }

    fn alerts(&mut self) -> u32 {
        let mut alerts = 0;
        self.driver.call(OP_TAKE_ALERTS, UNIT, &mut alerts).unwrap();
        alerts
    }

    fn take(&mut self, count: u64) {
        for address in self.taken..self.taken + count {
            let basic = BasicEntry { address, timestamp: address, ..BasicEntry::default() };
            let diagnostic = DiagnosticEntry { gpr: [address; 16], ..DiagnosticEntry::default() };
            self.producer.sample(Duration::from_nanos(INTERVAL + 7), basic, diagnostic);
        }
        self.taken += count;
    }

    /// Empties `block` as a driver does. Returns its samples' numbers, and how many it turned away.
    fn consume(&self, block: u64, stride: u64) -> (Vec<u64>, u64) {
        let slots = (0..TRAILER_OFFSET / stride).map(|slot| block + slot * stride);
        let entries = slots.map(|slot| self.read::<BasicEntry>(slot));
        let numbers = entries.take_while(|it| it.format != 0).map(|it| it.address).collect();
        let lost = self.read::<u64>(block + TRAILER_OFFSET) >> STATE_LOST_SHIFT;
        self.write(block, &[0; BLOCK_SIZE as usize / 8]);
        (numbers, lost)
    }
}

#[test]
fn the_query_gives_the_limits_and_what_the_host_allows() {
    let information = Rig::new(EVERYTHING).query();
    assert_eq!((information.basic_size, information.diagnostic_size), (32, 160));
    assert_eq!((information.minimum_interval, information.maximum_interval), (50_000, 1 << 31));
    assert_eq!(TRAILER_OFFSET + size_of::<Trailer>() as u64, BLOCK_SIZE);

    let both = BASIC | DIAGNOSTIC;
    for (allows_basic, allows_diagnostic, authorised) in
        [(true, true, both), (true, false, BASIC), (false, true, 0), (false, false, 0)]
    {
        let mut rig = Rig::new(Policy { allows_basic, allows_diagnostic });
        assert_eq!(rig.query().authorised, authorised);
        for functions in [BASIC, both] {
            let expected = if functions & !authorised == 0 { Ok(()) } else { Err(Errno::PERM) };
            assert_eq!(rig.set(Controls { enabled: functions, active: 0, ..RUNNING }), expected);
        }
    }
}

#[test]
fn bad_controls_are_refused_and_change_nothing() {
    let mut rig = Rig::new(EVERYTHING);
    rig.set(RUNNING).unwrap();
    for (controls, error) in [
        (Controls { enabled: 0, ..RUNNING }, Errno::INVAL),
        (Controls { enabled: DIAGNOSTIC, active: DIAGNOSTIC, ..RUNNING }, Errno::INVAL),
        (Controls { enabled: BASIC | DIAGNOSTIC, ..RUNNING }, Errno::INVAL),
        (Controls { enabled: BASIC | 4, active: 0, ..RUNNING }, Errno::INVAL),
        (Controls { interval: 49_999, ..RUNNING }, Errno::INVAL),
        (Controls { interval: (1 << 31) + 1, ..RUNNING }, Errno::INVAL),
        (Controls { vector: 2, ..RUNNING }, Errno::INVAL),
        (Controls { reserved: [1; 6], ..RUNNING }, Errno::INVAL),
        (Controls { parameter_address: RAM_SIZE, ..RUNNING }, Errno::FAULT),
        (Controls { parameter_address: PARAMETER + 1, ..RUNNING }, Errno::FAULT),
    ] {
        assert_eq!(rig.set(controls), Err(error), "{controls:?}");
        assert_eq!(rig.query().controls, RUNNING);
    }
    assert_eq!(rig.driver.send(OP_SET_CONTROLS, 2, RUNNING), Err(Errno::RANGE));
    assert_eq!(rig.driver.send(OP_QUERY, 2, Information::default()), Err(Errno::RANGE));
    assert_eq!(rig.driver.send(0, UNIT, ()), Err(Errno::NOTSUP));
}

#[test]
fn the_device_is_reserved_once_and_a_release_or_a_reset_switches_it_off() {
    for ends_by_reset in [false, true] {
        let mut rig = Rig::new(EVERYTHING);
        assert_eq!(rig.driver.send(OP_RESERVE, 0, ()), Err(Errno::BUSY));
        rig.set(RUNNING).unwrap();
        if ends_by_reset {
            rig.driver.reset();
        } else {
            rig.driver.send(OP_RELEASE, 0, ()).unwrap();
        }
        rig.take(1);
        assert_eq!((rig.producer.interval(), rig.read::<u64>(BLOCKS[0])), (None, 0));
        assert_eq!(rig.set(RUNNING), Err(Errno::INVAL));
        assert_eq!(rig.driver.send(OP_RELEASE, 0, ()), Err(Errno::INVAL));
        rig.driver.send(OP_RESERVE, 0, ()).unwrap();
    }
}

#[test]
fn the_interval_runs_while_enabled_and_entries_are_written_while_active() {
    let mut rig = Rig::new(EVERYTHING);
    rig.write(PARAMETER, &[42]);
    rig.set(RUNNING).unwrap();
    rig.take(2);
    rig.set(Controls { active: 0, data_entry: 0, ..RUNNING }).unwrap();
    rig.take(5);
    assert_eq!(rig.producer.interval(), Some(Duration::from_nanos(INTERVAL)));
    assert_eq!(*lock(&rig.recalled), [UNIT as usize]);

    let Information { produced, controls, .. } = rig.query();
    assert_eq!((produced, controls.data_entry), (2, BLOCKS[0] + 64));
    let BasicEntry { format, cycles, address, parameter, .. } = rig.read(BLOCKS[0] + 32);
    assert_eq!((format, cycles, address, parameter), (FORMAT_BASIC, 100_007, 1, 42));

    rig.set(Controls::default()).unwrap();
    assert_eq!((rig.producer.interval(), rig.query().controls), (None, Controls::default()));
}

#[test]
fn a_full_block_is_stamped_and_alerts_only_on_request() {
    let mut rig = Rig::new(EVERYTHING);
    rig.write(BLOCKS[1] + TRAILER_OFFSET, &[STATE_ALERT, 0, 0, 77]);
    rig.set(RUNNING).unwrap();
    rig.take(2 * PER_BLOCK - 1);
    assert_eq!(rig.read::<Trailer>(BLOCKS[0] + TRAILER_OFFSET).state, STATE_FULL);
    assert_eq!((rig.driver.interrupts(), rig.alerts()), (vec![], 0));

    rig.take(1);
    assert_eq!((rig.driver.interrupts(), rig.alerts()), (vec![1], ALERT_BLOCK_READY));
    assert_eq!(rig.alerts(), 0);
    let stamped = Trailer {
        state: STATE_FULL | STATE_ALERT,
        basic_size: 32,
        timestamp: 2 * PER_BLOCK - 1,
        software: [77, 0, 0, 0, 0],
        ..Trailer::default()
    };
    assert_eq!(rig.read::<Trailer>(BLOCKS[1] + TRAILER_OFFSET), stamped);
    let Controls { table_entry, data_entry, .. } = rig.query().controls;
    assert_eq!((table_entry, data_entry), (TABLES[1], BLOCKS[2]));
}

#[test]
fn a_diagnostic_entry_follows_each_basic_one() {
    let mut rig = Rig::new(EVERYTHING);
    let both = BASIC | DIAGNOSTIC;
    rig.set(Controls { enabled: both, active: both, ..RUNNING }).unwrap();
    rig.take(21);
    let last: DiagnosticEntry = rig.read(BLOCKS[0] + 20 * 192 + 32);
    assert_eq!((last.format, last.gpr), (FORMAT_DIAGNOSTIC, [20; 16]));
    let trailer: Trailer = rig.read(BLOCKS[0] + TRAILER_OFFSET);
    assert_eq!((trailer.state, trailer.diagnostic_size), (STATE_FULL, 160));
}

#[test]
fn with_a_slow_reader_delivered_plus_lost_equals_produced() {
    for (functions, stride) in [(BASIC, 32), (BASIC | DIAGNOSTIC, 192)] {
        let (mut rig, mut random) = (Rig::new(EVERYTHING), fastrand::Rng::with_seed(stride));
        rig.set(Controls { enabled: functions, active: functions, ..RUNNING }).unwrap();
        let (mut delivered, mut lost) = (Vec::new(), 0);
        let mut blocks = BLOCKS.into_iter().cycle().peekable();
        let mut consume = |rig: &Rig, block| {
            let (numbers, turned_away) = rig.consume(block, stride);
            delivered.extend(numbers);
            lost += turned_away;
        };
        for _ in 0..60 {
            rig.take(random.u64(..4 * TRAILER_OFFSET / stride));
            let is_full = |block: &u64| rig.read::<u64>(block + TRAILER_OFFSET) & STATE_FULL != 0;
            for _ in 0..random.u8(..4) {
                blocks.next_if(is_full).into_iter().for_each(|block| consume(&rig, block));
            }
        }
        blocks.take(BLOCKS.len()).for_each(|block| consume(&rig, block));

        assert!(lost > 0 && delivered.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!(delivered.len() as u64 + lost, rig.taken);
        assert_eq!(rig.query().produced, rig.taken);
    }
}

#[test]
fn a_fault_switches_the_unit_off_until_the_next_reserve() {
    let (second, last) = (TABLES[0] + 8, TABLES[0] + BLOCK_SIZE - 8);
    let at = |table_entry, data_entry| Controls { table_entry, data_entry, ..RUNNING };
    let (table, entry) = (ALERT_BAD_TABLE_ENTRY, ALERT_BAD_ENTRY_ADDRESS);
    for (what, controls, (address, word), alert) in [
        ("a link to itself", RUNNING, (second, second | TABLE_LINK), table),
        ("a link to a link", RUNNING, (TABLES[1], TABLES[1] | TABLE_LINK), table),
        ("a link outside RAM", RUNNING, (second, RAM_SIZE | TABLE_LINK), table),
        ("a link into a table", RUNNING, (second, (TABLES[1] + 8) | TABLE_LINK), table),
        ("a block outside RAM", RUNNING, (second, BLOCK_SIZE.wrapping_neg()), table),
        ("a misaligned block", RUNNING, (second, BLOCKS[1] + 32), table),
        ("a table with no link", at(last, BLOCKS[0]), (last, BLOCKS[0]), table),
        ("a table outside RAM", at(u64::MAX - 7, BLOCKS[0]), (PARAMETER, 0), table),
        ("a misaligned table", at(TABLES[0] + 4, BLOCKS[0]), (PARAMETER, 0), table),
        ("a slot in another block", at(TABLES[0], BLOCKS[1]), (PARAMETER, 0), entry),
        ("a misaligned slot", at(TABLES[0], BLOCKS[0] + 8), (PARAMETER, 0), entry),
        ("a slot in the trailer", at(TABLES[0], BLOCKS[0] + TRAILER_OFFSET), (PARAMETER, 0), entry),
    ] {
        let mut rig = Rig::new(EVERYTHING);
        rig.write(address, &[word]);
        rig.set(controls).unwrap();
        rig.take(3 * PER_BLOCK);
        assert_eq!((rig.driver.interrupts(), rig.alerts()), (vec![1], alert), "{what}");
        assert_eq!((rig.query().error, rig.producer.interval()), (alert, None), "{what}");

        rig.set(Controls::default()).unwrap();
        assert_eq!(rig.set(RUNNING), Err(Errno::BUSY), "{what}");
        rig.driver.send(OP_RELEASE, 0, ()).and(rig.driver.send(OP_RESERVE, 0, ())).unwrap();
        rig.set(RUNNING).unwrap();
    }
}

#[test]
fn a_restored_unit_goes_on_at_the_next_slot() {
    let (mut old, mut rig) = (Rig::new(EVERYTHING), Rig::new(EVERYTHING));
    old.write(BLOCKS[0] + TRAILER_OFFSET, &[STATE_ALERT]);
    old.set(RUNNING).unwrap();
    old.take(PER_BLOCK + 5);
    let section = old.driver.function.device().save();
    rig.write(BLOCKS[1], &old.read::<[u64; 512]>(BLOCKS[1]));
    rig.driver.reset();
    rig.driver.function.device().restore(&section).unwrap();

    assert_eq!((rig.query(), rig.alerts()), (old.query(), ALERT_BLOCK_READY));
    assert_eq!(rig.producer.interval(), Some(Duration::from_nanos(INTERVAL)));
    rig.taken = old.taken;
    rig.take(5);
    assert_eq!(rig.consume(BLOCKS[1], 32), ((PER_BLOCK..PER_BLOCK + 10).collect(), 0));
    assert_eq!(rig.driver.send(OP_RESERVE, 0, ()), Err(Errno::BUSY));

    let mut strict = Rig::new(Policy { allows_basic: false, ..EVERYTHING });
    assert!(strict.driver.function.device().restore(&section).is_err());
}

#[test]
fn a_tampered_state_is_refused_or_works() {
    let mut original = Rig::new(EVERYTHING);
    original.set(RUNNING).unwrap();
    let (mut accepted, mut refused) = (0, 0);
    for section in original.driver.function.device().save().tampered() {
        let mut rig = Rig::new(EVERYTHING);
        if rig.driver.function.device().restore(&section).is_err() {
            refused += 1;
            continue;
        }
        accepted += 1;
        let before = rig.query().produced;
        rig.take(2);
        assert_eq!(rig.query().produced, before.wrapping_add(2));
    }
    assert!(accepted > 10 && refused > 10, "{accepted} accepted, {refused} refused");
}

fn random_address(random: &mut choices::Rng) -> u64 {
    let page = random.u64(1..8) * BLOCK_SIZE;
    match random.u8(..24) {
        0 => random.u64(..),
        1 => RAM_SIZE - BLOCK_SIZE * random.u64(..2),
        2 => page + random.u64(..BLOCK_SIZE),
        3..8 => page | TABLE_LINK,
        _ => page,
    }
}

/// Tables and commands of any kind, after which a reset must leave the device quiet and free.
/// Returns how many samples were stored, and the alerts that were seen.
pub fn fuzz(input: &[u8]) -> (u64, u32) {
    let (mut rig, random) = (Rig::new(EVERYTHING), &mut choices::Rng::from_bytes(input));
    let (mut produced, mut alerts) = (0, 0);
    while random.has_input() {
        // Any page may be both a table and a block, so samples overwrite the tables too.
        for page in (1..8).map(|number| number * BLOCK_SIZE) {
            rig.write(page, &[(); 4].map(|()| random_address(random)));
            rig.write(page + TRAILER_OFFSET, &[[0, 0, STATE_ALERT, u64::MAX][random.usize(..4)]]);
        }
        let (functions, table_entry) =
            (BASIC | (random.u32(..) & DIAGNOSTIC), random_address(random));
        let first = rig.driver.bus.ram.read_obj(GuestAddress(table_entry)).ok();
        let data_entry =
            first.filter(|_| random.u8(..8) != 0).unwrap_or_else(|| random_address(random));
        let controls = Controls { enabled: functions, active: functions, ..RUNNING };
        rig.set(Controls { table_entry, data_entry, ..controls }).unwrap();
        let count = random.u64(..400);
        rig.take(count);
        let stored = rig.query().produced;
        assert!(stored <= count, "{stored} samples of {count}");
        produced += stored;
        alerts |= rig.alerts();

        for _ in 0..random.u8(..16) {
            let size = [0, 4, size_of::<Controls>(), size_of::<Information>()][random.usize(..4)];
            let mut payload = controls.as_bytes().to_vec();
            payload.resize(size, 0);
            for _ in 0..random.usize(..=size.min(4)) {
                payload[random.usize(..size)] = random.u8(..);
            }
            let _ = rig.driver.call(random.u32(..7), random.u32(..3), &mut payload[..]);
            rig.take(1);
        }
        rig.driver.reset();
        assert_eq!(rig.producer.interval(), None);
        rig.driver.send(OP_RESERVE, 0, ()).unwrap();
    }
    (produced, alerts)
}

#[test]
fn random_tables_and_commands_never_panic_or_hang() {
    let reached = choices::inputs(20, 4096).map(|input| fuzz(&input));
    let (produced, alerts) = reached.fold((0, 0), |all, one| (all.0 + one.0, all.1 | one.1));
    assert!(produced > 10_000, "only {produced} samples got past the checks");
    assert_eq!(alerts, ALERT_BLOCK_READY | ALERT_BAD_TABLE_ENTRY | ALERT_BAD_ENTRY_ADDRESS);
}
