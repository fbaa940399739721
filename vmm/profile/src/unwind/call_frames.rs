//! A copy of a file's `.eh_frame`, and the step from a frame to its caller's that it describes.
//!
//! gimli reads the format. All sixteen registers are followed, which the dynamic linker's and the
//! signal frames need, and all work is bounded, since the guest may have written the tables.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use executor::bits::gpr::RSP;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameHdr, EhFrameOffset, Encoding, EndianSlice,
    EvaluationResult, Format, FrameDescriptionEntry, LittleEndian, Location, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value, X86_64,
};
use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache};
use rustc_hash::FxHashMap;

use crate::guest::{PAGE_SIZE, Registers, page_of};

const LARGEST_TABLES: u64 = 64 << 20;
const LARGEST_ENTRY: usize = 256 << 10;
const MOST_OPERATIONS: u32 = 32;
/// What a remembered rule is taken to cost in memory.
const RULE_SIZE: usize = 256;
/// The general registers, by their numbers in DWARF.
const REGISTERS: [usize; 16] = [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
const ENCODING: Encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
const PAGE: usize = PAGE_SIZE as usize;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// Fills a page with the file's bytes at an offset, which were linked for an address, if it has them.
pub type Pages<'a> = &'a dyn Fn(u64, u64, &mut [u8]) -> bool;

/// How to recover the caller's registers at one address.
pub struct Rule {
    cfa: CfaRule<usize>,
    registers: Box<[(Register, RegisterRule<usize>)]>,
    /// Whether the frame before was interrupted by a signal, and made no call.
    is_signal: bool,
}

pub enum Step {
    Call,
    Interruption,
    /// The stack ends here, or the rest of it is not in the copy.
    End,
    /// The tables do not cover the address.
    Unknown,
}

enum Index {
    /// The address of `.eh_frame_hdr`.
    Header(u64),
    /// Each function's address and the offset of its entry, for a file that has no such header.
    Scanned(Vec<(u64, usize)>),
}

pub struct CallFrames {
    /// The linked address of the copy, and its offset in the file.
    start: u64,
    offset: u64,
    bytes: Vec<u8>,
    /// The guest's memory seldom has every page.
    has_page: Vec<bool>,
    eh_frame: Range<u64>,
    index: Index,
    rules: FxHashMap<u64, Option<Rule>>,
}

/// The pages as a file, by their offsets alone. Its length is not known.
struct PagedFile<'a> {
    pages: Pages<'a>,
    position: u64,
}

impl Read for PagedFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        const NOT_LINKED: u64 = 1 << 62;
        let mut page = [0; PAGE];
        let has_page = (self.pages)(page_of(self.position), NOT_LINKED, &mut page);
        let count =
            if has_page { (&page[self.position as usize % PAGE..]).read(buffer)? } else { 0 };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for PagedFile<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        const LONGEST: u64 = 1 << 40;
        self.position =
            if let SeekFrom::Start(position) = to { position.min(LONGEST) } else { LONGEST };
        Ok(self.position)
    }
}

fn segments(first_page: &[u8]) -> Option<&[ProgramHeader64<LE>]> {
    FileHeader64::<LE>::parse(first_page).ok()?.program_headers(LE, first_page).ok()
}

impl CallFrames {
    /// From a file whose first page is linked for `base`.
    pub fn read(base: u64, pages: Pages) -> Option<Self> {
        Self::by_program_header(base, pages).or_else(|| Self::by_section_header(pages))
    }

    fn by_program_header(base: u64, pages: Pages) -> Option<Self> {
        let mut first_page = vec![0; PAGE];
        pages(0, base, &mut first_page).then_some(())?;
        let table = segments(&first_page)?;
        let header = table.iter().find(|it| it.p_type.get(LE) == PT_GNU_EH_FRAME)?.p_vaddr.get(LE);
        let (end, shift) = table.iter().find_map(|it| {
            let start = it.p_vaddr.get(LE);
            let end = start.checked_add(it.p_filesz.get(LE))?;
            (it.p_type.get(LE) == PT_LOAD && (start..end).contains(&header))
                .then(|| (end, it.p_offset.get(LE).wrapping_sub(start)))
        })?;
        let copy = |range: Range<u64>, eh_frame| {
            Self::copy(range, shift, eh_frame, Index::Header(header), pages)
        };
        let head = copy(header..header.checked_add(32)?.min(end), 0..0)?;
        let eh_frame = head.header(header)?.eh_frame_ptr().direct().ok()?;
        copy(eh_frame.min(header)..end, eh_frame..end)
    }

