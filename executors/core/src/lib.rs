//! What all of Perfvisor's executors share.
//!
//! An *executor* runs a vCPU's instructions. The vCPU's state rests in a [`VcpuState`], which each
//! executor borrows in turn, and the rest of the machine is reached through [`Platform`].

pub mod bits;
mod clock;
mod counters;
mod exception;
mod msr;
mod native;
pub mod paging;
mod platform;
mod state;
mod validity;
mod vcpu;

pub use clock::{Calibration, Clock, host_tsc, ordered_host_tsc};
pub use exception::Exception;
pub use native::{Exits, NativeExecutor, NativeExit, NativePlatform, Stretch};
pub use platform::{Pending, Platform};
pub use state::{CpuState, DescriptorTable, FpuState, Segment};
pub use vcpu::VcpuState;
