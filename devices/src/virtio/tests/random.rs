//! Fuzz harnesses: any access to the transport, and any chains for each device.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use choices::Rng;
use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::virtio::block::{Block, Image};
use crate::virtio::queue::Layout;
use crate::watch_writes;

const INDIRECT: u16 = 4;
/// Where indirect descriptor tables lie: above the rings, and below the buffers.
const INDIRECT_TABLE: u64 = BUFFERS - PAGE_SIZE;
const SECTORS: u64 = 16;

/// Registers and rings of any kind, after which a reset must mend the device.
pub fn fuzz_transport(input: &[u8]) {
    let (mut driver, _root) = file_system();
    let mut rng = Rng::from_bytes(input);
    let mut bulk = rng.fork();
    let noise = (0..4 * PAGE_SIZE).map(|_| bulk.u16(..) >> bulk.u32(..16) >> 8);
    driver.ram.write_slice(Vec::from_iter(noise).as_bytes(), GuestAddress(0)).unwrap();
    driver.notify();
    while rng.has_input() {
        let page = if rng.bool() { COMMON_CFG } else { rng.u64(..8) };
        let length = if rng.bool() { 1 << rng.u8(..3) } else { rng.usize(..=16) };
        let mut data = vec![0; length];
        data.fill_with(|| rng.u8(..).unbounded_shr(rng.u32(..12)));
        let offset = page * PAGE_SIZE + rng.u64(..0x40);
        lock(&driver.transport).write_bar(0, offset, &data);
        lock(&driver.transport).read_bar(0, offset, &mut data);
    }
    driver.start();
    assert_eq!(driver.exchange(1, GETATTR.as_bytes(), 4096)[4..8], [0; 4]);
}

#[test]
fn random_registers_and_rings_leave_a_device_that_a_reset_mends() {
    choices::inputs(100, 1024).for_each(|input| fuzz_transport(&input));
}

/// A driver that gives the device its turns on this thread, so that a run can be repeated exactly.
struct Hostile<D> {
    device: D,
    ram: GuestRam,
    queues: Vec<Virtqueue>,
    offered: Vec<u16>,
    /// The memory that the device has been given to write, and what has been written.
    writable: Vec<Range<u64>>,
    written: Arc<Mutex<Vec<Range<u64>>>>,
}

impl<D: Device> Hostile<D> {
    /// Offers chains that start with what `request` makes, and lets `host` act in between. Returns
    /// how many times the device filled a buffer.
    fn run(
        device: D,
        rng: &mut Rng,
        request: impl Fn(&mut Rng) -> Vec<u8>,
        mut host: impl FnMut(&mut Rng),
    ) -> usize {
        // Too small for a huge page, which would have to be cleared for each input.
        let ram = allocate_ram(&[(GuestAddress(0), 3 * BUFFERS as usize / 2)]).unwrap();
        let written = Arc::<Mutex<Vec<_>>>::default();
        let log = written.clone();
        watch_writes(&ram, move |at, length| lock(&log).push(at..at + length as u64));
        let (queues, offered, writable) = Default::default();
        let mut driver = Self { device, ram, queues, offered, writable, written };
        driver.start(rng);
        let mut filled = 0;
        while rng.has_input() {
            match rng.u8(..16) {
                0 => driver.start(rng),
                1..5 => host(rng),
                _ => {
                    let request = request(rng);
                    driver.offer(rng, &request);
                }
            }
            if rng.u8(..4) != 0 {
                filled += driver.serve(rng);
            }
        }
        filled
    }

    fn start(&mut self, rng: &mut Rng) {
        self.device.reset();
        let description = self.device.describe();
        let features = description.features & u64::from(rng.u32(..));
        let queue = |(index, &max_size)| {
            let [descriptor_area, driver_area, device_area] = rings(index);
            self.put(driver_area, &[0; 4]);
            let (size, is_enabled) = (RING_SIZE, rng.u8(..16) != 0);
            let layout =
                Layout { max_size, size, is_enabled, descriptor_area, driver_area, device_area };
            Virtqueue::new(&layout, features, self.ram.clone()).unwrap()
        };
        self.queues = description.queue_sizes.iter().enumerate().map(queue).collect();
        self.offered = vec![0; self.queues.len()];
        let used = (0..self.queues.len()).map(|queue| rings(queue)[2]);
        self.writable.extend(used.map(|at| at..at + 6 + 8 * u64::from(RING_SIZE)));
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        let _ = self.ram.write_slice(bytes, GuestAddress(address));
    }

    fn offer(&mut self, rng: &mut Rng, request: &[u8]) {
        let queue = rng.usize(..self.queues.len());
        let [table, available, _] = rings(queue);
        if rng.u8(..16) == 0 {
            let (at, length) = (INDIRECT_TABLE, rng.u32(..=16 * u32::from(RING_SIZE)));
            self.put(table, [at, u64::from(length) | u64::from(INDIRECT) << 32].as_bytes());
            self.lay_chain(rng, INDIRECT_TABLE, request);
        } else {
            self.lay_chain(rng, table, request);
        }
        let is_wild = rng.u8(..64) == 0;
        let (head, step) = if is_wild { (rng.u16(..8), rng.u16(..)) } else { (0, 1) };
        self.put(available + 4 + 2 * u64::from(self.offered[queue] % RING_SIZE), head.as_bytes());
        self.offered[queue] = self.offered[queue].wrapping_add(step);
        self.put(available + 2, self.offered[queue].as_bytes());
    }

