//! `perfvisor -- COMMAND`, end to end.

mod failures;
mod files;
mod sharing;
mod streams;
mod terminal;
mod unprivileged;
mod view;
