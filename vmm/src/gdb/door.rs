//! Who may debug. The protocol has no password and gives away the whole guest, and with a COMMAND
//! the user's files too. So only this user's processes on this host get in, and root's.

use std::fs::File;
use std::io::{self, ErrorKind};

use anyhow::{Context, Result, ensure};

use crate::api::{Endpoint, Peers, Server, Socket};

pub struct Door {
    socket: Socket,
    name: String,
    /// Present for TCP.
    peers: Option<Peers>,
}

impl Door {
    pub fn open(endpoint: &Endpoint) -> Result<(Self, Server)> {
        let mut peers = None;
        if let Endpoint::Tcp(address) = endpoint {
            ensure!(
                address.ip().to_canonical().is_loopback(),
                "a debugger controls the guest and has no password, and {} is not loopback; give \
                 --gdb 127.0.0.1 or a socket's path, and reach that through ssh -L",
                address.ip()
            );
            peers = Some(Peers::open().context(
                "without /proc/net/tcp nobody can tell whose a connection is; give --gdb a path",
            )?);
        }
        let (socket, server) = Socket::bind(endpoint, "--gdb")?;
        let name = match endpoint {
            Endpoint::Tcp(address) => socket.address().unwrap_or(*address).to_string(),
            Endpoint::Unix(path) => path.display().to_string(),
        };
        Ok((Self { socket, name, peers }, server))
    }

    /// What to give gdb's `target remote`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for the next connection. One from another user is an error.
    pub fn accept(&self) -> io::Result<File> {
        let Socket::Tcp(listener) = &self.socket else { return Ok(self.socket.accept()?.into()) };
        let (stream, peer) = listener.accept()?;
        if !self.peers.as_ref().is_some_and(|peers| peers.is_ours(&stream)) {
            let reason = format!(
                "turned away {peer}, which is not a live connection of this user's or root's"
            );
            return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
        }
        stream.set_nodelay(true)?;
        Ok(std::os::fd::OwnedFd::from(stream).into())
    }
}