    /// `request` in two pieces and then room in two, with a field out of order now and then.
    fn lay_chain(&mut self, rng: &mut Rng, table: u64, request: &[u8]) {
        let (first, second) = request.split_at(rng.usize(..=request.len()));
        let room = [0, 8, 512, 2048, 0x1_1000][rng.usize(..5)];
        let parts = [(first.len(), 0), (second.len(), 0), (room, WRITE), (rng.usize(..2), WRITE)];
        for (index, (length, direction)) in (0..).zip(parts) {
            let mut address = BUFFERS + (u64::from(index) << 16) + rng.u64(..16);
            self.put(address, [first, second].get(usize::from(index)).unwrap_or(&&[][..]));
            let (mut length, mut next) = (length as u32, index + 1);
            let mut flags = direction | if next < RING_SIZE { NEXT } else { 0 };
            match rng.u8(..128) {
                0 => address = (rng.u64(..) >> rng.u8(..64)).max(BUFFERS),
                1 => address = u64::MAX - rng.u64(..0x100),
                2 | 3 => length = rng.u32(..) >> rng.u8(..32),
                4 => flags = rng.u16(..) & !INDIRECT,
                5 => next = rng.u16(..8),
                _ => {}
            }
            if flags & WRITE != 0 {
                self.writable.push(address..address.saturating_add(length.into()));
            }
            let fields = [address.as_bytes(), length.as_bytes(), flags.as_bytes(), next.as_bytes()];
            self.put(table + 16 * u64::from(index), &fields.concat());
        }
    }

    /// The device must come to rest, having written only where it may.
    fn serve(&mut self, rng: &mut Rng) -> usize {
        lock(&self.written).clear();
        let mut outcome = Ok(None);
        let rests = (0..1000).any(|_| {
            self.queues.iter_mut().for_each(Virtqueue::begin_turn);
            outcome = self.device.process(&mut self.queues);
            self.queues.iter_mut().for_each(|queue| _ = queue.end_turn());
            outcome.is_err() || !self.queues.iter().any(Virtqueue::is_cut_short)
        });
        assert!(rests, "the device spins");
        let written = std::mem::take(&mut *lock(&self.written));
        for range in &written {
            let holds = |given: &Range<u64>| given.start <= range.start && range.end <= given.end;
            assert!(self.writable.iter().rev().any(holds), "the device wrote {range:x?}");
        }
        if outcome.is_err() {
            self.start(rng);
        }
        written.iter().filter(|range| range.start >= BUFFERS).count()
    }
}

/// Requests that must not resize the image, nor change one that is read-only. Like the next three,
/// it returns how many times the device filled a buffer.
pub fn fuzz_block(input: &[u8]) -> usize {
    let mut rng = Rng::from_bytes(input);
    let contents = [0x5A; SECTORS as usize * 512];
    let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&contents, 0).unwrap();
    let is_read_only = rng.u8(..4) == 0;
    let image = Image::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), is_read_only);
    let request = |rng: &mut Rng| {
        let sector = if rng.bool() { rng.u64(..=SECTORS) } else { rng.u64(..) >> rng.u8(..64) };
        let data = vec![1; [0, 0, 512, 2048, 100][rng.usize(..5)]];
        [block::header(rng.u32(..16) >> rng.u8(..4), sector), data].concat()
    };
    let filled = Hostile::run(Block::new(image.unwrap(), "serial"), &mut rng, request, |_| {});

    let mut after = Vec::new();
    (&file).read_to_end(&mut after).unwrap();
    assert!(after.len() == contents.len() && (!is_read_only || after == contents));
    filled
}

/// Frames of any kind, both ways.
pub fn fuzz_net(input: &[u8]) -> usize {
    let (device, tap) = net::device();
    tap.set_nonblocking(true).unwrap();
    let frame = |rng: &mut Rng| {
        let length =
            if rng.u8(..64) == 0 { 0x1_0000 + rng.usize(..0x100) } else { rng.usize(..600) };
        let mut frame = net::frame(rng.u8(..4), rng.u8(..6) >> rng.u8(..3), 0, 0);
        frame.resize(length, 7);
        frame
    };
    Hostile::run(device, &mut Rng::from_bytes(input), frame, |rng| match rng.bool() {
        true => _ = tap.send(&frame(rng)),
        false => _ = tap.recv(&mut []),
    })
}

/// Control messages and data, while the host reads, writes and hangs up.
pub fn fuzz_console(input: &[u8]) -> usize {
    let (port, mut host) = Port::new().unwrap();
    host.set_nonblocking(true).unwrap();
    let control = |rng: &mut Rng| {
        let [id, value] = [(); 2].map(|()| u16::from(rng.u8(..8) == 0));
        [id, 0, rng.u16(..8), value ^ 1].as_bytes().to_vec()
    };
    Hostile::run(port, &mut Rng::from_bytes(input), control, |rng| match rng.u8(..64) {
        0 => _ = host.shutdown(std::net::Shutdown::Both),
        1..32 => _ = host.write(&vec![7; rng.usize(..1000)]),
        _ => _ = host.read(&mut [0; 4096]),
    })
}

/// Buffers of any shape.
pub fn fuzz_entropy(input: &[u8]) -> usize {
    Hostile::run(Entropy, &mut Rng::from_bytes(input), |rng| vec![0; rng.usize(..4)], |_| {})
}

#[test]
fn random_chains_reach_only_the_memory_that_they_give() {
    for harness in [fuzz_block, fuzz_net, fuzz_console, fuzz_entropy] {
        let filled: usize = choices::inputs(20, 4096).map(|input| harness(&input)).sum();
        assert!(filled > 50, "the device filled only {filled} buffers");
    }
}
