//! The GPU as a PCI device: a thread that runs its work, between the commands that vCPUs give it.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use abi::transport::DEVICE_GPU;
pub use gpu_device::Policy;
use gpu_device::{Gpu, Progress};

use crate::command::{Bus, CommandSet, Request, Result};
use crate::lock;
use crate::traffic::Flow;

/// The cycles that the thread runs at a time, and so the longest that a command has to wait.
const BATCH_CYCLES: u64 = 8192;

/// The device. Dropping it ends its thread.
pub struct GpuProfiler(Arc<Shared>);

struct Shared {
    /// `None` once the device has been dropped.
    gpu: Mutex<Option<Gpu>>,
    /// Held while waiting for `gpu`. A mutex is not fair, so without this the thread would take
    /// `gpu` straight back after each batch, and a vCPU could wait for a whole dispatch.
    turnstile: Mutex<()>,
    has_work: Condvar,
    epoch: Instant,
}

/// What runs a [`GpuProfiler`]'s work.
pub struct Worker {
    shared: Arc<Shared>,
    bus: Bus,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Gpu>> {
        let _turn = lock(&self.turnstile);
        lock(&self.gpu)
    }

    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }
}

impl GpuProfiler {
    /// An idle GPU, whose reservations are held in the name of `vm`.
    pub fn new(vm: u32, policy: Policy, bus: Bus) -> (Self, Worker) {
        let shared = Arc::new(Shared {
            gpu: Mutex::new(Some(Gpu::new(vm, policy))),
            turnstile: Mutex::new(()),
            has_work: Condvar::new(),
            epoch: Instant::now(),
        });
        (Self(shared.clone()), Worker { shared, bus })
    }

    fn with_gpu<T>(&self, action: impl FnOnce(&mut Gpu) -> T) -> T {
        action(self.0.lock().as_mut().expect("only dropping the device takes it"))
    }
}

impl CommandSet for GpuProfiler {
    const DEVICE_ID: u16 = DEVICE_GPU;

    fn execute(&mut self, request: &mut Request<'_>) -> Result {
        self.with_gpu(|gpu| {
            let outcome =
                gpu.execute(request.op, &mut request.handle, request.payload, self.0.now());
            if gpu.is_busy() {
                self.0.has_work.notify_one();
            }
            outcome
        })
    }

    fn reset(&mut self) {
        self.with_gpu(Gpu::reset);
    }
}

impl Drop for GpuProfiler {
    fn drop(&mut self) {
        *self.0.lock() = None;
        self.0.has_work.notify_one();
    }
}

impl Worker {
    /// Starts the thread.
    pub fn spawn(self) -> io::Result<()> {
        sandbox::spawn(sandbox::Role::Compute, "gpu", move || while self.run_batch() {}).map(drop)
    }

    /// Waits for work and does some. Returns false once the device is gone.
    fn run_batch(&self) -> bool {
        let is_idle = |gpu: &mut Option<Gpu>| gpu.as_ref().is_some_and(|gpu| !gpu.is_busy());
        let guard = self.shared.has_work.wait_while(self.shared.lock(), is_idle);
        let mut guard = guard.unwrap_or_else(PoisonError::into_inner);
        let Some(gpu) = guard.as_mut() else { return false };
        let Progress { dispatches, instructions, read_bytes, write_bytes, wants_interrupt } =
            gpu.run(BATCH_CYCLES, &|| self.shared.now());
        // Under the lock, so that whoever sees a dispatch end also sees its traffic.
        self.bus.traffic.add(Flow::GpuDispatches, dispatches);
        self.bus.traffic.add(Flow::GpuInstructions, instructions);
        self.bus.traffic.add(Flow::GpuReadBytes, read_bytes);
        self.bus.traffic.add(Flow::GpuWriteBytes, write_bytes);
        drop(guard);
        if wants_interrupt {
            self.bus.msix.signal(0);
        }
        true
    }
}
