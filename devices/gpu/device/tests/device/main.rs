//! The GPU with no VM: what its kernels compute, and what its profilers see of them.
//!
//! The error codes of each request are tested through the real driver, in `tests/tests/gpu/`.

mod counters;
mod execution;
mod random;
mod sampling;
mod snapshots;
mod support;
