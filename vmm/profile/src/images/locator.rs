//! Locates one sample's addresses in a guest that is standing still, with a bound on the work.

use std::ops::Range;
use std::sync::Arc;

use sync::lock;

use super::relatives::Request;
use super::search::{self, Allowance};
use super::{Frame, ImageId, Images, Kind, Owner, PageKey};
use crate::elf::{self, Header};
use crate::guest::kernel::{IMAGE_WINDOW, LINKED_TEXT, Placement};
use crate::guest::linux::Linux;
use crate::guest::linux::mappings::Code;
use crate::guest::linux::task::Task;
use crate::guest::{PAGE_SIZE, Page, Space, is_user_address, page_of};

/// The page-table look-ups that one sample may spend on searching for headers.
const SEARCH_ALLOWANCE: u32 = 512;
/// The stretches of an address space that one sample may look into, and how many of them may be code.
const MOST_LOOKS: u32 = 512;
const MOST_CODE: usize = 128;

/// A stretch of code, all of one image.
#[derive(Clone, Debug)]
pub struct Region {
    pub range: Range<u64>,
    /// The frame of its first address.
    pub start: Frame,
    /// The address of its file's `address_space` in the guest.
    pub cache: Option<u64>,
}

impl Region {
    fn new(range: Range<u64>, start: Frame) -> Self {
        Self { range, start, cache: None }
    }

    pub fn frame_at(&self, address: u64) -> Frame {
        self.start.plus(address.wrapping_sub(self.range.start))
    }
}

/// What lies around an address: code, or a range with none.
type Sight = Result<Region, Range<u64>>;

pub struct Locator<'a> {
    images: &'a Images,
    /// The tables that map ring 3, and those that map the kernel. They differ under page-table isolation.
    pub space: Space<'a>,
    pub kernel_space: Space<'a>,
    kernel: Option<(Placement, ImageId)>,
    linux: Option<Arc<Linux>>,
    /// The process's id, and its `mm_struct`.
    process: Option<(u32, u64)>,
    code: Vec<Region>,
    /// Sorted.
    other: Vec<Range<u64>>,
    looks: Allowance,
    allowance: Allowance,
}

impl<'a> Locator<'a> {
    /// With `seeks_kernel`, it looks for a kernel that is new to it, whatever the addresses.
    pub fn new(images: &'a Images, space: Space<'a>, seeks_kernel: bool) -> Self {
        let mut locator = Self {
            images,
            space,
            kernel_space: space,
            kernel: None,
            linux: None,
            process: None,
            code: Vec::new(),
            other: Vec::new(),
            looks: Allowance(MOST_LOOKS),
            allowance: Allowance(SEARCH_ALLOWANCE),
        };
        let mut spaces = space.isolated_from().into_iter().chain([space]);
        let known = spaces.clone().find_map(|it| Some((it, images.kernel_in(&it)?)));
        let new = || spaces.find_map(|it| Some((it, images.add_kernel(Placement::find(&it)?)?)));
        if let Some((kernel_space, kernel)) = known.or_else(|| seeks_kernel.then(new)?) {
            (locator.kernel_space, locator.kernel) = (kernel_space, Some(kernel));
            if let Kind::Kernel(_, linux) = &images.get(kernel.1).kind {
                locator.linux = linux.get().cloned();
            }
        }
        locator
    }

    pub fn has_kernel(&self) -> bool {
        self.kernel.is_some()
    }

    /// The guest's kernel, once it has been examined.
    pub fn linux(&self) -> Option<&Arc<Linux>> {
        self.linux.as_ref()
    }

    /// Has user addresses looked up in the task's own list of mappings.
    pub fn enter(&mut self, task: &Task) {
        self.process = task.mm.map(|mm| (task.pid, mm));
    }

    pub fn locate(&mut self, address: u64) -> Frame {
        self.code_at(address).unwrap_or(Frame::Unknown(address))
    }

