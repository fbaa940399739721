//! The policy: which of the host's folders the guest sees, and which it may change.

use std::collections::HashSet;
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags};
use rustix::io::{Errno, Result};

/// The top-level folders whose contents the guest never sees.
pub const NEVER_EXPORTED: [&str; 3] = ["/proc", "/sys", "/dev"];
/// The top-level folders of which the guest sees only the shares.
pub const PRIVATE: [&str; 2] = ["/tmp", "/run"];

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

/// An index into [`Exports::shares`].
pub(super) type ShareId = usize;
/// The host's root.
pub(super) const ROOT_SHARE: ShareId = 0;

pub(super) struct OpenShare {
    pub share: Share,
    pub fd: Arc<OwnedFd>,
    pub status: Statx,
}

/// The host's root, read-only, and the shares within it.
pub struct Exports {
    pub(super) shares: Vec<OpenShare>,
    /// The shares and the folders that lead to them. Were one moved, another could take its path.
    pinned: HashSet<Identity>,
    /// The file system at `/dev`, which `statfs` cannot tell from any other tmpfs.
    dev_device: Option<u64>,
    own_descriptors: OwnedFd,
}

impl Exports {
    /// Exports the tree at `root`, to which the paths of `shares` are relative. Of two shares of
    /// one folder, the later one counts.
    pub fn new(root: &Path, shares: &[Share]) -> std::result::Result<Self, ExportError> {
        let open = |path: &Path| {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)
        };
        let own_descriptors = open(Path::new("/proc/self/fd")).map_err(ExportError::NoProc)?;
        let (root, root_status) = open(root)
            .and_then(|fd| Ok((status(&fd)?, fd)))
            .map(|(status, fd)| (Arc::new(fd), status))
            .map_err(|error| ExportError::Open(root.into(), error))?;
        let dev_device = status_at(&root, c"dev")
            .map(|dev| Identity::of(&dev).device)
            .ok()
            .filter(|&device| device != Identity::of(&root_status).device);

        let mut exports =
            Self { shares: Vec::new(), pinned: HashSet::new(), dev_device, own_descriptors };
        for share in [Share { path: "/".into(), is_writable: false }].iter().chain(shares) {
            exports.add(&root, share)?;
        }
        Ok(exports)
    }

    fn add(&mut self, root: &Arc<OwnedFd>, share: &Share) -> std::result::Result<(), ExportError> {
        let forbidden = |what| ExportError::Forbidden(share.path.clone(), what);
        let failed = |errno: Errno| ExportError::Open(share.path.clone(), errno.into());
        if let Some(tree) = NEVER_EXPORTED.iter().find(|tree| share.path.starts_with(tree)) {
            return Err(forbidden(tree));
        }
        let mut fd = Arc::clone(root);
        for component in share.path.components().filter(|&part| part != Component::RootDir) {
            let Component::Normal(name) = component else { return Err(failed(Errno::INVAL)) };
            fd = Arc::new(open_folder(&fd, name).map_err(failed)?);
            self.pinned.insert(Identity::of(&status(&fd).map_err(failed)?));
        }
        let status = status(&fd).map_err(failed)?;
        if let Some(kind) = self.kernel_file_system(&fd, &status).map_err(failed)? {
            return Err(forbidden(kind));
        }
        match self.shares.iter_mut().find(|open| open.share.path == share.path) {
            Some(open) => open.share.is_writable = share.is_writable,
            None => self.shares.push(OpenShare { share: share.clone(), fd, status }),
        }
        Ok(())
    }

    /// The shares, the root first, and each after those that hold it.
    pub fn shares(&self) -> Vec<Share> {
        let mut shares: Vec<_> = self.shares.iter().map(|open| open.share.clone()).collect();
        shares.sort_by(|a, b| a.path.cmp(&b.path));
        shares
    }

    /// The share whose top this file is.
    pub(super) fn share_at(&self, identity: Identity) -> Option<ShareId> {
        self.shares.iter().rposition(|open| Identity::of(&open.status) == identity)
    }

    pub(super) fn is_writable(&self, share: ShareId) -> bool {
        self.shares[share].share.is_writable
    }

    pub(super) fn is_pinned(&self, identity: Identity) -> bool {
        self.pinned.contains(&identity)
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
