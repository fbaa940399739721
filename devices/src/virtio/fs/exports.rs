//! The policy: which of the host's folders the guest sees, and which it may change.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

/// The top-level folders whose contents the guest never sees.
pub const NEVER_EXPORTED: [&str; 3] = ["/proc", "/sys", "/dev"];
/// The top-level folder that the guest keeps in its RAM, and of which it sees only the shares.
pub const RUN: &str = "/run";

/// The `f_type` of the file systems that are a kernel interface, wherever they are mounted.
const KERNEL_FILE_SYSTEMS: [(u32, &str); 18] = [
    (0x0000_1CD1, "devpts"),
    (0x0000_9FA0, "proc"),
    (0x0027_E0EB, "cgroup"),
    (0x0765_5821, "resctrl"),
    (0x1980_0202, "mqueue"),
    (0x4249_4E4D, "binfmt_misc"),
    (0x6165_676C, "pstore"),
    (0x6265_6570, "configfs"),
    (0x6265_6572, "sysfs"),
    (0x6367_7270, "cgroup2"),
    (0x6462_6720, "debugfs"),
    (0x6573_5543, "fusectl"),
    (0x6E73_6673, "nsfs"),
    (0x7363_6673, "securityfs"),
    (0x7472_6163, "tracefs"),
    (0xCAFE_4A11, "bpf"),
    (0xDE5E_81E4, "efivarfs"),
    (0xF97C_FF8C, "selinuxfs"),
];

/// A host folder that the guest sees at the same path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// An absolute path, with no symbolic link and no `..` in it.
    pub path: PathBuf,
    /// Whether the guest may change what is in it.
    pub is_writable: bool,
}

/// A host folder that the guest may change with no effect on the host.
#[derive(Clone, Debug)]
pub struct Overlay {
    /// An absolute path, with no symbolic link and no `..` in it.
    pub path: PathBuf,
    /// What the guest finds there at first.
    pub base: Base,
    /// An empty folder, which takes what the guest writes.
    pub kept_in: PathBuf,
}

/// What an [`Overlay`] shows of the host's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Base {
    /// Only the folders that lead to shares and to other overlays.
    Blank,
    /// Its contents.
    Contents,
    /// Its entries that start with a dot. The others belong to the share that holds the folder.
    DotEntries,
}

/// Why a folder cannot be exported.
#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The folder cannot be opened.
    #[error("cannot open the folder {}", .0.display())]
    Open(PathBuf, #[source] io::Error),
    /// The folder belongs to the host's kernel.
    #[error("{} is part of the host's {}, which is never exported", .0.display(), .1)]
    Forbidden(PathBuf, &'static str),
    /// Files are opened through `/proc/self/fd`.
    #[error("serving files to the guest needs /proc to be mounted on the host")]
    NoProc(#[source] io::Error),
}

/// What tells one host file from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub device: u64,
    pub inode: u64,
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
        Self { device, inode: status.stx_ino }
    }
}

/// An index into [`Exports::areas`].
pub(super) type AreaId = usize;
/// The host's root.
pub(super) const ROOT_AREA: AreaId = 0;

/// How the files of an area are served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rule {
    /// Read-only, and cached.
    System,
    /// Coherent with the host, where somebody may be at work.
    Shared { is_writable: bool },
    /// Cached. Changes go to the area `kept`.
    Overlaid { base: Base, kept: AreaId },
    /// Only the guest is at work here.
    Kept,
}

/// A folder, and all below it that is in no other area.
pub(super) struct Area {
    pub path: PathBuf,
    pub rule: Rule,
    pub fd: Arc<OwnedFd>,
    pub status: Statx,
}

impl Area {
    fn open(folder: &Path, path: PathBuf, rule: Rule) -> std::result::Result<Self, ExportError> {
        let opened = open_top(folder).and_then(|fd| Ok((status(&fd)?, Arc::new(fd))));
        let (status, fd) = opened.map_err(|error| ExportError::Open(folder.into(), error))?;
        Ok(Self { path, rule, fd, status })
    }

    pub fn is_top(&self, identity: Identity) -> bool {
        Identity::of(&self.status) == identity
    }

    /// Whether the guest enters the area by entering its folder.
    pub fn is_mounted(&self) -> bool {
        !matches!(self.rule, Rule::Kept | Rule::Overlaid { base: Base::DotEntries, .. })
    }
}

