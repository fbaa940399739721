//! A halted vCPU lends its cached code to the others.
//!
//! Linux starts each new process on an idle CPU, so even a serial build visits them all, and each
//! would translate the same programs. Instead, a vCPU that meets code which it lacks trades its caches
//! for the fullest that lie idle. Only vCPUs that really run at once translate the same code twice.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use sync::lock;

use crate::Engine;
use crate::code::CodeCache;
use crate::memory::tlb::Tlb;
use crate::memory::watch::Watcher;

/// Code, with the TLB that leads to it and the mail that keeps it true.
struct Caches {
    code: Box<CodeCache>,
    tlb: Tlb,
    watcher: Arc<Watcher>,
    /// The vCPU whose address translations the TLB has, if it has missed none of its flushes.
    owner: Option<u32>,
}

/// The caches that lie idle: one set for each vCPU that has lent its own.
#[derive(Default)]
pub(crate) struct Shelf {
    idle: Mutex<Vec<Caches>>,
    /// The most translations that any of them has.
    fullest: AtomicUsize,
}

impl Shelf {
    fn with<T>(&self, change: impl FnOnce(&mut Vec<Caches>) -> T) -> T {
        let mut idle = lock(&self.idle);
        let result = change(&mut idle);
        self.fullest.store(idle.iter().map(|it| it.code.translations).max().unwrap_or(0), Relaxed);
        result
    }
}

fn fullest(idle: &[Caches]) -> Option<usize> {
    (0..idle.len()).max_by_key(|&index| idle[index].code.translations)
}

/// One engine's dealings with the shelf.
pub(crate) struct Lender {
    pub shelf: Arc<Shelf>,
    /// What takes the place of its TLB while that is lent, and `None` meanwhile.
    placeholder: Option<Tlb>,
}

impl Lender {
    pub fn new(shelf: Arc<Shelf>) -> Self {
        Self { shelf, placeholder: Some(Tlb::new(0)) }
    }
}

impl Engine {
    /// Beside KVM, a cache is true only for the vCPU that has been comparing it with memory.
    fn may_lend(&self) -> bool {
        self.ram.watch.watchers() > 1 && !self.ram.watch.has_unseen_writes()
    }

    /// Puts its caches on the shelf. It must not be running.
    pub(crate) fn lend(&mut self) {
        if self.may_lend()
            && let Some(placeholder) = self.lender.placeholder.take()
        {
            let tlb = std::mem::replace(&mut self.tlb, placeholder);
            let (code, watcher) = (self.code.take().unwrap_or_default(), self.watcher.clone());
            let caches = Caches { code, tlb, watcher, owner: Some(self.apic_id) };
            self.lender.shelf.with(|idle| idle.push(caches));
        }
    }

    /// Takes back the caches that it has lent, or else the best of the rest.
    pub(crate) fn reclaim(&mut self) {
        if self.lender.placeholder.is_some() {
            return;
        }
        let mut caches = self.lender.shelf.with(|idle| {
            let own = idle.iter().position(|it| it.owner == Some(self.apic_id));
            let index = own.or_else(|| fullest(idle)).expect("each lender has left a set");
            idle.swap_remove(index)
        });
        if caches.owner != Some(self.apic_id) {
            caches.tlb.flush_all();
        }
        self.lender.placeholder = Some(std::mem::replace(&mut self.tlb, caches.tlb));
        (self.code, self.watcher) = (Some(caches.code), caches.watcher);
    }

    /// Trades `code`, which it is running from, for a fuller cache if one lies idle. If it does, the
    /// new one's mail must be read next.
    pub(crate) fn borrow_fuller(&mut self, code: &mut Box<CodeCache>) -> bool {
        if self.lender.shelf.fullest.load(Relaxed) <= code.translations || !self.may_lend() {
            return false;
        }
        let has_traded = self.lender.shelf.with(|idle| {
            let Some(index) = fullest(idle) else { return false };
            let theirs = &mut idle[index];
            self.watcher.leave();
            std::mem::swap(code, &mut theirs.code);
            std::mem::swap(&mut self.tlb, &mut theirs.tlb);
            std::mem::swap(&mut self.watcher, &mut theirs.watcher);
            theirs.owner = None;
            true
        });
        if has_traded {
            self.watcher.enter();
            self.tlb.flush_all();
            self.serialized = true;
        }
        has_traded
    }
}
