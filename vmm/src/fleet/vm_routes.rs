//! The API's routes that pause, resume and save the machine, and run commands in it.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use link::{Link, Target};
use sync::lock;

use crate::api::{Quota, Request, Response, StatusCode};
use crate::machine::{Blueprint, Machine, Snapshot};
use crate::vcpu::{Hold, PauseError, Pauser};

const MOST_COMMANDS: usize = 16;
/// How often a client that has come early looks whether the guest has booted.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The link to a guest's init, once its COMMAND has started.
pub type CommandLink = Arc<OnceLock<Arc<Link>>>;

pub struct VmRoutes {
    link: Option<CommandLink>,
    commands: Arc<Quota>,
    pauser: Pauser,
    blueprint: Arc<Blueprint>,
    /// The pause that clients have asked for. A snapshot has one of its own.
    hold: Mutex<Option<Hold>>,
}

impl VmRoutes {
    pub fn new(machine: &Machine, is_paused: bool, link: Option<CommandLink>) -> Self {
        let (pauser, blueprint) = (machine.pauser(), machine.blueprint());
        let hold = Mutex::new(is_paused.then(|| pauser.hold()));
        Self { link, commands: Quota::new(MOST_COMMANDS), hold, pauser, blueprint }
    }

    /// Joins the client to the guest's init, which it then talks to by itself.
    pub fn exec(&self, request: &Request) -> Result<Response, Response> {
        let link = self.link.as_ref().ok_or_else(|| {
            let reason = "only a guest that runs a COMMAND has an init that takes another";
            Response::text(StatusCode::CONFLICT, reason)
        })?;
        let permit = self.commands.take().ok_or_else(|| {
            let reason = format!("{MOST_COMMANDS} commands are running; wait for one to end");
            Response::text(StatusCode::TOO_MANY_REQUESTS, &reason)
        })?;
        while link.get().is_none() && !request.is_abandoned_within(POLL_INTERVAL) {}
        let connection = link.get().and_then(|link| link.connect(Target::Exec).ok());
        let connection = connection.ok_or_else(|| {
            Response::text(StatusCode::SERVICE_UNAVAILABLE, "the guest takes no more commands")
        })?;
        Ok(Response::upgrade(|socket| connection.carry(socket)).holding(permit))
    }

    pub fn pause(&self, _: &Request) -> Result<Response, Response> {
        let hold = self.pauser.hold();
        hold.wait().map_err(unavailable)?;
        *lock(&self.hold) = Some(hold);
        Ok(Response::text(StatusCode::OK, "paused"))
    }

    pub fn resume(&self, _: &Request) -> Result<Response, Response> {
        lock(&self.hold).take();
        Ok(Response::text(StatusCode::OK, "resumed"))
    }

    /// The client gets the bytes and makes the file, so the VMM needs no right to make any.
    pub fn snapshot(&self, _: &Request) -> Result<Response, Response> {
        let paused = self.pauser.hold().wait().map_err(unavailable)?;
        let snapshot = Snapshot::take(&self.blueprint, paused).map_err(|error| {
            Response::text(StatusCode::CONFLICT, &format!("this VM cannot be saved: {error:#}"))
        })?;
        let size = snapshot.size();
        Ok(Response::stream("application/octet-stream", size, |out| snapshot.write(out))
            .unhurried())
    }
}

fn unavailable(error: PauseError) -> Response {
    Response::text(StatusCode::SERVICE_UNAVAILABLE, &error.to_string())
}
