//! `--api`: a small HTTP server, with a thread and one request for each connection.
//!
//! No vCPU waits for it, unless it is asked to pause. A client gets a bounded share of threads, memory and time.

pub mod client;
mod connection;
mod http;
mod listener;
mod lobby;
pub mod paths;
mod peer;
mod quota;
mod token;

use std::net::{Ipv4Addr, Ipv6Addr};

pub use ureq_proto::http::StatusCode;
use ureq_proto::http::{Method, header};

pub use self::http::{Request, Response};
pub use self::listener::{Endpoint, Listener, Server, Socket};
pub use self::peer::Peers;
pub use self::quota::{Permit, Quota};
use self::token::Token;

/// What a server serves.
pub trait Service: Sized + Send + Sync + 'static {
    const ROUTES: &'static [Route<Self>];
}

/// A refusal is sent just as an answer is. It is an `Err` so that `?` can return it.
type Handler<S> = fn(&S, &Request) -> Result<Response, Response>;

pub struct Route<S> {
    method: Method,
    path: &'static str,
    access: Access,
    handler: Handler<S>,
}

impl<S> Route<S> {
    pub const fn get(path: &'static str, access: Access, handler: Handler<S>) -> Self {
        Self { method: Method::GET, path, access, handler }
    }

    pub const fn post(path: &'static str, access: Access, handler: Handler<S>) -> Self {
        Self { method: Method::POST, path, access, handler }
    }
}

/// Who may use a route.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Whoever can connect.
    Public,
    /// Whoever has the token, or with no token set, whoever can connect.
    Read,
    /// Whoever has the token, or with no token set, this user and root.
    Profile,
    /// Whoever has the token, or with no token set, whoever owns the Unix socket.
    Control,
}

/// How a server knows its clients.
enum Gate {
    /// Only the socket's owner can connect.
    Owner,
    /// Any local process can connect.
    Loopback(Peers),
    Token(Token),
}

impl Gate {
    fn admit(&self, access: Access, request: &Request) -> Result<(), Response> {
        match self {
            _ if access == Access::Public => Ok(()),
            Self::Token(token) if !token.is_in(request.header(header::AUTHORIZATION)) => {
                let reason = "send the token, as Authorization: Bearer TOKEN";
                Err(Response::text(StatusCode::UNAUTHORIZED, reason)
                    .with_header(header::WWW_AUTHENTICATE, "Bearer"))
            }
            Self::Loopback(_) if access == Access::Control => {
                let reason = "any local user can reach this port, so it does not control the VM; \
                              give the VM's --api a socket's path, or add --api-token-file";
                Err(Response::text(StatusCode::FORBIDDEN, reason))
            }
            Self::Loopback(peers)
                if access == Access::Profile && !peers.is_ours(request.socket()) =>
            {
                let reason = "profiles reveal the guest's addresses, so they are for the VM's own \
                              user and root; for another, give the VM --api-token-file";
                Err(Response::text(StatusCode::FORBIDDEN, reason))
            }
            // A web page can have its own site's name resolve to loopback, and then read the answers.
            Self::Loopback(_) if !request.header(header::HOST).is_none_or(is_local_name) => {
                let reason =
                    "ask for this server by its IP address or as localhost, or set a token";
                Err(Response::text(StatusCode::FORBIDDEN, reason))
            }
            _ => Ok(()),
        }
    }
}

fn is_local_name(host: &str) -> bool {
    if let Some((inner, _)) = host.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        return inner.parse::<Ipv6Addr>().is_ok();
    }
    let name = host.split_once(':').map_or(host, |(name, _port)| name);
    name.eq_ignore_ascii_case("localhost") || name.parse::<Ipv4Addr>().is_ok()
}

fn dispatch<S: Service>(service: &S, gate: &Gate, request: &Request) -> Result<Response, Response> {
    let mut at_path = S::ROUTES.iter().filter(|route| route.path == request.path());
    let is_head = request.method() == Method::HEAD;
    let method = if is_head { &Method::GET } else { request.method() };
    if let Some(route) = at_path.clone().find(|route| route.method == method) {
        gate.admit(route.access, request)?;
        return (route.handler)(service, request);
    }
    Err(match at_path.next() {
        Some(Route { method, .. }) => {
            Response::text(StatusCode::METHOD_NOT_ALLOWED, &format!("use {method}"))
                .with_header(header::ALLOW, method.as_str())
        }
        None => {
            let routes = S::ROUTES.iter().map(|route| format!("\n{} {}", route.method, route.path));
            let reason = format!("no such route; there are:{}", routes.collect::<String>());
            Response::text(StatusCode::NOT_FOUND, &reason)
        }
    })
}
