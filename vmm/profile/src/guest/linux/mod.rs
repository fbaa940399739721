//! What a Linux guest's own data says: its stacks, its tasks, their mappings and the code it has loaded.
//!
//! The kernel's symbols say where things are, and its BTF how they are laid out. Each reader here
//! exists only if the kernel has all that it needs.

pub mod btf;
pub mod loaded;
pub mod mappings;
pub mod orc;
pub mod page_cache;
pub mod stack;
pub mod task;

use std::ops::Range;
use std::sync::Arc;

use self::btf::Btf;
use self::loaded::{BpfPrograms, Modules};
use self::mappings::Mappings;
use self::orc::Orc;
use self::page_cache::PageCache;
use self::task::Tasks;
use super::kallsyms::Symbol;
use super::kernel::{self, Placement};
use super::{Memory, PAGE_SIZE, Paging, Space};
use crate::elf::Header;

const LARGEST_VDSO: usize = 64 << 10;

/// What a kernel says about its own build.
pub trait Facts {
    /// The address of a symbol.
    fn symbol(&self, name: &str) -> Option<u64>;
    /// As [`Btf::offset`].
    fn offset(&self, path: &str) -> Option<u64>;
    /// As [`Btf::size`].
    fn size(&self, name: &str) -> Option<u64>;
    /// As [`Btf::constant`].
    fn constant(&self, path: &str) -> Option<u64>;
}

struct Described<'a> {
    symbols: &'a [Symbol],
    btf: Option<Btf<'a>>,
}

impl Facts for Described<'_> {
    fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.iter().find(|symbol| symbol.name == name).map(|symbol| symbol.address)
    }

    fn offset(&self, path: &str) -> Option<u64> {
        self.btf.as_ref()?.offset(path)
    }

    fn size(&self, name: &str) -> Option<u64> {
        self.btf.as_ref()?.size(name)
    }

    fn constant(&self, path: &str) -> Option<u64> {
        self.btf.as_ref()?.constant(path)
    }
}

/// The ELF file that the kernel maps into each 64-bit process.
#[derive(Debug)]
pub struct Vdso {
    pub header: Header,
    pub bytes: Arc<[u8]>,
}

#[derive(Debug)]
pub struct Linux {
    pub placement: Placement,
    /// The physical address of page tables that outlive every process.
    root: Option<u64>,
    has_frame_pointers: bool,
    orc: Option<Orc>,
    /// The code from SYSCALL's target to where it starts to return.
    system_call_entry: Option<Range<u64>>,
    pub tasks: Option<Tasks>,
    pub mappings: Option<Mappings>,
    pub page_cache: Option<PageCache>,
    pub modules: Option<Modules>,
    pub bpf_programs: Option<BpfPrograms>,
    pub vdso: Option<Vdso>,
}

impl Linux {
    /// `symbols` are those in the `image`, if they could be decoded.
    pub fn examine(placement: Placement, image: &[u8], symbols: &[Symbol]) -> Self {
        let mut facts = Described { symbols, btf: None };
        let from = |address: u64| image.get(address.checked_sub(placement.text)? as usize..);
        facts.btf = facts.symbol("__start_BTF").and_then(from).and_then(Btf::parse);
        Self::new(placement, image, &facts)
    }

    pub fn new(placement: Placement, image: &[u8], facts: &dyn Facts) -> Self {
        let entry = facts.symbol("entry_SYSCALL_64").zip(facts.symbol("syscall_return_via_sysret"));
        Self {
            placement,
            root: facts.symbol("init_top_pgt").and_then(|address| placement.physical_of(address)),
            has_frame_pointers: !kernel::lacks_frame_pointers(image),
            orc: Orc::new(facts, placement, image),
            system_call_entry: entry.map(|(start, end)| start..end),
            tasks: Tasks::new(facts),
            mappings: Mappings::new(facts),
            page_cache: PageCache::new(facts),
            modules: Modules::new(facts),
            bpf_programs: BpfPrograms::new(facts),
            vdso: find_vdso(image),
        }
    }

    /// The kernel's addresses, for a reader that has no vCPU standing still.
    pub fn own_space<'a>(&self, memory: &'a dyn Memory) -> Option<Space<'a>> {
        self.root.map(|root| Space::new(memory, Paging::FourLevel, root))
    }
}

fn find_vdso(image: &[u8]) -> Option<Vdso> {
    const ELF_64: &[u8] = b"\x7FELF\x02";
    let pages = (0..image.len()).step_by(PAGE_SIZE as usize);
    let start = pages.map(|at| &image[at..]).find(|rest| rest.starts_with(ELF_64))?;
    let bytes = &start[..start.len().min(LARGEST_VDSO)];
    Some(Vdso { header: Header::parse(bytes)?, bytes: bytes.into() })
}
