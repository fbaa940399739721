//! Joins TCP connections on the guest's loopback to the link.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;

use link::{Connection, Link, Target};

use crate::error::{Context, Result};
use crate::worker::{self, Worker};

/// Takes a connection from the host to whoever listens on `port`.
pub fn publish(connection: Connection, port: u16) {
    let loopback: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    if let Ok(socket) = TcpStream::connect(&loopback[..]) {
        connection.carry(socket);
    }
}

/// Listens on each of `ports`, and takes its clients to the host.
pub fn forward(ports: &[u16], link: &Arc<Link>) -> Result<Vec<Worker>> {
    let start = |&port: &u16| {
        let listener =
            listen(port).context(format_args!("cannot listen on port {port} in the guest"))?;
        let link = Arc::clone(link);
        Worker::start(move |waiter| {
            let mut goes_on = true;
            while goes_on {
                goes_on = waiter.wait(&[listener.as_fd()], None);
                // A command may connect, write and end before its turn has come.
                while let Ok((socket, _)) = listener.accept() {
                    link.wait_for_room();
                    if let Ok(connection) = link.connect(Target::Port(port)) {
                        let _ = worker::spawn(move || connection.carry(socket));
                    }
                }
            }
        })
    };
    ports.iter().map(start).collect()
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    // The longest queue that the kernel allows.
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
