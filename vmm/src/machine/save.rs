//! Saves a machine that is paused.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use anyhow::Result;
use devices::GuestRam;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use snapshot::{MAX_RAM_RUN, Section, State, Writer};
use sync::lock;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::Blueprint;
use crate::board::Board;
use crate::host::page_map::PageMap;
use crate::vcpu::PausedMachine;

const PAGE_SIZE: usize = 4096;
/// How much RAM is searched at a time. It divides any size of RAM.
const SEARCH_STEP: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct ClockState {
    pub tsc: u64,
}

impl State for ClockState {
    const KIND: &'static str = "clock";
    const VERSION: u32 = 1;
}

/// A snapshot that nothing can refuse any more. The machine stays paused until it is dropped.
pub struct Snapshot {
    paused: PausedMachine,
    /// The vCPUs whose RDPMC traps are out of RAM meanwhile.
    untrapped: Vec<usize>,
    sections: Vec<Section>,
    /// The address and length of each run of pages that are not all zeros.
    runs: Vec<(u64, usize)>,
    size: u64,
}

impl Snapshot {
    pub fn take(blueprint: &Blueprint, mut paused: PausedMachine) -> Result<Self> {
        let mut sections = blueprint.save()?.to_vec();
        let vcpus: Result<Vec<_>> =
            paused.visit(|vcpus| vcpus.iter_mut().map(|vcpu| vcpu.save()).collect());
        sections.push(Section::new(&ClockState { tsc: paused.time() }));
        sections.extend(vcpus?.into_iter().flatten());
        save_devices(paused.board(), &mut sections)?;

        let untrapped = paused.visit(|vcpus| {
            vcpus.iter_mut().filter_map(|vcpu| vcpu.lift_traps().then(|| vcpu.index())).collect()
        });
        let runs = find_runs(&paused.board().ram);
        let mut snapshot = Self { paused, untrapped, sections, runs, size: 0 };
        let lengths = snapshot.runs.iter().map(|&(_, length)| length);
        snapshot.size = snapshot::file_size(&snapshot.sections, lengths)?;
        Ok(snapshot)
    }

    /// How many bytes [`write`](Self::write) writes.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn write(self, out: impl Write) -> io::Result<()> {
        let mut writer =
            Writer::new(BufWriter::with_capacity(16 * PAGE_SIZE, out), &self.sections)?;
        let mut buffer = vec![0; MAX_RAM_RUN];
        for &(address, length) in &self.runs {
            read(&self.paused.board().ram, address, &mut buffer[..length]);
            writer.ram(address, &buffer[..length])?;
        }
        writer.finish().map(drop)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        self.paused.visit(|vcpus| self.untrapped.iter().for_each(|&n| vcpus[n].plant_traps()));
    }
}

fn save_devices(board: &Board, sections: &mut Vec<Section>) -> Result<()> {
    {
        // Input can still come, and its interrupt passes through all of these.
        let serial = lock(&board.serial);
        sections.extend([serial.save(), board.ioapic.save()]);
        sections.extend((0..board.doorbells.len()).map(|cpu| board.apics.apic(cpu).save()));
    }
    sections.extend([lock(&board.rtc).save(), lock(&board.fw_cfg).save()]);
    sections.extend(board.generation.save());
    sections.extend(board.pci.save()?);
    Ok(())
}

/// Where the host cannot say what is untouched, all is read. That takes time, but commits no memory.
fn find_runs(ram: &GuestRam) -> Vec<(u64, usize)> {
    static ZEROS: [u8; PAGE_SIZE] = [0; _];
    let (mut runs, mut buffer) = (Vec::<(u64, usize)>::new(), vec![0; SEARCH_STEP]);
    let map = &PageMap::open();
    let steps = ram.iter().flat_map(|region| {
        let is_untouched = move |offset: &usize| {
            let host = region.as_ptr().addr() + offset;
            match region.file_offset() {
                Some(file) => is_hole(file.file(), file.start() + *offset as u64),
                None => map.as_ref().is_some_and(|map| map.is_untouched(host, SEARCH_STEP)),
            }
        };
        let offsets = (0..region.len() as usize).step_by(SEARCH_STEP);
        offsets.filter(move |at| !is_untouched(at)).map(|at| region.start_addr().0 + at as u64)
    });
    for step in steps {
        read(ram, step, &mut buffer);
        let pages = (step..).step_by(PAGE_SIZE).zip(buffer.chunks(PAGE_SIZE));
        for (address, _) in pages.filter(|(_, page)| **page != ZEROS) {
            match runs.last_mut() {
                Some((start, length))
                    if *start + *length as u64 == address && *length < MAX_RAM_RUN =>
                {
                    *length += PAGE_SIZE;
                }
                _ => runs.push((address, PAGE_SIZE)),
            }
        }
    }
    runs
}

/// Whether a step of RAM that is in `file` has never been touched. Reading it would commit memory.
fn is_hole(file: &File, offset: u64) -> bool {
    let data = seek(file, SeekFrom::Data(offset));
    data.map_or_else(|errno| errno == Errno::NXIO, |at| at >= offset + SEARCH_STEP as u64)
}

fn read(ram: &GuestRam, address: u64, bytes: &mut [u8]) {
    ram.read_slice(bytes, GuestAddress(address)).expect("the range is within a region of RAM");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_exactly_the_pages_that_are_not_zeros() {
        const HIGH: u64 = 1 << 32;
        let ranges = [(GuestAddress(0), 3 << 20), (GuestAddress(HIGH), 64 << 20)];
        let (shared, _) = devices::allocate_shared_ram(&ranges).unwrap();
        for ram in [devices::allocate_ram(&ranges).unwrap(), shared] {
            let write =
                |address, bytes: &[u8]| ram.write_slice(bytes, GuestAddress(address)).unwrap();
            write(0x1FFF, &vec![1; MAX_RAM_RUN + 1]);
            write(HIGH, &[0; 100]);
            write(HIGH + (64 << 20) - 1, &[1]);
            let last = (HIGH + (64 << 20) - 0x1000, PAGE_SIZE);
            assert_eq!(find_runs(&ram), [(0x1000, MAX_RAM_RUN), (0x10_1000, PAGE_SIZE), last]);
        }
    }
}
