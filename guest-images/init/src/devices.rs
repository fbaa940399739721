//! Loads the drivers, and finds the port that leads to the host.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use link::MODULE_FOLDER;

use crate::error::{Context, Failure, Result};
use crate::root::mount;

/// How each driver shows in sysfs, and the option that builds it.
const DRIVERS: [(&str, &str); 3] = [
    ("/sys/bus/pci/drivers/virtio-pci", "CONFIG_VIRTIO_PCI"),
    ("/sys/bus/virtio/drivers/virtio_console", "CONFIG_VIRTIO_CONSOLE"),
    ("/sys/bus/virtio/drivers/virtiofs", "CONFIG_VIRTIO_FS"),
];
const PORT_PATIENCE: Duration = Duration::from_secs(60);

/// Mounts `/dev` and `/sys` in the initramfs, and sees to it that the drivers are there.
pub fn prepare() -> Result<()> {
    mount("devtmpfs", "/dev", c"")?;
    mount("sysfs", "/sys", c"")?;
    load_modules()?;
    match DRIVERS.iter().find(|(driver, _)| !Path::new(driver).exists()) {
        None => Ok(()),
        Some((_, option)) => Err(Failure::new(format!(
            "the kernel lacks {option}; build it in, or name the kernel's modules with --modules"
        ))),
    }
}

fn load_modules() -> Result<()> {
    let mut modules = fs::read_dir(MODULE_FOLDER)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>())
        .context("cannot list the kernel modules")?;
    modules.sort();
    for path in modules {
        let loaded = File::open(&path)
            .and_then(|module| Ok(rustix::system::finit_module(module, c"", 0)?))
            .and_then(|()| fs::remove_file(&path));
        match loaded {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            result => result.context(format_args!("the kernel refuses {}", path.display()))?,
        }
    }
    Ok(())
}

/// The driver adds the port in the background, once the host has announced it.
pub fn open_port() -> Result<File> {
    let deadline = Instant::now() + PORT_PATIENCE;
    loop {
        match try_port() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(1)),
            result => return result.context("cannot open the virtio console's port"),
        }
    }
}

fn try_port() -> io::Result<File> {
    let port = fs::read_dir("/sys/class/virtio-ports")?.next().ok_or(io::ErrorKind::NotFound)??;
    File::options().read(true).write(true).open(Path::new("/dev").join(port.file_name()))
}
