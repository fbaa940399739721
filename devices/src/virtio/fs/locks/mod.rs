//! `flock`, POSIX and OFD locks.
//!
//! The guest's processes settle theirs in a table. In a share, one open file then holds the union of
//! them against the host's processes.

mod table;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FlockOperation, OFlags};
use rustix::io::{Errno, Result};

use self::table::{Lock, Table};
use super::Event;
use super::abi::{FUSE_LK_FLOCK, FileLock, LkIn};
use super::exports::status;
use super::host::{self, END};
use super::nodes::NodeId;
use super::server::Server;
use super::waits::NOT_YET;

/// In all files together.
const MAX_LOCKS: usize = 1 << 16;
const WHOLE_FILE: FileLock = FileLock { start: 0, end: END, kind: libc::F_UNLCK, pid: 0 };

/// The two kinds, which do not see each other.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bytes,
    Flock,
}

const KINDS: [Kind; 2] = [Kind::Bytes, Kind::Flock];

/// The locks on one file.
#[derive(Default)]
pub struct Locks {
    tables: [Table; 2],
    /// The open files that hold them on the host, each with its access mode.
    carriers: [Option<(Arc<OwnedFd>, OFlags)>; 2],
    /// Whether the carriers hold the whole file instead, since the guest has mapped it.
    is_claimed: bool,
}

impl Locks {
    pub fn is_any_held(&self) -> bool {
        self.count() != 0
    }

    fn count(&self) -> usize {
        self.tables.iter().map(|table| table.0.len()).sum()
    }

    fn has_carriers(&self) -> bool {
        self.carriers.iter().any(Option::is_some)
    }

    fn set_on_host(&self, kind: Kind, lock: FileLock) -> Result<()> {
        let Some((file, _)) = &self.carriers[kind as usize] else { return Ok(()) };
        let operation = match (kind, lock.kind) {
            (Kind::Bytes, _) => return host::set_lock(file, lock),
            (_, libc::F_RDLCK) => FlockOperation::NonBlockingLockShared,
            (_, libc::F_WRLCK) => FlockOperation::NonBlockingLockExclusive,
            _ => FlockOperation::NonBlockingUnlock,
        };
        rustix::fs::flock(file, operation)
    }

    /// Lets go on the host of what nobody holds in a range.
    fn free_on_host(&mut self, kind: Kind, range: FileLock) {
        if self.is_claimed {
            return;
        }
        for gap in self.tables[kind as usize].gaps(range) {
            let _ = self.set_on_host(kind, gap);
        }
        if self.tables[kind as usize].0.is_empty() {
            self.carriers[kind as usize] = None;
        }
    }

    /// Holds on the host what the tables have, and no more.
    fn unclaim(&mut self) {
        self.is_claimed = false;
        for kind in KINDS {
            for lock in &self.tables[kind as usize].0 {
                let _ = self.set_on_host(kind, lock.range);
            }
            self.free_on_host(kind, WHOLE_FILE);
        }
    }

    fn unlock(&mut self, kind: Kind, lock: Lock) {
        let range = FileLock { kind: libc::F_UNLCK, ..lock.range };
        self.tables[kind as usize].set(Lock { range, ..lock });
        self.free_on_host(kind, range);
    }
}

fn decode(request: &LkIn) -> Result<(Kind, Lock)> {
    let FileLock { start, end, kind, pid } = request.lk;
    if start > end || end > END || ![libc::F_RDLCK, libc::F_WRLCK, libc::F_UNLCK].contains(&kind) {
        return Err(Errno::INVAL);
    }
    let lock = |range| Lock { owner: request.owner, fh: request.fh, range };
    Ok(match request.lk_flags & FUSE_LK_FLOCK {
        0 => (Kind::Bytes, lock(request.lk)),
        _ => (Kind::Flock, lock(FileLock { kind, pid, ..WHOLE_FILE })),
    })
}

