//! The API's routes that pause, resume and save the machine.

use std::sync::Mutex;

use sync::lock;

use crate::api::{Request, Response, StatusCode};
use crate::machine::{Hold, PauseError, Pauser, Snapshot};

pub const PAUSE: &str = "/vm/pause";
pub const RESUME: &str = "/vm/resume";
pub const SNAPSHOT: &str = "/vm/snapshot";

pub struct Control {
    pauser: Pauser,
    /// The pause that clients have asked for. A snapshot has one of its own.
    hold: Mutex<Option<Hold>>,
}

impl Control {
    pub fn new(pauser: Pauser, is_paused: bool) -> Self {
        Self { hold: Mutex::new(is_paused.then(|| pauser.hold())), pauser }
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
        let still = self.pauser.hold().wait().map_err(unavailable)?;
        let snapshot = Snapshot::take(still).map_err(|error| {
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
