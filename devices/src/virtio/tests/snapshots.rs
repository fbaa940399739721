//! Pausing, saving and restoring.

use snapshot::{Section, StateError};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};

use super::block::{header, image};
use super::*;
use crate::virtio::block::{Block, Image};
use crate::virtio::net::{Mac, Net};

/// Version 1 of each state, for a device that [`Driver::new`] has just started.
const BLOCK_1: &str = "\
    a4697472616e73706f7274a86f6465766963655f66656174757265731b00000001300002066f6472697665725f66\
    656174757265731b0000000100000000756465766963655f666561747572655f73656c6563740075647269766572\
    5f666561747572655f73656c65637401667374617475730f6d636f6e6669675f766563746f72006c71756575655f\
    73656c656374006671756575657381a86473697a65046a69735f656e61626c6564f566766563746f72006f646573\
    63726970746f725f617265611910006b6472697665725f617265611920006b6465766963655f617265611930006e\
    6e6578745f617661696c61626c6500696e6578745f75736564006473697a651a002000006c69735f726561645f6f\
    6e6c79f4686d6f646966696564820102";
const NET_1: &str = "\
    a2697472616e73706f7274a86f6465766963655f66656174757265731b00000001300019a36f6472697665725f66\
    656174757265731b0000000100000000756465766963655f666561747572655f73656c6563740075647269766572\
    5f666561747572655f73656c65637401667374617475730f6d636f6e6669675f766563746f72006c71756575655f\
    73656c656374016671756575657382a86473697a65046a69735f656e61626c6564f566766563746f72006f646573\
    63726970746f725f617265611910006b6472697665725f617265611920006b6465766963655f617265611930006e\
    6e6578745f617661696c61626c6500696e6578745f7573656400a86473697a65046a69735f656e61626c6564f566\
    766563746f72006f64657363726970746f725f617265611950006b6472697665725f617265611960006b64657669\
    63655f617265611970006e6e6578745f617661696c61626c6500696e6578745f7573656400636d61637130323a30\
    303a30303a61623a63643a3031";

impl Driver {
    fn pause(&self) {
        lock(&self.transport).pause();
        while lock(&self.transport).is_busy() {
            std::thread::yield_now();
        }
    }

    fn save(&self) -> Result<Section, StateError> {
        self.pause();
        lock(&self.transport).save()
    }

    /// Goes on with `device` in the place of the one that it had.
    fn restore(&mut self, device: impl Device, section: &Section) -> Result<(), StateError> {
        // The two share RAM, so the old one has to finish its turn.
        self.pause();
        (self.transport, self.interrupts) = plug_in(device, &self.ram);
        let mut transport = lock(&self.transport);
        transport.pause();
        transport.restore(section).map(|()| transport.resume())
    }

    fn has_used(&self, queue: usize) -> bool {
        self.peek(rings(queue)[2] + 2, 2) != self.counts[queue].1.to_le_bytes()
    }
}

#[test]
fn a_paused_device_leaves_its_requests_until_it_resumes() {
    let mut driver = Driver::new(Entropy);
    driver.pause();
    driver.offer(0, &[(BUFFERS, 8, WRITE, 0)]);
    assert!(driver.interrupts.recv_timeout(Duration::from_millis(50)).is_err());
    assert!(!driver.has_used(0));
    lock(&driver.transport).resume();
    assert_eq!(driver.take_used(0), 8);
}

#[test]
fn a_restored_disk_serves_the_waiting_request_and_no_earlier_one() {
    let ((first, file, _), copy) = (image(false), tempfile::NamedTempFile::new().unwrap());
    let mut driver = Driver::new(Block::new(first, ""));
    let write = [header(VIRTIO_BLK_T_OUT, 5), vec![7; 512]].concat();
    (0..RING_SIZE + 1).for_each(|_| drop(driver.exchange(0, &write, 1)));
    let section = driver.save().unwrap();
    driver.ram.write_slice(&header(VIRTIO_BLK_T_IN, 5), GuestAddress(BUFFERS)).unwrap();
    driver.offer(0, &[(BUFFERS, 16, NEXT, 1), (2 * BUFFERS, 513, WRITE, 0)]);

    std::fs::copy(&file, &copy).unwrap();
    let copy = Block::new(Image::open(copy.path(), false).unwrap(), "");
    driver.restore(copy.vouched_for(true), &section).unwrap();
    assert_eq!(driver.take_used(0), 513);
    assert_eq!(driver.peek(2 * BUFFERS, 512), [7; 512]);
    driver.save().unwrap();
    assert!(!driver.has_used(0));
}

