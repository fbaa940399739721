//! Whose the other end of a connection on loopback is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Mutex;

use sync::lock;

const ROOT: u32 = 0;

/// The kernel's tables of TCP sockets, kept open for threads that can open no file.
pub struct Peers {
    tables: Mutex<Vec<File>>,
    user: u32,
}

impl Peers {
    pub fn open() -> io::Result<Self> {
        let tables = [Some(File::open("/proc/net/tcp")?), File::open("/proc/net/tcp6").ok()];
        let tables = Mutex::new(tables.into_iter().flatten().collect());
        Ok(Self { tables, user: rustix::process::geteuid().as_raw() })
    }

    /// Whether this user or root has the other end of `socket`, and still has it open.
    pub fn is_ours(&self, socket: impl AsFd) -> bool {
        self.owner(socket).is_ok_and(|owner| owner == Some(self.user) || owner == Some(ROOT))
    }

    fn owner(&self, socket: impl AsFd) -> io::Result<Option<u32>> {
        let Some(peer) = rustix::net::getpeername(&socket)? else { return Ok(None) };
        let ends: [SocketAddr; 2] =
            [peer.try_into()?, rustix::net::getsockname(&socket)?.try_into()?];
        let ends = ends.map(|end| (end.ip().to_canonical(), end.port()));
        for mut table in &*lock(&self.tables) {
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
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn the_kernel_says_whose_a_connection_is_while_it_lasts() {
        let peers = Peers::open().unwrap();
        for address in ["127.0.0.1:0", "[::1]:0"] {
            let Ok(listener) = TcpListener::bind(address) else {
                assert_ne!(address, "127.0.0.1:0");
                return eprintln!("SKIPPED: this host has no IPv6 loopback");
            };
            let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (stream, _) = listener.accept().unwrap();
            assert_eq!(peers.owner(&stream).unwrap(), Some(peers.user));
            drop(client);
            assert_eq!(peers.owner(&stream).unwrap(), None);
        }
    }
}
