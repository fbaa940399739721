//! Where the API listens, and the thread that accepts its clients.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;
use sandbox::Role;

use super::connection::Connection;
use super::lobby::Lobby;
use super::{Gate, Peers, Service, StatusCode, Token, dispatch, http};
use crate::diagnostics;

const MOST_CONNECTIONS: usize = 32;
/// The wait after `accept` has failed, as it does while the process is out of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);

/// The value of `--api` or `--gdb`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let by_name =
            || Some((Ipv4Addr::LOCALHOST, text.strip_prefix("localhost:")?.parse().ok()?));
        let is_meant_as_address =
            text.contains(':') || text.bytes().all(|c| b"0123456789.".contains(&c));
        match text.parse().ok().or_else(|| by_name().map(SocketAddr::from)) {
            Some(address) => Ok(Self::Tcp(address)),
            None if text.contains('/') && !text.contains("://") || !is_meant_as_address => {
                Ok(Self::Unix(text.into()))
            }
            None => Err("expected IP:PORT, such as 127.0.0.1:6060, or a socket's path"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "{address}"),
            Self::Unix(path) => write!(f, "{path:?}"),
        }
    }
}

/// A socket that listens.
pub enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

/// A bound socket that is not being served yet.
pub struct Listener {
    socket: Socket,
    gate: Gate,
    server: Server,
}

/// Removes the Unix socket, if there is one, when it is dropped.
pub struct Server(Option<PathBuf>);

impl Server {
    pub fn has_file(&self) -> bool {
        self.0.is_some()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

impl Listener {
    pub fn bind(endpoint: &Endpoint, token_file: Option<&Path>) -> Result<Self> {
        let token = token_file.map(Token::read).transpose()?.map(Gate::Token);
        let gate = match endpoint {
            Endpoint::Tcp(address) => {
                ensure!(
                    token.is_some() || address.ip().to_canonical().is_loopback(),
                    "profiles reveal the guest's addresses, and {} is not loopback; add \
                     --api-token-file, or use 127.0.0.1",
                    address.ip()
                );
                token.map_or_else(|| Peers::open().map(Gate::Loopback), Ok).context(
                    "without /proc/net/tcp nobody can tell whose a connection is; add --api-token-file",
                )?
            }
            Endpoint::Unix(_) => token.unwrap_or(Gate::Owner),
        };
        let (socket, server) = Socket::bind(endpoint, "--api")?;
        if let (Endpoint::Tcp(asked), Some(taken)) = (endpoint, socket.address())
            && asked.port() == 0
        {
            diagnostics::report(format_args!("the API is at http://{taken}"));
        }
        Ok(Self { socket, gate, server })
    }

    /// The TCP address, with the port that was really taken.
    pub fn address(&self) -> Option<SocketAddr> {
        self.socket.address()
    }

    /// Serves for the rest of the process's life.
    pub fn serve<S: Service>(self, service: Arc<S>) -> Result<Server> {
        let (gate, socket, mut lobby) =
            (Arc::new(self.gate), self.socket, Lobby::new(MOST_CONNECTIONS));
        let mut take_client = move || -> io::Result<()> {
            let client = socket.accept()?;
            let admission = lobby.admit(&client)?;
            let connection = Connection::new(client, http::REQUEST_TIME)?;
            let Some((permit, seat)) = admission else {
                // A new socket has room for this, so it does not wait.
                let _ = http::refuse(connection, StatusCode::SERVICE_UNAVAILABLE);
                return Ok(());
            };
            let (service, gate) = (service.clone(), gate.clone());
            let serve = move || {
                let served = http::serve(connection, |request| {
                    drop(seat);
                    dispatch(&*service, &gate, request).unwrap_or_else(|refusal| refusal)
                });
                let _ = served.inspect_err(|error| log::debug!("an API client has gone: {error}"));
                drop(permit);
            };
            sandbox::spawn(Role::Api, "api-client", serve).map(drop)
        };
        let accept = move || {
            loop {
                if take_client().is_err() {
                    thread::sleep(BACK_OFF);
                }
            }
        };
        sandbox::spawn(Role::Api, "api", accept).context("cannot start the API")?;
        Ok(self.server)
    }
}

impl Socket {
    /// Listens at `endpoint`, the value of `option`.
    pub fn bind(endpoint: &Endpoint, option: &str) -> Result<(Self, Server)> {
        match endpoint {
            Endpoint::Tcp(address) => {
                let socket = TcpListener::bind(address).with_context(|| {
                    format!("cannot listen on {address}; give {option} another port, or 0 for any")
                })?;
                Ok((Self::Tcp(socket), Server(None)))
            }
            Endpoint::Unix(path) => {
                let socket = bind_private(path).with_context(|| {
                    format!(
                        "cannot listen on {path:?}; give {option} a free path in a writable folder"
                    )
                })?;
                Ok((Self::Unix(socket), Server(Some(path.clone()))))
            }
        }
    }

    /// The TCP address, with the port that was really taken.
    pub fn address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(socket) => socket.local_addr().ok(),
            Self::Unix(_) => None,
        }
    }

    pub fn accept(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(socket) => socket.accept().map(|(stream, _)| stream.into()),
            Self::Unix(socket) => socket.accept().map(|(stream, _)| stream.into()),
        }
    }
}

/// Makes a socket of mode 0600, in the place of one that a killed process has left.
fn bind_private(path: &Path) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|old| old.file_type().is_socket())
        && UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    // A chmod afterwards would leave a moment for anyone to connect. No other thread makes files yet.
    let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
    let socket = UnixListener::bind(path);
    rustix::process::umask(umask);
    socket
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_does_not_become_a_socket() {
        let tcp = |text: &str| Ok(Endpoint::Tcp(text.parse().unwrap()));
        assert_eq!("localhost:80".parse(), tcp("127.0.0.1:80"));
        assert_eq!("[::1]:80".parse(), tcp("[::1]:80"));
        for path in ["vm.sock", "./a:1", "/run/6060"] {
            assert_eq!(path.parse(), Ok(Endpoint::Unix(path.into())));
        }
        for text in ["", "6060", ":6060", "127.0.0.1", "host:80", "127.0.0.1:99999", "http://a:1/"]
        {
            assert!(text.parse::<Endpoint>().is_err(), "{text}");
        }
    }
}
