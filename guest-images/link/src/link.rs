//! Framing, and flow control for each stream.
//!
//! A stream has a window of its own. So a slow reader holds back its own writer, as a pipe would,
//! while the other streams and the signals go on, and neither end buffers without bound.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Instant;

use sync::lock;

use crate::flow::{End, Flow, FlowState};
use crate::message::Frame;
use crate::wire::{Wire, malformed};
use crate::{Message, Stream};

/// How many bytes of a stream may be on their way.
pub(crate) const WINDOW: usize = 256 << 10;
/// With its header, a chunk fits in one write to Linux's virtio console.
const CHUNK: usize = (32 << 10) - 16;
const LENGTH_SIZE: usize = size_of::<u32>();

/// One end of the link. Each stream is driven by a thread of its own, and one more thread has to
/// keep calling [`Link::receive`].
pub struct Link {
    writer: Mutex<Box<dyn Write + Send>>,
    max_frame: usize,
    lasting: [Flow; Stream::LASTING.len()],
    pub(crate) connections: Mutex<Connections>,
    pub(crate) connection_ended: Condvar,
}

#[derive(Default)]
pub(crate) struct Connections {
    pub flows: HashMap<u64, Arc<Flow>>,
    /// The host's numbers are even, and the guest's odd.
    pub next_number: u64,
    pub is_closed: bool,
}

impl Link {
    /// The host's end, which takes only small frames from the guest.
    pub fn host(writer: impl Write + Send + 'static) -> Self {
        Self::new(Box::new(writer), 2 * CHUNK, 0)
    }

    /// The guest's end. A job is as large as the host's command line and environment.
    pub fn guest(writer: impl Write + Send + 'static) -> Self {
        Self::new(Box::new(writer), u32::MAX as usize, 1)
    }

    fn new(writer: Box<dyn Write + Send>, max_frame: usize, next_number: u64) -> Self {
        Self {
            writer: Mutex::new(writer),
            max_frame,
            lasting: Default::default(),
            connections: Mutex::new(Connections { next_number, ..Connections::default() }),
            connection_ended: Condvar::new(),
        }
    }

    /// `None` for a connection that has ended here, for which frames may still be on their way.
    fn with_flow<T>(&self, stream: Stream, work: impl FnOnce(&Flow) -> T) -> Option<T> {
        if let Stream::Connection(number) = stream {
            let flow = lock(&self.connections).flows.get(&number).cloned();
            return flow.map(|flow| work(&flow));
        }
        let index = Stream::LASTING.iter().position(|&lasting| lasting == stream)?;
        Some(work(&self.lasting[index]))
    }

    fn update<T>(&self, stream: Stream, change: impl FnOnce(&mut FlowState) -> T) -> Option<T> {
        self.with_flow(stream, |flow| flow.update(change))
    }

    /// Sends a message.
    pub fn send(&self, message: Message) -> io::Result<()> {
        self.send_frame(&Frame::Message(message))
    }

    pub(crate) fn send_frame(&self, frame: &Frame) -> io::Result<()> {
        let mut bytes = vec![0; LENGTH_SIZE];
        frame.put(&mut bytes);
        let length = (bytes.len() - LENGTH_SIZE) as u32;
        bytes[..LENGTH_SIZE].copy_from_slice(&length.to_le_bytes());
        lock(&self.writer).write_all(&bytes)
    }

    /// Serves the streams until a message arrives. An error ends every stream.
    pub fn receive(&self, reader: &mut impl Read) -> io::Result<Message> {
        self.next_message(reader).inspect_err(|_| self.close())
    }

    /// Ends every stream, once what has arrived has been passed on.
    pub fn close(&self) {
        let mut connections = lock(&self.connections);
        connections.is_closed = true;
        self.lasting.iter().chain(connections.flows.values().map(Arc::as_ref)).for_each(Flow::cut);
    }

