//! The profiler against made-up guests, with no VM.

mod corrupt;
mod guest;
mod images;
mod unwinding;