    /// The frame of `address`, if there is code at it.
    pub fn code_at(&mut self, address: u64) -> Option<Frame> {
        let next = self.other.partition_point(|range| range.end <= address);
        if self.other.get(next).is_some_and(|range| range.start <= address) {
            // A page that is not mapped may still lie in an image that was found since.
            return self.process.map_or_else(|| self.known_code_at(address), |_| None);
        }
        self.known_code_at(address).or_else(|| {
            (self.code.len() < MOST_CODE && self.looks.take(1)).then_some(())?;
            match self.look(address) {
                Ok(region) => self.code.push(region),
                Err(range) => self.other.insert(next, range),
            }
            self.known_code_at(address)
        })
    }

    pub fn has_code_at(&mut self, address: u64) -> bool {
        is_user_address(address) && self.code_at(address).is_some()
    }

    /// All the code that it has come across.
    pub fn code(&self) -> &[Region] {
        &self.code
    }

    /// Where the user stack at `rsp` begins, if the kernel can say.
    pub fn top_of_stack(&self, rsp: u64) -> Option<u64> {
        let ((_, mm), mappings) = (self.process?, self.linux.as_ref()?.mappings.as_ref()?);
        let mut end = mappings.area(&self.kernel_space, mm, rsp)?.range.end;
        let first = mappings.start_of_stack(&self.kernel_space, mm)?;
        // A stack that is about to grow has its pointer in the gap below it.
        if let Some(above) = mappings.area(&self.kernel_space, mm, end)
            && above.range.contains(&first)
        {
            end = above.range.end;
        }
        Some(if (rsp..end).contains(&first) { first } else { end })
    }

    fn known_code_at(&self, address: u64) -> Option<Frame> {
        self.code.iter().find(|it| it.range.contains(&address)).map(|it| it.frame_at(address))
    }

    fn look(&mut self, address: u64) -> Sight {
        if let Some((header, id)) = &self.images.fixed
            && let Some(segment) = header.segment(address)
        {
            return Ok(Region::new(segment.start..segment.end, Frame::Known(*id, segment.start)));
        }
        if !is_user_address(address) {
            return self.look_in_kernel(address).ok_or(address..address.saturating_add(1));
        }
        self.look_in_process(address).unwrap_or_else(|| self.look_in_tables(address))
    }

    fn look_in_kernel(&mut self, address: u64) -> Option<Region> {
        let (kernel, physical) = (&self.kernel_space, self.kernel_space.physical(address)?);
        let holds = |(it, _): &(Placement, _)| it.physical_of(address) == Some(physical);
        let linux = self.linux.as_ref();
        let module = || linux?.modules.as_ref()?.at(kernel, address);
        let program = || linux?.bpf_programs.as_ref()?.at(kernel, address);
        if self.kernel.filter(holds).is_none() {
            if let Some(loaded) = module().or_else(program) {
                let range = loaded.range.clone();
                let id = self.images.add_loaded(loaded, linux?)?;
                return Some(Region::new(range.clone(), Frame::Known(id, range.start)));
            }
            (IMAGE_WINDOW.contains(&address) && self.allowance.take_all()).then_some(())?;
            let placement = Placement::find(kernel)?;
            (placement.physical_of(address) == Some(physical)).then_some(())?;
            (self.kernel, self.linux) = (self.images.add_kernel(placement), None);
        }
        let (Placement { text, length, .. }, id) = self.kernel?;
        Some(Region::new(text..text + length, Frame::Known(id, LINKED_TEXT)))
    }

