//! Reading folders. What the guest sees as one may be several layers, which are read in turn.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, Mode, OFlags, RawDir, SeekFrom};
use rustix::io::{Errno, Result};

use super::abi::*;
use super::attributes::stand_in_inode;
use super::exports::{Base, Identity, Rule, status_at};
use super::nodes::NodeId;
use super::server::{Server, put};

const DIRENT_ALIGNMENT: usize = 8;
/// How far `st_mode`'s type bits lie above `d_type`'s.
const D_TYPE_SHIFT: u32 = 12;
/// The most that one reply holds, and one reading of the host's folder.
const BATCH_SIZE: usize = 4096;

/// An open folder.
#[derive(Default)]
pub struct Folder {
    /// Keeps the node within reach after it has been removed.
    _node: Option<Arc<OwnedFd>>,
    /// The layer that was read last.
    open: Option<(NodeId, OwnedFd)>,
    /// The host's offsets leave no bit for the layer. So the guest gets entry numbers, and these are
    /// the positions from number `first` on, through the last reply.
    marks: Vec<Position>,
    first: u64,
}

#[derive(Clone, Copy, Default)]
struct Position {
    layer: usize,
    offset: u64,
}

#[derive(Clone, Copy)]
struct Layer {
    /// The node that answers for the entries.
    holder: NodeId,
    /// Whether they are those of its copy.
    is_copy: bool,
}

struct Entry {
    name: CString,
    inode: u64,
    kind: FileType,
    next_offset: u64,
}

fn is_dot_or_dot_dot(name: &CStr) -> bool {
    name == c"." || name == c".."
}

impl Server {
    pub fn opendir(&mut self, node: NodeId) -> Result<OpenOut> {
        self.check_room_for_handle()?;
        let mut folder = Folder::default();
        if let Some(key) = self.nodes.key(node)? {
            if key.file_type() != FileType::Directory {
                return Err(Errno::NOTDIR);
            }
            let fd = self.readable(node)?;
            folder.open = Some((self.current(node), self.exports.reopen(&fd, OFlags::DIRECTORY)?));
            folder._node = Some(fd);
        }
        // A cached listing goes by the folder's mtime, which is too coarse for one that is in use.
        let is_at_rest = match self.rule(node)? {
            Rule::System | Rule::Overlaid { .. } => self.current(node) == node,
            Rule::Shared { .. } | Rule::Kept => false,
        };
        let fh = self.new_handle_number();
        self.folders.insert(fh, folder);
        let open_flags = if is_at_rest { FOPEN_KEEP_CACHE | FOPEN_CACHE_DIR } else { 0 };
        Ok(OpenOut { fh, open_flags, padding: 0 })
    }

    pub fn fsyncdir(&mut self, node: NodeId) -> Result<()> {
        if self.nodes.key(node)?.is_none() {
            return Ok(());
        }
        let fd = self.readable(node)?;
        rustix::fs::fsync(self.exports.reopen(&fd, OFlags::DIRECTORY)?)
    }

    pub fn readdir(&mut self, node: NodeId, request: &ReadIn, out: &mut Vec<u8>) -> Result<()> {
        let mut folder = self.folders.remove(&request.fh).ok_or(Errno::BADF)?;
        let limit = out.len() + BATCH_SIZE.min(request.size as usize);
        let result = self
            .list(node, &mut folder, request.offset, |entry, next| append(out, limit, entry, next));
        self.folders.insert(request.fh, folder);
        result
    }

    pub fn is_empty(&mut self, node: NodeId) -> Result<bool> {
        let mut is_empty = true;
        self.scan(node, &mut Folder::default(), Position::default(), |entry, _| {
            is_empty = is_dot_or_dot_dot(&entry.name);
            is_empty
        })?;
        Ok(is_empty)
    }

    /// Gives `add` the entries from `offset` on, each with the offset of the next, until it refuses.
    fn list(
        &mut self,
        node: NodeId,
        folder: &mut Folder,
        offset: u64,
        mut add: impl FnMut(&Entry, u64) -> bool,
    ) -> Result<()> {
        if self.layers(node)?.len() == 1 {
            let start = Position { layer: 0, offset };
            return self.scan(node, folder, start, |entry, _| add(entry, entry.next_offset));
        }
        let mark = offset.checked_sub(folder.first).and_then(|at| folder.marks.get(at as usize));
        let (start, mut number) = mark.map_or((Position::default(), 0), |&mark| (mark, offset));
        let mut marks = vec![start];
        self.scan(node, folder, start, |entry, next| {
            number += 1;
            if number <= offset {
                marks[0] = next;
                return true;
            }
            marks.push(next);
            add(entry, number)
        })?;
        (folder.marks, folder.first) = (marks, offset);
        Ok(())
    }

