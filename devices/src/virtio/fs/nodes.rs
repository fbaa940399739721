//! The files that the guest's kernel knows by number, and the way from each back to the host's file.
//!
//! A guest remembers far more files than a process may keep open. So a node holds its parent and
//! its name, and only the recently found ones have a descriptor.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::{CStr, CString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::abi::ROOT_ID;
use super::exports::{
    AreaId, Exports, Identity, NEVER_EXPORTED, ROOT_AREA, RUN, file_type, open_path, status,
};
use super::stamp::Stamp;

/// Deeper than any path can spell. It also ends the loops that renames on the host can make.
pub const MAX_DEPTH: usize = 2048;

pub type NodeId = u64;

/// What makes two lookups the same node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    /// A file with a name in two areas is two nodes, each under its own area's rules.
    pub area: AreaId,
    pub identity: Identity,
    /// Linux allows a folder one name, so each bind mount of it has to be a node of its own.
    pub mount: u64,
    /// An inode number can come back as another kind of file.
    file_type: u32,
}

impl Key {
    pub fn new(area: AreaId, status: &Statx) -> Self {
        let file_type = file_type(status).as_raw_mode();
        Self { area, identity: Identity::of(status), mount: status.stx_mnt_id, file_type }
    }

    pub fn file_type(&self) -> FileType {
        FileType::from_raw_mode(self.file_type)
    }
}

enum Place {
    /// Lives as long as the server, and keeps its descriptor if it has one.
    Fixed,
    /// Last seen under this name.
    Entry { parent: NodeId, name: CString },
    /// Deleted, or never named: only a descriptor that is still open leads to it.
    Gone,
}

struct Node {
    /// `None` for a stand-in: a folder that the host has no part in, and that leads to shares only.
    key: Option<Key>,
    place: Place,
    fd: Weak<OwnedFd>,
    /// How many of the guest's lookups it has not forgotten yet.
    lookups: u64,
    /// How many nodes have this one as their parent.
    children: u64,
    memo: Memo,
}

/// What the guest's kernel has been told of a node, and may still hold.
#[derive(Default)]
pub struct Memo {
    pub is_submount: bool,
    /// The checksum of a symbolic link's target.
    pub target: u32,
    /// The version of the file that its cached pages are from, if that is certain.
    pub cached: Option<Stamp>,
    /// Which of two ways it was last told to drop them.
    pub nudge: bool,
    /// A program's checksum, and the version that it is of.
    pub checksum: Option<(Stamp, u32)>,
}

pub struct Nodes {
    nodes: HashMap<NodeId, Node>,
    by_key: HashMap<Key, NodeId>,
    /// For the root and the stand-ins: the names that are not looked up on the host.
    fixed_entries: HashMap<NodeId, BTreeMap<CString, NodeId>>,
    /// The top of each area.
    tops: Vec<NodeId>,
    /// Keeps the descriptors of the most recently found nodes open.
    recent: VecDeque<Arc<OwnedFd>>,
    max_recent: usize,
    max_nodes: usize,
    next_id: NodeId,
}

impl Node {
    fn new(key: Option<Key>, place: Place) -> Self {
        Self { key, place, fd: Weak::new(), lookups: 0, children: 0, memo: Memo::default() }
    }
}

impl Nodes {
    pub fn new(exports: &Exports, max_nodes: usize, max_descriptors: usize) -> Self {
        let mut nodes = Self {
            nodes: HashMap::new(),
            by_key: HashMap::new(),
            fixed_entries: HashMap::new(),
            tops: Vec::new(),
            recent: VecDeque::new(),
            max_recent: max_descriptors,
            max_nodes,
            next_id: ROOT_ID,
        };
        let root = Identity::of(&exports.areas[ROOT_AREA].status);
        for (index, area) in exports.areas.iter().enumerate() {
            let key = Key::new(index, &area.status);
            let mut top = Node::new(Some(key), Place::Fixed);
            top.fd = Arc::downgrade(&area.fd);
            top.memo.is_submount = key.identity.device != root.device;
            let id = nodes.insert(top);
            nodes.tops.push(id);
        }
        for top in NEVER_EXPORTED.iter().chain(&[RUN]) {
            nodes.add_way_to(exports, Path::new(top));
        }
        for area in exports.areas.iter().filter(|a| a.is_mounted() && a.path.starts_with(RUN)) {
            nodes.add_way_to(exports, &area.path);
        }
        nodes
    }

