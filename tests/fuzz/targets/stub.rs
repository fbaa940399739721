//! What a guest process can leave for the VMM in its stub: signal frames, reports and logs.

#![no_main]

use std::sync::LazyLock;

use perfvisor_fuzz::{random_seeds, target};
use process::HostProcess;

static HOST: LazyLock<HostProcess> =
    LazyLock::new(|| HostProcess::probe().expect("this target needs a host that can run stubs"));

target!(random_seeds(4096), |input| process::fuzz(*HOST, input));
