//! Requests that cannot be answered yet. They are set aside and tried again, so the others go on.
//!
//! Linux's virtio-fs driver does not say when a signal comes for a thread that waits for a lock. The
//! init does, through `/dev/waiters` of the exported tree: reading it gives the numbers of the waiting
//! threads once there are any, and writing a number interrupts that thread.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::abi::*;
use super::attributes::stand_in_inode;
use super::nodes::NodeId;
use super::server::{Body, put};

/// What an operation returns to be tried again later. No call that the server makes fails with it.
pub const NOT_YET: Errno = Errno::INPROGRESS;
/// Half of the queue, so that the request which they wait for still fits.
const MAX_WAITING: usize = 512;
/// More than any request that can wait.
const MAX_REQUEST_SIZE: usize = 128;
/// The host does not say when it frees a lock. A request is tried less often the longer it has waited.
const INTERVALS: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(50));
/// Just below those of the standard streams.
pub const WAITERS_NODE: NodeId = (1 << 48) - 3;

/// Names a request that has been set aside.
pub type Ticket = u64;

pub struct Waiting {
    pub ticket: Ticket,
    pub header: InHeader,
    pub body: Vec<u8>,
    since: Instant,
    /// The owner of the lock that is wanted, and the guest's owner that stands in its way.
    edge: Option<(u64, u64)>,
    pub is_interrupted: bool,
}

#[derive(Default)]
pub struct Waits {
    waiting: VecDeque<Waiting>,
    next_ticket: Ticket,
    /// How many, from the front, are to be tried now.
    due: usize,
    /// These two are of the request that is being served.
    since: Option<Instant>,
    edge: Option<(u64, u64)>,
}

pub fn lookup(name: &CStr) -> Option<EntryOut> {
    (name == c"waiters").then(|| EntryOut {
        nodeid: WAITERS_NODE,
        attr: attr(),
        ..EntryOut::default()
    })
}

fn attr() -> Attr {
    let mode = FileType::RegularFile.as_raw_mode() | 0o600;
    Attr { ino: stand_in_inode(WAITERS_NODE), mode, nlink: 1, ..Attr::default() }
}

impl Waits {
    /// Sets a new request aside, if there is room.
    pub fn add(&mut self, header: InHeader, body: &[u8]) -> Result<Ticket> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(Errno::NOLCK);
        }
        self.next_ticket += 1;
        let (ticket, body) = (self.next_ticket, body[..body.len().min(MAX_REQUEST_SIZE)].to_vec());
        let (since, edge) = (Instant::now(), self.edge.take());
        self.waiting.push_back(Waiting {
            ticket,
            header,
            body,
            since,
            edge,
            is_interrupted: false,
        });
        // The init may be waiting to hear of it.
        self.wake();
        Ok(ticket)
    }

    /// Has every request tried again.
    pub fn wake(&mut self) {
        self.due = self.waiting.len();
    }

    /// The next request to try. One that must go on waiting is [put back](Self::put_back).
    pub fn take_due(&mut self) -> Option<Waiting> {
        (self.since, self.edge) = (None, None);
        self.due = self.due.checked_sub(1)?;
        self.waiting.pop_front().inspect(|request| self.since = Some(request.since))
    }

    pub fn put_back(&mut self, request: Waiting) {
        self.waiting.push_back(Waiting { edge: self.edge.take(), ..request });
    }

    /// How long the request that is being served has waited.
    pub fn time_waited(&self) -> Duration {
        self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// How soon to try again, if anything may be waiting for the host.
    pub fn interval(&self) -> Option<Duration> {
        let polled =
            self.waiting.iter().filter(|it| it.header.nodeid != WAITERS_NODE && it.edge.is_none());
        let shortest = polled.map(|request| request.since.elapsed()).min()?;
        Some((shortest / 8).clamp(INTERVALS.0, INTERVALS.1))
    }

    /// The error for a request of `owner`'s that a lock of `blocker`'s holds up.
    pub fn wait_for(&mut self, owner: u64, blocker: u64) -> Result<()> {
        let edges = || self.waiting.iter().filter_map(|request| request.edge);
        let next = |&from: &u64| edges().find(|edge| edge.0 == from).map(|edge| edge.1);
        // Linux follows as few steps. The edges are all up to date only between requests.
        let mut chain = std::iter::successors(Some(blocker), next).take(10);
        if self.since.is_none() && chain.any(|reached| reached == owner) {
            return Err(Errno::DEADLK);
        }
        self.edge = Some((owner, blocker));
        Err(NOT_YET)
    }

    /// Serves `/dev/waiters`.
    pub fn serve(&mut self, opcode: u32, mut body: Body<'_>, out: &mut Vec<u8>) -> Result<()> {
        let lockers = self.waiting.iter_mut().filter(|it| it.header.opcode == FUSE_SETLKW);
        match opcode {
            FUSE_GETATTR => put(out, AttrOut { attr: attr(), ..AttrOut::default() }),
            FUSE_OPEN => {
                let open_flags = FOPEN_DIRECT_IO | FOPEN_STREAM | FOPEN_NOFLUSH;
                put(out, OpenOut { open_flags, ..OpenOut::default() });
            }
            FUSE_READ => {
                let room = body.take::<ReadIn>()?.size as usize / size_of::<u32>();
                let threads: Vec<_> = lockers.map(|it| it.header.pid).take(room).collect();
                if threads.is_empty() {
                    return Err(NOT_YET);
                }
                out.extend_from_slice(threads.as_bytes());
            }
            FUSE_WRITE => {
                let (size, thread) = (body.take::<WriteIn>()?.size, body.take::<u32>()?);
                lockers.for_each(|it| it.is_interrupted |= it.header.pid == thread);
                self.wake();
                put(out, WriteOut { size, padding: 0 });
            }
            FUSE_FLUSH | FUSE_RELEASE => {}
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(())
    }
}
