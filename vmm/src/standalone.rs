//! Runs a guest whose interface is its serial console: a given kernel, or the built-in guest.

use std::io::{self, IsTerminal};

use anyhow::Result;

use crate::boot::{Boot, Kernel, Payload};
use crate::cli::GuestOptions;
use crate::config::MachineConfig;
use crate::diagnostics;
use crate::ending::Ending;
use crate::host::console;
use crate::machine::{Console, Machine};

/// Boots the guest and runs it to its end.
pub fn run(config: &MachineConfig, options: &GuestOptions) -> Result<Ending> {
    let kernel = match &options.kernel {
        Some(path) => Kernel::read(path)?,
        None => Kernel::embedded("built-in", guest_images::BUILTIN)?,
    };
    let initrd = options.initrd.as_deref().map(|path| Payload::read_initrd(path, config.memory));
    let cmdline = options.cmdline.clone().unwrap_or_default();
    let machine = Machine::new(config, Boot { kernel, initrd: initrd.transpose()?, cmdline })?;
    if let Some(choice) = machine.accel_choice().filter(|_| !log::log_enabled!(log::Level::Info)) {
        diagnostics::report(choice);
    }

    let output = match &options.console {
        Some(path) => {
            Box::new(console::create_file(path, options.kernel.iter().chain(&options.initrd))?)
        }
        None => console::stdout()?,
    };
    // The built-in guest reads nothing, and nobody types at a console that they cannot see.
    let reads_stdin =
        options.kernel.is_some() && !(options.console.is_some() && io::stdin().is_terminal());
    machine.run(Console { output, reads_stdin })
}
