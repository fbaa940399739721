//! The network device, with a datagram socket standing in for its tap.

use std::os::unix::net::UnixDatagram;

use super::*;
use crate::virtio::net::{Mac, Net};

const RECEIVE: usize = 0;
const TRANSMIT: usize = 1;

pub fn tap() -> (OwnedFd, UnixDatagram) {
    let (ours, host) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    host.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    (ours.into(), host)
}

pub fn device() -> (Net, UnixDatagram) {
    let (tap, host) = tap();
    (Net::new(tap, "02:00:00:aB:cd:01".parse().unwrap()), host)
}

fn network() -> (Driver, UnixDatagram) {
    let (net, host) = device();
    (Driver::new(net), host)
}

/// A header with these first two fields and `num_buffers`, then `length` bytes.
pub fn frame(flags: u8, gso_type: u8, num_buffers: u8, length: usize) -> Vec<u8> {
    let header = [flags, gso_type, 0, 0, 0, 0, 0, 0, 0, 0, num_buffers, 0];
    header.into_iter().chain((0..length).map(|at| (at % 251) as u8)).collect()
}

fn next_frame(host: &UnixDatagram) -> Vec<u8> {
    let mut bytes = vec![0; 1 << 17];
    let length = host.recv(&mut bytes).unwrap();
    bytes[..length].to_vec()
}

#[test]
fn frames_pass_both_ways() {
    let (mut driver, host) = network();
    assert_eq!(driver.config(0, 6), [2, 0, 0, 0xAB, 0xCD, 1]);
    for length in [14, 60, 1514, 65_550, 60] {
        driver.exchange(TRANSMIT, &frame(0, 0, 0, length), 0);
        assert!(next_frame(&host) == frame(0, 0, 0, length));
        host.send(&frame(0, 0, 0, length)).unwrap();
        assert!(driver.exchange(RECEIVE, &[], 65_562) == frame(0, 0, 1, length));
    }
    // This time the buffer waits for the frame.
    driver.offer(RECEIVE, &[(2 * BUFFERS, 1526, WRITE, 0)]);
    driver.exchange(TRANSMIT, &frame(0, 0, 0, 60), 0);
    host.send(&frame(0, 0, 0, 100)).unwrap();
    assert_eq!(driver.take_used(RECEIVE), 112);
}

#[test]
fn frames_that_the_driver_cannot_take_are_dropped() {
    let (mut driver, host) = network();
    let (needs_checksum, is_checked, tcp_v4) = (1, 2, 1);
    let unfit = [
        frame(0, 0, 0, 1515),
        frame(needs_checksum, 0, 0, 60),
        frame(0, tcp_v4, 0, 60),
        vec![0; 3],
    ];
    // They are as many as a turn may take.
    unfit.iter().for_each(|frame| _ = host.send(frame).unwrap());
    host.send(&frame(is_checked, 0, 0, 64)).unwrap();
    assert_eq!(driver.exchange(RECEIVE, &[], 1526), frame(0, 0, 1, 64));
}

#[test]
fn a_full_tap_holds_the_driver_back_and_loses_nothing() {
    let (mut driver, host) = network();
    let reader = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        (0..50).map(|_| next_frame(&host).len() - 12).collect::<Vec<_>>()
    });
    for length in 60_000..60_050 {
        driver.exchange(TRANSMIT, &frame(0, 0, 0, length), 0);
    }
    assert!(reader.join().unwrap().into_iter().eq(60_000..60_050));
}

#[test]
fn a_tap_that_refuses_frames_does_not_stall_the_driver() {
    let (mut driver, host) = network();
    drop(host);
    (0..2 * RING_SIZE).for_each(|_| drop(driver.exchange(TRANSMIT, &frame(0, 0, 0, 60), 0)));
    assert_eq!(driver.get(common::DEVICE_STATUS), DRIVER_OK);
}

#[test]
fn a_malformed_buffer_stops_the_device_until_it_is_reset() {
    let (mut driver, host) = network();
    let beyond = RAM_SIZE as u64 - 8;
    let cases = [
        (TRANSMIT, (BUFFERS, 1 << 20, 0, 0)),
        (TRANSMIT, (beyond, 72, 0, 0)),
        (TRANSMIT, (BUFFERS, 72, NEXT, 0)),
        (RECEIVE, (beyond, 1526, WRITE, 0)),
    ];
    host.send(&frame(0, 0, 0, 60)).unwrap();
    for (queue, descriptor) in cases {
        driver.offer(queue, &[descriptor]);
        driver.wait_until_broken();
        driver.start();
        driver.exchange(TRANSMIT, &frame(0, 0, 0, 61), 0);
        assert_eq!(next_frame(&host), frame(0, 0, 0, 61));
    }
}

#[test]
fn an_address_is_one_that_an_interface_can_have() {
    let random = Mac::random().unwrap();
    assert_eq!(random.to_string().parse(), Ok(random));
    assert_ne!(Mac::random().unwrap(), random);
    for (text, hint) in [
        ("", "six pairs"),
        ("02:00:00:00:00", "six pairs"),
        ("02:00:00:00:00:01:02", "six pairs"),
        ("02:00:00:00:00:+1", "six pairs"),
        ("2:0:0:0:0:1", "six pairs"),
        ("00:00:00:00:00:00", "zero"),
        ("01:00:5e:00:00:01", "multicast"),
    ] {
        assert!(text.parse::<Mac>().unwrap_err().contains(hint), "{text:?}");
    }
}