    /// A static program may have no `.eh_frame_hdr`.
    fn by_section_header(pages: Pages) -> Option<Self> {
        let file = ReadCache::new(PagedFile { pages, position: 0 });
        let section = crate::elf::section(&file, ".eh_frame")?;
        let (address, (offset, size)) = (section.sh_addr(LE), section.file_range(LE)?);
        let range = address..address.checked_add(size)?;
        Self::copy(
            range.clone(),
            offset.wrapping_sub(address),
            range,
            Index::Scanned(Vec::new()),
            pages,
        )
    }

    fn copy(
        range: Range<u64>,
        shift: u64,
        eh_frame: Range<u64>,
        index: Index,
        pages: Pages,
    ) -> Option<Self> {
        let start = page_of(range.start);
        let count = range.end.checked_sub(start)?.min(LARGEST_TABLES).div_ceil(PAGE_SIZE) as usize;
        let (bytes, has_page) = (vec![0; count * PAGE], vec![false; count]);
        let (offset, rules) = (start.wrapping_add(shift), FxHashMap::default());
        let mut frames = Self { start, offset, bytes, has_page, eh_frame, index, rules };
        frames.fill(pages);
        Some(frames)
    }

    /// Tries again for the pages that it lacks.
    pub fn fill(&mut self, pages: Pages) {
        let all = self.bytes.chunks_mut(PAGE).zip(&mut self.has_page).zip((0..).step_by(PAGE));
        for ((page, has_page), at) in all.filter(|((_, has_page), _)| !**has_page) {
            *has_page = pages(self.offset.wrapping_add(at), self.start.wrapping_add(at), page);
        }
        if let Index::Scanned(_) = self.index {
            self.index = Index::Scanned(self.scan().unwrap_or_default());
        }
        self.rules.retain(|_, rule| rule.is_some());
    }

    pub fn is_whole(&self) -> bool {
        !self.has_page.contains(&false)
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        let index = if let Index::Scanned(index) = &self.index { size_of_val(&**index) } else { 0 };
        self.bytes.len() + index + self.rules.len() * RULE_SIZE
    }

    fn from(&self, address: u64) -> Option<&[u8]> {
        self.bytes.get(address.checked_sub(self.start)? as usize..)
    }