    fn next_message(&self, reader: &mut impl Read) -> io::Result<Message> {
        loop {
            match self.read_frame(reader)? {
                Frame::Message(message) => return Ok(message),
                Frame::Data(stream, bytes) => {
                    let keep = |state: &mut FlowState| {
                        if state.arrived.len() + bytes.len() > WINDOW {
                            let overflow = "a stream overflowed";
                            return Err(io::Error::new(ErrorKind::InvalidData, overflow));
                        }
                        state.arrived.extend_from_slice(&bytes);
                        Ok(())
                    };
                    self.update(stream, keep).transpose()?
                }
                Frame::End(stream) => self.update(stream, |state| state.end = Some(End::Whole)),
                Frame::Reset(stream) => self.with_flow(stream, Flow::cut),
                Frame::Credit(stream, bytes) => self.update(stream, |state| {
                    state.in_flight = state.in_flight.saturating_sub(bytes as usize);
                }),
                Frame::Refuse(stream) => self.update(stream, |state| state.is_refused = true),
            };
        }
    }

    fn read_frame(&self, reader: &mut impl Read) -> io::Result<Frame> {
        let mut length = [0; LENGTH_SIZE];
        reader.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > self.max_frame {
            return Err(malformed());
        }
        let mut bytes = vec![0; length];
        reader.read_exact(&mut bytes)?;
        Frame::take(&mut bytes.as_slice())
    }

    /// Sends what `source` yields, until it ends or fails, or the other end refuses more.
    ///
    /// The error is the source's. A broken link shows in [`Link::receive`].
    pub fn send_stream(&self, stream: Stream, source: impl Read) -> io::Result<()> {
        let sent = self.with_flow(stream, |flow| self.send_flow(stream, flow, source));
        let last = if matches!(sent, Some(Ok(()))) { Frame::End } else { Frame::Reset };
        let _ = self.send_frame(&last(stream));
        self.update(stream, |state| state.is_sent = true);
        sent.transpose().map(drop)
    }

    fn send_flow(&self, stream: Stream, flow: &Flow, mut source: impl Read) -> io::Result<()> {
        let mut chunk = vec![0; CHUNK];
        let has_room = |state: &FlowState| state.in_flight + CHUNK <= WINDOW;
        while !flow.wait_until(|state| state.is_refused || has_room(state)).is_refused {
            let length = match source.read(&mut chunk) {
                Ok(0) => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                result => result?,
            };
            let mut state = flow.state();
            (state.in_flight, state.moved_at) = (state.in_flight + length, Some(Instant::now()));
            drop(state);
            if self.send_frame(&Frame::Data(stream, chunk[..length].to_vec())).is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Passes what arrives on to `sink`, until the stream ends or the sink fails.
    ///
    /// The error is the sink's. A broken link shows in [`Link::receive`].
    pub fn receive_stream(&self, stream: Stream, sink: impl Write) -> io::Result<()> {
        self.with_flow(stream, |flow| self.receive_flow(stream, flow, sink)).transpose().map(drop)
    }

    pub(crate) fn receive_flow(
        &self,
        stream: Stream,
        flow: &Flow,
        mut sink: impl Write,
    ) -> io::Result<End> {
        let mut uncredited = 0;
        loop {
            let mut state =
                flow.wait_until(|state| state.end.is_some() || !state.arrived.is_empty());
            if let Some(end) = state.end.filter(|_| state.arrived.is_empty()) {
                return Ok(end);
            }
            state.moved_at = Some(Instant::now());
            let bytes = std::mem::take(&mut state.arrived);
            drop(state);
            if let Err(error) = sink.write_all(&bytes) {
                let _ = self.send_frame(&Frame::Refuse(stream));
                return Err(error);
            }
            // Each credit costs the guest an interrupt, so they are saved up.
            uncredited += bytes.len();
            if uncredited >= WINDOW / 2 {
                let _ = self.send_frame(&Frame::Credit(stream, uncredited as u32));
                uncredited = 0;
            }
        }
    }
}
