//! The operations on names: looking them up, and making, removing and moving them.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, RenameFlags, Statx};
use rustix::io::{Errno, Result};

use super::abi::{EntryOut, LinkIn, MkdirIn, MknodIn, ROOT_ID};
use super::attributes::harmless_mode;
use super::exports::{Identity, file_type, open_path, status, status_at};
use super::nodes::{Key, NodeId};
use super::server::Server;

const NAME_MAX: usize = 255;

/// The name of an entry: it cannot lead out of its folder.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a CStr);

impl<'a> Name<'a> {
    pub fn new(name: &'a CStr) -> Result<Self> {
        match name.to_bytes() {
            b"" | b"." | b".." => Err(Errno::INVAL),
            bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
            bytes if bytes.len() > NAME_MAX => Err(Errno::NAMETOOLONG),
            _ => Ok(Self(name)),
        }
    }

    pub fn as_c_str(self) -> &'a CStr {
        self.0
    }
}

impl Server {
    /// Like `lookup`, but lets the guest cache the absence of a file. Search paths are full of them.
    pub fn lookup_or_absence(&mut self, parent: NodeId, name: Name<'_>) -> Result<EntryOut> {
        match self.lookup(parent, name) {
            Err(Errno::NOENT) => {
                Ok(EntryOut { entry_valid: self.cache_seconds(parent)?, ..EntryOut::default() })
            }
            result => result,
        }
    }

    pub fn lookup(&mut self, parent: NodeId, Name(name): Name<'_>) -> Result<EntryOut> {
        if self.nodes.fixed_entry(ROOT_ID, c"dev") == Some(parent) {
            return self.stdio.lookup(name.to_bytes());
        }
        let (nodeid, attr) = match self.nodes.fixed_entry(parent, name) {
            Some(id) => (id, self.getattr(id)?.attr),
            None => {
                let (id, status) = self.lookup_on_host(parent, name)?;
                (id, self.ids.attr(&status))
            }
        };
        let (entry_valid, attr_valid) = (self.cache_seconds(parent)?, self.cache_seconds(nodeid)?);
        Ok(EntryOut { nodeid, entry_valid, attr_valid, attr, ..EntryOut::default() })
    }

    fn lookup_on_host(&mut self, parent: NodeId, name: &CStr) -> Result<(NodeId, Statx)> {
        let folder = self.nodes.key(parent)?.ok_or(Errno::NOENT)?;
        let fd = open_path(&*self.nodes.descriptor(parent)?, name)?;
        let status = status(&fd)?;
        let identity = Identity::of(&status);
        if identity.device != folder.identity.device
            && self.exports.kernel_file_system(&fd, &status)?.is_some()
        {
            return Err(Errno::ACCESS);
        }
        let share = self.exports.share_at(identity).unwrap_or(folder.share);
        Ok((self.nodes.found(parent, name, Key::new(share, &status), fd)?, status))
    }

    pub fn readlink(&mut self, node: NodeId) -> Result<CString> {
        rustix::fs::readlinkat(self.nodes.descriptor(node)?, c"", Vec::new())
    }

    /// The descriptor of a node that the guest may change. Every change starts here.
    pub fn writable(&mut self, node: NodeId) -> Result<Arc<OwnedFd>> {
        match self.nodes.key(node)? {
            Some(key) if self.exports.is_writable(key.share) => self.nodes.descriptor(node),
            _ => Err(Errno::ROFS),
        }
    }

    /// The descriptor of a folder in which the guest may change the entry `name`.
    fn writable_folder(&mut self, parent: NodeId, name: Name<'_>) -> Result<Arc<OwnedFd>> {
        let folder = self.writable(parent)?;
        if self.nodes.fixed_entry(parent, name.0).is_some() { Err(Errno::BUSY) } else { Ok(folder) }
    }

    /// Has `make` add `name` to a folder, and looks the new entry up.
    pub fn add_entry<T>(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        make: impl FnOnce(&Self, &OwnedFd) -> Result<T>,
    ) -> Result<(EntryOut, T)> {
        let folder = self.writable_folder(parent, name)?;
        self.nodes.check_room()?;
        let made = make(self, &folder)?;
        Ok((self.lookup(parent, name)?, made))
    }