    fn header(&self, address: u64) -> Option<gimli::ParsedEhFrameHdr<Slice<'_>>> {
        EhFrameHdr::new(self.from(address)?, LittleEndian).parse(&self.bases(), 8).ok()
    }

    fn bases(&self) -> BaseAddresses {
        let header = if let Index::Header(address) = self.index { address } else { 0 };
        BaseAddresses::default().set_eh_frame_hdr(header).set_eh_frame(self.eh_frame.start)
    }

    fn section(&self) -> Option<EhFrame<Slice<'_>>> {
        let (rest, size) =
            (self.from(self.eh_frame.start)?, self.eh_frame.end.checked_sub(self.eh_frame.start)?);
        Some(EhFrame::new(&rest[..rest.len().min(size as usize)], LittleEndian))
    }

    fn scan(&self) -> Option<Vec<(u64, usize)>> {
        let (section, bases) = (self.section()?, self.bases());
        let (mut entries, mut index) = (section.entries(&bases), Vec::new());
        let mut common = FxHashMap::default();
        while let Ok(Some(entry)) = entries.next() {
            match entry {
                CieOrFde::Cie(cie) if common.len() < PAGE => drop(common.insert(cie.offset(), cie)),
                CieOrFde::Cie(_) => {}
                CieOrFde::Fde(partial) => {
                    let missing = gimli::Error::NoUnwindInfoForAddress;
                    let fde = partial.parse(|_, _, at| common.get(&at.0).cloned().ok_or(missing));
                    index.extend(fde.map(|fde| (fde.initial_address(), fde.offset())));
                }
            }
        }
        index.sort_unstable();
        Some(index)
    }

    /// Whether the copy has an entry of `.eh_frame`, which is of a size to work through.
    fn has_entry(&self, offset: usize, length: usize) -> bool {
        let first = (self.eh_frame.start - self.start) as usize + offset;
        let pages = self.has_page.get(first / PAGE..=(first + length + 3) / PAGE);
        length <= LARGEST_ENTRY && pages.is_some_and(|pages| !pages.contains(&false))
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Slice<'_>>> {
        let (section, bases) = (self.section()?, self.bases());
        let offset = match &self.index {
            &Index::Header(at) => {
                let found = self.header(at)?.table()?.lookup(address, &bases).ok()?;
                found.direct().ok()?.checked_sub(self.eh_frame.start)? as usize
            }
            Index::Scanned(index) => index[..index.partition_point(|it| it.0 <= address)].last()?.1,
        };
        // A common entry's augmentation is searched for its end before its length can be checked.
        let get_cie = |section: &EhFrame<_>, bases: &_, at: EhFrameOffset| {
            let length = self.from(self.eh_frame.start.wrapping_add(at.0 as u64));
            match length.and_then(|rest| rest.first_chunk()).map(|&it| u32::from_le_bytes(it)) {
                Some(..4096) => section.cie_from_offset(bases, at),
                _ => Err(gimli::Error::NoUnwindInfoForAddress),
            }
        };
        let entry = section.fde_from_offset(&bases, EhFrameOffset(offset), get_cie).ok()?;
        let common = entry.cie();
        (entry.contains(address)
            && self.has_entry(offset, entry.entry_len())
            && self.has_entry(common.offset(), common.entry_len()))
        .then_some(entry)
    }

    /// Changes `frame`, which is at the linked `address`, to the one before it. `stack` reads a word.
    /// The bytes of the tables that this works through are taken from `allowance`.
    pub fn step(
        &mut self,
        address: u64,
        frame: &mut Registers,
        stack: &dyn Fn(u64) -> Option<u64>,
        (context, allowance): (&mut UnwindContext<usize>, &mut usize),
    ) -> Step {
        if !self.rules.contains_key(&address) {
            if *allowance == 0 {
                return Step::End;
            }
            let rule = self.entry(address).and_then(|entry| {
                *allowance = allowance.saturating_sub(entry.entry_len() + entry.cie().entry_len());
                let (section, bases) = (self.section()?, self.bases());
                let row = entry.unwind_info_for_address(&section, &bases, context, address).ok()?;
                let general = row.registers().filter(|(register, _)| register.0 <= X86_64::RA.0);
                Some(Rule {
                    cfa: row.cfa().clone(),
                    registers: general.cloned().collect(),
                    is_signal: entry.is_signal_trampoline(),
                })
            });
            self.rules.insert(address, rule);
        }
        let Some(rule) = &self.rules[&address] else { return Step::Unknown };
        let Some(previous) = self.apply(rule, frame, stack) else { return Step::End };
        *frame = previous;
        if rule.is_signal { Step::Interruption } else { Step::Call }
    }

    fn apply(
        &self,
        rule: &Rule,
        frame: &Registers,
        stack: &dyn Fn(u64) -> Option<u64>,
    ) -> Option<Registers> {
        let evaluate = |expression, cfa| self.evaluate(expression, cfa, frame, stack);
        let cfa = match rule.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                value_of(register, frame)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let (mut previous, mut return_address) = (*frame, None);
        previous.gpr[RSP] = cfa;
        for (register, recovery) in &rule.registers {
            let value = match *recovery {
                RegisterRule::Offset(offset) => stack(cfa.wrapping_add_signed(offset)),
                RegisterRule::ValOffset(offset) => Some(cfa.wrapping_add_signed(offset)),
                RegisterRule::Register(other) => value_of(other, frame),
                RegisterRule::Expression(place) => evaluate(place, Some(cfa)).and_then(stack),
                RegisterRule::ValExpression(value) => evaluate(value, Some(cfa)),
                _ => None,
            };
            match REGISTERS.get(usize::from(register.0)) {
                Some(&index) => previous.gpr[index] = value.unwrap_or(previous.gpr[index]),
                None => return_address = value,
            }
        }
        previous.rip = return_address?;
        Some(previous)
    }

    fn evaluate(
        &self,
        expression: UnwindExpression<usize>,
        cfa: Option<u64>,
        frame: &Registers,
        stack: &dyn Fn(u64) -> Option<u64>,
    ) -> Option<u64> {
        let mut evaluation = expression.get(&self.section()?).ok()?.evaluation(ENCODING);
        evaluation.set_max_iterations(MOST_OPERATIONS);
        cfa.inspect(|&cfa| evaluation.set_initial_value(cfa));
        let mut state = evaluation.evaluate();
        loop {
            state = match state.ok()? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(value_of(register, frame)?))
                }
                EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                    evaluation.resume_with_memory(Value::Generic(stack(address)?))
                }
                _ => return None,
            };
        }
        match evaluation.as_result().first()?.location {
            Location::Address { address } => Some(address),
            _ => None,
        }
    }
}

fn value_of(register: Register, frame: &Registers) -> Option<u64> {
    let general = REGISTERS.get(usize::from(register.0)).map(|&index| frame.gpr[index]);
    general.or((register == X86_64::RA).then_some(frame.rip))
}
