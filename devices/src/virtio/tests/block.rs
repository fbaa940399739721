//! The block device.

use std::fs::{self, File};

use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::*;
use crate::virtio::block::{Block, Image};

const SECTORS: u64 = 4096;
const OK: u8 = VIRTIO_BLK_S_OK as u8;
const IOERR: u8 = VIRTIO_BLK_S_IOERR as u8;

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn image(is_read_only: bool) -> (Image, NamedTempFile, Vec<u8>) {
    let (file, contents) = (NamedTempFile::new().unwrap(), noise(1, SECTORS as usize * 512));
    fs::write(&file, &contents).unwrap();
    (Image::open(file.path(), is_read_only).unwrap(), file, contents)
}

fn disk(is_read_only: bool) -> (Driver, NamedTempFile, Vec<u8>) {
    let (image, file, contents) = image(is_read_only);
    (Driver::new(Block::new(image, "serial")), file, contents)
}

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].as_bytes().to_vec()
}

/// Returns the status.
fn request(driver: &mut Driver, kind: u32, sector: u64, data: &[u8], room: u32) -> u8 {
    let request = [&header(kind, sector), data].concat();
    driver.exchange(0, &request, room + 1);
    driver.peek(BUFFERS + request.len() as u64 + u64::from(room), 1)[0]
}

#[test]
fn reads_and_writes_reach_the_image() {
    let (mut driver, file, mut contents) = disk(false);
    assert_eq!(driver.config(0, 8), SECTORS.to_le_bytes());
    let serial = driver.exchange(0, &header(VIRTIO_BLK_T_GET_ID, 0), 21);
    assert_eq!(serial, [&b"serial"[..], &[0; 15]].concat());

    for (sector, count) in [(0, 1), (SECTORS - 1, 1), (7, 1100), (SECTORS, 0)] {
        let data = noise(sector + 2, count * 512);
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, sector, &data, 0), OK);
        contents[sector as usize * 512..][..data.len()].copy_from_slice(&data);
        assert!(fs::read(&file).unwrap() == contents);
    }
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0), OK);
    let reply = driver.exchange(0, &header(VIRTIO_BLK_T_IN, 0), contents.len() as u32 + 1);
    assert!(reply == [&contents[..], &[OK]].concat());
}

#[test]
fn a_request_may_be_split_anywhere() {
    let (mut driver, _file, contents) = disk(true);
    driver.ram.write_slice(&header(VIRTIO_BLK_T_IN, 3), GuestAddress(BUFFERS)).unwrap();
    let (first, second) = (2 * BUFFERS + 1, 3 * BUFFERS + 5);
    let length = 600 * 512;
    driver.offer(
        0,
        &[
            (BUFFERS, 9, NEXT, 1),
            (BUFFERS + 9, 7, NEXT, 2),
            (first, 1001, WRITE | NEXT, 3),
            (second, length as u32 - 1000, WRITE, 0),
        ],
    );
    assert_eq!(driver.take_used(0), length + 1);
    let reply = [driver.peek(first, 1001), driver.peek(second, length - 1000)].concat();
    assert!(reply == [&contents[3 * 512..][..length], &[OK]].concat());
}

#[test]
fn a_request_outside_the_disk_fails_and_changes_nothing() {
    let (mut driver, file, contents) = disk(false);
    let cases = [(SECTORS, 512), (SECTORS - 1, 1024), (0, 511), (1 << 55, 512), (u64::MAX, 512)];
    for (sector, length) in cases {
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, sector, &vec![1; length], 0), IOERR);
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, sector, &[], length as u32), IOERR);
    }
    let unsupported = request(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &[0; 16], 0);
    assert_eq!(unsupported, VIRTIO_BLK_S_UNSUPP as u8);
    assert!(fs::read(&file).unwrap() == contents);
}

#[test]
fn a_read_only_disk_takes_no_write_whatever_the_driver_accepted() {
    let (mut driver, file, contents) = disk(true);
    assert_ne!(driver.get(common::DEVICE_FEATURE) & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0), IOERR);
    assert!(fs::read(&file).unwrap() == contents);
}

