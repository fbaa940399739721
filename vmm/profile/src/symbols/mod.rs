//! Finds the file that goes with an image, and the names in it.

mod catalog;
mod demangle;
mod table;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use sync::lock;

use self::catalog::{Catalog, OpenedFiles};
use self::table::{Kallsyms, Table};
use crate::elf::{Header, Identity, MAGIC};
use crate::guest::kernel::{self, Placement};
use crate::guest::{Memory, kallsyms};
use crate::images::Image;

/// What perf and pprof call a kernel.
pub const KERNEL_NAME: &str = "[kernel.kallsyms]";
const LARGEST_KALLSYMS: u64 = 256 << 20;

/// Why a path is of no use for symbols.
#[derive(Debug, thiserror::Error)]
pub enum SymbolsError {
    /// It cannot be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It is of another kind.
    #[error("it is not a program, a debug file, a copy of /proc/kallsyms or a folder")]
    Format,
    /// It is a kallsyms file with every address hidden.
    #[error("its addresses are all zero; copy /proc/kallsyms as root")]
    Hidden,
    /// It is the file that Debian installs in the place of System.map.
    #[error("this System.map is a stub; use a copy of /proc/kallsyms, or the vmlinux")]
    Stub,
}

/// All the places where names may come from.
#[derive(Default)]
pub struct Symbols {
    /// Apart from the rest, so that the file server never waits for a look-up.
    opened: OpenedFiles,
    sources: Mutex<Sources>,
    standalone: Option<(Header, String, Option<Table>)>,
}

#[derive(Default)]
struct Sources {
    catalog: Catalog,
    kallsyms: Vec<(PathBuf, Kallsyms)>,
    /// By physical and linear address.
    kernels: FxHashMap<(u64, u64), Kernel>,
}

impl Symbols {
    /// Adds a program, a debug file, a vmlinux, a copy of `/proc/kallsyms`, or a folder that is
    /// searched for the first three.
    pub fn add(&mut self, path: &Path) -> Result<(), SymbolsError> {
        let (path, mut sources) = (path.canonicalize()?, lock(&self.sources));
        if path.is_dir() {
            fs::read_dir(&path)?;
            sources.catalog.add_folder(path);
            return Ok(());
        }
        let (mut file, mut bytes) = (File::open(&path)?, Vec::new());
        file.by_ref().take(MAGIC.len() as u64).read_to_end(&mut bytes)?;
        if bytes == MAGIC {
            return sources.catalog.add_file(&path).ok_or(SymbolsError::Format);
        }
        file.take(LARGEST_KALLSYMS).read_to_end(&mut bytes)?;
        sources.kallsyms.push((path, Kallsyms::parse(&bytes)?));
        Ok(())
    }

    /// Says that the guest is this one ELF file, running at the addresses that it was linked for.
    pub fn set_standalone_guest(&mut self, name: &str, elf: &[u8]) {
        self.standalone =
            Header::parse(elf).map(|header| (header, name.into(), Table::of_elf(elf)));
    }

    /// Offers a host file that the guest has opened, and so may run. This is quick.
    pub fn note_opened(&self, file: BorrowedFd<'_>) {
        self.opened.note(file);
    }

    pub(crate) fn standalone_guest(&self) -> Option<Header> {
        self.standalone.as_ref().map(|(header, ..)| header.clone())
    }

    pub(crate) fn module(&self, image: Arc<Image>, memory: &dyn Memory) -> Module {
        let identity = image.header.identity.clone();
        let mut module =
            Module { image, identity, path: None, table: None, lacks_frame_pointers: false };
        let mut sources = lock(&self.sources);
        if let Some((header, name, table)) = &self.standalone
            && *header == module.image.header
        {
            (module.path, module.table) = (Some(name.clone()), table.clone());
        } else if let Some(placement) = module.image.kernel {
            let kernel = sources.kernel(placement, memory);
            let vmlinux = sources.catalog.find(&kernel.identity, &self.opened).table;
            module.table = vmlinux.map(Table::for_vmlinux).or(kernel.kallsyms);
            (module.identity, module.path) = (kernel.identity, Some(KERNEL_NAME.into()));
            module.lacks_frame_pointers = kernel.lacks_frame_pointers;
        } else {
            let found = sources.catalog.find(&module.identity, &self.opened);
            module.path = found.path.map(|path| path.to_string_lossy().into_owned());
            module.table = found.table;
        }
        module
    }
}

/// What a kernel's memory shows.
#[derive(Clone)]
struct Kernel {
    identity: Identity,
    /// A given copy that fits it, or else its own.
    kallsyms: Option<Table>,
    lacks_frame_pointers: bool,
}

impl Sources {
    fn kernel(&mut self, placement: Placement, memory: &dyn Memory) -> Kernel {
        let examine = || {
            let image = placement.read(memory);
            let id = kernel::build_id(&image).map(|id| Identity::BuildId(id.into()));
            let given = self.kallsyms.iter().find(|(_, copy)| copy.fits(&image));
            if given.is_none()
                && let Some((path, _)) = self.kallsyms.first()
            {
                log::warn!("{path:?} is from another kernel than the guest's, and is not used");
            }
            let own = || Some(Kallsyms::new(&kallsyms::decode(&image)?).ok()?.table);
            Kernel {
                identity: id.unwrap_or(Identity::Digest(placement.text)),
                kallsyms: given.map(|(_, copy)| copy.table.clone()).or_else(own),
                lacks_frame_pointers: kernel::lacks_frame_pointers(&image),
            }
        };
        self.kernels.entry((placement.physical, placement.text)).or_insert_with(examine).clone()
    }
}

/// An image, and what the host has for it.
pub struct Module {
    pub image: Arc<Image>,
    pub identity: Identity,
    pub path: Option<String>,
    /// Any chain that RBP seems to lead to in this code is there by chance, or has gaps.
    pub lacks_frame_pointers: bool,
    table: Option<Table>,
}

impl Module {
    /// The function at a linked address.
    pub fn function(&self, address: u64) -> Option<String> {
        self.table.as_ref()?.name(address)
    }

    /// The path, or what stands in for it. perf's tools match this to a file by the build id.
    pub fn file(&self) -> String {
        match (&self.path, &self.identity) {
            (Some(path), _) => path.clone(),
            (None, Identity::BuildId(_)) => format!("/guest/{}", self.identity),
            (None, Identity::Digest(digest)) => format!("/guest/no-build-id-{digest:016x}"),
        }
    }

    /// The last part of [`file`](Self::file).
    pub fn name(&self) -> String {
        self.file().rsplit('/').next().unwrap_or_default().into()
    }
}
