//! Restoring from snapshots whose checksums are right and whose contents are not.

use std::io::Cursor;
use std::sync::LazyLock;
use std::thread;

use choices::Rng;
use clap::Parser;
use snapshot::{Reader, Section, Writer};

use super::*;
use crate::boot::{Boot, Kernel};
use crate::cli::Cli;
use crate::config::MachineConfig;
use crate::instance::Instance;

const MACHINE: &str = "perfvisor --accel soft --cpus 2 --memory 16M --vpmu lbr --entropy \
    --device gpu-profiler --device perfmon --device sampler";

/// A snapshot, taken apart.
#[derive(Clone)]
struct Parts {
    sections: Vec<Section>,
    ram: Vec<(u64, Vec<u8>)>,
}

impl Parts {
    /// The built-in guest, some way into its work.
    fn original() -> Self {
        let kernel = Kernel::embedded("built-in", guest_images::BUILTIN).unwrap();
        let boot = Boot { kernel, initrd: None, cmdline: String::new() };
        let instance =
            Instance::boot(&Cli::parse_from(MACHINE.split_whitespace()).machine, boot, None);
        let file = run_and_save(instance.unwrap().machine, 500_000);
        let mut reader = Reader::new(&file[..]).unwrap();
        let (sections, mut ram) = (reader.state().unwrap(), Vec::new());
        while let Some((address, bytes)) = reader.ram().unwrap() {
            ram.push((address, bytes.to_vec()));
        }
        Self { sections, ram }
    }

    fn change(&mut self, rng: &mut Rng) {
        let [index, other] = [(); 2].map(|()| rng.usize(..self.sections.len()));
        let section = &self.sections[index];
        let (mut version, mut body) = (section.version(), section.body().to_vec());
        match rng.u8(..32) {
            0 => return self.sections.swap(index, other),
            1 if index != other => return drop(self.sections.remove(index)),
            2 => return self.sections.insert(other, section.clone()),
            3 => return self.ram.push((rng.u64(..) >> rng.u8(..64), vec![1; rng.usize(..5000)])),
            4 => version = rng.u32(..3),
            5 | 6 => {
                let start = rng.usize(..=body.len());
                let end = body.len().min(start + rng.usize(..10));
                body.splice(start..end, (0..rng.usize(..10)).map(|_| rng.u8(..)));
            }
            _ => body = section.mutated(|| rng.u64(..)).body().to_vec(),
        }
        self.sections[index] = Section::from_parts(section.kind(), version, body);
    }

    fn file(&self) -> Vec<u8> {
        let mut writer = Writer::new(Vec::new(), &self.sections).unwrap();
        self.ram.iter().for_each(|(address, bytes)| writer.ram(*address, bytes).unwrap());
        writer.finish().unwrap()
    }
}

fn restore(file: &[u8]) -> Result<Machine> {
    static HOST: LazyLock<MachineConfig> =
        LazyLock::new(|| Cli::parse_from(["perfvisor", "--accel", "soft"]).machine);
    Ok(Instance::restore(&HOST, Cursor::new(file))?.machine)
}

fn run_and_save(machine: Machine, instructions: u64) -> Vec<u8> {
    let (blueprint, pauser) = (machine.blueprint(), machine.pauser());
    let (_board, mut vcpus) = machine.into_vcpus();
    vcpus.iter_mut().for_each(|vcpu| vcpu.run_briefly(instructions));
    thread::scope(|scope| {
        let hold = pauser.hold();
        scope.spawn(|| pauser.park(vcpus));
        let mut file = Vec::new();
        Snapshot::take(&blueprint, hold.wait().unwrap()).unwrap().write(&mut file).unwrap();
        file
    })
}

/// A changed snapshot must be refused in one line, or give a machine that runs in the engine and can
/// be saved and restored again. Returns whether it was restored.
pub fn fuzz(input: &[u8]) -> bool {
    static ORIGINAL: LazyLock<Parts> = LazyLock::new(Parts::original);
    let (mut parts, mut rng) = (ORIGINAL.clone(), Rng::from_bytes(input));
    let damages_the_file = rng.u8(..16) == 0;
    (0..rng.u8(1..5)).for_each(|_| parts.change(&mut rng));
    let mut file = parts.file();
    if damages_the_file {
        let at = rng.usize(..file.len()) >> rng.u8(..8);
        match rng.u8(..) {
            ..64 => file.truncate(at),
            mask => file[at] ^= mask.rotate_left(rng.u32(..8)),
        }
    }
    match restore(&file) {
        Err(error) => {
            let message = format!("{error:#}");
            assert!(message.len() < 2000 && !message.contains(char::is_control), "{message:?}");
            false
        }
        Ok(machine) => {
            assert!(!damages_the_file, "damage went unnoticed");
            // A save reads all of RAM, which can be a terabyte.
            if machine.spec().memory.bytes() <= 64 << 20 {
                restore(&run_and_save(machine, 2000)).expect("what was saved can be restored");
            }
            true
        }
    }
}

#[test]
fn a_randomly_changed_snapshot_is_refused_or_runs() {
    let restored = choices::inputs(100, 64).filter(|input| fuzz(input)).count();
    assert!((5..95).contains(&restored), "{restored} were restored");
}
