//! The connections that have yet to send a request. The oldest makes way when there is no room.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown};

use super::{Permit, Quota};

/// How long one gets to leave before the next is asked. Its request may have come just in time.
const LEAVING_TIME: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_micros(200);

pub struct Lobby {
    quota: Arc<Quota>,
    waiting: VecDeque<Weak<OwnedFd>>,
}

/// Marks a connection as waiting, until it is dropped.
pub struct Seat {
    _socket: Arc<OwnedFd>,
}

impl Lobby {
    pub fn new(most_connections: usize) -> Self {
        Self { quota: Quota::new(most_connections), waiting: VecDeque::new() }
    }

    /// Returns `None` if every connection is being answered.
    pub fn admit(&mut self, socket: &OwnedFd) -> io::Result<Option<(Permit, Seat)>> {
        let Some(permit) = self.make_room() else { return Ok(None) };
        let socket = Arc::new(socket.try_clone()?);
        self.waiting.retain(|socket| socket.strong_count() != 0);
        self.waiting.push_back(Arc::downgrade(&socket));
        Ok(Some((permit, Seat { _socket: socket })))
    }

    fn make_room(&mut self) -> Option<Permit> {
        let mut deadline = Instant::now();
        loop {
            if let Some(permit) = self.quota.take() {
                return Some(permit);
            }
            if Instant::now() < deadline {
                thread::sleep(POLL_INTERVAL);
            } else if let Some(oldest) = self.waiting.pop_front()?.upgrade() {
                // What it has sent already can still be read.
                let _ = shutdown(oldest, Shutdown::Read);
                deadline = Instant::now() + LEAVING_TIME;
            }
        }
    }
}
