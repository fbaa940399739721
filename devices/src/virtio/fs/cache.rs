//! What the guest may cache, and for how long.
//!
//! Linux's virtio-fs driver takes no notice from its server. So in a share it must ask again at each
//! step of a path and at each `read`, and is then told whether its pages are still good.

use std::time::Duration;

use rustix::fs::{FileType, Statx};
use rustix::io::Result;

use super::abi::*;
use super::exports::Rule;
use super::nodes::NodeId;
use super::server::Server;
use super::stamp::Stamp;

/// For the system's files, which seldom change under the guest, and for its own.
const LONG: Duration = Duration::from_secs(60);
/// Linux rounds this up to its next tick.
const MOMENT: Duration = Duration::from_nanos(1);

impl Server {
    /// How long the guest may remember what a folder has, or lacks, under a name.
    pub fn entry_seconds(&self, folder: NodeId) -> Result<u64> {
        Ok(if self.is_shared(folder)? { 0 } else { LONG.as_secs() })
    }

    pub fn attribute_lifetime(&self, node: NodeId) -> Result<Duration> {
        Ok(match self.nodes.key(node)? {
            _ if !self.is_shared(node)? => LONG,
            // A path through it has just looked it up, and need not ask again for its mode.
            Some(key)
                if key.file_type() == FileType::Directory
                    && !self.exports.areas[key.area].is_top(key.identity) =>
            {
                MOMENT
            }
            _ => Duration::ZERO,
        })
    }

    /// The flags of `OpenOut`, for a file that now has this status.
    pub fn caching(
        &mut self,
        node: NodeId,
        status: &Statx,
        writes: bool,
        is_code: bool,
    ) -> Result<u32> {
        Ok(match self.rule(self.current(node))? {
            // Nothing can hold a lock that would conflict with one of this handle's.
            Rule::System | Rule::Overlaid { .. } => FOPEN_KEEP_CACHE | FOPEN_NOFLUSH,
            Rule::Kept => FOPEN_KEEP_CACHE,
            Rule::Shared { .. } => {
                // Code that moves to other pages has to be translated again.
                let is_in_flux = writes || Stamp::of(status).is_recent() && !is_code;
                match self.are_pages_good(node, status)? {
                    _ if is_in_flux && self.maps_direct_files => FOPEN_DIRECT_IO,
                    true if !is_in_flux => FOPEN_KEEP_CACHE,
                    _ => 0,
                }
            }
        })
    }

    /// The guest is about to read through its cache, which it drops if it sees another mtime. These
    /// attributes reach no program, since `stat` asks anew.
    pub fn before_read(
        &mut self,
        node: NodeId,
        fh: u64,
        status: &Statx,
        attr: &mut Attr,
    ) -> Result<()> {
        let Some(handle) = self.handles.get_mut(&fh).filter(|handle| !handle.is_direct) else {
            return Ok(());
        };
        handle.has_read = true;
        if self.is_shared(node)? && !self.are_pages_good(node, status)? {
            let nudge = &mut self.nodes.memo(node)?.nudge;
            *nudge = !*nudge;
            attr.mtimensec ^= 1 << u32::from(*nudge);
        }
        Ok(())
    }

    /// If they are not, the caller must have the guest drop them.
    fn are_pages_good(&mut self, node: NodeId, status: &Statx) -> Result<bool> {
        let (stamp, cached) = (Stamp::of(status), &mut self.nodes.memo(node)?.cached);
        Ok(std::mem::replace(cached, stamp.is_settled().then_some(stamp)) == Some(stamp))
    }
}
