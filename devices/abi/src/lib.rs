//! The one definition of what the profiler devices, their Linux driver and `vprof` exchange.
//!
//! Each module is one `abi!` block. The devices and the tool use its Rust items. The driver's
//! header comes from [`c_header`].

#![forbid(unsafe_code)]

#[macro_use]
mod define;
pub mod ioctl;
mod render;

pub mod gpu;
pub mod perfmon;
pub mod profiler;
pub mod sampler;
pub mod transport;

pub use render::c_header;

/// Every module, each after those whose structures it embeds.
const SECTIONS: &[&define::Section] =
    &[&transport::SECTION, &gpu::SECTION, &profiler::SECTION, &perfmon::SECTION, &sampler::SECTION];
