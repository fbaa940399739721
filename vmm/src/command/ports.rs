//! `--publish` and `--forward`: TCP connections between the host and the guest's loopback.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use link::{Connection, Link, Target};
use sandbox::Role;

use super::connector::Connector;
use crate::diagnostics;

/// The wait after `accept` has failed, as it does while the process is out of descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);

/// The ports that join a COMMAND to the host.
#[derive(Debug, Args)]
pub struct PortOptions {
    /// Take TCP connections to HOSTPORT (0 for any) of 127.0.0.1, or of ADDR, to GUESTPORT of the
    /// guest's loopback; may be repeated
    #[arg(long, value_name = "[ADDR:]HOSTPORT:GUESTPORT", requires = "command")]
    publish: Vec<Published>,

    /// Take the guest's TCP connections to GUESTPORT of its loopback to HOSTPORT of the host's; may
    /// be repeated
    #[arg(long, value_name = "GUESTPORT:HOSTPORT", requires = "command")]
    forward: Vec<Forwarded>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Published {
    host: SocketAddr,
    guest: NonZeroU16,
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (host, guest) = text.rsplit_once(':')?;
            let on_loopback = |port| SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), port);
            let port = host.strip_prefix("localhost:").unwrap_or(host).parse().ok();
            let host = port.map(on_loopback).or_else(|| host.parse().ok())?;
            Some(Self { host, guest: guest.parse().ok()? })
        };
        parse().ok_or("expected [ADDR:]HOSTPORT:GUESTPORT, such as 8080:80 or [::1]:8080:80")
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Forwarded {
    guest: NonZeroU16,
    host: NonZeroU16,
}

impl FromStr for Forwarded {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ports = text.split_once(':');
        let ports = ports.and_then(|(guest, host)| {
            Some(Self { guest: guest.parse().ok()?, host: host.parse().ok()? })
        });
        ports.ok_or("expected GUESTPORT:HOSTPORT, such as 5432:5432")
    }
}

impl PortOptions {
    /// Takes the host's ports, so that one which is in use is refused before the boot.
    pub fn open(&self) -> Result<Ports> {
        let mut forwarded: Vec<(u16, u16)> = Vec::new();
        for &Forwarded { guest, host } in &self.forward {
            let is_new = forwarded.iter().all(|&(taken, _)| taken != guest.get());
            ensure!(is_new, "--forward names the guest's port {guest} twice; keep one");
            forwarded.push((guest.get(), host.get()));
        }
        let published =
            self.publish.iter().map(|published| Ok((listen(published)?, published.guest.get())));
        let published = published.collect::<Result<_>>()?;
        let connector = (!forwarded.is_empty()).then(|| Connector::start(forwarded)).transpose()?;
        Ok(Ports { published, connector: connector.map(Arc::new) })
    }

    pub fn forwarded_ports(&self) -> Vec<u16> {
        self.forward.iter().map(|forwarded| forwarded.guest.get()).collect()
    }

    /// The most descriptors that the ports can come to need.
    pub fn descriptors(&self) -> usize {
        match self.publish.len() + self.forward.len() {
            0 => 0,
            ports => ports + link::MAX_CONNECTIONS,
        }
    }
}

fn listen(&Published { host, guest }: &Published) -> Result<TcpListener> {
    let listener = TcpListener::bind(host).with_context(|| {
        format!("cannot listen on {host}; give --publish another port, or 0 for any")
    })?;
    // The longest queue that the kernel allows: clients wait in it while the guest boots.
    rustix::net::listen(&listener, i32::MAX)?;
    if host.port() == 0 {
        diagnostics::report(format_args!(
            "the guest's port {guest} is at {}",
            listener.local_addr()?
        ));
    }
    Ok(listener)
}

#[derive(Default)]
pub struct Ports {
    published: Vec<(TcpListener, u16)>,
    connector: Option<Arc<Connector>>,
}

impl Ports {
    /// Starts taking the host's clients to the guest, for the rest of the process's life.
    pub fn publish(&mut self, link: &Arc<Link>) -> Result<()> {
        for (listener, port) in self.published.drain(..) {
            let link = Arc::clone(link);
            let take_client = move || {
                link.wait_for_room();
                let (socket, _) = listener.accept()?;
                let connection = link.connect(Target::Port(port))?;
                sandbox::spawn(Role::Command, "connection", move || connection.carry(socket))
            };
            let serve = move || {
                loop {
                    if take_client().is_err() {
                        thread::sleep(BACK_OFF);
                    }
                }
            };
            sandbox::spawn(Role::Command, "publish", serve).context("cannot start --publish")?;
        }
        Ok(())
    }

    /// Takes a connection that the guest has begun to the host. One to any other target is reset.
    pub fn forward(&self, connection: Connection, target: Target) {
        let (Some(connector), Target::Port(port)) = (self.connector.clone(), target) else {
            return;
        };
        let _ =
            sandbox::spawn(Role::Command, "connection", move || match connector.connect(port) {
                Ok(socket) => connection.carry(socket),
                Err(error) => log::warn!("cannot forward the guest's port {port}: {error}"),
            });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_published_on_loopback_unless_an_address_is_named() {
        for (text, host) in [
            ("8080:80", "127.0.0.1:8080"),
            ("localhost:0:80", "127.0.0.1:0"),
            ("0.0.0.0:1:80", "0.0.0.0:1"),
            ("[::1]:2:80", "[::1]:2"),
        ] {
            let published: Published = text.parse().unwrap();
            assert_eq!((published.host.to_string().as_str(), published.guest.get()), (host, 80));
        }
        for text in
            ["", "80", ":80", "80:", "80:0", "65536:80", "host:1:80", "1:80/udp", "::1:2:80"]
        {
            assert!(text.parse::<Published>().is_err(), "{text}");
            assert!(text.parse::<Forwarded>().is_err(), "{text}");
        }
        assert!("80:127.0.0.1:80".parse::<Forwarded>().is_err());
    }
}
