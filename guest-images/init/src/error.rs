//! Failures, as a message for the user and the status that goes with it.

use std::fmt::Display;

/// As in `docker run`: the fault is ours, and not the command's.
const OWN_FAILURE: u8 = 125;

pub struct Failure {
    pub status: u8,
    pub message: String,
}

impl Failure {
    pub fn new(message: impl Into<String>) -> Self {
        Self { status: OWN_FAILURE, message: message.into() }
    }
}

pub type Result<T> = std::result::Result<T, Failure>;

pub trait Context<T> {
    /// Says what could not be done.
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for std::result::Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Failure::new(format!("{what}: {cause}")))
    }
}
