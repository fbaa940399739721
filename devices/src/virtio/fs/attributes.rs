//! A file's attributes as the guest sees them, and the changes that it may make to them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Statx, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
};
use rustix::io::{Errno, Result};

use super::abi::*;
use super::exports::{Base, Exports, Identity, ROOT_AREA, Rule, file_type, status};
use super::nodes::NodeId;
use super::server::Server;

/// A file can be a mount of its own, which the guest is not told. So the top bits of an inode number
/// say which of the host's file systems it is of.
const DEVICE_SHIFT: u32 = 48;
const STAND_IN_DEVICE: u64 = 0xFFFF;

/// Turns the host's owners and inode numbers into the guest's.
pub struct IdMap {
    uid: u32,
    gid: u32,
    devices: HashMap<u64, u64>,
    /// The owners that the guest has given to files. The host never hears of them.
    owners: HashMap<Identity, (u32, u32)>,
    max_owners: usize,
}

impl IdMap {
    pub fn new(exports: &Exports, max_owners: usize) -> Self {
        let root = Identity::of(&exports.areas[ROOT_AREA].status);
        Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            devices: HashMap::from([(root.device, 0)]),
            owners: HashMap::new(),
            max_owners,
        }
    }

    /// Our own user's files are root's, since root in the guest stands for that user.
    fn owner(&self, status: &Statx) -> (u32, u32) {
        let map = |id, ours| if id == ours { 0 } else { id };
        let given = self.owners.get(&Identity::of(status)).copied();
        given.unwrap_or((map(status.stx_uid, self.uid), map(status.stx_gid, self.gid)))
    }

    pub fn set_owner(&mut self, status: &Statx, owner: (u32, u32)) -> Result<()> {
        self.forget_owner(Identity::of(status));
        if self.owner(status) != owner {
            if self.owners.len() >= self.max_owners {
                return Err(Errno::NOSPC);
            }
            self.owners.insert(Identity::of(status), owner);
        }
        Ok(())
    }

    pub fn forget_owner(&mut self, identity: Identity) {
        self.owners.remove(&identity);
    }

    /// Tools take two files with one inode number for the same file; the dynamic loader does.
    pub fn inode(&mut self, identity: Identity) -> u64 {
        let next = self.devices.len() as u64;
        identity.inode ^ *self.devices.entry(identity.device).or_insert(next) << DEVICE_SHIFT
    }

    fn attr(&mut self, status: &Statx) -> Attr {
        let (uid, gid) = self.owner(status);
        Attr {
            ino: self.inode(Identity::of(status)),
            size: status.stx_size,
            blocks: status.stx_blocks,
            atime: status.stx_atime.tv_sec,
            mtime: status.stx_mtime.tv_sec,
            ctime: status.stx_ctime.tv_sec,
            atimensec: status.stx_atime.tv_nsec,
            mtimensec: status.stx_mtime.tv_nsec,
            ctimensec: status.stx_ctime.tv_nsec,
            mode: status.stx_mode.into(),
            nlink: status.stx_nlink,
            uid,
            gid,
            blksize: status.stx_blksize,
            // A device node of the host names nothing in the guest.
            rdev: 0,
            flags: 0,
        }
    }
}

pub fn stand_in_inode(node: NodeId) -> u64 {
    STAND_IN_DEVICE << DEVICE_SHIFT | node
}

/// `mode` without the bits that would let a file of the guest's making run as somebody else.
pub fn harmless_mode(mode: u32, kind: FileType) -> Mode {
    let mode = Mode::from_bits_truncate(mode & 0o7777);
    if kind == FileType::Directory { mode } else { mode - Mode::SUID - Mode::SGID }
}

impl Server {
    /// The attributes of a node whose file, or else the copy of it, has this status.
    pub fn attr(&mut self, node: NodeId, status: &Statx) -> Result<Attr> {
        self.check_code(node, status)?;
        let mut attr = self.ids.attr(status);
        let key = self.nodes.key(node)?.ok_or(Errno::STALE)?;
        if self.current(node) != node {
            attr.ino = self.ids.inode(key.identity);
            if key.file_type() == FileType::Directory {
                // Tools take this to mean that the count of subfolders is not known.
                attr.nlink = 1;
            }
        } else if matches!(self.rule(node)?, Rule::Overlaid { base: Base::Blank, .. }) {
            // It only leads to a share, which any of the guest's users may want.
            attr.mode |= 0o555;
        }
        if self.nodes.memo(node)?.is_submount {
            attr.flags = FUSE_ATTR_SUBMOUNT;
        }
        Ok(attr)
    }

