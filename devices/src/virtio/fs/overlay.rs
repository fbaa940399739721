//! Folders that the guest may change with no effect on the host.
//!
//! The host's files are the *base*. Before the guest changes one, it is copied to the same place in
//! the overlay's *kept* folder, where new files go too. The guest goes on knowing the copy by the
//! original's node. What it removes from the base is hidden in memory, so the kept folder holds
//! nothing but the guest's files.

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxTimestamp, Timespec, Timestamps};
use rustix::io::{Errno, Result};

use super::exports::{AreaId, Identity, Rule, file_type, open_path, status, status_at};
use super::nodes::{MAX_DEPTH, NodeId};
use super::server::Server;
use super::xattrs;

/// Each node named here is held. None of this can outgrow the base.
#[derive(Default)]
pub struct Overlays {
    copies: HashMap<NodeId, NodeId>,
    originals: HashMap<NodeId, NodeId>,
    hidden: HashMap<NodeId, HashSet<CString>>,
}

impl Overlays {
    pub fn original(&self, copy: NodeId) -> Option<NodeId> {
        self.originals.get(&copy).copied()
    }

    pub fn hides(&self, folder: NodeId, name: &CStr) -> bool {
        self.hidden.get(&folder).is_some_and(|names| names.contains(name))
    }
}

impl Server {
    /// The node of the file that has this one's contents: its copy, or itself.
    pub fn current(&self, node: NodeId) -> NodeId {
        let Ok(Some(key)) = self.nodes.key(node) else { return node };
        let area = &self.exports.areas[key.area];
        match area.rule {
            Rule::Overlaid { kept, .. } if area.is_top(key.identity) => self.nodes.top(kept),
            Rule::Overlaid { .. } => self.overlays.copies.get(&node).copied().unwrap_or(node),
            _ => node,
        }
    }

    /// An `O_PATH` descriptor for that file.
    pub fn descriptor(&mut self, node: NodeId) -> Result<Arc<OwnedFd>> {
        self.nodes.descriptor(self.current(node))
    }

    /// The area in which changes to the node are made.
    pub fn area_written(&self, node: NodeId) -> Result<AreaId> {
        match self.rule(node)? {
            Rule::Overlaid { kept, .. } => Ok(kept),
            _ => self.nodes.area(node),
        }
    }

    /// The overlay of the folder's dot-entries, if it has one.
    pub fn dot_overlay(&self, folder: NodeId) -> Result<Option<NodeId>> {
        let area = self.nodes.key(folder)?.and_then(|key| self.exports.dot_area_at(key.identity));
        Ok(area.map(|area| self.nodes.top(area)).filter(|&top| top != folder))
    }

    /// The node that answers for the entry `name` of a folder.
    pub fn holder(&self, folder: NodeId, name: &CStr) -> Result<NodeId> {
        let is_dot_entry = name.to_bytes().starts_with(b".");
        Ok(self.dot_overlay(folder)?.filter(|_| is_dot_entry).unwrap_or(folder))
    }

    /// Looks among the guest's changes, and then in the base. The status is of what the guest sees.
    pub fn lookup_in_layers(&mut self, folder: NodeId, name: &CStr) -> Result<(NodeId, Statx)> {
        let copy = self.current(folder);
        if copy != folder {
            match self.lookup_on_host(copy, name) {
                Ok((node, status)) => {
                    return Ok((self.overlays.original(node).unwrap_or(node), status));
                }
                Err(Errno::NOENT) if !self.overlays.hides(folder, name) => {}
                Err(errno) => return Err(errno),
            }
        }
        let (node, found) = self.lookup_on_host(folder, name).map_err(|errno| match errno {
            // The host has removed the base from under the copy.
            Errno::STALE if copy != folder => Errno::NOENT,
            other => other,
        })?;
        let status =
            if self.current(node) == node { found } else { status(self.descriptor(node)?)? };
        // A copy may have been moved into a folder that is all the guest's.
        Ok((self.overlays.original(node).unwrap_or(node), status))
    }

