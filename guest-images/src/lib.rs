//! The programs that Perfvisor runs inside its guests, built from source.

/// The built-in guest: a 64-bit ELF file with symbols, loaded by its Multiboot 1 address fields.
pub static BUILTIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/builtin"));

/// The first process of a guest that runs a host command: a static Linux executable.
pub static INIT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/perfvisor-init"));

/// The guest's tool for the profiler devices: a static Linux executable.
pub static VPROF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vprof"));

/// The name and text of each source file of the devices' Linux driver, its generated header aside.
pub static DRIVER_SOURCES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/driver.rs"));

/// The only process of a kernel under `check-kernel` and `doctor --test`: a freestanding Linux executable.
pub static LBR_CHECK: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/lbr-check"));

// `build.rs` compiles the guests. These never-enabled modules only lead `cargo fmt` to their source.
#[cfg(false)]
#[path = "../builtin/main.rs"]
mod builtin;
#[cfg(false)]
#[path = "../lbr-check/main.rs"]
mod lbr_check;
