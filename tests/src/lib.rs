//! The harness for end-to-end tests and benchmarks of the `perfvisor` binary.
//!
//! ```no_run
//! use perfvisor_tests::{Kernel, Scratch, Series, Vm, need};
//!
//! let kernel = need!(Kernel::find(Series::V6_12));
//! let scratch = Scratch::new();
//! let run = Vm::linux(&kernel)
//!     .args(["--vpmu", "lbr"])
//!     .dir(scratch.path())
//!     .step("uname", "uname -r")
//!     .step("dmesg", "dmesg")
//!     .run();
//! assert_eq!(run.step("uname").success().stdout().trim(), kernel.release());
//! ```

mod binary;
pub mod builtin;
mod debian;
pub mod fleet;
pub mod hosts;
mod kernel;
mod loop_device;
mod namespace;
mod needs;
mod output;
pub mod perf;
pub mod rig;
mod scratch;
mod terminal;
mod vm;

pub use binary::{perfvisor, workspace_root};
pub use debian::Debian;
pub use kernel::{Kernel, Series};
pub use loop_device::LoopDevice;
pub use namespace::Namespace;
pub use needs::{Missing, kvm, shared, stubs, tool, unpacked_tool};
pub use output::Output;
pub use scratch::{Scratch, fixture};
pub use terminal::Terminal;
pub use vm::{Run, Running, Vm, host};