/// The host's root, read-only, and the shares and overlays within it.
pub struct Exports {
    pub(super) areas: Vec<Area>,
    /// The areas and the folders that lead to them. Were one moved, another could take its path.
    pinned: HashSet<Identity>,
    /// The names of those in each folder.
    ways: HashMap<Identity, BTreeSet<CString>>,
    /// Whether `/` is itself a share, so that nothing is private.
    is_root_shared: bool,
    /// The file system at `/dev`, which `statfs` cannot tell from any other tmpfs.
    dev_device: Option<u64>,
    own_descriptors: OwnedFd,
}

impl Exports {
    /// Exports the tree at `root`, to which the paths of `shares` are relative. Of two shares of
    /// one folder, the later one counts.
    pub fn new(root: &Path, shares: &[Share]) -> std::result::Result<Self, ExportError> {
        let own_descriptors = open_top(Path::new("/proc/self/fd")).map_err(ExportError::NoProc)?;
        let root = Area::open(root, "/".into(), Rule::System)?;
        let dev_device = status_at(&root.fd, c"dev")
            .map(|dev| Identity::of(&dev).device)
            .ok()
            .filter(|&device| device != Identity::of(&root.status).device);
        let mut exports = Self {
            areas: vec![root],
            pinned: HashSet::new(),
            ways: HashMap::new(),
            is_root_shared: shares.iter().any(|share| share.path == Path::new("/")),
            dev_device,
            own_descriptors,
        };
        for &Share { ref path, is_writable } in shares {
            let is_system = path == Path::new("/") && !is_writable;
            let rule = if is_system { Rule::System } else { Rule::Shared { is_writable } };
            let area = exports.walk_to(path, rule)?;
            match exports.areas.iter_mut().find(|area| area.path == *path) {
                Some(earlier) => earlier.rule = rule,
                None => exports.areas.push(area),
            }
        }
        Ok(exports)
    }

    /// Lets the guest write to a folder that no writable share gives it.
    pub fn overlay(&mut self, overlay: &Overlay) -> std::result::Result<(), ExportError> {
        let kept = Area::open(&overlay.kept_in, overlay.kept_in.clone(), Rule::Kept)?;
        let rule = Rule::Overlaid { base: overlay.base, kept: self.areas.len() };
        let overlaid = self.walk_to(&overlay.path, rule)?;
        self.areas.extend([kept, overlaid]);
        Ok(())
    }

    fn walk_to(&mut self, path: &Path, rule: Rule) -> std::result::Result<Area, ExportError> {
        let forbidden = |what| ExportError::Forbidden(path.into(), what);
        let failed = |errno: Errno| ExportError::Open(path.into(), errno.into());
        if let Some(tree) = NEVER_EXPORTED.iter().find(|tree| path.starts_with(tree)) {
            return Err(forbidden(tree));
        }
        let root = &self.areas[ROOT_AREA];
        let (mut fd, mut reached) = (Arc::clone(&root.fd), root.status);
        for component in path.components().filter(|&part| part != Component::RootDir) {
            let Component::Normal(name) = component else { return Err(failed(Errno::INVAL)) };
            fd = Arc::new(open_folder(&fd, name).map_err(failed)?);
            let name = CString::new(name.as_bytes()).expect("the host opened this name");
            self.ways.entry(Identity::of(&reached)).or_default().insert(name);
            reached = status(&fd).map_err(failed)?;
            self.pinned.insert(Identity::of(&reached));
        }
        match self.kernel_file_system(&fd, &reached).map_err(failed)? {
            Some(kind) => Err(forbidden(kind)),
            None => Ok(Area { path: path.into(), rule, fd, status: reached }),
        }
    }

    /// What the guest is to mount: the root first, and each folder after those that hold it.
    pub fn mounts(&self) -> Vec<Share> {
        let mount = |area: &Area| Share {
            path: area.path.clone(),
            is_writable: !matches!(area.rule, Rule::System | Rule::Shared { is_writable: false }),
        };
        let mut mounts: Vec<_> = self.areas.iter().filter(|a| a.is_mounted()).map(mount).collect();
        mounts.sort_by(|a, b| a.path.cmp(&b.path));
        mounts
    }

