//! What one vCPU's stubs may do with each page frame: write it or execute it, and never both.
//!
//! That keeps the engine's copies of code true, and makes it enough to search code once.

use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use executor::paging::{PAGE_SHIFT, PAGE_SIZE};
use executor::watch::{CodeWatch, Holder, Notice, Watcher};
use rustc_hash::FxHashSet;
use zerocopy::FromZeros;

use super::disguises::{Disguise, Disguises};
use super::sensitive;
use crate::memory::Ram;
use crate::stub::MOST_STUBS;

// A frame's word has a bit for each stub that may have it mapped for writing, and these.
const WRITERS: u16 = (1 << MOST_STUBS) - 1;
const IS_CODE: u16 = 1 << MOST_STUBS;
const IS_SENSITIVE: u16 = IS_CODE << 1;

/// The most frames of code that another vCPU may still be writing.
const MOST_UNSETTLED: usize = 64;

pub type Page = [u8; PAGE_SIZE as usize];

struct Words {
    words: Box<[AtomicU16]>,
    kick: Box<dyn Fn() + Send + Sync>,
}

impl Holder for Words {
    fn holds(&self, frame: u64) -> bool {
        self.words[frame as usize].load(SeqCst) != 0
    }

    fn kick(&self) {
        (self.kick)();
    }
}

/// Code that has been read while another vCPU could still write it unseen.
struct Unsettled {
    frame: u64,
    epoch: u64,
    copy: Box<Page>,
}

/// What stubs must give up.
#[derive(Default)]
pub struct Revocations {
    pub everything: bool,
    /// The frames that may no longer be written, and the stubs that may have them.
    pub unwritable: FxHashSet<u64>,
    pub writers: u16,
    /// The frames whose code has changed.
    pub changed: FxHashSet<u64>,
}

pub struct Frames {
    watch: Arc<CodeWatch>,
    watcher: Arc<Watcher>,
    words: Arc<Words>,
    unsettled: Vec<Unsettled>,
    disguises: Disguises,
}

impl Frames {
    /// `kick` ends the vCPU's stretch, when there is something to revoke.
    pub fn new(
        watch: Arc<CodeWatch>,
        disguises: Disguises,
        kick: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let words = <[AtomicU16]>::new_box_zeroed_with_elems(watch.pages());
        let words =
            Arc::new(Words { words: words.expect("there is memory"), kick: Box::new(kick) });
        Self {
            watcher: watch.register(Some(words.clone())),
            watch,
            words,
            unsettled: Vec::new(),
            disguises,
        }
    }

    fn word(&self, frame: u64) -> &AtomicU16 {
        &self.words.words[frame as usize]
    }

    /// Whether stub number `stub` may map `frame`, which is RAM, for writing.
    pub fn allow_writing(&self, frame: u64, stub: usize) -> bool {
        if self.watch.holds_code(frame) {
            return false;
        }
        // Either a vCPU that marks it from now on sees the bit, or its mark is seen here.
        self.word(frame).fetch_or(1 << stub, SeqCst);
        !self.watch.holds_code(frame)
    }

    /// Whether `frame` is being watched as code already.
    pub fn is_code(&self, frame: u64) -> bool {
        self.word(frame).load(Relaxed) & IS_CODE != 0
    }

    /// Watches `frame`, which is RAM, as code. Says whether that is fit to run as it is, or `None`
    /// if it cannot be watched for now.
    pub fn watch_code(&mut self, ram: &dyn Ram, frame: u64) -> Option<bool> {
        if !self.is_code(frame) {
            if self.unsettled.len() == MOST_UNSETTLED {
                return None;
            }
            self.word(frame).fetch_or(IS_CODE, SeqCst);
            let epoch = self.watch.mark(frame, u64::MAX);
            let is_settled = epoch <= self.watch.obeyed_by_all();
            let page = read_page(ram, frame);
            if !sensitive::find(&page).found.is_empty() {
                self.word(frame).fetch_or(IS_SENSITIVE, Relaxed);
            }
            if !is_settled {
                self.unsettled.push(Unsettled { frame, epoch, copy: page.into() });
            }
        }
        Some(self.word(frame).load(Relaxed) & IS_SENSITIVE == 0)
    }

    /// The disguise of a frame that is watched, and is not fit to run as it is.
    pub fn disguise(&mut self, ram: &dyn Ram, frame: u64) -> Disguise {
        self.disguises.get(frame, || read_page(ram, frame))
    }

    /// A stub is about to run. What this returns must be revoked before it does.
    pub fn enter(&mut self, ram: &dyn Ram) -> Option<Revocations> {
        if !self.unsettled.is_empty() {
            let obeyed = self.watch.obeyed_by_all();
            self.unsettled.retain(|Unsettled { frame, epoch, copy }| {
                let has_changed = read_page(ram, *frame) != **copy;
                if has_changed {
                    self.watch.wrote(frame << PAGE_SHIFT, PAGE_SIZE);
                }
                !has_changed && *epoch > obeyed
            });
        }
        self.watcher.enter();
        let mut found = None::<Revocations>;
        self.watch.read_mail(&self.watcher, |notice| match notice {
            Notice::Marked(frame) => {
                let writers = self.word(frame).fetch_and(!WRITERS, SeqCst) & WRITERS;
                if writers != 0 {
                    let found = found.get_or_insert_default();
                    found.unwritable.insert(frame);
                    found.writers |= writers;
                }
            }
            Notice::Changed(frame) => {
                if self.word(frame).fetch_and(WRITERS, SeqCst) & IS_CODE != 0 {
                    found.get_or_insert_default().changed.insert(frame);
                }
            }
            Notice::Overflow => {
                let used = self.words.words.iter().filter(|word| word.load(Relaxed) != 0);
                used.for_each(|word| word.store(0, SeqCst));
                found.get_or_insert_default().everything = true;
            }
        });
        if let Some(found) = found.as_ref().filter(|it| it.everything || !it.changed.is_empty()) {
            self.disguises.forget(|frame| found.everything || found.changed.contains(&frame));
        }
        found
    }

    /// No stub is running.
    pub fn leave(&self) {
        self.watcher.leave();
    }
}

pub fn read_page(ram: &dyn Ram, frame: u64) -> Page {
    let mut page = [0; _];
    ram.read(frame << PAGE_SHIFT, &mut page);
    page
}
