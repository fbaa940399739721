//! The process's surroundings: its terminal, its signals, and the file that takes the console.

pub mod atomic_file;
pub mod cache;
pub mod console;
pub mod page_map;
pub mod resources;
pub mod seccomp;
pub mod signals;
pub mod terminal;
