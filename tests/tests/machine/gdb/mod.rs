//! `--gdb`, with the real gdb.

mod builtin;
mod driver;
mod linux;
mod small;
