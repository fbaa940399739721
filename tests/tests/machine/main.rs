//! The machine and the command line, end to end.

mod bad_input;
mod bare_metal;
mod console;
mod gdb;
mod linux;
mod sandbox;
mod support;
