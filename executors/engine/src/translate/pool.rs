//! The memory for translations, which a VM's vCPUs draw on as they need it.
//!
//! When none is left, the vCPU that does least with what it holds loses its oldest code. So one
//! large program gets nearly all of it, whichever vCPU it moves to.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use sync::lock;

use super::site::Sites;
use super::store::{MOST_CHUNKS, Store};

/// In MiB: what a VM's vCPUs share, what each needs of that for its TLB and its other tables, and
/// what a chunk of code takes together with its own. Copies of guest code come out of it too.
const BUDGET: usize = 100;
const TABLES: usize = 6;
const CHUNK_COST: usize = 3;

/// One vCPU's part of the pool.
pub(super) struct Share {
    /// Its vCPU holds this while it translates or runs translated code. Others only try for it.
    store: Mutex<Store>,
    chunks: AtomicUsize,
    /// The bytes that its vCPU spends on copies of guest code.
    copies: AtomicUsize,
    /// The instructions that it has run, halved whenever any vCPU takes a chunk.
    work: AtomicU64,
    /// Another vCPU wanted a chunk of this one's, and found it busy.
    is_asked: AtomicBool,
}

impl Share {
    #[inline]
    pub fn open(&self, pool: &Pool) -> MutexGuard<'_, Store> {
        let mut store = lock(&self.store);
        if self.is_asked.load(Relaxed) {
            lock(&pool.0).shrink(self, &mut store);
        }
        store
    }

    pub fn declare_copies(&self, bytes: usize) {
        self.copies.store(bytes, Relaxed);
    }

    #[inline]
    pub fn credit(&self, instructions: u64) {
        // Losing a halving now and then is cheaper than a locked addition.
        self.work.store(self.work.load(Relaxed) + instructions, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Pool(Mutex<Ledger>);

#[derive(Default)]
struct Ledger {
    shares: Vec<Weak<Share>>,
    /// The tables of evicted chunks. Freed, they would stay in their thread's part of the heap.
    spare: Vec<Sites>,
}

impl Pool {
    pub(super) fn join(&self, store: Store) -> Arc<Share> {
        let share = Arc::new(Share {
            store: Mutex::new(store),
            chunks: AtomicUsize::new(0),
            copies: AtomicUsize::new(0),
            work: AtomicU64::new(0),
            is_asked: AtomicBool::new(false),
        });
        let shares = &mut lock(&self.0).shares;
        shares.retain(|share| share.strong_count() != 0);
        shares.push(Arc::downgrade(&share));
        share
    }

    /// Adds a chunk to `store`, which is `share`'s, unless that has to wait for another of the
    /// VM's `vcpus` to give one up.
    #[cold]
    pub(super) fn grow(&self, share: &Share, store: &mut Store, vcpus: usize) {
        let mut ledger = lock(&self.0);
        let shares: Vec<_> = ledger.shares.iter().filter_map(Weak::upgrade).collect();
        let copies = shares.iter().map(|share| share.copies.load(Relaxed)).sum::<usize>() >> 20;
        let limit = (BUDGET.saturating_sub(vcpus * TABLES + copies) / CHUNK_COST).max(2 * vcpus);
        if store.chunks() == MOST_CHUNKS {
            ledger.shrink(share, store);
        }
        let held = || shares.iter().map(|share| share.chunks.load(Relaxed)).sum::<usize>();
        while held() >= limit {
            let work_per_chunk = |share: &Arc<Share>| {
                let chunks = share.chunks.load(Relaxed) as u64;
                if chunks > 1 { share.work.load(Relaxed) / chunks } else { u64::MAX }
            };
            let Some(idlest) = shares.iter().min_by_key(|share| work_per_chunk(share)) else {
                return;
            };
            if std::ptr::eq(share, &**idlest) {
                ledger.shrink(share, store);
            } else if let Ok(mut theirs) = idlest.store.try_lock() {
                ledger.shrink(idlest, &mut theirs);
            } else {
                return idlest.is_asked.store(true, Relaxed);
            }
        }
        shares.iter().for_each(|share| share.work.store(share.work.load(Relaxed) / 2, Relaxed));
        ledger.spare.truncate(limit - held());
        store.grow(ledger.spare.pop().unwrap_or_else(Sites::new));
        share.chunks.store(store.chunks(), Relaxed);
    }

    /// Takes back all of `store`, which is `share`'s.
    pub(super) fn take_all(&self, share: &Share, store: &mut Store) {
        lock(&self.0).take(share, store, store.chunks());
    }
}

impl Ledger {
    /// An eviction looks at every link that stays, so it takes an eighth of the chunks at once.
    #[cold]
    fn shrink(&mut self, share: &Share, store: &mut Store) {
        self.take(share, store, store.chunks().div_ceil(8));
    }

    fn take(&mut self, share: &Share, store: &mut Store, chunks: usize) {
        for mut sites in store.evict(chunks) {
            sites.clear();
            self.spare.push(sites);
        }
        share.chunks.store(store.chunks(), Relaxed);
        share.is_asked.store(false, Relaxed);
    }
}
