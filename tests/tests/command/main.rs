//! `perfvisor -- COMMAND`, end to end.

mod failures;
mod files;
mod streams;
mod terminal;
mod unprivileged;