    /// The target is only text: the host's side never follows a link.
    pub fn symlink(&mut self, parent: NodeId, name: Name<'_>, target: &CStr) -> Result<EntryOut> {
        let make = |_: &Self, folder: &OwnedFd| rustix::fs::symlinkat(target, folder, name.0);
        Ok(self.add_entry(parent, name, make)?.0)
    }

    pub fn mknod(&mut self, parent: NodeId, request: &MknodIn, name: Name<'_>) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(request.mode);
        let make = |_: &Self, folder: &OwnedFd| match kind {
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                rustix::fs::mknodat(folder, name.0, kind, harmless_mode(request.mode, kind), 0)
            }
            _ => Err(Errno::PERM),
        };
        Ok(self.add_entry(parent, name, make)?.0)
    }

    pub fn mkdir(&mut self, parent: NodeId, request: &MkdirIn, name: Name<'_>) -> Result<EntryOut> {
        let mode = harmless_mode(request.mode, FileType::Directory);
        let make = |_: &Self, folder: &OwnedFd| rustix::fs::mkdirat(folder, name.0, mode);
        Ok(self.add_entry(parent, name, make)?.0)
    }

    /// A link across shares would give a read-only file a writable name.
    pub fn link(&mut self, parent: NodeId, request: &LinkIn, name: Name<'_>) -> Result<EntryOut> {
        if self.nodes.share(request.oldnodeid)? != self.nodes.share(parent)? {
            return Err(Errno::XDEV);
        }
        let file = self.writable(request.oldnodeid)?;
        let make = |server: &Self, folder: &OwnedFd| {
            let (links, link) = server.exports.magic_link(&file);
            rustix::fs::linkat(links, link, folder, name.0, AtFlags::SYMLINK_FOLLOW)
        };
        Ok(self.add_entry(parent, name, make)?.0)
    }

    pub fn remove(&mut self, parent: NodeId, name: Name<'_>, flags: AtFlags) -> Result<()> {
        let folder = self.writable_folder(parent, name)?;
        let victim = self.movable_entry(parent, &folder, name)?;
        self.delete(&victim, || rustix::fs::unlinkat(&folder, name.0, flags))
    }

    pub fn rename(
        &mut self,
        (old_parent, old_name): (NodeId, Name<'_>),
        (new_parent, new_name): (NodeId, Name<'_>),
        flags: RenameFlags,
    ) -> Result<()> {
        // This leaves out RENAME_WHITEOUT, which makes a device node.
        if !(RenameFlags::NOREPLACE | RenameFlags::EXCHANGE).contains(flags) {
            return Err(Errno::INVAL);
        }
        let old_folder = self.writable_folder(old_parent, old_name)?;
        let new_folder = self.writable_folder(new_parent, new_name)?;
        if self.nodes.share(old_parent)? != self.nodes.share(new_parent)? {
            return Err(Errno::XDEV);
        }
        let source = self.movable_entry(old_parent, &old_folder, old_name)?;
        let target = match self.movable_entry(new_parent, &new_folder, new_name) {
            Err(Errno::NOENT) => None,
            result => Some(result?).filter(|target| target.key != source.key),
        };

        let rename =
            || rustix::fs::renameat_with(&old_folder, old_name.0, &new_folder, new_name.0, flags);
        match target {
            Some(target) if flags.contains(RenameFlags::EXCHANGE) => {
                rename()?;
                self.nodes.moved(&target.key, old_parent, old_name.0);
            }
            Some(target) => self.delete(&target, rename)?,
            None => rename()?,
        }
        self.nodes.moved(&source.key, new_parent, new_name.0);
        Ok(())
    }

    fn movable_entry(&self, parent: NodeId, folder: &OwnedFd, name: Name<'_>) -> Result<Entry> {
        let status = status_at(folder, name.0)?;
        if self.exports.is_pinned(Identity::of(&status)) {
            return Err(Errno::BUSY);
        }
        Ok(Entry {
            key: Key::new(self.nodes.share(parent)?, &status),
            is_last_name: status.stx_nlink <= 1 || file_type(&status) == FileType::Directory,
        })
    }

    /// Runs a call that takes away `victim`'s name.
    fn delete(&mut self, victim: &Entry, call: impl FnOnce() -> Result<()>) -> Result<()> {
        if !victim.is_last_name {
            return call();
        }
        self.nodes.close_file(&victim.key);
        call()?;
        self.nodes.deleted(&victim.key);
        Ok(())
    }
}

struct Entry {
    key: Key,
    is_last_name: bool,
}
