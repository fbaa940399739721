//! Runs a machine: starts its threads, waits for the end, and winds them down.

use std::io::{self, Write};
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use devices::traffic::Flow;
use engine::{Cpu, CpuState, Timing};
use sandbox::Role;
use sync::lock;
use vpmu::Vpmu;

use super::event_loop::EventLoop;
use super::keyboard::Keyboard;
use super::power::PowerButton;
use super::{Blueprint, Machine, Start};
use crate::board::{Board, Doorbell, Stopper};
use crate::ending::Ending;
use crate::host::console::Spool;
use crate::vcpu::{Observers, Vcpu, VcpuPlatform, spawn_pool};

/// The host's end of the serial port.
pub struct Console {
    /// Takes all that the guest prints, in batches, on a thread of its own.
    pub output: Box<dyn Write + Send>,
    /// Whether standard input goes to the guest. A terminal is in raw mode for the run.
    pub reads_stdin: bool,
}

impl Machine {
    /// Runs the guest to its end, with this thread confined to `role`. By then the console has been
    /// written out and the terminal restored.
    pub fn run(mut self, console: Console, role: Role) -> Result<Ending> {
        let mut signal_handler = self.signal_handler.take();
        let has_writable_disk = self.spec().disks.iter().any(|disk| !disk.is_read_only);
        let (stopper, pauser) = (self.stopper(), self.pauser());
        let (spool, accelerator) = (self.spool.clone(), self.accelerator.clone());
        let mut events = EventLoop::new(stopper.clone(), self.timeout)?;
        let writer = spawn_console_writer(spool.clone(), console.output, stopper.clone())?;
        let pool_size = self.spec().threads.filter(|&threads| threads < self.spec().cpus);
        let stats_output = std::mem::take(&mut self.stats_output);
        let (board, vcpus) = self.into_vcpus();
        let keyboard = console.reads_stdin.then(|| connect_keyboard(board.clone())).transpose()?;

        let mut threads = Vec::new();
        let spawned = match pool_size {
            Some(size) => spawn_pool(vcpus, size, pauser.clone()),
            None => vcpus
                .into_iter()
                .map(|vcpu| {
                    vcpu.spawn(accelerator.role(), accelerator.runner_maker(), pauser.clone())
                })
                .collect(),
        };
        for thread in spawned {
            match thread {
                Ok(thread) => threads.push(thread),
                Err(error) => stopper.stop(Ending::Failure(error)),
            }
        }
        sandbox::seal(role).context("cannot confine the main thread")?;
        if pauser.is_requested() {
            // The guest starts paused, and its clock and devices stop only once someone waits.
            let _ = pauser.hold().wait();
        }
        let button = PowerButton::new(&board, has_writable_disk);
        let take_signal = |signal| match &mut signal_handler {
            Some(handler) => handler(signal),
            None => button.take_signal(signal),
        };
        let ending = events.wait_for_ending(take_signal, || {
            board.tick();
            button.look();
        })?;

        board.doorbells.iter().for_each(Doorbell::ring);
        pauser.end();
        spool.close();
        let is_done = || writer.is_finished() && threads.iter().all(JoinHandle::is_finished);
        let ending = button.explain(events.wind_down(ending, is_done)?);
        drop(keyboard);
        let finished = threads.into_iter().filter(JoinHandle::is_finished);
        stats_output
            .write(finished.filter_map(|thread| thread.join().ok()), board.clock.host_khz())?;
        // The guest's last words may be the ones that could not be written.
        let late_failure = writer.is_finished().then(|| writer.join().ok()?.err()).flatten();
        Ok(match (ending, late_failure) {
            (ending @ (Ending::Signal(_) | Ending::Failure(_)), _) | (ending, None) => ending,
            (_, Some(error)) => console_failure(&error),
        })
    }

    /// Closes the board to new devices, and gives each vCPU its view of it.
    pub(super) fn into_vcpus(self) -> (Arc<Board>, Vec<Vcpu>) {
        let board = Arc::new(self.board);
        let ram = engine::Ram::new(board.ram.clone());
        if self.accelerator.is_kvm() && board.doorbells.len() > 1 {
            ram.expect_unseen_writes();
        }
        if let Some(prepare) = ram.preparer() {
            // Without it, the vCPUs do that themselves.
            let _ = sandbox::spawn(Role::Compute, "ram", prepare);
        }
        // The hook lives in the mapping that `ram` holds, so a strong reference would be a cycle.
        let (watcher, traffic) = (Arc::downgrade(&ram), board.traffic.clone());
        devices::watch_writes(&board.ram, move |address, length| {
            traffic.add(Flow::DmaWriteBytes, length as u64);
            if let Some(ram) = watcher.upgrade() {
                ram.note_write(address, length);
            }
        });

        let Blueprint { spec, pmu, cpuid, .. } = &*self.blueprint;
        let shared = engine::Shared::new(ram);
        let msrs = self.blueprint.msrs();
        let speculation = self.blueprint.speculation();
        let mut entry = match &self.start {
            Start::Boot(entry) => Some(CpuState::clone(entry)),
            Start::Resume { .. } => None,
        };
        let vcpus = self.observers.into_iter().enumerate().map(|(index, observers)| {
            let mut cpu = Cpu::new(&shared, cpuid.clone(), Vpmu::new(pmu), index as u32);
            cpu.speculation = speculation;
            cpu.engine.timing = Some(Timing::new(board.clock, spec.cycles_are_time()));
            let platform = VcpuPlatform::new(board.clone(), index, msrs.clone());
            Vcpu::new(
                cpu,
                cpuid.clone(),
                platform,
                entry.take(),
                Observers::new(observers.into_iter()),
            )
        });
        let mut vcpus: Vec<_> = vcpus.collect();
        if let Start::Resume { tsc, vcpus: saved } = self.start {
            board.clock.set(tsc);
            vcpus.iter_mut().zip(saved).for_each(|(vcpu, saved)| vcpu.restore(saved));
            board.pci.resume();
            board.announce_generation();
        }
        (board, vcpus)
    }
}

fn connect_keyboard(board: Arc<Board>) -> Result<Keyboard> {
    let stopper = board.stopper.clone();
    Keyboard::connect(move |input| lock(&board.serial).receive(input), stopper)
}

fn spawn_console_writer(
    spool: Spool,
    mut output: Box<dyn Write + Send>,
    stopper: Stopper,
) -> Result<JoinHandle<io::Result<()>>> {
    let write = move || {
        spool.drain_into(&mut output).inspect_err(|error| stopper.stop(console_failure(error)))
    };
    sandbox::spawn(Role::Compute, "console", write)
        .context("cannot start the thread that writes the console")
}

fn console_failure(error: &io::Error) -> Ending {
    match error.kind() {
        // The reader has seen enough, as `head` does.
        io::ErrorKind::BrokenPipe => Ending::Signal(libc::SIGPIPE),
        _ => Ending::Failure(anyhow::anyhow!("cannot write the guest's console: {error}")),
    }
}
