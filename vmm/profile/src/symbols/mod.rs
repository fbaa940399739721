//! Finds the file that goes with an image, and the names in it.

mod catalog;
mod demangle;
mod generated;
mod metered;
pub mod source;
mod table;

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;
use sync::lock;

pub use self::catalog::SearchProgress;
use self::catalog::{Catalog, OpenedFiles};
use self::source::{SourceFrame, SourceLines};
use self::table::{Kallsyms, Table};
use crate::elf::{Header, Identity, MAGIC};
use crate::guest::kernel::{self, Placement};
use crate::guest::linux::Linux;
use crate::guest::linux::loaded::Loaded;
use crate::guest::{Memory, kallsyms};
use crate::images::{Image, Kind};

/// What perf and pprof call a kernel.
pub const KERNEL_NAME: &str = "[kernel.kallsyms]";
const VDSO_NAME: &str = "[vdso]";
const BPF_NAME: &str = "[bpf]";
/// The size of the symbols of all the kernel modules that are kept.
const MODULES_BUDGET: u64 = 64 << 20;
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
    lines: Mutex<SourceLines>,
    perf_maps: OnceLock<OwnedFd>,
}

#[derive(Default)]
struct Sources {
    catalog: Catalog,
    kallsyms: Vec<(PathBuf, Kallsyms)>,
    /// By physical and linear address.
    kernels: FxHashMap<(u64, u64), Kernel>,
    modules: FxHashMap<Loaded, Table>,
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

    /// Asks `watcher` before each file of a folder whether the search should go on.
    pub fn watch_searches(
        &mut self,
        watcher: impl FnMut(SearchProgress) -> ControlFlow<()> + Send + 'static,
    ) {
        lock(&self.sources).catalog.watcher = Some(Box::new(watcher));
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

    /// Offers the folder in which the guest's JIT compilers write their `perf-PID.map` files.
    pub fn set_perf_map_folder(&self, folder: OwnedFd) {
        self.perf_maps.get_or_init(|| folder);
    }

    /// Reads what only the guest's memory has of a kernel or a module, before that can go.
    pub(crate) fn read_from_guest(&self, image: &Image, memory: &dyn Memory) {
        let mut sources = lock(&self.sources);
        match &image.kind {
            Kind::Kernel(placement, linux) => {
                linux.get_or_init(|| sources.kernel(*placement, memory).linux);
            }
            Kind::Loaded(loaded, linux) => drop(sources.loaded(loaded, linux, memory)),
            Kind::Program | Kind::Library => {}
        }
    }

    pub(crate) fn code_file(&self, identity: &Identity) -> Option<File> {
        lock(&self.sources).catalog.code_file(identity, &self.opened)
    }

    pub(crate) fn module(&self, image: Arc<Image>, memory: &dyn Memory) -> Module {
        let (mut identity, mut sources) = (image.header.identity.clone(), lock(&self.sources));
        let standalone = self.standalone.as_ref().filter(|(header, ..)| *header == image.header);
        let (path, table) = match (&image.kind, standalone) {
            (_, Some((_, name, table))) => (Some(name.clone()), table.clone()),
            (Kind::Kernel(placement, _), _) => {
                let kernel = sources.kernel(*placement, memory);
                let vmlinux = sources.catalog.find(&kernel.identity, &self.opened).table;
                identity = kernel.identity;
                (Some(KERNEL_NAME.into()), vmlinux.map(Table::for_vmlinux).or(kernel.kallsyms))
            }
            (Kind::Loaded(loaded, linux), _) => {
                let name = loaded.module.map_or(BPF_NAME.into(), |_| format!("[{}]", loaded.name));
                (Some(name), sources.loaded(loaded, linux, memory))
            }
            (Kind::Program | Kind::Library, _) => {
                let found = sources.catalog.find(&identity, &self.opened);
                let mut vdsos = sources.kernels.values().filter_map(|it| it.linux.vdso.as_ref());
                match vdsos.find(|vdso| vdso.header.identity == identity) {
                    Some(vdso) => (
                        Some(VDSO_NAME.into()),
                        found.table.or_else(|| Table::of_elf(&*vdso.bytes)),
                    ),
                    None => (found.path.map(|it| it.to_string_lossy().into_owned()), found.table),
                }
            }
        };
        Module { image, identity, path, table }
    }

    /// The names that a process's perf map file gives to `addresses`.
    pub(crate) fn generated_names(&self, pid: u32, addresses: &[u64]) -> FxHashMap<u64, String> {
        let folder = self.perf_maps.get();
        folder.and_then(|folder| generated::names(folder, pid, addresses)).unwrap_or_default()
    }

    /// For each of a module's linked addresses, the places in its source, the innermost first.
    pub(crate) fn source_frames(
        &self,
        module: &Module,
        addresses: &[u64],
    ) -> Vec<Vec<SourceFrame>> {
        let shift = module.table.as_ref().map_or(0, Table::shift);
        let addresses = addresses.iter().map(|address| address.wrapping_add(shift));
        let files = || lock(&self.sources).catalog.files(&module.identity);
        lock(&self.lines).look_up(&module.identity, files, addresses)
    }
}

/// What a kernel's memory shows.
#[derive(Clone)]
struct Kernel {
    identity: Identity,
    /// A given copy that fits it, or else its own.
    kallsyms: Option<Table>,
    linux: Arc<Linux>,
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
            let symbols = kallsyms::decode(&image).unwrap_or_default();
            let own = || Some(Kallsyms::new(&symbols).ok()?.table);
            Kernel {
                identity: id.unwrap_or(Identity::Digest(placement.text)),
                kallsyms: given.map(|(_, copy)| copy.table.clone()).or_else(own),
                linux: Linux::examine(placement, &image, &symbols).into(),
            }
        };
        self.kernels.entry((placement.physical, placement.text)).or_insert_with(examine).clone()
    }

    fn loaded(&mut self, loaded: &Loaded, linux: &Linux, memory: &dyn Memory) -> Option<Table> {
        let Loaded { name, range, module, .. } = loaded;
        if module.is_none() {
            let program = (range.start, range.end - range.start, name.as_bytes());
            return Some(Table::new([program].into_iter()));
        }
        self.modules.get(loaded).cloned().or_else(|| {
            let kernel = linux.own_space(memory)?;
            let (symbols, strings) = linux.modules.as_ref()?.symbols(&kernel, loaded)?;
            if self.modules.values().map(Table::size).sum::<u64>() > MODULES_BUDGET {
                self.modules.clear();
            }
            let table = Table::of_module(&symbols, &strings, range)?;
            Some(self.modules.entry(loaded.clone()).or_insert(table).clone())
        })
    }
}

/// An image, and what the host has for it.
pub struct Module {
    pub image: Arc<Image>,
    pub identity: Identity,
    pub path: Option<String>,
    table: Option<Table>,
}

impl Module {
    /// The function at a linked address. The vDSO's inner ones have no symbols, and go by its name.
    pub fn function(&self, address: u64) -> Option<String> {
        let name = self.table.as_ref().and_then(|table| table.name(address));
        name.or_else(|| self.path.clone().filter(|path| path == VDSO_NAME))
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
