//! The transport, around a device that adds one to its argument.

use super::testing::{Driver, RAM_SIZE};
use super::*;

const SUCCEED: u32 = 0;
const FAIL: u32 = 1;

struct Adder {
    bus: Bus,
    calls: u32,
}

impl MailboxDevice for Adder {
    const DEVICE_ID: u16 = 1;

    fn execute(&mut self, request: &mut Request<'_>) -> Result {
        self.calls += 1;
        self.bus.msix.signal(1);
        request.handle = self.calls;
        let op = request.op;
        request.update(|value: &mut u64| {
            *value += 1;
            if op == SUCCEED { Ok(()) } else { Err(Errno::BUSY) }
        })
    }

    fn reset(&mut self) {
        self.calls = 0;
    }

    fn set_paused(&mut self, _is_paused: bool) {}

    fn save(&self) -> Section {
        unreachable!("each device tests its own state")
    }

    fn restore(&mut self, _: &Section) -> std::result::Result<(), StateError> {
        unreachable!("each device tests its own state")
    }
}

fn driver() -> Driver<Adder> {
    Driver::new(2, |bus| Adder { bus, calls: 0 })
}

#[test]
fn the_payload_comes_back_whatever_the_outcome() {
    let (mut driver, mut value) = (driver(), 5u64);
    assert_eq!(driver.call(SUCCEED, 0, &mut value), Ok(1));
    assert_eq!(driver.call(FAIL, 0, &mut value), Err(Errno::BUSY));
    assert_eq!(value, 7);
    assert_eq!(driver.interrupts(), [1, 1]);
    assert_eq!(driver.bus.traffic.total(Flow::ProfilerCommands), 2);

    driver.reset();
    assert_eq!(driver.call(SUCCEED, 0, &mut value), Ok(1));
}

#[test]
fn a_malformed_command_is_refused() {
    let mut driver = driver();
    assert_eq!(driver.send(SUCCEED, 0, [0u8; MAX_PAYLOAD + 1]), Err(Errno::TOOBIG));
    for address in [RAM_SIZE - 1, RAM_SIZE, u64::MAX] {
        driver.submit(address);
    }

    let last = RAM_SIZE - size_of::<Command>() as u64;
    let mut command = Command { size: 8, ..Command::default() };
    driver.bus.ram.write_slice(command.as_bytes(), GuestAddress(last)).unwrap();
    driver.submit(last);
    driver.bus.ram.read_slice(command.as_mut_bytes(), GuestAddress(last)).unwrap();
    assert_eq!(command.status, libc::EFAULT as u32);
    assert_eq!(driver.function.device().calls, 0);

    assert_eq!(driver.send(SUCCEED, 0, 0u32), Err(Errno::INVAL));
}

#[test]
fn nothing_runs_unless_the_device_is_a_bus_master() {
    let mut driver = driver();
    driver.function.config_mut().write(4, &[0]);
    driver.submit(0);
    assert_eq!(driver.function.device().calls, 0);
}
