//! Notices writes to bytes that some vCPU has decoded.
//!
//! Each page has a mask of the 64-byte lines that hold decoded code. No TLB maps a marked page
//! for writing, so every write to one comes here, and one that touches a marked line tells all
//! vCPUs to drop the page. They read their mail between slices, which is soon enough: the
//! architecture promises cross-modified code only after a serialising instruction, and those
//! end the slice.
//!
//! A vCPU may still write a newly marked page through an old TLB entry until it has read its
//! mail. Epochs tell the marking vCPU when that window has closed; until then it compares bytes.
//!
//! An executor that runs on the host's MMU has no slices. It declares the frames that it holds, gets
//! mail about those alone, and is kicked for it.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex};

use sync::lock;
use zerocopy::FromZeros;

use crate::paging::{PAGE_MASK, PAGE_SHIFT};

/// The unit in which code is watched.
pub const LINE_SIZE: usize = 64;

/// A vCPU that sleeps through more notices than this starts afresh when it wakes.
const INBOX_LIMIT: usize = 16 * 1024;

/// A watcher's mail.
#[derive(Clone, Copy)]
pub enum Notice {
    /// This page frame now holds code: stop writing it through the TLB.
    Marked(u64),
    /// Code in this page frame was overwritten.
    Changed(u64),
    /// Notices were lost: assume both of the above of every page.
    Overflow,
}

/// What the watch knows of an executor that does not poll.
pub trait Holder: Send + Sync {
    /// Whether it may have `frame` mapped, or know it as code. It must say so before it does.
    fn holds(&self, frame: u64) -> bool;

    /// Has it read its mail soon.
    fn kick(&self);
}

/// One executor's end of the watch.
pub struct Watcher {
    holder: Option<Arc<dyn Holder>>,
    inbox: Mutex<Vec<Notice>>,
    has_mail: AtomicBool,
    /// The last epoch whose notices this vCPU has obeyed; `u64::MAX` while it is not running.
    obeyed: AtomicU64,
}

impl Watcher {
    /// The vCPU starts running. It must read its mail before it writes memory.
    pub fn enter(&self) {
        self.obeyed.store(0, SeqCst);
    }

    /// The vCPU stops running.
    pub fn leave(&self) {
        self.obeyed.store(u64::MAX, SeqCst);
    }

    fn post(&self, frame: u64, notice: fn(u64) -> Notice) {
        if self.holder.as_ref().is_some_and(|holder| !holder.holds(frame)) {
            return;
        }
        let mut inbox = lock(&self.inbox);
        match inbox.first() {
            Some(Notice::Overflow) => {}
            _ if inbox.len() == INBOX_LIMIT => *inbox = vec![Notice::Overflow],
            _ => inbox.push(notice(frame)),
        }
        self.has_mail.store(true, SeqCst);
        self.holder.iter().for_each(|holder| holder.kick());
    }

    fn obeyed(&self) -> u64 {
        let is_unconcerned = self.holder.is_some() && !self.has_mail.load(SeqCst);
        if is_unconcerned { u64::MAX } else { self.obeyed.load(SeqCst) }
    }
}

/// The marks on a VM's RAM.
pub struct CodeWatch {
    lines: Box<[AtomicU64]>,
    watchers: Mutex<Vec<Arc<Watcher>>>,
    watcher_count: AtomicUsize,
    /// Counts the pages that have been marked.
    epoch: AtomicU64,
    unseen_writes: AtomicBool,
}

impl CodeWatch {
    /// For the page frames below `pages`.
    pub fn new(pages: usize) -> Self {
        Self {
            lines: <[AtomicU64]>::new_box_zeroed_with_elems(pages).expect("there is memory"),
            watchers: Mutex::default(),
            watcher_count: AtomicUsize::new(0),
            epoch: AtomicU64::new(0),
            unseen_writes: AtomicBool::new(false),
        }
    }

