//! The transport and its devices, driven through their registers and rings as a driver would.

mod block;
mod net;
pub mod random;
mod snapshots;
mod worker;

use std::io::{Read, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use sync::lock;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::pci::{COMMON_CFG, DEVICE_CFG, NOTIFY_CFG, PAGE_SIZE, common};
use super::*;
use crate::pci::{PciBus, PciDevice};
use crate::{GuestRam, Msi, MsiSink, access, allocate_ram};

const RAM_SIZE: usize = 4 << 20;
const BUFFERS: u64 = 1 << 20;
const RING_SIZE: u16 = 4;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const FEATURES_OK: u64 = 0x0B;
const DRIVER_OK: u64 = 0x0F;
const NEEDS_RESET: u64 = 0x40;

struct Interrupts(mpsc::Sender<Msi>);

impl MsiSink for Interrupts {
    fn send(&self, message: Msi) {
        let _ = self.0.send(message);
    }
}

struct Driver {
    transport: Arc<std::sync::Mutex<VirtioPci>>,
    ram: GuestRam,
    interrupts: mpsc::Receiver<Msi>,
    /// For each queue, how many chains were offered and how many have come back.
    counts: Vec<(u16, u16)>,
    /// The low half of the features that it accepts.
    features: u64,
}

/// The descriptor table, the available ring and the used ring of a queue.
fn rings(queue: usize) -> [u64; 3] {
    [1, 2, 3].map(|page| (4 * queue as u64 + page) * PAGE_SIZE)
}

impl Driver {
    fn new(device: impl Device) -> Self {
        let ram = allocate_ram(&[(GuestAddress(0), RAM_SIZE)]).unwrap();
        let (transport, interrupts) = plug_in(device, &ram);
        let mut driver = Self { transport, ram, interrupts, counts: Vec::new(), features: 0 };
        driver.start();
        driver
    }

    fn get(&self, register: u64) -> u64 {
        let mut data = [0; 4];
        lock(&self.transport).read_bar(0, COMMON_CFG * PAGE_SIZE + register, &mut data);
        access::value_of(&data)
    }

    fn set(&self, register: u64, value: u64) {
        let data = (value as u32).to_le_bytes();
        lock(&self.transport).write_bar(0, COMMON_CFG * PAGE_SIZE + register, &data);
    }

    fn negotiate(&self, high_features: u64) {
        self.set(common::DEVICE_STATUS, 0);
        self.set(common::DRIVER_FEATURE, self.features);
        self.set(common::DRIVER_FEATURE_SELECT, 1);
        self.set(common::DRIVER_FEATURE, high_features);
        self.set(common::DEVICE_STATUS, FEATURES_OK);
        self.set(common::CONFIG_MSIX_VECTOR, 0);
    }

    fn start(&mut self) {
        self.negotiate(1);
        self.ram.write_slice(&vec![0; BUFFERS as usize], GuestAddress(0)).unwrap();
        self.counts = vec![(0, 0); self.get(common::NUM_QUEUES) as usize];
        for queue in 0..self.counts.len() {
            self.set(common::QUEUE_SELECT, queue as u64);
            self.set(common::QUEUE_SIZE, RING_SIZE.into());
            self.set(common::QUEUE_MSIX_VECTOR, 0);
            let registers = [common::QUEUE_DESC, common::QUEUE_DRIVER, common::QUEUE_DEVICE];
            registers.into_iter().zip(rings(queue)).for_each(|(name, at)| self.set(name, at));
            self.set(common::QUEUE_ENABLE, 1);
        }
        self.set(common::DEVICE_STATUS, DRIVER_OK);
    }

    fn notify(&self) {
        lock(&self.transport).write_bar(0, NOTIFY_CFG * PAGE_SIZE, &[0, 0]);
    }

    /// Offers a chain of `(address, length, flags, next)` that starts at descriptor 0.
    fn offer(&mut self, queue: usize, descriptors: &[(u64, u32, u16, u16)]) {
        let [table, available, _] = rings(queue);
        for (at, (address, length, flags, next)) in (table..).step_by(16).zip(descriptors) {
            let bytes = [address.as_bytes(), length.as_bytes(), flags.as_bytes(), next.as_bytes()];
            self.ram.write_slice(&bytes.concat(), GuestAddress(at)).unwrap();
        }
        self.counts[queue].0 += 1;
        self.ram.write_obj(self.counts[queue].0, GuestAddress(available + 2)).unwrap();
        self.notify();
    }

    fn wait_until(&self, is_done: impl Fn() -> bool) {
        while !is_done() {
            self.interrupts.recv_timeout(Duration::from_secs(60)).expect("an interrupt");
        }
    }

    /// Sends `request` on a queue, with room for a reply, and waits for the reply.
    fn exchange(&mut self, queue: usize, request: &[u8], room: u32) -> Vec<u8> {
        let reply_at = BUFFERS + request.len() as u64;
        self.ram.write_slice(request, GuestAddress(BUFFERS)).unwrap();
        self.offer(queue, &[(BUFFERS, request.len() as u32, NEXT, 1), (reply_at, room, WRITE, 0)]);
        let length = self.take_used(queue);
        self.peek(reply_at, length)
    }

    fn peek(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    fn config(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        lock(&self.transport).read_bar(0, DEVICE_CFG * PAGE_SIZE + offset, &mut bytes);
        bytes
    }

    /// Waits for a chain to come back, and returns how much the device wrote to it.
    fn take_used(&mut self, queue: usize) -> usize {
        let (used, seen) = (rings(queue)[2], self.counts[queue].1);
        self.wait_until(|| self.ram.read_obj::<u16>(GuestAddress(used + 2)).unwrap() != seen);
        self.counts[queue].1 += 1;
        let length_at = GuestAddress(used + 8 + 8 * u64::from(seen % RING_SIZE));
        self.ram.read_obj::<u32>(length_at).unwrap() as usize
    }

    fn wait_until_broken(&self) {
        self.wait_until(|| self.get(common::DEVICE_STATUS) & NEEDS_RESET != 0);
    }
}

fn plug_in(
    device: impl Device,
    ram: &GuestRam,
) -> (Arc<std::sync::Mutex<VirtioPci>>, mpsc::Receiver<Msi>) {
    let (sender, interrupts) = mpsc::channel();
    let transport = VirtioPci::new(device, ram.clone(), Arc::new(Interrupts(sender))).unwrap();
    let transport = Arc::new(std::sync::Mutex::new(transport));
    enable_vector_zero(transport.clone());
    (transport, interrupts)
}

/// Finds the MSI-X capability as a guest would, and unmasks its first vector.
fn enable_vector_zero(transport: Arc<std::sync::Mutex<VirtioPci>>) {
    let mut bus = PciBus::new(0xC000_0000..0xD000_0000);
    let function = u64::from(bus.add(transport).unwrap()) << 15;
    let read = |offset: u64, length: usize| {
        let mut data = vec![0; length];
        bus.read_ecam(function + offset, &mut data);
        access::value_of(&data)
    };
    let mut capability = read(0x34, 1);
    while read(capability, 1) != 0x11 {
        capability = read(capability + 1, 1);
    }
    bus.write_ecam(function + capability + 2, &0x8000u16.to_le_bytes());
    assert!(bus.write_memory(read(0x14, 4) + 12, &[0; 4]));
}

fn file_system() -> (Driver, tempfile::TempDir) {
    let root = tempfile::tempdir().unwrap();
    let exports = fs::Exports::new(root.path(), &[]).unwrap();
    let limits = fs::Limits { descriptors: 16, nodes: 100 };
    (Driver::new(fs::FileSystem::new("tag", exports, limits).unwrap()), root)
}

/// FUSE_GETATTR of the root.
const GETATTR: [u32; 10] = [40, 3, 9, 0, 1, 0, 0, 0, 0, 0];

#[test]
fn the_file_system_answers_for_longer_than_its_ring() {
    let (mut driver, _root) = file_system();
    assert_eq!(driver.config(0, 4), b"tag\0");
    for _ in 0..3 * RING_SIZE {
        let reply = driver.exchange(1, GETATTR.as_bytes(), 4096);
        assert_eq!(&reply[..16], [reply.len() as u32, 0, 9, 0].as_bytes());
    }
}

#[test]
fn the_port_opens_and_carries_bytes_both_ways() {
    let (port, mut host) = Port::new().unwrap();
    let mut driver = Driver::new(port);
    let control = |event: u16| [0, 0, event, 1].as_bytes().to_vec();
    host.write_all(b"early").unwrap();

    driver.exchange(3, &control(0), 0);
    assert_eq!(driver.exchange(2, &[], 64), control(1));
    driver.exchange(3, &control(3), 0);
    assert_eq!(driver.exchange(2, &[], 64), control(6));
    driver.exchange(3, &control(6), 0);
    assert_eq!(driver.exchange(0, &[], 3), b"ear");
    assert_eq!(driver.exchange(0, &[], 64), b"ly");

    // More than the socket holds, so the device has to wait for its reader.
    let sent: Vec<u8> = (0..1 << 20).map(|index| (index % 251) as u8).collect();
    driver.exchange(1, &sent, 0);
    let mut received = vec![0; sent.len()];
    host.read_exact(&mut received).unwrap();
    assert!(received == sent);
}

#[test]
fn entropy_is_fresh_and_comes_in_bounded_amounts() {
    let mut driver = Driver::new(Entropy);
    let (first, second) = (driver.exchange(0, &[], 64), driver.exchange(0, &[], 64));
    assert_eq!((first.len(), second.len()), (64, 64));
    assert_ne!(first, second);
    assert_eq!(driver.exchange(0, &[], 0), []);
    assert!((1..=4096).contains(&driver.exchange(0, &[], 1 << 30).len()));
    driver.offer(0, &[(RAM_SIZE as u64 - 8, 64, WRITE, 0)]);
    driver.wait_until_broken();
}

#[test]
fn unacceptable_features_keep_the_device_stopped() {
    let (driver, _root) = file_system();
    for high_features in [0, 1 | 1 << 20] {
        driver.negotiate(high_features);
        driver.set(common::DEVICE_STATUS, DRIVER_OK);
        assert_eq!(driver.get(common::DEVICE_STATUS), 0x03);
    }
}

#[test]
fn a_bad_chain_stops_the_device_until_it_is_reset() {
    let (mut driver, _root) = file_system();
    let chains: [&[_]; 6] = [
        &[(BUFFERS, 40, NEXT, 0)],
        &[(BUFFERS, 40, NEXT, RING_SIZE)],
        &[(u64::MAX - 8, 40, 0, 0)],
        &[(BUFFERS, u32::MAX, 0, 0)],
        &[(BUFFERS, 40, NEXT, 1), (BUFFERS, 8, WRITE, 0)],
        &[(BUFFERS, 40, NEXT, 1), (RAM_SIZE as u64 - 8, 4096, WRITE, 0)],
    ];
    for chain in chains {
        driver.exchange(1, GETATTR.as_bytes(), 4096);
        driver.offer(1, chain);
        driver.wait_until_broken();
        driver.start();
        assert_eq!(driver.get(common::DEVICE_STATUS), DRIVER_OK);
    }
}

#[test]
fn a_bad_ring_stops_the_device() {
    let (driver, _root) = file_system();
    let faults = [
        (common::QUEUE_SIZE, 0),
        (common::QUEUE_SIZE, 3),
        (common::QUEUE_SIZE, 0x8000),
        (common::QUEUE_DESC, 1),
        (common::QUEUE_DEVICE + 4, 0xFFFF_FFFF),
    ];
    for (register, value) in faults {
        driver.negotiate(1);
        driver.set(common::QUEUE_DRIVER, PAGE_SIZE);
        driver.set(register, value);
        driver.set(common::QUEUE_ENABLE, 1);
        driver.set(common::DEVICE_STATUS, DRIVER_OK);
        assert_ne!(driver.get(common::DEVICE_STATUS) & NEEDS_RESET, 0, "{register:#x} = {value}");
    }
}
