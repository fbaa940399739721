//! A file's attributes as the guest sees them, and the changes that it may make to them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::fs::{
    AtFlags, FileType, Mode, OFlags, Statx, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
};
use rustix::io::{Errno, Result};

use super::abi::*;
use super::exports::{Exports, Identity, ROOT_SHARE, file_type, status};
use super::nodes::NodeId;
use super::server::Server;

/// How long the guest may cache the system's files, which seldom change under it.
const SYSTEM_CACHE_SECONDS: u64 = 60;
/// How long it may cache a share, in which somebody may be at work on the host.
const SHARE_CACHE_SECONDS: u64 = 1;

/// The guest sees one file system, so the top bits of an inode number say which of the host's.
const DEVICE_SHIFT: u32 = 48;
const STAND_IN_DEVICE: u64 = 0xFFFF;

/// Turns the host's owners and inode numbers into the guest's.
pub struct IdMap {
    uid: u32,
    gid: u32,
    devices: HashMap<u64, u64>,
}

impl IdMap {
    pub fn new(exports: &Exports) -> Self {
        let root = Identity::of(&exports.shares[ROOT_SHARE].status);
        Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            devices: HashMap::from([(root.device, 0)]),
        }
    }

    /// Tools take two files with one inode number for the same file; the dynamic loader does.
    pub fn inode(&mut self, identity: Identity) -> u64 {
        let next = self.devices.len() as u64;
        identity.inode ^ *self.devices.entry(identity.device).or_insert(next) << DEVICE_SHIFT
    }

    /// Our own user's files are root's, since root in the guest stands for that user.
    pub fn attr(&mut self, status: &Statx) -> Attr {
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
            uid: if status.stx_uid == self.uid { 0 } else { status.stx_uid },
            gid: if status.stx_gid == self.gid { 0 } else { status.stx_gid },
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
    pub fn cache_seconds(&self, node: NodeId) -> Result<u64> {
        let share = self.nodes.share(node)?;
        let is_system = share == ROOT_SHARE && !self.exports.is_writable(share);
        Ok(if is_system { SYSTEM_CACHE_SECONDS } else { SHARE_CACHE_SECONDS })
    }

    pub fn getattr(&mut self, node: NodeId) -> Result<AttrOut> {
        let attr = if self.nodes.key(node)?.is_some() {
            self.ids.attr(&status(self.nodes.descriptor(node)?)?)
        } else {
            let mode = FileType::Directory.as_raw_mode() | 0o555;
            Attr { ino: stand_in_inode(node), mode, nlink: 1, ..Attr::default() }
        };
        Ok(AttrOut { attr_valid: self.cache_seconds(node)?, attr, ..AttrOut::default() })
    }

    pub fn statfs(&mut self, node: NodeId) -> Result<StatfsOut> {
        let node = if self.nodes.key(node)?.is_some() { node } else { ROOT_ID };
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

        // Giving a file away needs privileges that we may have, and the guest must not.
        let shown = self.ids.attr(&before);
        if is_set(FATTR_UID) && change.uid != shown.uid
            || is_set(FATTR_GID) && change.gid != shown.gid
        {
            return Err(Errno::PERM);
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
        self.getattr(node)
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