impl Server {
    pub fn get_lock(&mut self, request: &LkIn) -> Result<FileLock> {
        let (_, wanted) = decode(request)?;
        let handle = self.handle(request.fh)?;
        let (file, is_shared) = (handle.file.clone(), self.is_shared(handle.node)?);
        let locks = &self.open_file(handle.node)?.locks;
        if let Some(held) = locks.tables[Kind::Bytes as usize].conflict(&wanted) {
            return Ok(held.range);
        }
        let file = locks.carriers[Kind::Bytes as usize].as_ref().map_or(&file, |(file, _)| file);
        let held = if is_shared { host::holder(file, wanted.range)? } else { None };
        // The number of a host process means nothing in the guest.
        Ok(FileLock { pid: 0, ..held.unwrap_or(WHOLE_FILE) })
    }

    pub fn set_lock(&mut self, request: &LkIn, may_wait: bool) -> Result<()> {
        let (kind, wanted) = decode(request)?;
        let node = self.handle(request.fh)?.node;
        let is_unlock = wanted.range.kind == libc::F_UNLCK;
        let is_whole = wanted.range.start == 0 && wanted.range.end == END;
        // Unlocking the middle of a range makes two of it.
        if self.lock_count >= MAX_LOCKS && !(is_unlock && is_whole) {
            return Err(Errno::NOLCK);
        }
        // `flock` gives up the old lock before it waits for one of the other kind.
        let differs =
            |held: &Lock| held.owner == wanted.owner && held.range.kind != wanted.range.kind;
        let table = &self.open_file(node)?.locks.tables[kind as usize];
        if is_unlock || kind == Kind::Flock && table.0.iter().any(differs) {
            self.change_locks(node, |locks| locks.unlock(kind, wanted))?;
        }
        if is_unlock {
            return Ok(());
        }
        let blocker = self.open_file(node)?.locks.tables[kind as usize].conflict(&wanted);
        if blocker.is_none() && self.lock_on_host(kind, wanted)? {
            // Whoever held it may have changed the file through a mapping, which leaves no trace.
            self.nodes.memo(node)?.cached = None;
            return self.change_locks(node, |locks| locks.tables[kind as usize].set(wanted));
        }
        match blocker {
            _ if !may_wait => Err(Errno::AGAIN),
            Some(blocker) if kind == Kind::Bytes => {
                self.waits.wait_for(wanted.owner, blocker.owner)
            }
            _ => Err(NOT_YET),
        }
    }

    /// Returns false if a host process stands in the way.
    fn lock_on_host(&mut self, kind: Kind, wanted: Lock) -> Result<bool> {
        let handle = self.handle(wanted.fh)?;
        let (node, file) = (handle.node, handle.file.clone());
        if !self.is_shared(node)? {
            return Ok(true);
        }
        let open = self.open_file(node)?;
        if open.pages.is_some() || open.locks.is_claimed {
            return self.claim(wanted.fh);
        }
        // The guest would map it next, as SQLite does with the index of its log.
        if open.locks.carriers[Kind::Bytes as usize].is_none()
            && let Some(holder) = host::any_holder(&file)
            && host::maps_for_writing(holder.pid, &status(&file)?)
        {
            (self.on_event)(Event::Busy(self.exports.path_of(&file)));
            return Ok(false);
        }
        self.choose_carrier(kind, wanted.fh)?;
        let result = self.open_file(node)?.locks.set_on_host(kind, wanted.range);
        if result.is_err() {
            self.edit_locks(node, |locks| locks.free_on_host(kind, wanted.range))?;
        }
        match result {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
            other => other.map(|()| true),
        }
    }

