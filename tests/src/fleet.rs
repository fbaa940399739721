//! Clients for what `--profile` and `--api` produce.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(300);

/// Calls `attempt` until it has a result.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(result) = attempt() {
            return result;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Connects to a Unix socket, once it is there.
#[track_caller]
pub fn connect(socket: &Path) -> UnixStream {
    eventually("the API's socket", || UnixStream::connect(socket).ok())
}

/// An HTTP response.
#[derive(Debug)]
pub struct Answer {
    /// The status code, or 0 if there was none.
    pub status: u16,
    /// The body.
    pub body: Vec<u8>,
}

impl Answer {
    /// Sends a GET with no headers, and reads the response.
    pub fn get(mut stream: impl Read + Write, target: &str) -> Self {
        send_get(&mut stream, target);
        Self::read(stream)
    }

    /// Sends any bytes, and reads the response.
    pub fn to(mut stream: impl Read + Write, request: &str) -> Self {
        // A server may answer, and close, before it has read it all.
        let _ = stream.write_all(request.as_bytes());
        Self::read(stream)
    }

    /// Reads until the server closes the connection.
    pub fn read(mut stream: impl Read) -> Self {
        let mut bytes = Vec::new();
        let _ = stream.read_to_end(&mut bytes);
        let head = bytes.windows(4).position(|end| end == b"\r\n\r\n").map_or(0, |at| at + 4);
        let body = bytes.split_off(head);
        let status = String::from_utf8_lossy(&bytes).split(' ').nth(1).and_then(|s| s.parse().ok());
        Self { status: status.unwrap_or(0), body }
    }

    /// The body, as text.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// The value of the first series in a `/metrics` page that starts with `prefix`.
    #[track_caller]
    pub fn metric(&self, prefix: &str) -> f64 {
        let text = self.text();
        let line = text.lines().find(|line| line.starts_with(prefix));
        let value = line.and_then(|line| line.rsplit(' ').next()?.parse().ok());
        value.unwrap_or_else(|| panic!("no {prefix} in\n{text}"))
    }
}

/// Sends a GET, and leaves the response unread.
pub fn send_get(stream: &mut impl Write, target: &str) {
    let _ = stream.write_all(format!("GET {target} HTTP/1.0\r\n\r\n").as_bytes());
}

/// The lines of a `.folded` file.
pub struct Folded(pub Vec<(String, f64)>);

impl Folded {
    /// Reads the file, and checks that each line is a stack and a number of microseconds.
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let text = std::fs::read_to_string(path).expect("the profile was written");
        let parse = |line: &str| {
            let (stack, microseconds) = line.rsplit_once(' ')?;
            Some((stack.to_owned(), microseconds.parse::<u64>().ok()? as f64 / 1e6))
        };
        Self(text.lines().map(|line| parse(line).expect(line)).collect())
    }

    /// The time in the stacks that `matches` picks.
    pub fn seconds(&self, matches: impl Fn(&str) -> bool) -> f64 {
        self.0.iter().filter(|(stack, _)| matches(stack)).map(|(_, seconds)| seconds).sum()
    }

    /// The lines that `matches` picks.
    pub fn only(&self, matches: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(stack, _)| matches(stack)).cloned().collect())
    }

    /// The time in the stacks that have this root, and end in `tail`.
    pub fn under(&self, root: &str, tail: &str) -> f64 {
        self.seconds(|stack| stack.split(';').next() == Some(root) && stack.ends_with(tail))
    }
}

impl std::fmt::Display for Folded {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut lines: Vec<_> = self.0.iter().collect();
        lines.sort_by(|a, b| b.1.total_cmp(&a.1));
        lines.iter().take(40).try_for_each(|(stack, time)| writeln!(formatter, "{time:.4} {stack}"))
    }
}
