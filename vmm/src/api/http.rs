//! One request and its response. The protocol is ureq-proto's; the limits are ours.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use ureq_proto::http::header::{self, HeaderName};
use ureq_proto::http::{self, Method, StatusCode};
use ureq_proto::server::state::ProvideResponse;
use ureq_proto::server::{RecvRequestResult, Reply, SendResponseResult};

use super::Permit;
use super::connection::Connection;

/// The time for a whole request to arrive, and for a whole response to be taken.
pub const REQUEST_TIME: Duration = Duration::from_secs(10);
const RESPONSE_TIME: Duration = Duration::from_secs(30);
const LONGEST_HEAD: usize = 16 << 10;
const LONGEST_BODY: u64 = 1 << 20;
const CHUNK: usize = 4096;
const UPGRADE: &str =
    "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: perfvisor\r\n\r\n";

pub struct Request<'a> {
    message: http::Request<Vec<u8>>,
    connection: &'a Connection,
}

impl Request<'_> {
    pub fn method(&self) -> &Method {
        self.message.method()
    }

    pub fn path(&self) -> &str {
        self.message.uri().path()
    }

    /// A header that is not ASCII reads as empty.
    pub fn header(&self, name: HeaderName) -> Option<&str> {
        self.message.headers().get(name).map(|value| value.to_str().unwrap_or_default())
    }

    /// A parameter of the query, still percent-encoded.
    pub fn query(&self, name: &str) -> Option<&str> {
        let pairs = self.message.uri().query()?.split('&');
        let mut pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs.find(|(key, _)| *key == name).map(|(_, value)| value)
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }

    /// Waits for at most `time`, and says whether the client has gone.
    pub fn is_abandoned_within(&self, time: Duration) -> bool {
        self.connection.closes_within(time)
    }
}

type Body = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()>>;

pub struct Response {
    head: Box<http::response::Builder>,
    body: Body,
    is_unhurried: bool,
    /// Takes the socket over, once the head has been sent.
    successor: Option<Box<dyn FnOnce(OwnedFd)>>,
    _permit: Option<Permit>,
}

impl Response {
    /// A body of `length` bytes, which `write` produces as the client takes them.
    pub fn stream(
        content_type: &str,
        length: u64,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()> + 'static,
    ) -> Self {
        let head = http::Response::builder()
            .header(header::CONTENT_TYPE, content_type)
            .header(header::CONTENT_LENGTH, length)
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
            .header(header::CONNECTION, "close");
        Self {
            head: Box::new(head),
            body: Box::new(write),
            is_unhurried: false,
            successor: None,
            _permit: None,
        }
    }

    pub fn bytes(content_type: &str, body: Vec<u8>) -> Self {
        Self::stream(content_type, body.len() as u64, move |out| out.write_all(&body))
    }

    /// Leaves HTTP, and gives the socket to `successor`.
    pub fn upgrade(successor: impl FnOnce(OwnedFd) + 'static) -> Self {
        Self { successor: Some(Box::new(successor)), ..Self::bytes("", Vec::new()) }
    }

    /// A line for a person to read.
    pub fn text(status: StatusCode, line: &str) -> Self {
        let response = Self::bytes("text/plain; charset=utf-8", format!("{line}\n").into());
        // pprof shows the text of an error only if it is marked so.
        Self { head: Box::new(response.head.status(status).header("x-go-pprof", "1")), ..response }
    }

    pub fn with_header(self, name: HeaderName, value: &str) -> Self {
        Self { head: Box::new(self.head.header(name, value)), ..self }
    }

    /// Lets the body take any time, as long as the client keeps reading.
    pub fn unhurried(self) -> Self {
        Self { is_unhurried: true, ..self }
    }

    /// Keeps `permit` until the response has been sent, or given up.
    pub fn holding(self, permit: Permit) -> Self {
        Self { _permit: Some(permit), ..self }
    }
}

