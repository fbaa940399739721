//! The operations on names: looking them up, and making, removing and moving them.

use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, RenameFlags, Statx};
use rustix::io::{Errno, Result};

use super::abi::{Attr, EntryOut, GetattrIn, LinkIn, MkdirIn, MknodIn, ROOT_ID};
use super::attributes::harmless_mode;
use super::exports::{Identity, Rule, file_type, open_path, status, status_at};
use super::nodes::{Key, NodeId};
use super::server::Server;
use super::waits;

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
                let entry_valid = self.entry_seconds(self.holder(parent, name.0)?)?;
                Ok(EntryOut { entry_valid, ..EntryOut::default() })
            }
            result => result,
        }
    }

    pub fn lookup(&mut self, parent: NodeId, Name(name): Name<'_>) -> Result<EntryOut> {
        if self.nodes.fixed_entry(ROOT_ID, c"dev") == Some(parent) {
            return waits::lookup(name).map_or_else(|| self.stdio.lookup(name.to_bytes()), Ok);
        }
        let parent = self.holder(parent, name)?;
        let (node, attr) = match self.nodes.fixed_entry(parent, name) {
            Some(node) => (node, self.getattr(node, &GetattrIn::default())?.attr),
            None => {
                let (node, status) = self.lookup_in_layers(parent, name)?;
                (node, self.attr(node, &status)?)
            }
        };
        Ok(EntryOut { entry_valid: self.entry_seconds(parent)?, ..self.entry(node, attr)? })
    }

    pub fn entry(&self, nodeid: NodeId, attr: Attr) -> Result<EntryOut> {
        let valid = self.attribute_lifetime(nodeid)?;
        let (attr_valid, attr_valid_nsec) = (valid.as_secs(), valid.subsec_nanos());
        Ok(EntryOut { nodeid, attr_valid, attr_valid_nsec, attr, ..EntryOut::default() })
    }

    /// Looks in one folder of the host, and counts the lookup.
    pub fn lookup_on_host(&mut self, parent: NodeId, name: &CStr) -> Result<(NodeId, Statx)> {
        let folder = self.nodes.key(parent)?.ok_or(Errno::NOENT)?;
        let fd = open_path(&*self.searchable(parent, name)?, name)?;
        let status = status(&fd)?;
        let identity = Identity::of(&status);
        let is_mount = identity.device != folder.identity.device;
        if is_mount && self.exports.kernel_file_system(&fd, &status)?.is_some() {
            return Err(Errno::ACCESS);
        }
        let key = Key::new(self.exports.area_at(identity).unwrap_or(folder.area), &status);

        // The guest reads a link once, and a new link may get the inode number of an old one.
        let mut target = 0;
        if key.file_type() == FileType::Symlink {
            target = crc32fast::hash(rustix::fs::readlinkat(&fd, c"", Vec::new())?.as_bytes());
            if let Some(old) = self.nodes.with_key(&key)
                && self.nodes.memo(old)?.target != target
            {
                self.nodes.deleted(&key);
            }
        }
        let node = self.nodes.found(parent, name, key, fd)?;
        let memo = self.nodes.memo(node)?;
        memo.target = target;
        memo.is_submount = is_mount && key.file_type() == FileType::Directory;
        Ok((node, status))
    }

    pub fn readlink(&mut self, node: NodeId) -> Result<CString> {
        rustix::fs::readlinkat(self.descriptor(node)?, c"", Vec::new())
    }

    /// The descriptor of a node that the guest may change. Every change starts here.
    pub fn writable(&mut self, node: NodeId) -> Result<Arc<OwnedFd>> {
        match self.rule(node)? {
            Rule::Shared { is_writable: true } | Rule::Kept => {}
            Rule::Overlaid { .. } => self.copy_up(node, true)?,
            Rule::Shared { .. } | Rule::System => return Err(Errno::ROFS),
        }
        self.descriptor(node)
    }

    /// The descriptor of a folder in which the guest may change the entry `name`.
    fn writable_folder(&mut self, parent: NodeId, name: Name<'_>) -> Result<Arc<OwnedFd>> {
        let folder = self.writable(parent)?;
        if self.nodes.fixed_entry(parent, name.0).is_some() { Err(Errno::BUSY) } else { Ok(folder) }
    }

    /// Has `make` add `name` to a folder, and looks the new entry up.
    fn add_entry<T>(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        make: impl FnOnce(&mut Self, &OwnedFd) -> Result<T>,
    ) -> Result<(EntryOut, T)> {
        let parent = self.holder(parent, name.0)?;
        let folder = self.writable_folder(parent, name)?;
        if self.base_entry(parent, name.0)?.is_some() {
            return Err(Errno::EXIST);
        }
        self.nodes.check_room()?;
        let made = make(self, &folder)?;
        Ok((self.lookup(parent, name)?, made))
    }

    /// Like `add_entry`, for a new file, which is the caller's.
    pub fn add_file<T>(
        &mut self,
        parent: NodeId,
        name: Name<'_>,
        make: impl FnOnce(&OwnedFd) -> Result<T>,
    ) -> Result<(EntryOut, T)> {
        self.add_entry(parent, name, |server, folder| {
            let made = make(folder)?;
            server.give_to_caller(&status_at(folder, name.0)?);
            Ok(made)
        })
    }

    /// With no room to note the owner, the file is root's.
    pub fn give_to_caller(&mut self, status: &Statx) {
        let _ = self.ids.set_owner(status, (self.caller.uid, self.caller.gid));
    }

    /// The target is only text: the host's side never follows a link.
    pub fn symlink(&mut self, parent: NodeId, name: Name<'_>, target: &CStr) -> Result<EntryOut> {
        let make = |folder: &OwnedFd| rustix::fs::symlinkat(target, folder, name.0);
        Ok(self.add_file(parent, name, make)?.0)
    }

    pub fn mknod(&mut self, parent: NodeId, request: &MknodIn, name: Name<'_>) -> Result<EntryOut> {
        let kind = FileType::from_raw_mode(request.mode);
        let make = |folder: &OwnedFd| match kind {
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                rustix::fs::mknodat(folder, name.0, kind, harmless_mode(request.mode, kind), 0)
            }
            _ => Err(Errno::PERM),
        };
        Ok(self.add_file(parent, name, make)?.0)
    }

    pub fn mkdir(&mut self, parent: NodeId, request: &MkdirIn, name: Name<'_>) -> Result<EntryOut> {
        let mode = harmless_mode(request.mode, FileType::Directory);
        let make = |folder: &OwnedFd| rustix::fs::mkdirat(folder, name.0, mode);
        Ok(self.add_file(parent, name, make)?.0)
    }

    /// A link across shares would give a read-only file a writable name.
    pub fn link(&mut self, parent: NodeId, request: &LinkIn, name: Name<'_>) -> Result<EntryOut> {
        if self.area_written(request.oldnodeid)?
            != self.area_written(self.holder(parent, name.0)?)?
        {
            return Err(Errno::XDEV);
        }
        let file = self.writable(request.oldnodeid)?;
        let make = |server: &mut Self, folder: &OwnedFd| {
            let (links, link) = server.exports.magic_link(&file);
            rustix::fs::linkat(links, link, folder, name.0, AtFlags::SYMLINK_FOLLOW)
        };
        Ok(self.add_entry(parent, name, make)?.0)
    }

    pub fn remove(&mut self, parent: NodeId, name: Name<'_>, flags: AtFlags) -> Result<()> {
        let parent = self.holder(parent, name.0)?;
        let folder = self.writable_folder(parent, name)?;
        let is_in_base = self.check_removal(parent, name.0)?;
        match self.movable_entry(parent, &folder, name) {
            Ok(victim) => self.delete(&victim, || rustix::fs::unlinkat(&folder, name.0, flags))?,
            Err(Errno::NOENT) if is_in_base => {}
            Err(errno) => return Err(errno),
        }
        self.hide(parent, name.0)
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
        let old_parent = self.holder(old_parent, old_name.0)?;
        let new_parent = self.holder(new_parent, new_name.0)?;
        let old_folder = self.writable_folder(old_parent, old_name)?;
        let new_folder = self.writable_folder(new_parent, new_name)?;
        if self.area_written(old_parent)? != self.area_written(new_parent)? {
            return Err(Errno::XDEV);
        }
        if flags.contains(RenameFlags::EXCHANGE) {
            self.copy_entry(new_parent, new_name.0)?;
        } else if self.check_removal(new_parent, new_name.0)? && !flags.is_empty() {
            return Err(Errno::EXIST);
        }
        self.copy_entry(old_parent, old_name.0)?;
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
                self.nodes.moved(&target.key, self.current(old_parent), old_name.0);
            }
            Some(target) => self.delete(&target, rename)?,
            None => rename()?,
        }
        self.nodes.moved(&source.key, self.current(new_parent), new_name.0);
        self.hide(old_parent, old_name.0)?;
        self.hide(new_parent, new_name.0)
    }

    fn movable_entry(&self, parent: NodeId, folder: &OwnedFd, name: Name<'_>) -> Result<Entry> {
        let status = status_at(folder, name.0)?;
        if self.exports.is_pinned(Identity::of(&status)) {
            return Err(Errno::BUSY);
        }
        Ok(Entry {
            key: Key::new(self.area_written(parent)?, &status),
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
        self.note_deletion(&victim.key);
        Ok(())
    }

    /// Notes that a file has lost its last name, so that its inode number may come back.
    pub fn note_deletion(&mut self, key: &Key) {
        let original = self.nodes.with_key(key).and_then(|copy| self.overlays.original(copy));
        if let Some(Ok(Some(original))) = original.map(|node| self.nodes.key(node)) {
            self.nodes.deleted(&original);
        }
        self.nodes.deleted(key);
        self.ids.forget_owner(key.identity);
    }
}

struct Entry {
    key: Key,
    is_last_name: bool,
}