    pub fn getattr(&mut self, node: NodeId, request: &GetattrIn) -> Result<AttrOut> {
        let attr = if self.nodes.key(node)?.is_some() {
            let status = status(self.descriptor(node)?)?;
            let mut attr = self.attr(node, &status)?;
            if request.getattr_flags & FUSE_GETATTR_FH != 0 {
                self.before_read(node, request.fh, &status, &mut attr)?;
            }
            attr
        } else {
            let mode = FileType::Directory.as_raw_mode() | 0o555;
            Attr { ino: stand_in_inode(node), mode, nlink: 1, ..Attr::default() }
        };
        let valid = self.attribute_lifetime(node)?;
        let (attr_valid, attr_valid_nsec) = (valid.as_secs(), valid.subsec_nanos());
        Ok(AttrOut { attr_valid, attr_valid_nsec, dummy: 0, attr })
    }

    pub fn statfs(&mut self, node: NodeId) -> Result<StatfsOut> {
        let node = if self.nodes.key(node)?.is_some() { node } else { ROOT_ID };
        let node = match self.rule(node)? {
            Rule::Overlaid { kept, .. } => self.nodes.top(kept),
            _ => node,
        };
        let host = rustix::fs::fstatvfs(self.nodes.descriptor(node)?)?;
        Ok(StatfsOut {
            blocks: host.f_blocks,
            bfree: host.f_bfree,
            bavail: host.f_bavail,
            files: host.f_files,
            ffree: host.f_ffree,
            bsize: host.f_bsize as u32,
            namelen: host.f_namemax as u32,
            frsize: host.f_frsize as u32,
            ..StatfsOut::default()
        })
    }

    pub fn setattr(&mut self, node: NodeId, change: &SetattrIn) -> Result<AttrOut> {
        let fd = self.writable(node)?;
        let before = status(&fd)?;
        let is_set = |field| change.valid & field != 0;

        // Giving a file away needs privileges that we may have, and the guest must not. So only
        // the guest sees the new owner.
        if is_set(FATTR_UID | FATTR_GID) {
            let (uid, gid) = self.ids.owner(&before);
            let choose = |field, new, old| if is_set(field) { new } else { old };
            let owner = (choose(FATTR_UID, change.uid, uid), choose(FATTR_GID, change.gid, gid));
            self.ids.set_owner(&before, owner)?;
        }
        if is_set(FATTR_SIZE) {
            self.note_change(node, 0..u64::MAX);
        }
        if is_set(FATTR_MODE) {
            self.chmod(&fd, change.mode, file_type(&before))?;
        }
        if is_set(FATTR_SIZE) && is_set(FATTR_FH) {
            rustix::fs::ftruncate(self.writable_file(change.fh)?, change.size)?;
        } else if is_set(FATTR_SIZE) {
            rustix::fs::ftruncate(self.open_regular(&fd, OFlags::WRONLY)?, change.size)?;
        }
        if is_set(FATTR_ATIME | FATTR_MTIME) {
            let time = |field, now, tv_sec, nanoseconds: u32| match (is_set(field), is_set(now)) {
                (false, _) => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
                (true, true) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
                (true, false) => Timespec { tv_sec, tv_nsec: nanoseconds.into() },
            };
            let times = Timestamps {
                last_access: time(FATTR_ATIME, FATTR_ATIME_NOW, change.atime, change.atimensec),
                last_modification: time(
                    FATTR_MTIME,
                    FATTR_MTIME_NOW,
                    change.mtime,
                    change.mtimensec,
                ),
            };
            let (links, link) = self.exports.magic_link(&fd);
            rustix::fs::utimensat(links, link, &times, AtFlags::empty())?;
        }
        self.note_touch(node, &status(&fd)?);
        self.getattr(node, &GetattrIn::default())
    }

    pub fn chmod(&self, fd: &OwnedFd, mode: u32, kind: FileType) -> Result<()> {
        match kind {
            FileType::Symlink => Err(Errno::OPNOTSUPP),
            FileType::BlockDevice | FileType::CharacterDevice => Err(Errno::PERM),
            _ => {
                let (links, link) = self.exports.magic_link(fd);
                rustix::fs::chmodat(links, link, harmless_mode(mode, kind), AtFlags::empty())
            }
        }
    }
}