/// Reads a request, and sends what `answer` makes of it.
pub fn serve(
    mut connection: Connection,
    answer: impl FnOnce(&Request) -> Response,
) -> io::Result<()> {
    match receive(&mut connection) {
        Ok((message, reply)) => {
            let mut response = answer(&Request { message, connection: &connection });
            connection.allow(RESPONSE_TIME);
            if let Some(successor) = response.successor.take() {
                connection.write_all(UPGRADE.as_bytes())?;
                successor(connection.into());
                return Ok(());
            }
            if response.is_unhurried {
                connection.allow_each(RESPONSE_TIME);
            }
            send(&mut connection, reply, response)
        }
        Err(status) => refuse(connection, status),
    }
}

/// Answers with a bare status, when there is no request to answer.
pub fn refuse(mut connection: Connection, status: StatusCode) -> io::Result<()> {
    connection.allow(REQUEST_TIME);
    let head = format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
    connection.write_all(head.as_bytes())
}

type Received = (http::Request<Vec<u8>>, Reply<ProvideResponse>);

fn receive(connection: &mut Connection) -> Result<Received, StatusCode> {
    fn bad<E>(_: E) -> StatusCode {
        StatusCode::BAD_REQUEST
    }
    let (mut reply, mut input) = (Reply::new().map_err(bad)?, Vec::new());
    let head = loop {
        if input.len() >= LONGEST_HEAD {
            return Err(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
        }
        read_more(connection, &mut input)?;
        if let (used, Some(head)) = reply.try_request(&input).map_err(bad)? {
            input.drain(..used);
            break head;
        }
    };
    let mut buffer = [0; CHUNK];
    let mut reply = match reply.proceed().ok_or(StatusCode::BAD_REQUEST)? {
        RecvRequestResult::ProvideResponse(reply) => return Ok((head.map(|()| Vec::new()), reply)),
        RecvRequestResult::RecvBody(reply) => reply,
        RecvRequestResult::Send100(reply) => {
            let (length, reply) = reply.accept(&mut buffer).map_err(bad)?;
            connection.write_all(&buffer[..length]).map_err(bad)?;
            reply
        }
    };
    let mut body = Vec::new();
    while !reply.is_ended() {
        let announced = reply.remaining().unwrap_or(0);
        if announced.max(input.len() as u64).saturating_add(body.len() as u64) > LONGEST_BODY {
            return Err(StatusCode::PAYLOAD_TOO_LARGE);
        }
        let (used, produced) = reply.read(&input, &mut buffer).map_err(bad)?;
        input.drain(..used);
        body.extend_from_slice(&buffer[..produced]);
        if used == 0 && !reply.is_ended() {
            read_more(connection, &mut input)?;
        }
    }
    Ok((head.map(|()| body), reply.proceed().map_err(bad)?))
}

fn read_more(connection: &mut Connection, input: &mut Vec<u8>) -> Result<(), StatusCode> {
    let mut chunk = [0; CHUNK];
    match connection.read(&mut chunk) {
        Ok(length @ 1..) => input.extend_from_slice(&chunk[..length]),
        Err(error) if error.kind() == ErrorKind::TimedOut => {
            return Err(StatusCode::REQUEST_TIMEOUT);
        }
        _ => return Err(StatusCode::BAD_REQUEST),
    }
    Ok(())
}

fn send(out: &mut Connection, reply: Reply<ProvideResponse>, response: Response) -> io::Result<()> {
    let head = response.head.body(()).map_err(io::Error::other)?;
    let (mut reply, mut buffer) = (reply.provide(head).map_err(io::Error::other)?, [0; CHUNK]);
    while !reply.is_finished() {
        let length = reply.write(&mut buffer).map_err(io::Error::other)?;
        out.write_all(&buffer[..length])?;
    }
    match reply.proceed() {
        // The length has been announced, so the body needs no framing.
        SendResponseResult::SendBody(_) => (response.body)(out),
        _ => Ok(()),
    }
}