    /// Adds stand-ins along `path`, as far as the first share on it.
    fn add_way_to(&mut self, exports: &Exports, path: &Path) {
        let mut walked = Path::new("/").to_owned();
        let mut parent = ROOT_ID;
        for name in path.iter().skip(1) {
            walked.push(name);
            let name = CString::new(name.as_bytes()).expect("the host opened this path");
            let area = exports.areas.iter().position(|a| a.is_mounted() && a.path == walked);
            let id = self.fixed_entry(parent, &name).or(area.map(|area| self.tops[area]));
            let id = id.unwrap_or_else(|| self.insert(Node::new(None, Place::Fixed)));
            self.fixed_entries.entry(parent).or_default().insert(name, id);
            if self.nodes[&id].key.is_some() {
                break;
            }
            parent = id;
        }
    }

    fn insert(&mut self, node: Node) -> NodeId {
        let id = self.next_id;
        self.next_id += 1;
        self.nodes.insert(id, node);
        id
    }

    fn node(&self, id: NodeId) -> Result<&Node> {
        self.nodes.get(&id).ok_or(Errno::STALE)
    }

    /// The node's key, or `None` if it is a stand-in.
    pub fn key(&self, id: NodeId) -> Result<Option<Key>> {
        Ok(self.node(id)?.key)
    }

    pub fn area(&self, id: NodeId) -> Result<AreaId> {
        Ok(self.key(id)?.map_or(ROOT_AREA, |key| key.area))
    }

    pub fn top(&self, area: AreaId) -> NodeId {
        self.tops[area]
    }

    pub fn with_key(&self, key: &Key) -> Option<NodeId> {
        self.by_key.get(key).copied()
    }

    pub fn memo(&mut self, id: NodeId) -> Result<&mut Memo> {
        Ok(&mut self.nodes.get_mut(&id).ok_or(Errno::STALE)?.memo)
    }

    /// The folder in which the node was last seen, and its name there.
    pub fn place(&self, id: NodeId) -> Result<(NodeId, CString)> {
        match &self.node(id)?.place {
            Place::Entry { parent, name } => Ok((*parent, name.clone())),
            _ => Err(Errno::STALE),
        }
    }

    /// Keeps the node as a child would, whether or not the guest forgets it.
    pub fn hold(&mut self, id: NodeId) {
        self.nodes.entry(id).and_modify(|node| node.children += 1);
    }

    pub fn fixed_entry(&self, parent: NodeId, name: &CStr) -> Option<NodeId> {
        self.fixed_entries.get(&parent)?.get(name).copied()
    }

    pub fn fixed_entries(&self, parent: NodeId) -> impl Iterator<Item = (&CStr, NodeId)> {
        let entries = self.fixed_entries.get(&parent).into_iter().flatten();
        entries.map(|(name, &id)| (name.as_c_str(), id))
    }