    /// Asks the kernel. Returns `None` where only the page tables can tell.
    fn look_in_process(&mut self, address: u64) -> Option<Sight> {
        let (linux, (pid, mm)) = (self.linux.as_ref()?, self.process?);
        let area = linux.mappings.as_ref()?.area(&self.kernel_space, mm, address)?;
        let (range, generated) = (area.range.clone(), Frame::Generated(pid, area.range.start));
        let (id, offset, cache) = match area.code {
            None => return Some(Err(range)),
            Some(Code::Anonymous) => return Some(Ok(Region::new(range, generated))),
            Some(Code::Vdso) => {
                (self.images.add_file(&linux.vdso.as_ref()?.header, range.start)?, 0, None)
            }
            Some(Code::File { cache, offset }) => {
                match self.file_image(linux, cache, range.start.wrapping_sub(offset))? {
                    Some(id) => (id, offset, Some(cache)),
                    None => return Some(Ok(Region::new(range, generated))),
                }
            }
        };
        let image = self.images.get(id);
        let wanted = offset.wrapping_add(address - range.start);
        let segment = image.header.code.iter().find(|segment| {
            wanted
                .checked_sub(segment.file_offset)
                .is_some_and(|at| at < segment.end - segment.start)
        })?;
        let linked = segment.start.wrapping_add(offset).wrapping_sub(segment.file_offset);
        Some(Ok(Region { range, start: Frame::Known(id, linked), cache }))
    }

    /// The image of a file that is mapped at about `base`, or `Some(None)` if it is no ELF file.
    fn file_image(&self, linux: &Linux, cache: u64, base: u64) -> Option<Option<ImageId>> {
        let (kernel, page_cache) = (&self.kernel_space, linux.page_cache.as_ref()?);
        let key = page_cache.key(kernel, cache)?;
        let known = lock(&self.images.tables).files.get(&key).copied();
        let Some(physical) = page_cache.page(kernel, cache, 0) else {
            // Nothing reads a header twice, so it is soon evicted.
            return known.map(|(_, id)| Some(id));
        };
        let mut page = [0; PAGE_SIZE as usize];
        kernel.memory.read(physical, &mut page).then_some(())?;
        let digest = elf::digest(&page);
        if let Some((_, id)) = known.filter(|known| known.0 == digest) {
            return Some(Some(id));
        }
        let Some(header) = Header::parse(&page[..]) else { return Some(None) };
        let id = self.images.add_file(&header, base)?;
        lock(&self.images.tables).set_file(key, digest, id);
        Some(Some(id))
    }

    fn look_in_tables(&mut self, address: u64) -> Sight {
        let page = page_of(address);
        let mapped = self.space.page(page).map_err(|hole| {
            let start = address - address % hole.size;
            start..start + hole.size
        })?;
        let range = page..page + PAGE_SIZE;
        if !(mapped.is_user && mapped.is_executable) {
            return Err(range);
        }
        let frame = if mapped.is_writable { None } else { self.look_in_file(page, mapped) };
        if let Some(Frame::Known(id, linked)) = frame
            && let Some(segment) = self.images.get(id).header.segment(linked)
            && let Some(start) = page.checked_sub(linked - segment.start)
        {
            let range = start..start.saturating_add(segment.end - segment.start);
            return Ok(Region::new(range, Frame::Known(id, segment.start)));
        }
        Ok(Region::new(range, frame.unwrap_or(Frame::Unknown(page))))
    }

    fn look_in_file(&mut self, page: u64, mapped: Page) -> Option<Frame> {
        let mut contents = [0; PAGE_SIZE as usize];
        self.space.memory.read(mapped.physical, &mut contents).then_some(())?;
        let key = PageKey(elf::digest(&contents) ^ mapped.physical);
        let (pending, root) = (Some(Frame::Pending(key, page)), self.space.root);
        match lock(&self.images.tables).pages.get(&key) {
            Some(&Owner::Known(image, linked)) => return Some(Frame::Known(image, linked)),
            Some(&Owner::NotIn(tried)) if tried == root => return pending,
            _ => {}
        }
        let likely = self.images.likely_bases(page);
        if let Some(found) = search::header_of(&self.space, page, &likely, &mut self.allowance) {
            return self.images.claim(key, page, found);
        }
        // Under the lock, so that this cannot overwrite the finder's answer.
        let mut tables = lock(&self.images.tables);
        let request = Request { root, page, physical: mapped.physical, key };
        let is_known = matches!(tables.pages.get(&key), Some(Owner::Known(..)));
        if !is_known && self.images.requests.try_send(request).is_ok() {
            tables.set_owner(key, Owner::NotIn(root));
        }
        pending
    }
}
