//! Profiles a guest from the host, with nothing installed in it.
//!
//! A VMM gives each vCPU a [`Sampler`] and shows it the vCPU's [`Registers`] when asked. All else
//! is read from the guest's [`Memory`], and none of that is trusted. Samples flow to whichever
//! recordings are open on the [`Profiler`]; a finished one is written in the format of a common tool.
#![cfg_attr(test, allow(clippy::disallowed_methods, reason = "tests are not confined"))]

mod elf;
mod formats;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod guest;
mod images;
mod label;
mod pace;
mod profiler;
mod recording;
mod sampler;
mod series;
mod stacks;
mod symbols;
mod unwind;

pub use formats::perf_data::PerfProfile;
pub use formats::perf_file;
pub use formats::perf_samples::PerfContents;
pub use formats::pprof::SampleLabels;
pub use guest::kallsyms;
pub use guest::kernel::build_id as kernel_build_id;
pub use guest::{Memory, Paging, Registers};
pub use label::{Label, LabelError};
pub use profiler::{Profiler, Settings, Totals};
pub use recording::{PerfRecording, StackRecording};
pub use sampler::Sampler;
pub use series::Series;
pub use stacks::StackProfile;
pub use symbols::{SearchProgress, Symbols, SymbolsError};

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The CPU time of the calling thread.
fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
