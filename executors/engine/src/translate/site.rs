//! The ways out of translated code. Each is a host CALL, and is known by its return address.

use super::assembler::Reg;
use super::builder::Position;
use crate::code::Key;
use crate::memory::{Access, PAGE_SHIFT};

/// What happens when translated code leaves by a site.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Action {
    /// The interpreter runs the instruction, and the translation resumes after it.
    Interpret,
    /// The session ends, and the interpreter runs the instruction.
    InterpretLast,
    /// The budget may not cover this translation, so the session ends before it.
    Stop,
    /// The vector registers are loaded, if the guest may use them, and the check is made again.
    LoadVectors,
    /// The page after the translation's own is not in the TLB, or is not the one it was made from.
    CheckNextPage,
    /// A window does not lie in one page, so the code from here on is translated with none. The
    /// site becomes a jump to that.
    Narrow,
    /// The site becomes a jump to a translation in the same page.
    Jump,
    /// The same for a call.
    Call,
    /// The jump or call after the site expects other code than the page that it goes to has.
    Far,
}

#[derive(Clone, Copy)]
pub(super) struct Site {
    pub action: Action,
    /// The guest instruction to run next, as the two parts of its key.
    page: u32,
    offset: u16,
    /// What has run in this translation and is not in the counts yet.
    pub instructions: u8,
    pub not_taken: u8,
    /// The low bits of the return address.
    exit: u8,
    /// How far back from there the instruction's code begins, or for `Far`, the page's number lies.
    pub back: u16,
    /// How far on the next instruction's code begins, for `Interpret`.
    pub forward: u8,
    /// The access that missed the TLB. If filling the TLB cures that, the action is not needed.
    pub missed: Option<Miss>,
}

/// An access that a look-up was for. There are about as many as guest instructions.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub(super) struct Miss {
    pub base: Reg,
    pub displacement: i32,
    /// One less than its size.
    pub last: u8,
    pub access: Access,
}

impl Site {
    pub fn new(action: Action, at: Position, back: u32) -> Self {
        Self {
            action,
            page: at.key.page() as u32,
            offset: at.key.offset() as u16,
            instructions: at.instructions,
            not_taken: at.not_taken,
            exit: 0,
            back: back as u16,
            forward: 0,
            missed: None,
        }
    }

    pub fn key(&self) -> Key {
        Key(u64::from(self.page) << PAGE_SHIFT | u64::from(self.offset))
    }

    pub fn position(&self) -> Position {
        Position { key: self.key(), instructions: self.instructions, not_taken: self.not_taken }
    }
}

/// The sites of one chunk of code, by the offsets of their return addresses in it.
pub(super) struct Sites {
    sites: Vec<Site>,
    /// For each 256 bytes of code, the first site that is not before them.
    index: Vec<u16>,
}

impl Sites {
    const CAPACITY: usize = 44 * 1024;

    pub fn new() -> Self {
        Self { sites: Vec::with_capacity(Self::CAPACITY), index: Vec::new() }
    }

    pub fn room(&self) -> usize {
        Self::CAPACITY - self.sites.len()
    }

    pub fn clear(&mut self) {
        self.sites.clear();
        self.index.clear();
    }

    /// Adds a site after all the others.
    pub fn push(&mut self, exit: usize, site: Site) {
        self.index.resize((exit >> u8::BITS) + 1, self.sites.len() as u16);
        self.sites.push(Site { exit: exit as u8, ..site });
    }

    #[inline]
    pub fn get(&self, exit: usize) -> Site {
        let nearby = &self.sites[self.index[exit >> u8::BITS].into()..];
        *nearby.iter().find(|site| site.exit == exit as u8).expect("every way out has a site")
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Site)> {
        let ends = self.index.iter().skip(1).map(|&end| end.into()).chain([self.sites.len()]);
        self.index.iter().zip(ends).enumerate().flat_map(|(high, (&start, end))| {
            let sites = self.sites[start.into()..end].iter();
            sites.map(move |site| (high << u8::BITS | usize::from(site.exit), site))
        })
    }
}
