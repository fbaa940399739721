//! The process that connects to the ports of `--forward`.
//!
//! A seccomp filter cannot see an address, so a thread that could connect at all could connect
//! anywhere. This process shares no memory with the VMM, and knows only the ports that were named.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use sync::lock;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::ending::Ending;

/// The hidden tool that the process runs.
pub const TOOL: &str = "connector";

/// The VMM's end. A request is a port's index, and the answer is a byte, with a socket if all is well.
pub struct Connector {
    /// Each port of the guest's, and the host's that it leads to.
    ports: Vec<(u16, u16)>,
    requests: Mutex<UnixStream>,
}

impl Connector {
    /// The process ends when the VMM does.
    pub fn start(ports: Vec<(u16, u16)>) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair().context("cannot create a socket pair")?;
        let mut process = Command::new("/proc/self/exe");
        process.arg0("perfvisor").arg(TOOL).args(ports.iter().map(|(_, host)| host.to_string()));
        process.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // Ctrl-C is for the command, which may go on using its ports.
        process
            .process_group(0)
            .spawn()
            .context("cannot start the process that serves --forward")?;
        Ok(Self { ports, requests: Mutex::new(ours) })
    }

    /// Connects to what `guest_port` leads to. A slow peer holds up only the caller.
    pub fn connect(&self, guest_port: u16) -> io::Result<OwnedFd> {
        let index = self.ports.iter().position(|&(guest, _)| guest == guest_port);
        let index = index.ok_or(ErrorKind::PermissionDenied)?;
        let mut requests = lock(&self.requests);
        requests.write_all(&(index as u16).to_le_bytes())?;
        let (_, socket) = requests.recv_with_fd(&mut [0])?;
        drop(requests);
        let socket = socket.ok_or(ErrorKind::ConnectionRefused)?;
        while poll(&mut [PollFd::new(&socket, PollFlags::OUT)], None) == Err(Errno::INTR) {}
        sockopt::socket_error(&socket)??;
        Ok(socket.into())
    }
}

/// The process's whole life: it answers the requests on its standard input.
pub fn serve(ports: &[u16]) -> Result<Ending> {
    let mut requests = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut index = [0; 2];
    while requests.read_exact(&mut index).is_ok() {
        let port = ports.get(usize::from(u16::from_le_bytes(index)));
        let socket = port.and_then(|&port| begin_connecting(port).ok());
        requests
            .send_with_fds(&[&[0u8][..]], socket.as_ref().map(AsRawFd::as_raw_fd).as_slice())?;
    }
    Ok(Ending::Status(0))
}

fn begin_connecting(port: u16) -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    match rustix::net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}