#[test]
fn an_image_that_shrinks_gives_errors() {
    let (mut driver, file, _) = disk(true);
    file.as_file().set_len(512).unwrap();
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 1, &[], 512), IOERR);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512), OK);
}

/// `/dev/null` takes every write and fails every `fdatasync`, so the status shows who made one.
#[test]
fn a_flush_syncs_and_so_does_each_write_of_a_driver_that_cannot_flush() {
    for (features, write_status) in [(1 << VIRTIO_BLK_F_FLUSH, OK), (0, IOERR)] {
        let (mut image, ..) = image(false);
        image.file = File::options().write(true).open("/dev/null").unwrap();
        let mut driver = Driver::new(Block::new(image, ""));
        driver.features = features;
        driver.start();
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0), write_status);
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0), IOERR);
    }
}

#[test]
fn no_flush_succeeds_after_one_has_failed() {
    let (mut image, ..) = image(false);
    let sound = std::mem::replace(&mut image.file, File::open("/dev/null").unwrap());
    assert!(image.flush().is_err());
    image.file = sound;
    assert!(image.flush().is_err());
}

#[test]
fn a_malformed_request_stops_the_device_until_it_is_reset() {
    let (mut driver, file, contents) = disk(false);
    let (status, beyond) = ((BUFFERS + 64, 1, WRITE, 0), RAM_SIZE as u64 - 8);
    let cases: [(u32, &[_]); 6] = [
        (VIRTIO_BLK_T_IN, &[(BUFFERS, 15, NEXT, 1), status]),
        (VIRTIO_BLK_T_OUT, &[(BUFFERS, 16 + 512, 0, 0)]),
        (VIRTIO_BLK_T_OUT, &[(BUFFERS, 16, NEXT, 1), (beyond, 512, NEXT, 2), status]),
        (VIRTIO_BLK_T_IN, &[(BUFFERS, 16, NEXT, 1), (beyond, 513, WRITE, 0)]),
        (VIRTIO_BLK_T_IN, &[(BUFFERS, 16, NEXT, 1), (u64::MAX - 8, 1 << 30, WRITE, 0)]),
        (VIRTIO_BLK_T_FLUSH, &[(BUFFERS, 16, NEXT, 0)]),
    ];
    for (kind, chain) in cases {
        driver.ram.write_slice(&header(kind, 0), GuestAddress(BUFFERS)).unwrap();
        driver.offer(0, chain);
        driver.wait_until_broken();
        driver.start();
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512), OK);
    }
    assert!(fs::read(&file).unwrap() == contents);
}

#[test]
fn with_event_indices_one_notification_serves_a_ring_and_earns_one_interrupt() {
    let (mut driver, ..) = disk(false);
    driver.features = 1 << VIRTIO_RING_F_EVENT_IDX;
    driver.start();
    let [_, available, used] = rings(0);
    let used_event = GuestAddress(available + 4 + 2 * u64::from(RING_SIZE));
    let available_event = GuestAddress(used + 4 + 8 * u64::from(RING_SIZE));
    driver.ram.write_obj(RING_SIZE - 1, used_event).unwrap();

    // Each entry of the ring names the same chain: a write that is synced, and so uses up a turn.
    driver.ram.write_slice(&header(VIRTIO_BLK_T_OUT, 0), GuestAddress(BUFFERS)).unwrap();
    driver.counts[0].0 = RING_SIZE - 1;
    driver.offer(0, &[(BUFFERS, 16 + (1 << 20), NEXT, 1), (3 * BUFFERS, 1, WRITE, 0)]);
    driver.interrupts.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_eq!(driver.ram.read_obj::<u16>(GuestAddress(used + 2)).unwrap(), RING_SIZE);
    let asks_again = (0..60_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        driver.ram.read_obj::<u16>(available_event).unwrap() == RING_SIZE
    });
    assert!(asks_again && driver.interrupts.try_recv().is_err());
}
