//! The GPU as a PCI device: a thread that runs its work, between the commands that vCPUs give it.

use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use abi::transport::DEVICE_GPU;
pub use gpu_device::Policy;
use gpu_device::{Gpu, Progress};
use snapshot::{Section, StateError};
use sync::lock;

use crate::mailbox::{Bus, MailboxDevice, Request, Result};
use crate::traffic::Flow;

/// The cycles that the thread runs at a time, and so the longest that a command has to wait.
const BATCH_CYCLES: u64 = 8192;

/// The device. Dropping it ends its thread.
pub struct GpuProfiler(Arc<Shared>);

struct Shared {
    /// `None` once the device has been dropped.
    gpu: Mutex<Option<Core>>,
    /// Held while waiting for `gpu`. A mutex is not fair, so without this the thread would take
    /// `gpu` straight back after each batch, and a vCPU could wait for a whole dispatch.
    turnstile: Mutex<()>,
    has_work: Condvar,
}

struct Core {
    gpu: Gpu,
    clock: Clock,
}

/// The device's time in nanoseconds. Like the guest's, it stands still in a pause.
struct Clock {
    earlier: u64,
    running_since: Option<Instant>,
}

impl Clock {
    fn now(&self) -> u64 {
        self.earlier + self.running_since.map_or(0, |start| start.elapsed().as_nanos() as u64)
    }
}

impl Core {
    fn is_idle(&self) -> bool {
        self.clock.running_since.is_none() || !self.gpu.is_busy()
    }
}

/// What runs a [`GpuProfiler`]'s work.
pub struct Worker {
    shared: Arc<Shared>,
    bus: Bus,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Core>> {
        let _turn = lock(&self.turnstile);
        lock(&self.gpu)
    }
}

impl GpuProfiler {
    /// An idle GPU, whose reservations are held in the name of `vm`.
    pub fn new(vm: u32, policy: Policy, bus: Bus) -> (Self, Worker) {
        let clock = Clock { earlier: 0, running_since: Some(Instant::now()) };
        let shared = Arc::new(Shared {
            gpu: Mutex::new(Some(Core { gpu: Gpu::new(vm, policy), clock })),
            turnstile: Mutex::new(()),
            has_work: Condvar::new(),
        });
        (Self(shared.clone()), Worker { shared, bus })
    }

    /// Runs `action` between two batches, and wakes the thread if that leaves it work.
    fn with_core<T>(&self, action: impl FnOnce(&mut Core) -> T) -> T {
        let mut guard = self.0.lock();
        let core = guard.as_mut().expect("only dropping the device takes it");
        let outcome = action(core);
        if !core.is_idle() {
            self.0.has_work.notify_one();
        }
        outcome
    }
}

impl MailboxDevice for GpuProfiler {
    const DEVICE_ID: u16 = DEVICE_GPU;

    fn execute(&mut self, request: &mut Request<'_>) -> Result {
        self.with_core(|Core { gpu, clock }| {
            gpu.execute(request.op, &mut request.handle, request.payload, clock.now())
        })
    }

    fn reset(&mut self) {
        self.with_core(|core| core.gpu.reset());
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.with_core(|Core { clock, .. }| {
            *clock = Clock { earlier: clock.now(), running_since: (!is_paused).then(Instant::now) };
        });
    }

    fn save(&self) -> Section {
        self.with_core(|core| core.gpu.save(core.clock.now()))
    }

    fn restore(&mut self, section: &Section) -> std::result::Result<(), StateError> {
        self.with_core(|core| core.gpu.restore(section).map(|now| core.clock.earlier = now))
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
        let is_idle = |core: &mut Option<Core>| core.as_ref().is_some_and(Core::is_idle);
        let guard = self.shared.has_work.wait_while(self.shared.lock(), is_idle);
        let mut guard = guard.unwrap_or_else(PoisonError::into_inner);
        let Some(Core { gpu, clock }) = guard.as_mut() else { return false };
        let Progress { dispatches, instructions, read_bytes, write_bytes, wants_interrupt } =
            gpu.run(BATCH_CYCLES, &|| clock.now());
        // Under the lock, so that whoever sees a dispatch end also sees its traffic, and no
        // interrupt follows a pause.
        self.bus.traffic.add(Flow::GpuDispatches, dispatches);
        self.bus.traffic.add(Flow::GpuInstructions, instructions);
        self.bus.traffic.add(Flow::GpuReadBytes, read_bytes);
        self.bus.traffic.add(Flow::GpuWriteBytes, write_bytes);
        if wants_interrupt {
            self.bus.msix.signal(0);
        }
        true
    }
}
