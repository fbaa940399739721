//! RAM with page tables in it, and a small real program to map there.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use executor::bits::gpr::{RBP, RSP};
use object::{Object, ObjectSymbol};
use perfvisor_profile::{Memory, Paging, Profiler, Registers, Settings, StackRecording, Symbols};
use vpmu::Ring;

pub const PAGE: u64 = 4096;
pub const RAM_SIZE: u64 = 6 << 20;
pub const PRESENT: u64 = 1;
pub const USER_CODE: u64 = 5;
const TABLE: u64 = 7;

pub struct Guest {
    ram: Mutex<Vec<u8>>,
    next_page: Mutex<u64>,
}

impl Memory for Guest {
    fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let ram = self.ram.lock().unwrap();
        let source = ram.get(address as usize..).and_then(|rest| rest.get(..data.len()));
        source.map(|source| data.copy_from_slice(source)).is_some()
    }

    fn ranges(&self) -> Vec<Range<u64>> {
        std::iter::once(0..RAM_SIZE).collect()
    }
}

impl Guest {
    pub fn new() -> Arc<Self> {
        // Page 1 is the kernel's table, which every address space shares.
        Arc::new(Self { ram: vec![0; RAM_SIZE as usize].into(), next_page: (2 * PAGE).into() })
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.ram.lock().unwrap()[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Puts `bytes` in new pages, and returns the first one's address.
    pub fn store(&self, bytes: &[u8]) -> u64 {
        let mut next = self.next_page.lock().unwrap();
        let start = *next;
        *next += (bytes.len() as u64).next_multiple_of(PAGE);
        self.write(start, bytes);
        start
    }

    pub fn new_space(&self) -> u64 {
        let root = self.store(&[0]);
        self.write(root + PAGE - 8, &(PAGE | TABLE).to_le_bytes());
        root
    }

    pub fn map(&self, root: u64, linear: u64, physical: u64, flags: u64) {
        let slot = |table: u64, shift: u32| table + 8 * (linear >> shift & 511);
        let table = [39, 30, 21].into_iter().fold(root, |table, shift| {
            let mut entry = [0; 8];
            self.read(slot(table, shift), &mut entry);
            if entry == [0; 8] {
                entry = (self.store(&[0]) | TABLE).to_le_bytes();
                self.write(slot(table, shift), &entry);
            }
            u64::from_le_bytes(entry) & !(PAGE - 1)
        });
        self.write(slot(table, 12), &(physical & !(PAGE - 1) | flags).to_le_bytes());
    }

    pub fn profiler(self: &Arc<Self>, files: &[&Path]) -> Profiler {
        let mut symbols = Symbols::default();
        files.iter().for_each(|file| drop(symbols.add(file)));
        let settings = Settings { hz: 99, budget: None, labels: Vec::new() };
        Profiler::start(self.clone(), symbols.into(), settings, || ()).unwrap()
    }
}

pub fn registers(cr3: u64, rip: u64) -> Registers {
    let ring = if rip >> 63 == 0 { Ring::User } else { Ring::Kernel };
    Registers { rip, gpr: [0; 16], tss: 0, cr3, paging: Paging::FourLevel, ring, is_64_bit: true }
}

/// The general registers with these two set.
pub fn pointers(rsp: u64, rbp: u64) -> [u64; 16] {
    let mut gpr = [0; 16];
    (gpr[RSP], gpr[RBP]) = (rsp, rbp);
    gpr
}

pub fn fold(recording: StackRecording) -> String {
    let mut text = Vec::new();
    recording.finish().write_folded(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

/// The stack that one sample gives.
pub fn stack_at(profiler: &Profiler, registers: Registers) -> String {
    let recording = profiler.record_stacks();
    profiler.sampler(0).sample(&registers, Duration::from_micros(1), Duration::ZERO);
    fold(recording).strip_suffix(" 1\n").unwrap().into()
}

/// A program whose two functions, `near` and `far`, have a gap between them.
pub struct Program {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    _folder: tempfile::TempDir,
}

impl Program {
    pub fn build(name: &str, gap: u64, flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (source, path) = (folder.path().join("code.s"), folder.path().join(name));
        let function = |name| {
            format!(
                ".type {name},@function\n{name}: .cfi_startproc\nnop\nret\n.cfi_endproc\n.size {name},2\n"
            )
        };
        let (near, far) = (function("near"), function("far"));
        std::fs::write(&source, format!("{near}.fill {gap}\n{far}.ascii \"{name}\"\n")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-nostdlib", "-Wl,--build-id=sha1,-e0,-znoexecstack", "-o"]).arg(&path);
        assert!(compiler.arg(source).args(flags).status().unwrap().success());
        Self { bytes: std::fs::read(&path).unwrap(), path, _folder: folder }
    }

    pub fn address(&self, function: &str) -> u64 {
        let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*self.bytes);
        file.unwrap().symbol_by_name(function).unwrap().address()
    }

    /// The whole note: 16 bytes, and then the id.
    pub fn build_id_note(&self) -> &[u8] {
        let at = self.bytes.windows(8).position(|bytes| bytes == b"\x03\0\0\0GNU\0").unwrap();
        &self.bytes[at - 8..at + 28]
    }
}
