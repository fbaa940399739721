//! Outside the shares, the guest gets only what the host's mode bits grant to "other" users.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{Access, AtFlags, FileType, Mode};
use rustix::io::{Errno, Result};

use super::Event;
use super::exports::{Base, Rule, file_type, status, status_at};
use super::nodes::NodeId;
use super::server::Server;

impl Server {
    /// The descriptor of a node whose contents the guest may read.
    pub fn readable(&mut self, node: NodeId) -> Result<Arc<OwnedFd>> {
        self.granted(self.current(node), Mode::ROTH)
    }

    /// Whether `readable` would refuse.
    pub fn is_unreadable(&mut self, node: NodeId) -> Result<bool> {
        let (area, fd) = (self.nodes.area(self.current(node))?, self.descriptor(node)?);
        Ok(self.exports.is_private(area, &status(fd)?, Mode::ROTH))
    }

    /// The descriptor of a host folder in which the guest may look for `name`.
    pub fn searchable(&mut self, folder: NodeId, name: &CStr) -> Result<Arc<OwnedFd>> {
        let identity = self.nodes.key(folder)?.ok_or(Errno::NOENT)?.identity;
        match self.rule(folder)? {
            _ if self.exports.ways(identity).any(|way| way == name) => {
                self.nodes.descriptor(folder)
            }
            Rule::Overlaid { base: Base::Blank, .. } => Err(Errno::NOENT),
            _ => self.check(folder, Mode::XOTH, name),
        }
    }

    /// The descriptor of the node's own file, and not of a copy, if its mode allows.
    pub fn granted(&mut self, node: NodeId, needed: Mode) -> Result<Arc<OwnedFd>> {
        self.check(node, needed, c"")
    }

    /// `entry` is what the guest wants in a folder, or empty if it wants the node itself.
    fn check(&mut self, node: NodeId, needed: Mode, entry: &CStr) -> Result<Arc<OwnedFd>> {
        let fd = self.nodes.descriptor(node)?;
        if matches!(self.rule(node)?, Rule::Shared { .. } | Rule::Kept) {
            return Ok(fd);
        }
        let status = status(&fd)?;
        if !self.exports.is_private(self.nodes.area(node)?, &status, needed) {
            return Ok(fd);
        }
        // Programs probe for much that is not there, or that the user could not have read either.
        let (links, link) = self.exports.magic_link(&fd);
        let is_readable = rustix::fs::accessat(links, link, Access::READ_OK, AtFlags::empty());
        if is_readable.and(status_at(&fd, entry)).is_ok() {
            let is_folder = file_type(&status) == FileType::Directory;
            (self.on_event)(Event::Denied { path: self.exports.path_of(&fd), is_folder });
        }
        Err(Errno::ACCESS)
    }
}
