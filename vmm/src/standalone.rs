//! Runs a guest whose interface is its serial console: a kernel, a snapshot or the built-in guest.

use std::fs::File;
use std::io::{self, BufReader, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::boot::{Boot, Guest, Kernel, Payload};
use crate::config::{GuestOptions, MachineConfig};
use crate::diagnostics;
use crate::ending::Ending;
use crate::host::console;
use crate::instance::Instance;
use crate::machine::Console;

const READ_SIZE: usize = 128 << 10;

/// Boots or restores the guest, and runs it to its end.
pub fn run(config: &MachineConfig, options: &GuestOptions) -> Result<Ending> {
    let instance = match &options.restore {
        Some(path) => restore(config, path).with_context(|| format!("cannot restore {path:?}"))?,
        None => boot(config, options)?,
    };
    let machine = &instance.machine;
    if let Some(choice) = machine.accel_choice().filter(|_| !log::log_enabled!(log::Level::Info)) {
        diagnostics::report(choice);
    }

    let output = match &options.console {
        Some(path) => Box::new(console::create_file(path, options.inputs())?),
        None => console::stdout()?,
    };
    // The built-in guest reads nothing, and nobody types at a console that they cannot see.
    let reads_stdin = machine.guest() != Guest::Builtin
        && !(options.console.is_some() && io::stdin().is_terminal());
    instance.run(Console { output, reads_stdin })
}

fn boot(config: &MachineConfig, options: &GuestOptions) -> Result<Instance> {
    let kernel = match &options.kernel {
        Some(path) => Kernel::read(path)?,
        None => Kernel::embedded("built-in", guest_images::BUILTIN)?,
    };
    let initrd =
        options.initrd.as_deref().map(|path| Payload::read_initrd(path, config.spec().memory));
    let cmdline = options.cmdline.clone().unwrap_or_default();
    Instance::boot(config, Boot { kernel, initrd: initrd.transpose()?, cmdline }, None)
}

fn restore(config: &MachineConfig, path: &Path) -> Result<Instance> {
    // Opening a pipe would wait for its writer.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Instance::restore(config, BufReader::with_capacity(READ_SIZE, File::open(path)?))
}