    /// Fails unless one more node fits.
    pub fn check_room(&self) -> Result<()> {
        if self.nodes.len() < self.max_nodes { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// Counts a lookup of the file that was found as `name` in `parent`.
    pub fn found(&mut self, parent: NodeId, name: &CStr, key: Key, fd: OwnedFd) -> Result<NodeId> {
        let id = self.count_lookup(key, fd)?;
        self.set_place(id, Place::Entry { parent, name: name.into() });
        Ok(id)
    }

    /// Counts a lookup of a file, which need have no name.
    pub fn count_lookup(&mut self, key: Key, fd: OwnedFd) -> Result<NodeId> {
        let id = match self.by_key.get(&key) {
            Some(&id) => id,
            None => {
                self.check_room()?;
                let id = self.insert(Node::new(Some(key), Place::Gone));
                self.by_key.insert(key, id);
                id
            }
        };
        let node = self.nodes.get_mut(&id).expect("every key has its node");
        node.lookups += 1;
        if node.fd.strong_count() == 0 {
            self.keep_open(id, fd);
        }
        Ok(id)
    }

    /// An `O_PATH` descriptor for the node's file.
    pub fn descriptor(&mut self, id: NodeId) -> Result<Arc<OwnedFd>> {
        let mut way = Vec::new();
        let mut at = id;
        let mut fd = loop {
            let node = self.node(at)?;
            match (node.fd.upgrade(), &node.place) {
                (Some(fd), _) => break fd,
                (None, Place::Entry { parent, name }) if way.len() < MAX_DEPTH => {
                    way.push((at, name.clone()));
                    at = *parent;
                }
                (None, Place::Fixed) => return Err(Errno::ACCESS),
                (None, _) => return Err(Errno::STALE),
            }
        };
        for (id, name) in way.into_iter().rev() {
            // On ESTALE, Linux looks the path up afresh, and so finds what is there now.
            let child = open_path(&fd, &name).map_err(|errno| match errno {
                Errno::NOENT | Errno::NOTDIR => Errno::STALE,
                other => other,
            })?;
            if self.key(id)? != Some(Key::new(self.area(id)?, &status(&child)?)) {
                return Err(Errno::STALE);
            }
            fd = self.keep_open(id, child);
        }
        Ok(fd)
    }

    fn keep_open(&mut self, id: NodeId, fd: OwnedFd) -> Arc<OwnedFd> {
        let fd = Arc::new(fd);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.fd = Arc::downgrade(&fd);
        }
        if self.recent.len() >= self.max_recent {
            self.recent.pop_front();
        }
        self.recent.push_back(Arc::clone(&fd));
        fd
    }

    fn close(&mut self, fd: &Weak<OwnedFd>) {
        if fd.strong_count() != 0 {
            self.recent.retain(|recent| Arc::as_ptr(recent) != fd.as_ptr());
        }
    }

    /// Lets go of a file that is about to be deleted. NFS keeps a file that is still open.
    pub fn close_file(&mut self, key: &Key) {
        if let Some(id) = self.by_key.get(key) {
            self.close(&self.nodes[id].fd.clone());
        }
    }

    /// Notes that a file now goes by `name` in `parent`.
    pub fn moved(&mut self, key: &Key, parent: NodeId, name: &CStr) {
        if let Some(&id) = self.by_key.get(key) {
            self.set_place(id, Place::Entry { parent, name: name.into() });
        }
    }

    /// Notes that a file has lost its last name, so that its inode number may come back.
    pub fn deleted(&mut self, key: &Key) {
        if let Some(id) = self.by_key.remove(key) {
            self.set_place(id, Place::Gone);
        }
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups = node.lookups.saturating_sub(lookups);
            self.remove_if_unused(id);
        }
    }

    fn set_place(&mut self, id: NodeId, place: Place) {
        if let Place::Entry { parent, .. } = &place
            && let Some(parent) = self.nodes.get_mut(parent)
        {
            parent.children += 1;
        }
        if let Some(node) = self.nodes.get_mut(&id)
            && let Place::Entry { parent, .. } = std::mem::replace(&mut node.place, place)
        {
            self.lose_child(parent);
            self.remove_if_unused(parent);
        }
    }

    fn lose_child(&mut self, parent: NodeId) {
        if let Some(parent) = self.nodes.get_mut(&parent) {
            parent.children -= 1;
        }
    }

    /// Removes the node, and then each ancestor that only it kept.
    fn remove_if_unused(&mut self, mut id: NodeId) {
        let is_unused = |node: &Node| {
            node.lookups == 0 && node.children == 0 && !matches!(node.place, Place::Fixed)
        };
        while self.nodes.get(&id).is_some_and(is_unused)
            && let Some(node) = self.nodes.remove(&id)
        {
            self.close(&node.fd);
            if let Some(key) = node.key.filter(|key| self.with_key(key) == Some(id)) {
                self.by_key.remove(&key);
            }
            let Place::Entry { parent, .. } = node.place else { break };
            self.lose_child(parent);
            id = parent;
        }
    }
}