    /// Locks the whole file against the host, in both ways. Returns false if the host holds any of it.
    pub fn claim(&mut self, fh: u64) -> Result<bool> {
        let node = self.handle(fh)?.node;
        if self.open_file(node)?.locks.is_claimed {
            return Ok(true);
        }
        KINDS.into_iter().try_for_each(|kind| self.choose_carrier(kind, fh))?;
        self.edit_locks(node, |locks| {
            let everything = FileLock { kind: libc::F_WRLCK, ..WHOLE_FILE };
            // On a file system with no locks, the host's processes have none either.
            let is_refused = |kind| {
                matches!(
                    locks.set_on_host(kind, everything),
                    Err(Errno::AGAIN | Errno::ACCESS | Errno::BADF)
                )
            };
            locks.is_claimed = !KINDS.into_iter().any(is_refused);
            if !locks.is_claimed {
                locks.unclaim();
            }
        })?;
        Ok(self.open_file(node)?.locks.is_claimed)
    }

    /// A byte-range lock needs a file that is open in its own direction.
    fn choose_carrier(&mut self, kind: Kind, fh: u64) -> Result<()> {
        let handle = self.handle(fh)?;
        let (node, mut carrier) = (handle.node, (handle.file.clone(), handle.access));
        let has_room = self.check_room_for_handle().is_ok();
        let locks = &self.open_file(node)?.locks;
        match &locks.carriers[kind as usize] {
            Some((_, OFlags::RDONLY)) if kind == Kind::Bytes && carrier.1 != OFlags::RDONLY => {}
            Some(_) => return Ok(()),
            None if !has_room && !locks.has_carriers() => return Err(Errno::NOLCK),
            None => {}
        }
        if kind == Kind::Bytes
            && carrier.1 == OFlags::WRONLY
            && let Ok(both) = self.exports.reopen(&carrier.0, OFlags::RDWR)
        {
            carrier = (Arc::new(both), OFlags::RDWR);
        }
        // An old carrier has only shared locks, so the new one can take them before it lets go.
        for lock in &self.open_file(node)?.locks.tables[kind as usize].0 {
            host::set_lock(&carrier.0, lock.range)?;
        }
        self.edit_locks(node, |locks| {
            let _ = locks.set_on_host(kind, WHOLE_FILE);
            locks.carriers[kind as usize] = Some(carrier);
        })
    }

    /// A process that closes any descriptor of a file loses its POSIX locks on it.
    pub fn drop_locks_of_process(&mut self, node: NodeId, owner: u64) -> Result<()> {
        if !self.open_file(node)?.locks.is_any_held() {
            return Ok(());
        }
        let everything = Lock { owner, fh: 0, range: WHOLE_FILE };
        self.change_locks(node, |locks| locks.unlock(Kind::Bytes, everything))
    }

    /// The other locks end with their open file, and the claim with the last mapping.
    pub fn drop_locks_of_handle(&mut self, node: NodeId, fh: u64) -> Result<()> {
        let open = self.open_file(node)?;
        if !open.locks.is_any_held() && !open.locks.has_carriers() {
            return Ok(());
        }
        let stays_claimed = open.locks.is_claimed && open.pages.is_some();
        self.change_locks(node, |locks| {
            locks.tables.iter_mut().for_each(|table| table.0.retain(|lock| lock.fh != fh));
            if !stays_claimed {
                locks.unclaim();
            }
        })
    }

    /// Makes a change that may let a waiting request go on.
    fn change_locks(&mut self, node: NodeId, change: impl FnOnce(&mut Locks)) -> Result<()> {
        self.waits.wake();
        self.edit_locks(node, change)
    }

    /// Makes a change, and keeps the counts that the limits apply to.
    fn edit_locks(&mut self, node: NodeId, change: impl FnOnce(&mut Locks)) -> Result<()> {
        let locks = &mut self.open_files.get_mut(&node).ok_or(Errno::BADF)?.locks;
        self.lock_count -= locks.count();
        self.locked_files -= usize::from(locks.has_carriers());
        change(locks);
        self.lock_count += locks.count();
        self.locked_files += usize::from(locks.has_carriers());
        Ok(())
    }
}
