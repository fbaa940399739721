//! The VM generation ID, which is new in each process, so that clones of a snapshot can tell apart.
//!
//! Linux reseeds its random numbers from it, but on a worker thread, some time after the interrupt.
//! So the ID is a register and not RAM: we see it being read, and keep ring 3 still until then.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use snapshot::{Section, State, StateError};
use sync::lock;

/// How long ring 3 waits for a guest that does not answer.
const PATIENCE: Duration = Duration::from_secs(5);

/// Saved only for a guest that has read the ID. The ID itself is not.
#[derive(Serialize, Deserialize)]
struct GenerationState {}

impl State for GenerationState {
    const KIND: &'static str = "generation";
    const VERSION: u32 = 1;
}

pub struct Generation {
    id: [u8; 16],
    /// Whether the guest has read any generation's ID, and whether this one's.
    has_driver: AtomicBool,
    was_read: AtomicBool,
    holds_ring_3: AtomicBool,
    /// Which vCPUs are at work in the kernel meanwhile. One may have read the ID, and not used it yet.
    is_busy: Vec<AtomicBool>,
    held_since: Mutex<Option<Instant>>,
}

impl Generation {
    pub const SECTION: &str = GenerationState::KIND;

    pub fn new(cpus: u32) -> Result<Self> {
        let mut id = [0; 16];
        getrandom(&mut id, GetRandomFlags::empty()).context("cannot draw a generation ID")?;
        Ok(Self {
            id,
            has_driver: false.into(),
            was_read: false.into(),
            holds_ring_3: false.into(),
            is_busy: (0..cpus).map(|_| false.into()).collect(),
            held_since: Mutex::default(),
        })
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        for (byte, offset) in data.iter_mut().zip(offset as usize..) {
            *byte = self.id.get(offset).copied().unwrap_or(0);
        }
        self.has_driver.store(true, SeqCst);
        self.was_read.store(true, SeqCst);
    }

    pub fn save(&self) -> Option<Section> {
        self.has_driver.load(SeqCst).then(|| Section::new(&GenerationState {}))
    }

    /// The caller must then interrupt the guest.
    pub fn restore(&self, section: &Section) -> Result<(), StateError> {
        let GenerationState {} = section.decode()?;
        self.has_driver.store(true, SeqCst);
        self.holds_ring_3.store(true, SeqCst);
        Ok(())
    }

    pub fn holds_ring_3(&self) -> bool {
        self.holds_ring_3.load(SeqCst)
    }

    /// Notes whether a vCPU has work in the kernel. Returns true if that ends the hold.
    pub fn set_busy(&self, cpu: usize, is_busy: bool) -> bool {
        self.is_busy[cpu].store(is_busy, SeqCst);
        self.was_read.load(SeqCst)
            && !self.is_busy.iter().any(|is_busy| is_busy.load(SeqCst))
            && self.holds_ring_3.swap(false, SeqCst)
    }

    /// Ends a hold that has lasted too long, not counting pauses. Returns true if it did.
    pub fn give_up_if_overdue(&self, is_paused: bool) -> bool {
        let mut since = lock(&self.held_since);
        since.take_if(|_| is_paused);
        let is_over = since.get_or_insert_with(Instant::now).elapsed() > PATIENCE
            && self.holds_ring_3.swap(false, SeqCst);
        if is_over && !self.was_read.load(SeqCst) {
            log::warn!(
                "the guest has not read its new generation ID, so its random numbers may repeat"
            );
        }
        is_over
    }
}
