//! What all of Perfvisor's executors share.
//!
//! An *executor* runs a vCPU's instructions. The vCPU's state rests in a [`VcpuState`], which each
//! executor borrows in turn, and the rest of the machine is reached through [`Platform`].

pub mod bits;
mod clock;
mod counters;
mod exception;
mod flushes;
mod host_xsave;
mod msr;
mod native;
pub mod paging;
mod platform;
mod run_time;
mod speculation;
mod state;
mod user;
mod validity;
mod vcpu;
pub mod watch;

pub use clock::{Calibration, Clock, host_tsc, ordered_host_tsc};
pub use exception::Exception;
pub use flushes::Flushes;
pub use native::{Exits, NativeExecutor, NativeExit, NativePlatform, Stretch};
pub use platform::{Pending, Platform};
pub use run_time::{RunTime, add_delegated_time, delegated_time, thread_time, vcpu_time};
pub use speculation::Speculation;
pub use state::{Avx512State, CpuState, DescriptorTable, FpuState, Segment};
pub use user::{Recording, UserExecutor, UserExit, UserStretch, UserTask};
pub use vcpu::VcpuState;
