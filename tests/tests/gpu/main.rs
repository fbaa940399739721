//! The virtual GPU from inside a Linux guest: through `vprof`, and through the driver alone.

mod driver;
mod tool;

use perfvisor_tests::{Kernel, Scratch, Vm};

fn guest(kernel: &Kernel, scratch: &Scratch, device: &str) -> Vm {
    Vm::linux(kernel).args(["--device", device]).dir(scratch.path())
}
