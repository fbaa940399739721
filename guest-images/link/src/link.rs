//! Framing, and flow control for each stream.
//!
//! A stream has a window of its own. So a slow reader holds back its own writer, as a pipe would,
//! while the other streams and the signals go on, and neither end buffers without bound.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

use sync::lock;

use crate::message::Frame;
use crate::wire::{Wire, malformed};
use crate::{Message, Stream};

/// How many bytes of a stream may be on their way.
pub(crate) const WINDOW: usize = 256 << 10;
/// With its header, a chunk fits in one write to Linux's virtio console.
const CHUNK: usize = (32 << 10) - 8;
const LENGTH_SIZE: usize = size_of::<u32>();

/// One end of the link. Each stream is driven by a thread of its own, and one more thread has to
/// keep calling [`Link::receive`].
pub struct Link {
    writer: Mutex<Box<dyn Write + Send>>,
    max_frame: usize,
    flows: [Flow; 3],
}

#[derive(Default)]
struct Flow {
    state: Mutex<FlowState>,
    changed: Condvar,
}

#[derive(Default)]
struct FlowState {
    /// Sent and not yet credited.
    in_flight: usize,
    is_refused: bool,
    /// Received and not yet passed on.
    arrived: Vec<u8>,
    is_ended: bool,
}

impl Flow {
    fn update<T>(&self, change: impl FnOnce(&mut FlowState) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, is_ready: impl Fn(&FlowState) -> bool) -> MutexGuard<'_, FlowState> {
        let waited = self.changed.wait_while(lock(&self.state), |state| !is_ready(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link {
    /// The host's end, which takes only small frames from the guest.
    pub fn host(writer: impl Write + Send + 'static) -> Self {
        Self::new(Box::new(writer), 2 * CHUNK)
    }

    /// The guest's end. A job is as large as the host's command line and environment.
    pub fn guest(writer: impl Write + Send + 'static) -> Self {
        Self::new(Box::new(writer), u32::MAX as usize)
    }

    fn new(writer: Box<dyn Write + Send>, max_frame: usize) -> Self {
        Self { writer: Mutex::new(writer), max_frame, flows: Default::default() }
    }

    fn flow(&self, stream: Stream) -> &Flow {
        &self.flows[stream as usize]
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
        for flow in &self.flows {
            flow.update(|state| (state.is_ended, state.is_refused) = (true, true));
        }
    }

    fn next_message(&self, reader: &mut impl Read) -> io::Result<Message> {
        loop {
            match self.read_frame(reader)? {
                Frame::Message(message) => return Ok(message),
                Frame::Data(stream, bytes) => self.flow(stream).update(|state| {
                    if state.arrived.len() + bytes.len() > WINDOW {
                        return Err(io::Error::new(ErrorKind::InvalidData, "a stream overflowed"));
                    }
                    state.arrived.extend_from_slice(&bytes);
                    Ok(())
                })?,
                Frame::End(stream) => self.flow(stream).update(|state| state.is_ended = true),
                Frame::Credit(stream, bytes) => self.flow(stream).update(|state| {
                    state.in_flight = state.in_flight.saturating_sub(bytes as usize);
                }),
                Frame::Refuse(stream) => self.flow(stream).update(|state| state.is_refused = true),
            }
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
    pub fn send_stream(&self, stream: Stream, mut source: impl Read) -> io::Result<()> {
        let flow = self.flow(stream);
        let mut chunk = vec![0; CHUNK];
        let has_room = |state: &FlowState| state.in_flight + CHUNK <= WINDOW;
        let result = loop {
            if flow.wait_until(|state| state.is_refused || has_room(state)).is_refused {
                break Ok(());
            }
            match source.read(&mut chunk) {
                Ok(0) => break Ok(()),
                Ok(length) => {
                    lock(&flow.state).in_flight += length;
                    if self.send_frame(&Frame::Data(stream, chunk[..length].to_vec())).is_err() {
                        break Ok(());
                    }
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => break Err(error),
            }
        };
        let _ = self.send_frame(&Frame::End(stream));
        result
    }

    /// Passes what arrives on to `sink`, until the stream ends or the sink fails.
    ///
    /// The error is the sink's. A broken link shows in [`Link::receive`].
    pub fn receive_stream(&self, stream: Stream, mut sink: impl Write) -> io::Result<()> {
        let flow = self.flow(stream);
        let mut uncredited = 0;
        loop {
            let bytes = {
                let mut state =
                    flow.wait_until(|state| state.is_ended || !state.arrived.is_empty());
                std::mem::take(&mut state.arrived)
            };
            if bytes.is_empty() {
                return Ok(());
            }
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
