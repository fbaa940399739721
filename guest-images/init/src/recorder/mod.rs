//! `perfvisor record`: samples a command and all that it starts, and sends the records to the host.

mod ring;

use std::fs;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::process::Command;
use std::sync::{Arc, mpsc};

use link::{KernelLayout, Link, LoadedModule, Message, Stream};
use rustix::event::Timespec;
use rustix::thread::{CpuSet, sched_getaffinity};

use self::ring::Ring;
use crate::children::Child;
use crate::command;
use crate::error::{Context, Result};
use crate::worker::{Waiter, Worker};

/// The most of a recording that is lost if the VM is stopped from outside.
const LONGEST_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
/// A whole PERF_RECORD_FINISHED_ROUND. It tells a reader how far it may sort the records by time.
const FINISHED_ROUND: [u8; 8] = [68, 0, 0, 0, 0, 0, 8, 0];

/// Launches `command` under the event that `attributes` describe.
///
/// The event is one that children inherit, and that an `exec` enables. It is opened on a thread that
/// starts nothing else, so nothing else is recorded.
pub fn launch(command: Command, attributes: Vec<u8>, link: &Arc<Link>) -> Result<(Worker, Child)> {
    let kernel = kernel_layout().unwrap_or_default();
    let (link, (report, outcome)) = (Arc::clone(link), mpsc::channel());
    let worker = Worker::start(move |waiter| {
        match open_rings(&attributes).and_then(|rings| Ok((rings, command::launch(command)?))) {
            Ok((rings, child)) => {
                let _ = link.send(Message::Recording(kernel));
                let _ = report.send(Ok(child));
                let records = Records { rings, waiter, round: Vec::new(), taken: 0, goes_on: true };
                let _ = link.send_stream(Stream::Samples, records);
            }
            Err(failure) => _ = report.send(Err(failure)),
        }
    })?;
    Ok((worker, outcome.recv().context("the recorder has ended")??))
}

fn open_rings(attributes: &[u8]) -> Result<Vec<Ring>> {
    let online = sched_getaffinity(None).context("cannot count the guest's CPUs")?;
    let cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| online.is_set(cpu));
    cpus.map(|cpu| Ring::open(attributes, cpu)).collect::<io::Result<_>>().context(
        "the guest's kernel cannot sample branches, which takes Linux 5.12 or later with \
         CONFIG_PERF_EVENTS; `perfvisor fetch-kernel` gets one",
    )
}

/// The rings' records, a round at a time.
struct Records {
    rings: Vec<Ring>,
    waiter: Waiter,
    round: Vec<u8>,
    taken: usize,
    goes_on: bool,
}

impl Read for Records {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.taken == self.round.len() && self.goes_on {
            let events: Vec<_> = self.rings.iter().map(Ring::as_fd).collect();
            self.goes_on = self.waiter.wait(&events, Some(&LONGEST_WAIT));
            self.taken = 0;
            self.round.clear();
            self.rings.iter_mut().for_each(|ring| ring.drain_into(&mut self.round));
            if !self.round.is_empty() {
                self.round.extend(FINISHED_ROUND);
            }
        }
        (&self.round[self.taken..]).read(buffer).inspect(|length| self.taken += length)
    }
}

fn kernel_layout() -> Option<KernelLayout> {
    let hex = |text: &str| u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok();
    let memory = fs::read_to_string("/proc/iomem").ok()?;
    let range = |name| memory.lines().find_map(|line| line.strip_suffix(name)?.split_once('-'));
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    let modules = modules.lines().filter_map(|line| {
        let [name, size, _, _, _, address, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(LoadedModule { name: name.into(), address: hex(address)?, size: size.parse().ok()? })
    });
    Some(KernelLayout {
        start: hex(range(" : Kernel code")?.0)?,
        last: hex(range(" : Kernel data")?.1)?,
        modules: modules.collect(),
    })
}