    /// One more than the highest page frame number.
    pub fn pages(&self) -> usize {
        self.lines.len()
    }

    /// Adds a vCPU's engine, or with a `holder`, another of its executors.
    pub fn register(&self, holder: Option<Arc<dyn Holder>>) -> Arc<Watcher> {
        let watcher = Arc::new(Watcher {
            holder,
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            obeyed: AtomicU64::new(u64::MAX),
        });
        let mut watchers = lock(&self.watchers);
        watchers.retain(|other| Arc::strong_count(other) > 1);
        watchers.push(watcher.clone());
        let engines = watchers.iter().filter(|watcher| watcher.holder.is_none());
        self.watcher_count.store(engines.count(), SeqCst);
        watcher
    }

    /// How many vCPUs there are.
    pub fn watchers(&self) -> usize {
        self.watcher_count.load(SeqCst)
    }

    /// Says that some writes will go unreported.
    pub fn expect_unseen_writes(&self) {
        self.unseen_writes.store(true, SeqCst);
    }

    /// Whether that has been said.
    pub fn has_unseen_writes(&self) -> bool {
        self.unseen_writes.load(SeqCst)
    }

    /// Whether any line of `frame` is marked.
    #[inline]
    pub fn holds_code(&self, frame: u64) -> bool {
        self.lines[frame as usize].load(SeqCst) != 0
    }

    /// Marks `lines` of a page as code, before they are read. All later writes to them are seen
    /// once [`obeyed_by_all`](Self::obeyed_by_all) reaches the returned epoch.
    pub fn mark(&self, frame: u64, lines: u64) -> u64 {
        let watchers = lock(&self.watchers);
        if self.lines[frame as usize].fetch_or(lines, SeqCst) == 0 {
            watchers.iter().for_each(|watcher| watcher.post(frame, Notice::Marked));
            self.epoch.fetch_add(1, SeqCst);
        }
        self.epoch.load(SeqCst)
    }

    /// The last epoch after which no executor can write a page that was marked in it.
    pub fn obeyed_by_all(&self) -> u64 {
        let watchers = lock(&self.watchers);
        watchers.iter().map(|watcher| watcher.obeyed()).min().unwrap_or(u64::MAX)
    }

    /// Reports a write that has been made, and says whether it hit code.
    pub fn wrote(&self, address: u64, length: u64) -> bool {
        let ram_end = (self.lines.len() as u64) << PAGE_SHIFT;
        let end = address.saturating_add(length).min(ram_end);
        // Either a vCPU that marks these lines now reads the new bytes, or its mark is seen here.
        fence(SeqCst);
        let (mut first, mut hit) = (address, false);
        while first < end {
            let last = (first | PAGE_MASK).min(end - 1);
            let line = |address: u64| (address & PAGE_MASK) / LINE_SIZE as u64;
            let written = u64::MAX << line(first) & u64::MAX >> (63 - line(last));
            let frame = first >> PAGE_SHIFT;
            if self.lines[frame as usize].load(SeqCst) & written != 0 {
                let watchers = lock(&self.watchers);
                watchers.iter().for_each(|watcher| watcher.post(frame, Notice::Changed));
                self.lines[frame as usize].store(0, SeqCst);
                hit = true;
            }
            first = last + 1;
        }
        hit
    }

    /// Hands `watcher`'s notices to `obey`.
    #[inline]
    pub fn read_mail(&self, watcher: &Watcher, obey: impl FnMut(Notice)) {
        let epoch = self.epoch.load(SeqCst);
        if watcher.has_mail.load(SeqCst) {
            let mut inbox = lock(&watcher.inbox);
            watcher.has_mail.store(false, SeqCst);
            let notices = std::mem::take(&mut *inbox);
            drop(inbox);
            notices.into_iter().for_each(obey);
        }
        if watcher.obeyed.load(SeqCst) != epoch {
            watcher.obeyed.store(epoch, SeqCst);
        }
    }
}