    /// Whether the guest can enter the host's folder at `path`. For when the host's root is ours.
    pub fn shows(&self, path: &Path) -> bool {
        let holds = |area: &&Area| area.is_mounted() && path.starts_with(&area.path);
        let Some(area) = self.areas.iter().filter(holds).max_by_key(|area| &area.path) else {
            return false;
        };
        let is_withheld = |top: &&str| path.starts_with(top) && !area.path.starts_with(top);
        let is_open = |folder: &Path| folder.metadata().is_ok_and(|it| it.mode() & 0o005 == 0o005);
        match area.rule {
            _ if NEVER_EXPORTED.iter().chain(&[RUN]).any(is_withheld) => false,
            Rule::Overlaid { base: Base::Blank, .. } => path == area.path,
            Rule::Shared { .. } => true,
            _ => path.ancestors().take_while(|&folder| folder != area.path).all(is_open),
        }
    }

    /// The area whose top this file is.
    pub(super) fn area_at(&self, identity: Identity) -> Option<AreaId> {
        self.areas.iter().rposition(|area| area.is_mounted() && area.is_top(identity))
    }

    /// The overlay of this folder's dot-entries.
    pub(super) fn dot_area_at(&self, identity: Identity) -> Option<AreaId> {
        let has_dots = |rule| matches!(rule, Rule::Overlaid { base: Base::DotEntries, .. });
        self.areas.iter().position(|area| has_dots(area.rule) && area.is_top(identity))
    }

    /// Whether a file's mode denies it to the guest, which counts as one of the "other" users.
    pub(super) fn is_private(&self, area: AreaId, status: &Statx, needed: Mode) -> bool {
        let area = &self.areas[area];
        let applies = match area.rule {
            Rule::System => !self.is_root_shared,
            Rule::Overlaid { base: Base::DotEntries, .. } => true,
            Rule::Overlaid { base, .. } => base == Base::Contents && !self.is_root_shared,
            Rule::Shared { .. } | Rule::Kept => false,
        };
        applies
            && !Mode::from_raw_mode(status.stx_mode.into()).contains(needed)
            && !area.is_top(Identity::of(status))
    }

    pub(super) fn is_pinned(&self, identity: Identity) -> bool {
        self.pinned.contains(&identity)
    }

    /// The entries of a folder that lead to other areas.
    pub(super) fn ways(&self, folder: Identity) -> impl Iterator<Item = &CStr> {
        self.ways.get(&folder).into_iter().flatten().map(CString::as_c_str)
    }

    /// The name of the kernel interface that holds this file, if one does.
    pub(super) fn kernel_file_system(
        &self,
        fd: &OwnedFd,
        status: &Statx,
    ) -> Result<Option<&'static str>> {
        if self.dev_device == Some(Identity::of(status).device) {
            return Ok(Some("/dev"));
        }
        let f_type = rustix::fs::fstatfs(fd)?.f_type as u32;
        Ok(KERNEL_FILE_SYSTEMS.iter().find(|(magic, _)| *magic == f_type).map(|&(_, name)| name))
    }

    /// A folder and a name in it that lead to exactly the file behind `fd`, even when that is a
    /// symbolic link, for the calls that take no `O_PATH` descriptor.
    pub(super) fn magic_link(&self, fd: &OwnedFd) -> (&OwnedFd, CString) {
        let name = CString::new(fd.as_raw_fd().to_string()).expect("digits hold no NUL");
        (&self.own_descriptors, name)
    }

    /// Opens the very file that `fd` refers to.
    pub(super) fn reopen(&self, fd: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
        let (links, link) = self.magic_link(fd);
        rustix::fs::openat(links, link, flags | OFlags::CLOEXEC, Mode::empty())
    }

    /// Where the file is on the host, for a message.
    pub(super) fn path_of(&self, fd: &OwnedFd) -> PathBuf {
        let (links, link) = self.magic_link(fd);
        let path = rustix::fs::readlinkat(links, link, Vec::new()).unwrap_or_default();
        OsStr::from_bytes(path.as_bytes()).into()
    }
}

fn open_top(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn open_folder(parent: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

/// Refers to an entry of a folder without opening it.
pub(super) fn open_path(parent: &OwnedFd, name: &CStr) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(parent, name, flags, Mode::empty())
}

pub(super) fn status(fd: impl AsFd) -> Result<Statx> {
    status_at(fd, c"")
}

pub(super) fn status_at(parent: impl AsFd, name: &CStr) -> Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
    rustix::fs::statx(parent, name, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)
}

pub(super) fn file_type(status: &Statx) -> FileType {
    FileType::from_raw_mode(status.stx_mode.into())
}
