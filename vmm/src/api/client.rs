//! The other end of the API, for `perfvisor ctl`.

use std::io::{BufRead, BufReader, Read, Take, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq_proto::http::header;
use ureq_proto::parser::try_parse_response;

use super::connection::Connection;
use super::{Endpoint, StatusCode, Token};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// How long the server may be silent. It searches all of RAM before it sends a snapshot.
const SILENCE: Duration = Duration::from_secs(600);
const LONGEST_HEAD: u64 = 16 << 10;
const LONGEST_REFUSAL: u64 = 2 << 10;
const MOST_HEADERS: usize = 32;

/// The body of a response. Its limit is the length that the server announced.
pub type Body = Take<BufReader<Connection>>;

/// Sends an empty POST. A refusal is an error, in the server's words.
pub fn post(endpoint: &Endpoint, token_file: Option<&Path>, path: &str) -> Result<Body> {
    let token = token_file.map(Token::read).transpose()?;
    let socket = match endpoint {
        Endpoint::Tcp(address) => TcpStream::connect_timeout(address, CONNECT_TIME).map(Into::into),
        Endpoint::Unix(path) => UnixStream::connect(path).map(Into::into),
    };
    let socket = socket.with_context(|| {
        format!("cannot reach {endpoint}; give --api what the running VM was given")
    })?;
    let mut connection = Connection::new(socket, SILENCE)?;
    connection.allow_each(SILENCE);

    let mut request = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: 0\r\n");
    request.extend(token.map(|token| format!("authorization: {}\r\n", token.authorization())));
    connection.write_all((request + "\r\n").as_bytes()).context("cannot send the request")?;

    // Nothing past the head is read ahead, since the caller may go on with the bare socket.
    let mut input = BufReader::with_capacity(1, connection).take(LONGEST_HEAD);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let count = input.read_until(b'\n', &mut head).context("the VM did not answer")?;
        ensure!(count != 0, "the VM ended without an answer, or {endpoint} is not its API");
    }
    let parsed = try_parse_response::<MOST_HEADERS>(&head).ok().flatten();
    let (_, response) = parsed.with_context(|| format!("{endpoint} does not speak HTTP"))?;
    let length = response.headers().get(header::CONTENT_LENGTH);
    input.set_limit(length.and_then(|text| text.to_str().ok()?.parse().ok()).unwrap_or(0));
    match response.status() {
        StatusCode::OK | StatusCode::SWITCHING_PROTOCOLS => Ok(input),
        StatusCode::UNAUTHORIZED => bail!("the VM wants its token; give --api-token-file its file"),
        status => {
            let mut reason = Vec::new();
            let _ = input.take(LONGEST_REFUSAL).read_to_end(&mut reason);
            match String::from_utf8_lossy(&reason).trim().replace(char::is_control, " ") {
                reason if reason.is_empty() => bail!("the VM answered {status}"),
                reason => bail!(reason),
            }
        }
    }
}