#[test]
fn another_kind_of_disk_is_refused() {
    let mut driver = Driver::new(Block::new(image(false).0, ""));
    let (section, small) = (driver.save().unwrap(), tempfile::NamedTempFile::new().unwrap());
    small.as_file().set_len(512).unwrap();
    for (image, hint) in
        [(image(true).0, "drop the `,ro`"), (Image::open(small.path(), false).unwrap(), "has 512")]
    {
        let error = driver.restore(Block::new(image, ""), &section).unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn a_restored_network_device_keeps_its_address() {
    let mut driver = Driver::new(net::device().0);
    let (address, section) = (driver.config(0, 6), driver.save().unwrap());
    let other = || {
        let (tap, host) = net::tap();
        (Net::new(tap, Mac::random().unwrap()), host)
    };
    let error = driver.restore(other().0.with_fixed_mac(), &section).unwrap_err();
    assert!(error.to_string().contains("has the address 02:00:00:ab:cd:01"), "{error}");

    let (device, host) = other();
    driver.restore(device, &section).unwrap();
    assert_eq!(driver.config(0, 6), address);
    host.send(&net::frame(0, 0, 0, 60)).unwrap();
    assert_eq!(driver.exchange(0, &[], 1526), net::frame(0, 0, 1, 60));
}

#[test]
fn version_1_opens_and_works() {
    let section = |kind, hex: &str| {
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        Section::from_parts(kind, 1, (0..hex.len()).step_by(2).map(byte).collect())
    };
    let (mut driver, (disk, _file, contents)) = (Driver::new(net::device().0), image(false));
    let (device, host) = net::device();
    driver.restore(device, &section("virtio-net", NET_1)).unwrap();
    host.send(&net::frame(0, 0, 0, 60)).unwrap();
    assert_eq!(driver.exchange(0, &[], 1526), net::frame(0, 0, 1, 60));

    let mut driver = Driver::new(Entropy);
    driver
        .restore(Block::new(disk, "").vouched_for(true), &section("virtio-blk", BLOCK_1))
        .unwrap();
    assert_eq!(driver.exchange(0, &header(VIRTIO_BLK_T_IN, 0), 513)[..512], contents[..512]);
}

#[test]
fn a_stopped_device_stays_stopped() {
    let mut driver = Driver::new(Entropy);
    driver.offer(0, &[(BUFFERS, 8, NEXT, 0)]);
    driver.wait_until_broken();
    let section = driver.save().unwrap();
    driver.restore(Entropy, &section).unwrap();
    assert_eq!(driver.get(common::DEVICE_STATUS), DRIVER_OK | NEEDS_RESET);
    assert_eq!(driver.save(), Ok(section));
}

#[test]
fn what_leans_on_the_host_is_not_saved_and_goes_on() {
    let (mut driver, _root) = file_system();
    assert!(driver.save().unwrap_err().to_string().contains("host's files"));
    lock(&driver.transport).resume();
    assert_eq!(driver.exchange(1, GETATTR.as_bytes(), 4096)[4..8], [0; 4]);
    let error = Driver::new(Port::new().unwrap().0).save().unwrap_err();
    assert!(error.to_string().contains("COMMAND"));
}

#[test]
fn a_tampered_state_is_refused_or_gives_a_device_that_a_reset_mends() {
    let mut driver = Driver::new(Entropy);
    driver.exchange(0, &[], 8);
    let (mut accepted, mut refused) = (0, 0);
    for section in driver.save().unwrap().tampered() {
        if driver.restore(Entropy, &section).is_err() {
            refused += 1;
            continue;
        }
        accepted += 1;
        driver.offer(0, &[(BUFFERS, 8, WRITE, 0)]);
        driver.start();
        assert_eq!(driver.exchange(0, &[], 8).len(), 8);
    }
    assert!(accepted > 20 && refused > 20, "{accepted} accepted, {refused} refused");
}
