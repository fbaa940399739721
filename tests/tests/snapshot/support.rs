//! A VM with an API, the guest that checks its own state, and snapshots taken apart.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ciborium::Value;
use perfvisor_tests::{Run, Running, Scratch, Vm, fleet};
use rustix::process::Signal;
use snapshot::{Reader, Section, Writer};

pub const SOCKET: &str = "vm.sock";
/// What `keeper.c` exits with once it has found its state intact.
const KEPT: i32 = 1;

/// `perfvisor` in `scratch`, with space-separated `arguments`.
pub fn perfvisor(scratch: &Scratch, arguments: &str) -> Vm {
    Vm::new().dir(scratch.path()).args(arguments.split_whitespace()).limit(Duration::from_secs(400))
}

/// Starts `vm` with its API on [`SOCKET`], and waits until that listens.
#[track_caller]
pub fn serve(scratch: &Scratch, vm: Vm) -> Running {
    let mut running = vm.args(["--api", SOCKET]).spawn();
    let listens = || std::os::unix::net::UnixStream::connect(scratch.join(SOCKET)).is_ok();
    let is_up = fleet::eventually("the API", || {
        listens().then_some(true).or_else(|| running.has_ended().then_some(false))
    });
    assert!(is_up, "{}", running.wait());
    running
}

pub fn ctl(scratch: &Scratch, action: &str) -> Run {
    perfvisor(scratch, &format!("ctl --api {SOCKET} {action}")).run()
}

/// Ends a VM, and returns all that its guest had printed.
pub fn stop(vm: Running) -> String {
    vm.signal(Signal::TERM);
    vm.wait().stdout().into_owned()
}

/// Starts `keeper.c` with `arguments`, and waits until it has set its state up.
pub fn keeper(scratch: &Scratch, arguments: &str) -> Running {
    let flags = "-m32 -O1 -ffreestanding -fno-pie -fno-stack-protector -fno-toplevel-reorder \
                 -fno-asynchronous-unwind-tables -mgeneral-regs-only -nostdlib -static \
                 -Wl,-Ttext-segment=0x100000,--build-id=none,-z,noseparate-code";
    scratch.compile("keeper.c", &flags.split_whitespace().collect::<Vec<_>>());
    let machine = format!("--kernel keeper --vpmu lbr --memory 4M --accel soft {arguments}");
    let mut vm = serve(scratch, perfvisor(scratch, &machine));
    vm.wait_for("ready\n");
    vm
}

/// Restores a snapshot of `keeper.c`, and has it check its state.
#[track_caller]
pub fn assert_kept(scratch: &Scratch, arguments: &str) {
    let run = perfvisor(scratch, &format!("--restore {arguments}")).stdin("!").run();
    assert_eq!(run.exits(KEPT).stdout(), "kept\n");
}

/// The contents of a snapshot.
#[derive(Clone)]
pub struct Saved {
    pub sections: Vec<Section>,
    pub ram: Vec<(u64, Vec<u8>)>,
}

impl Saved {
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let mut reader = Reader::new(BufReader::new(File::open(path).unwrap())).unwrap();
        let sections = reader.state().unwrap();
        let run = || reader.ram().unwrap().map(|(address, bytes)| (address, bytes.to_vec()));
        Self { sections, ram: std::iter::from_fn(run).collect() }
    }

    /// Writes it with correct checksums, whatever it holds.
    pub fn write(&self, path: PathBuf) {
        let mut writer = Writer::new(Vec::new(), &self.sections).unwrap();
        self.ram.iter().for_each(|(address, bytes)| writer.ram(*address, bytes).unwrap());
        fs::write(path, writer.finish().unwrap()).unwrap();
    }

    /// The state in each section of `kind`.
    pub fn states(&self, kind: &str) -> Vec<Value> {
        self.sections.iter().filter(|section| section.kind() == kind).map(decode).collect()
    }

    /// Replaces the value at a path such as `vcpu/core/gpr/0`, in the first section of its kind.
    #[track_caller]
    pub fn with(&self, path: &str, value: impl Into<Value>) -> Self {
        let (mut changed, (kind, path)) = (self.clone(), path.split_once('/').unwrap());
        let section = changed.sections.iter_mut().find(|section| section.kind() == kind).unwrap();
        let (mut state, mut body) = (decode(section), Vec::new());
        *field(&mut state, path) = value.into();
        ciborium::into_writer(&state, &mut body).unwrap();
        *section = Section::from_parts(kind, section.version(), body);
        changed
    }

    /// Asserts that nothing but the time differs.
    #[track_caller]
    pub fn assert_same(&self, other: &Self) {
        assert_eq!(self.sections.len(), other.sections.len());
        for (ours, theirs) in self.sections.iter().zip(&other.sections) {
            if ours.kind() != "clock" && ours != theirs {
                panic!("{} went from {:x?} to {:x?}", ours.kind(), decode(ours), decode(theirs));
            }
        }
        assert!(self.ram == other.ram, "the RAM differs");
    }
}

fn decode(section: &Section) -> Value {
    ciborium::from_reader(section.body()).unwrap()
}

#[track_caller]
pub fn field<'a>(state: &'a mut Value, path: &str) -> &'a mut Value {
    path.split('/').fold(state, |value, step| match value {
        Value::Array(items) => &mut items[step.parse::<usize>().unwrap()],
        Value::Map(fields) => {
            &mut fields.iter_mut().find(|(name, _)| name.as_text() == Some(step)).expect(step).1
        }
        _ => panic!("nothing lies below {step}"),
    })
}

#[track_caller]
pub fn number(state: &mut Value, path: &str) -> u64 {
    field(state, path).as_integer().unwrap().try_into().unwrap()
}

/// IA32_LBR_CTL and the number of records, from the XSAVES image in a `pmu` section.
pub fn lbrs(mut pmu: Value) -> (u64, usize) {
    const COMPONENT: usize = 576;
    let image = field(&mut pmu, "lbr_image").as_bytes().unwrap();
    let (control, entries) = (&image[COMPONENT..], &image[COMPONENT + 40..]);
    let records = entries.chunks(24).filter(|entry| entry.iter().any(|&byte| byte != 0));
    (u64::from_le_bytes(*control.first_chunk().unwrap()), records.count())
}