    fn layers(&self, node: NodeId) -> Result<Vec<Layer>> {
        let mut layers = Vec::new();
        for holder in [Some(node), self.dot_overlay(node)?].into_iter().flatten() {
            layers.push(Layer { holder, is_copy: false });
            if matches!(self.rule(holder)?, Rule::Overlaid { .. }) {
                layers.push(Layer { holder, is_copy: true });
            }
        }
        Ok(layers)
    }

    fn scan(
        &mut self,
        node: NodeId,
        folder: &mut Folder,
        mut at: Position,
        mut visit: impl FnMut(&Entry, Position) -> bool,
    ) -> Result<()> {
        let layers = self.layers(node)?;
        while let Some(&layer) = layers.get(at.layer) {
            let entries = self.read_layer(layer, folder, at.offset)?;
            if entries.is_empty() {
                at = Position { layer: at.layer + 1, offset: 0 };
            }
            for entry in entries {
                at.offset = entry.next_offset;
                let is_shown = match is_dot_or_dot_dot(&entry.name) {
                    true => at.layer == 0,
                    false => self.is_listed(node, layer, &entry.name)?,
                };
                if is_shown && !visit(&entry, at) {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// A file is listed with the base even once it is copied, so that it keeps its place.
    fn is_listed(&mut self, node: NodeId, layer: Layer, name: &CStr) -> Result<bool> {
        Ok(self.holder(node, name)? == layer.holder
            && match layer.is_copy {
                true => self.base_entry(layer.holder, name)?.is_none(),
                false => !self.overlays.hides(layer.holder, name),
            })
    }

    /// Some entries of a layer, from `offset` on. At its end there are none.
    fn read_layer(&mut self, layer: Layer, folder: &mut Folder, offset: u64) -> Result<Vec<Entry>> {
        let copy = self.current(layer.holder);
        let source = if layer.is_copy { copy } else { layer.holder };
        let key = match self.nodes.key(source)? {
            _ if layer.is_copy && copy == layer.holder => return Ok(Vec::new()),
            Some(key)
                if !matches!(self.rule(source)?, Rule::Overlaid { base: Base::Blank, .. }) =>
            {
                key
            }
            _ => return self.ways_through(source, offset),
        };
        let fd = match self.granted(source, Mode::ROTH) {
            // The host has removed the base from under the copy.
            Err(Errno::STALE) if source != copy => return Ok(Vec::new()),
            result => result?,
        };
        let open = match &mut folder.open {
            Some((node, open)) if *node == source => open,
            other => &other.insert((source, self.exports.reopen(&fd, OFlags::DIRECTORY)?)).1,
        };
        rustix::fs::seek(open, SeekFrom::Start(offset))?;
        let mut buffer = [MaybeUninit::uninit(); BATCH_SIZE];
        let (mut reader, mut entries) = (RawDir::new(open, &mut buffer), Vec::new());
        while let Some(entry) = reader.next() {
            let entry = entry?;
            entries.push(Entry {
                name: entry.file_name().into(),
                inode: self.ids.inode(Identity { inode: entry.ino(), ..key.identity }),
                kind: entry.file_type(),
                next_offset: entry.next_entry_cookie(),
            });
            if reader.is_buffer_empty() {
                break;
            }
        }
        Ok(entries)
    }

    /// The entries of a stand-in or a blank base, which only lead to other areas.
    fn ways_through(&mut self, node: NodeId, offset: u64) -> Result<Vec<Entry>> {
        let mut ways = vec![(c".", stand_in_inode(node)), (c"..", stand_in_inode(node))];
        if let Some(key) = self.nodes.key(node)? {
            let fd = self.nodes.descriptor(node)?;
            for name in self.exports.ways(key.identity) {
                let found = status_at(&fd, name).ok();
                ways.extend(found.map(|status| (name, self.ids.inode(Identity::of(&status)))));
            }
        }
        ways.extend(self.nodes.fixed_entries(node).map(|(name, id)| (name, stand_in_inode(id))));
        let entry = |((name, inode), next_offset): ((&CStr, u64), u64)| Entry {
            name: name.into(),
            inode,
            kind: FileType::Directory,
            next_offset,
        };
        Ok(ways.into_iter().zip(1..).skip(offset as usize).map(entry).collect())
    }
}

/// Adds to the reply to FUSE_READDIR. Returns false if the entry does not fit.
fn append(out: &mut Vec<u8>, limit: usize, entry: &Entry, next_offset: u64) -> bool {
    let name = entry.name.to_bytes();
    let end = out.len() + (size_of::<Dirent>() + name.len()).next_multiple_of(DIRENT_ALIGNMENT);
    if end > limit {
        return false;
    }
    let kind = match entry.kind {
        FileType::Unknown => libc::DT_UNKNOWN.into(),
        known => known.as_raw_mode() >> D_TYPE_SHIFT,
    };
    put(out, Dirent { ino: entry.inode, off: next_offset, namelen: name.len() as u32, kind });
    out.extend_from_slice(name);
    out.resize(end, 0);
    true
}
