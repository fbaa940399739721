//! The API's routes that pause, resume and save the machine.

use std::sync::{Arc, Mutex};

use sync::lock;

use crate::api::{Request, Response, StatusCode};
use crate::machine::{Blueprint, Machine, Snapshot};
use crate::vcpu::{Hold, PauseError, Pauser};

pub struct VmRoutes {
    pauser: Pauser,
    blueprint: Arc<Blueprint>,
    /// The pause that clients have asked for. A snapshot has one of its own.
    hold: Mutex<Option<Hold>>,
}

impl VmRoutes {
    pub fn new(machine: &Machine, is_paused: bool) -> Self {
        let (pauser, blueprint) = (machine.pauser(), machine.blueprint());
        Self { hold: Mutex::new(is_paused.then(|| pauser.hold())), pauser, blueprint }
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
