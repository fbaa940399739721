//! Connections: streams that come and go, and join a socket at one end to a socket at the other.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{Shutdown, shutdown, sockopt};
use sync::lock;

use crate::flow::{End, Flow, FlowState};
use crate::link::Connections;
use crate::message::Frame;
use crate::{Blocking, Link, Message, Stream, Target};

/// With this many connections, a listener leaves further clients waiting.
const BUSY_CONNECTIONS: usize = 512;
/// The most that one end holds. It is more, since the two ends count at different moments.
pub const MAX_CONNECTIONS: usize = BUSY_CONNECTIONS + 64;
/// How long the end of the link waits for a peer that has stopped reading.
const PATIENCE: Duration = Duration::from_secs(5);

/// One end of a connection. Dropping it unused resets the other end.
pub struct Connection {
    link: Arc<Link>,
    number: u64,
    flow: Arc<Flow>,
}

impl Link {
    /// Waits until there is room for a listener to take another client.
    pub fn wait_for_room(&self) {
        let is_busy = |all: &mut Connections| all.flows.len() >= BUSY_CONNECTIONS;
        let waited = self.connection_ended.wait_while(lock(&self.connections), is_busy);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    /// Begins a connection to `target`, at the other end.
    pub fn connect(self: &Arc<Self>, target: Target) -> io::Result<Connection> {
        let mut all = lock(&self.connections);
        let number = all.next_number;
        all.next_number += 2;
        drop(all);
        let connection = self.add(number).ok_or(ErrorKind::ConnectionRefused)?;
        self.send(Message::Connect(number, target))?;
        Ok(connection)
    }

    /// Takes up the connection that a [`Message::Connect`] has begun, or else resets it.
    pub fn accept(self: &Arc<Self>, number: u64) -> Option<Connection> {
        self.add(number).or_else(|| {
            let _ = self.send_frame(&Frame::Reset(Stream::Connection(number)));
            None
        })
    }

    fn add(self: &Arc<Self>, number: u64) -> Option<Connection> {
        let mut all = lock(&self.connections);
        if all.is_closed || all.flows.len() >= MAX_CONNECTIONS || all.flows.contains_key(&number) {
            return None;
        }
        let flow = Arc::clone(all.flows.entry(number).or_default());
        Some(Connection { link: Arc::clone(self), number, flow })
    }

    /// Waits until each connection has sent all that its socket had, or has stalled.
    pub fn finish_sending(&self) {
        self.wait_for_connections(|state| state.is_sent);
    }

    /// Waits until each connection has given its socket all that has arrived, or has stalled.
    pub fn finish_delivering(&self) {
        self.wait_for_connections(|state| state.is_delivered);
    }

    fn wait_for_connections(&self, is_done: fn(&FlowState) -> bool) {
        let flows: Vec<_> = lock(&self.connections).flows.values().cloned().collect();
        let start = Instant::now();
        flows.iter().for_each(|flow| flow.wait_while_moving(is_done, start, PATIENCE));
    }
}

impl Connection {
    /// Moves bytes between `socket` and the other end, on this thread and one more, until both
    /// directions have ended.
    pub fn carry(self, socket: impl AsFd) {
        let (socket, stream) = (socket.as_fd(), Stream::Connection(self.number));
        // The peer at each end has made its own choice about small packets.
        let _ = sockopt::set_tcp_nodelay(socket, true);
        // However the process ends, the peer must not take a part for the whole.
        let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        thread::scope(|scope| {
            let send = || self.link.send_stream(stream, Blocking(socket));
            if thread::Builder::new().spawn_scoped(scope, send).is_err() {
                return;
            }
            let _ = match self.link.receive_flow(stream, &self.flow, Blocking(socket)) {
                Ok(End::Whole) => sockopt::set_socket_linger(socket, None)
                    .and_then(|()| shutdown(socket, Shutdown::Write)),
                // This wakes the sender.
                Ok(End::Cut) => shutdown(socket, Shutdown::Read),
                Err(_) => Ok(()),
            };
            self.flow.update(|state| state.is_delivered = true);
        });
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.flow.state().is_sent {
            let _ = self.link.send_frame(&Frame::Reset(Stream::Connection(self.number)));
        }
        self.flow.update(|state| (state.is_sent, state.is_delivered) = (true, true));
        lock(&self.link.connections).flows.remove(&self.number);
        self.link.connection_ended.notify_all();
    }
}
