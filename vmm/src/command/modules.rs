//! Finds the kernel modules that the guest needs to reach the host, and puts them in load order.
//!
//! An unpacked package has no `modules.dep`, so the dependencies come from the modules themselves.
//! They are decompressed here, where that is quick and needs nothing of the kernel.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSection};

use crate::profilers::driver;

const NEEDED: [&str; 3] = ["virtio_pci", "virtio_console", "virtiofs"];
const EXTENSIONS: [&str; 4] = [".ko", ".ko.xz", ".ko.zst", ".ko.gz"];
const BUILT_IN_LIST: &str = "modules.builtin";

pub struct Module {
    pub name: String,
    pub image: Vec<u8>,
    /// Its file, if it is one of the kernel's own.
    pub path: Option<PathBuf>,
}

/// The modules to load under `kernel`, each after those that it depends on: those that
/// reach the host, then the `others`.
///
/// A driver that is neither found nor known to be built in is left for the init to miss: only the
/// running kernel can tell.
pub fn collect(
    kernel: &Path,
    release: Option<&str>,
    chosen: Option<&Path>,
    others: impl Iterator<Item = &'static str>,
) -> Result<Vec<Module>> {
    let Some(folder) = find_folder(kernel, release, chosen)? else { return Ok(Vec::new()) };
    log::info!("kernel modules come from {}", folder.display());

    let built_in = fs::read_to_string(folder.join(BUILT_IN_LIST)).unwrap_or_default();
    let seen: HashSet<_> = built_in.lines().filter_map(|line| module_name(line.as_ref())).collect();
    let wanted: Vec<_> = NEEDED.into_iter().chain(others).collect();
    if wanted.iter().all(|&name| seen.contains(name)) {
        return Ok(Vec::new());
    }
    let mut collector = Collector { release, files: HashMap::new(), seen, modules: Vec::new() };
    collector.index(&folder);
    for name in wanted {
        if collector.files.contains_key(name) {
            collector.add(name)?;
        } else if !NEEDED.contains(&name) && !collector.seen.contains(name) {
            log::warn!("{} has no {name}, so the guest may not see that device", folder.display());
        }
    }
    Ok(collector.modules)
}

/// The profiler devices' driver, built for `kernel`.
pub fn driver(kernel: &Path, release: Option<&str>, chosen: Option<&Path>) -> Result<Module> {
    let Some((release, folder)) = release.zip(find_folder(kernel, release, chosen)?) else {
        bail!(
            "--device needs the kernel's headers, to build its driver; pass --modules a folder \
             whose `{}` leads to them",
            driver::HEADERS_LINK
        );
    };
    Ok(Module {
        name: driver::MODULE_NAME.into(),
        image: driver::obtain(release, &folder)?,
        path: None,
    })
}

fn find_folder(
    kernel: &Path,
    release: Option<&str>,
    chosen: Option<&Path>,
) -> Result<Option<PathBuf>> {
    match chosen {
        Some(chosen) => chosen_folder(chosen, release).map(Some),
        None => Ok(release.and_then(|release| folder_beside(kernel, release))),
    }
}

/// `--modules` may name the release's own folder, `lib/modules`, or the folder above `lib`.
fn chosen_folder(chosen: &Path, release: Option<&str>) -> Result<PathBuf> {
    fs::read_dir(chosen)
        .with_context(|| format!("cannot read the --modules folder {}", chosen.display()))?;
    let below = release.and_then(|release| {
        Some(chosen.join(release)).filter(|path| path.is_dir()).or(folder_under(chosen, release))
    });
    Ok(below.unwrap_or_else(|| chosen.to_owned()))
}

fn folder_beside(kernel: &Path, release: &str) -> Option<PathBuf> {
    let kernel = kernel.canonicalize().ok()?;
    let folder = kernel.parent()?;
    if folder.join(BUILT_IN_LIST).exists() {
        return Some(folder.to_owned());
    }
    folder_under(folder.parent()?, release)
}

pub fn folder_under(root: &Path, release: &str) -> Option<PathBuf> {
    let candidates = ["lib/modules", "usr/lib/modules"].map(|way| root.join(way).join(release));
    candidates.into_iter().find(|path| path.is_dir())
}

/// The kernel makes no difference between `-` and `_` in a module's name.
fn module_name(path: &Path) -> Option<String> {
    let file_name = path.file_name()?.to_str()?;
    let stem = EXTENSIONS.iter().find_map(|extension| file_name.strip_suffix(extension))?;
    Some(stem.replace('-', "_"))
}

struct Collector<'a> {
    release: Option<&'a str>,
    files: HashMap<String, PathBuf>,
    /// Built in, or already added.
    seen: HashSet<String>,
    modules: Vec<Module>,
}

impl Collector<'_> {
    /// Follows no link to a folder: `build` and `source` lead to whole kernel trees.
    fn index(&mut self, folder: &Path) {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.index(&path);
            } else if let Some(name) = module_name(&path) {
                self.files.insert(name, path);
            }
        }
    }

    fn add(&mut self, name: &str) -> Result<()> {
        if !self.seen.insert(name.to_owned()) {
            return Ok(());
        }
        let Some(path) = self.files.get(name).cloned() else {
            bail!("the kernel module {name} is missing; name a complete set with --modules");
        };
        let cannot_read = || format!("cannot read the kernel module {}", path.display());
        let image = decompress(&path).with_context(cannot_read)?;
        let info = module_info(&image).with_context(cannot_read)?;
        let field = |key| info.split('\0').find_map(|field| field.strip_prefix(key));

        let built_for = field("vermagic=").and_then(|magic| magic.split(' ').next());
        if let Some((built_for, release)) = built_for.zip(self.release) {
            ensure!(
                built_for == release,
                "{} is a module for Linux {built_for}, but the kernel is {release}; name the \
                 kernel's own modules with --modules",
                path.display()
            );
        }
        for dependency in field("depends=").unwrap_or_default().split_terminator(',') {
            self.add(&dependency.replace('-', "_"))?;
        }
        self.modules.push(Module {
            name: name.to_owned(),
            image,
            path: std::path::absolute(path).ok(),
        });
        Ok(())
    }
}

fn decompress(path: &Path) -> Result<Vec<u8>> {
    let stored = fs::read(path)?;
    let (mut input, mut image) = (stored.as_slice(), Vec::new());
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => lzma_rs::xz_decompress(&mut input, &mut image)?,
        Some("zst") => zstd::stream::copy_decode(input, &mut image)?,
        Some("gz") => _ = flate2::read::GzDecoder::new(input).read_to_end(&mut image)?,
        _ => return Ok(stored),
    }
    Ok(image)
}

fn module_info(image: &[u8]) -> Result<String> {
    let elf = object::File::parse(image)?;
    let section = elf.section_by_name(".modinfo").context("it has no .modinfo section")?;
    Ok(String::from_utf8_lossy(section.data()?).into_owned())
}