    /// The entry of the base that an overlaid folder still shows under `name`, copied or not.
    pub fn base_entry(&mut self, folder: NodeId, name: &CStr) -> Result<Option<Statx>> {
        if !matches!(self.rule(folder)?, Rule::Overlaid { .. }) || self.overlays.hides(folder, name)
        {
            return Ok(None);
        }
        match self.searchable(folder, name).and_then(|fd| status_at(fd, name)) {
            Err(Errno::NOENT | Errno::STALE) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Takes `name` out of the base of a folder that has been copied.
    pub fn hide(&mut self, folder: NodeId, name: &CStr) -> Result<()> {
        if self.base_entry(folder, name)?.is_some() {
            if !self.overlays.hidden.contains_key(&folder) {
                self.nodes.hold(folder);
            }
            self.overlays.hidden.entry(folder).or_default().insert(name.into());
        }
        Ok(())
    }

    /// Fails unless the base lets `name` be removed or replaced. Returns whether it has that name.
    pub fn check_removal(&mut self, folder: NodeId, name: &CStr) -> Result<bool> {
        let is_in_base = self.movable_base_entry(folder, name)?;
        // A folder of the base keeps its contents when it is moved, even into one of the guest's.
        if self.exports.areas[self.area_written(folder)?].rule == Rule::Kept {
            self.with_entry(folder, name, |server, node, status| {
                let has_base = file_type(status) == FileType::Directory
                    && matches!(server.rule(node)?, Rule::Overlaid { .. });
                if has_base && !server.is_empty(node)? { Err(Errno::NOTEMPTY) } else { Ok(()) }
            })?;
        }
        Ok(is_in_base)
    }

    /// Sees to it that what a folder shows as `name` is among the guest's own files, to be moved.
    pub fn copy_entry(&mut self, folder: NodeId, name: &CStr) -> Result<()> {
        if !self.movable_base_entry(folder, name)? {
            return Ok(());
        }
        self.with_entry(folder, name, |server, node, _| {
            let (copy, kept) = (server.writable(node)?, server.descriptor(folder)?);
            if status_at(&kept, name).is_ok() {
                return Ok(());
            }
            // It was copied under another of its names.
            let (links, link) = server.exports.magic_link(&copy);
            rustix::fs::linkat(links, link, kept, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    fn movable_base_entry(&mut self, folder: NodeId, name: &CStr) -> Result<bool> {
        match self.base_entry(folder, name)? {
            Some(entry) if self.exports.is_pinned(Identity::of(&entry)) => Err(Errno::BUSY),
            entry => Ok(entry.is_some()),
        }
    }

    /// Calls `work` on an entry, if there is one, with a lookup that the guest does not know of.
    fn with_entry(
        &mut self,
        folder: NodeId,
        name: &CStr,
        work: impl FnOnce(&mut Self, NodeId, &Statx) -> Result<()>,
    ) -> Result<()> {
        let (node, status) = match self.lookup_in_layers(folder, name) {
            Err(Errno::NOENT) => return Ok(()),
            found => found?,
        };
        let result = work(self, node, &status);
        self.nodes.forget(node, 1);
        result
    }

    /// Copies a node of a base, and the folders that lead to it, unless that has been done.
    pub fn copy_up(&mut self, node: NodeId, with_contents: bool) -> Result<()> {
        let mut way = Vec::new();
        let mut at = node;
        while self.current(at) == at {
            let (folder, name) = self.nodes.place(at)?;
            let is_lost = self.overlays.hides(folder, &name) || way.len() == MAX_DEPTH;
            if is_lost || self.nodes.area(folder)? != self.nodes.area(node)? {
                return Err(Errno::STALE);
            }
            way.push((at, folder, name));
            at = folder;
        }
        for (original, folder, name) in way.into_iter().rev() {
            self.nodes.check_room()?;
            let kept = self.descriptor(folder)?;
            self.copy_file(original, &kept, &name, with_contents)?;
            let (copy, _) = self.lookup_on_host(self.current(folder), &name)?;
            self.nodes.hold(original);
            self.nodes.hold(copy);
            self.overlays.copies.insert(original, copy);
            self.overlays.originals.insert(copy, original);
            self.follow_copy(original)?;
        }
        Ok(())
    }

    fn copy_file(
        &mut self,
        original: NodeId,
        kept: &OwnedFd,
        name: &CStr,
        with_contents: bool,
    ) -> Result<()> {
        let before = status(self.nodes.descriptor(original)?)?;
        let kind = file_type(&before);
        let needed = if kind == FileType::Directory { Mode::XOTH } else { Mode::ROTH };
        let source = self.granted(original, needed)?;
        let mut mode = self.attr(original, &before)?.mode;
        match kind {
            FileType::Directory => {
                mode |= Mode::RWXU.bits();
                rustix::fs::mkdirat(kept, name, Mode::RWXU)?;
            }
            FileType::Symlink => {
                rustix::fs::symlinkat(
                    rustix::fs::readlinkat(&source, c"", Vec::new())?,
                    kept,
                    name,
                )?;
            }
            FileType::RegularFile | FileType::Fifo | FileType::Socket => {
                rustix::fs::mknodat(kept, name, kind, Mode::RUSR | Mode::WUSR, 0)?;
            }
            _ => return Err(Errno::PERM),
        }
        let copy = open_path(kept, name)?;
        if kind == FileType::RegularFile {
            if with_contents {
                // A part must never pass for the whole.
                self.copy_contents(&source, &copy)
                    .inspect_err(|_| _ = rustix::fs::unlinkat(kept, name, AtFlags::empty()))?;
            }
            xattrs::copy(&source, &copy);
        }
        if kind != FileType::Symlink {
            self.chmod(&copy, mode, kind)?;
        }
        let time =
            |time: StatxTimestamp| Timespec { tv_sec: time.tv_sec, tv_nsec: time.tv_nsec.into() };
        let times = Timestamps {
            last_access: time(before.stx_atime),
            last_modification: time(before.stx_mtime),
        };
        rustix::fs::utimensat(kept, name, &times, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn copy_contents(&self, source: &OwnedFd, copy: &OwnedFd) -> Result<()> {
        let mut source = File::from(self.open_regular(source, OFlags::RDONLY)?);
        let mut copy = File::from(self.open_regular(copy, OFlags::WRONLY)?);
        let copied = io::copy(&mut source, &mut copy);
        copied.map(drop).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
    }
}
