//! Who may debug. The protocol has no password and gives away the whole guest, and with a COMMAND
//! the user's files too. So only this user's processes on this host get in, and root's.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek};
use std::net::{IpAddr, SocketAddr, TcpStream};

use anyhow::{Context, Result, ensure};

use crate::api::{Endpoint, Server, Socket};

const ROOT: u32 = 0;

pub struct Door {
    socket: Socket,
    name: String,
    user: u32,
    /// The kernel's tables of TCP sockets. The thread that reads them can open no file.
    tables: Vec<File>,
}

impl Door {
    pub fn open(endpoint: &Endpoint) -> Result<(Self, Server)> {
        let mut tables = Vec::new();
        if let Endpoint::Tcp(address) = endpoint {
            ensure!(
                address.ip().to_canonical().is_loopback(),
                "a debugger controls the guest and has no password, and {} is not loopback; give \
                 --gdb 127.0.0.1 or a socket's path, and reach that through ssh -L",
                address.ip()
            );
            tables.push(File::open("/proc/net/tcp").context(
                "without /proc/net/tcp nobody can tell whose a connection is; give --gdb a path",
            )?);
            tables.extend(File::open("/proc/net/tcp6").ok());
        }
        let (socket, server) = Socket::bind(endpoint, "--gdb")?;
        let name = match endpoint {
            Endpoint::Tcp(address) => socket.address().unwrap_or(*address).to_string(),
            Endpoint::Unix(path) => path.display().to_string(),
        };
        Ok((Self { socket, name, user: rustix::process::geteuid().as_raw(), tables }, server))
    }

    /// What to give gdb's `target remote`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for the next connection. One from another user is an error.
    pub fn accept(&self) -> io::Result<File> {
        let Socket::Tcp(listener) = &self.socket else { return Ok(self.socket.accept()?.into()) };
        let (stream, peer) = listener.accept()?;
        let owner = self.owner(peer, &stream)?;
        if owner != Some(self.user) && owner != Some(ROOT) {
            let reason = format!(
                "turned away {peer}, which is not a live connection of this user's or root's"
            );
            return Err(io::Error::new(ErrorKind::PermissionDenied, reason));
        }
        stream.set_nodelay(true)?;
        Ok(std::os::fd::OwnedFd::from(stream).into())
    }

    /// The user who has the other end of `stream`.
    fn owner(&self, peer: SocketAddr, stream: &TcpStream) -> io::Result<Option<u32>> {
        let ends = [peer, stream.local_addr()?].map(|end| (end.ip().to_canonical(), end.port()));
        for mut table in &self.tables {
            table.rewind()?;
            for line in BufReader::new(table).lines() {
                if let Some((_, user)) = parse_row(&line?).filter(|(found, _)| *found == ends) {
                    return Ok(Some(user));
                }
            }
        }
        Ok(None)
    }
}

/// The local and remote ends of an established connection, and its owner. A socket that has been
/// closed is in another state, and shows as root's.
fn parse_row(line: &str) -> Option<([(IpAddr, u16); 2], u32)> {
    let words: Vec<_> = line.split_ascii_whitespace().collect();
    let [_, local, remote, "01", _, _, _, user, ..] = words[..] else { return None };
    Some(([parse_end(local)?, parse_end(remote)?], user.parse().ok()?))
}

/// An address is printed as 32-bit words in the host's byte order.
fn parse_end(text: &str) -> Option<(IpAddr, u16)> {
    let (address, port) = text.split_once(':')?;
    let number = u128::from_str_radix(address, 16).ok()?;
    let mut bytes = number.to_be_bytes();
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    let ip = match address.len() {
        8 => IpAddr::from(*bytes.last_chunk::<4>()?),
        _ => IpAddr::from(bytes).to_canonical(),
    };
    Some((ip, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_says_whose_a_connection_is_while_it_lasts() {
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let Ok((door, _)) = Door::open(&address.parse().unwrap()) else {
                assert_ne!(address, "127.0.0.1:0");
                return eprintln!("SKIPPED: this host has no IPv6 loopback");
            };
            let Socket::Tcp(listener) = &door.socket else { panic!("it is TCP") };
            let client = TcpStream::connect(door.name()).unwrap();
            let (stream, peer) = listener.accept().unwrap();
            assert_eq!(door.owner(peer, &stream).unwrap(), Some(door.user));
            drop(client);
            assert_eq!(door.owner(peer, &stream).unwrap(), None);
        }
    }
}
