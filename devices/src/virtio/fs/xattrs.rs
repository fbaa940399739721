//! Extended attributes of the `user` namespace. The others grant rights on the host.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::XattrFlags;
use rustix::io::{Errno, Result};

use super::abi::{SetxattrIn, XattrSize};
use super::nodes::NodeId;
use super::server::{Server, put};

const NAMESPACE: &[u8] = b"user.";
/// The most that Linux takes as a value, and as a list of names.
const MAX_SIZE: usize = 64 << 10;

/// These calls take no `O_PATH` descriptor, and no folder to start from.
fn path_to(fd: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

fn check(name: &CStr) -> Result<()> {
    if name.to_bytes().starts_with(NAMESPACE) { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}

fn value(fd: &OwnedFd, name: &CStr) -> Result<Vec<u8>> {
    let mut value = Vec::with_capacity(MAX_SIZE);
    rustix::fs::getxattr(path_to(fd), name, rustix::buffer::spare_capacity(&mut value))?;
    Ok(value)
}

fn names(fd: &OwnedFd) -> Result<Vec<u8>> {
    let mut all = Vec::with_capacity(MAX_SIZE);
    rustix::fs::listxattr(path_to(fd), rustix::buffer::spare_capacity(&mut all))?;
    let names = all.split_inclusive(|&byte| byte == 0).filter(|name| name.starts_with(NAMESPACE));
    Ok(names.flatten().copied().collect())
}

/// Copies those that the file system of `to` takes.
pub fn copy(from: &OwnedFd, to: &OwnedFd) {
    let names = names(from).unwrap_or_default();
    for name in names.split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul) {
        let set =
            |value: Vec<u8>| rustix::fs::setxattr(path_to(to), name, &value, XattrFlags::empty());
        let _ = value(from, name).and_then(set);
    }
}

/// With no room, the guest asks only how much it needs.
fn answer(bytes: &[u8], room: XattrSize, out: &mut Vec<u8>) -> Result<()> {
    match room.size as usize {
        0 => put(out, XattrSize { size: bytes.len() as u32, padding: 0 }),
        room if room < bytes.len() => return Err(Errno::RANGE),
        _ => out.extend_from_slice(bytes),
    }
    Ok(())
}

impl Server {
    pub fn getxattr(
        &mut self,
        node: NodeId,
        room: XattrSize,
        name: &CStr,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        check(name)?;
        self.nodes.key(node)?.ok_or(Errno::NODATA)?;
        answer(&value(&*self.readable(node)?, name)?, room, out)
    }

    /// `ls -l` asks this of every file, so a private one has none, and is not denied.
    pub fn listxattr(&mut self, node: NodeId, room: XattrSize, out: &mut Vec<u8>) -> Result<()> {
        let has_any = self.nodes.key(node)?.is_some() && !self.is_unreadable(node)?;
        let names = if has_any { names(&*self.descriptor(node)?)? } else { Vec::new() };
        answer(&names, room, out)
    }

    pub fn setxattr(
        &mut self,
        node: NodeId,
        request: SetxattrIn,
        name: &CStr,
        value: &[u8],
    ) -> Result<()> {
        check(name)?;
        let value = value.get(..request.size as usize).ok_or(Errno::INVAL)?;
        let flags = XattrFlags::from_bits_retain(request.flags);
        rustix::fs::setxattr(path_to(&*self.writable(node)?), name, value, flags)
    }

    pub fn removexattr(&mut self, node: NodeId, name: &CStr) -> Result<()> {
        check(name)?;
        rustix::fs::removexattr(path_to(&*self.writable(node)?), name)
    }
}
