//! `--accel process`, under Linux.

mod lifetime;
mod programs;
