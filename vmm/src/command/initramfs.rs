//! Packs the guest init and the kernel modules into an initramfs.
//!
//! It is not compressed: the guest would spend longer unpacking it than the host spends copying it.

use std::io::{self, Write};

use cpio::NewcBuilder;
use link::{MODULE_FOLDER, TOOL_FOLDER};

use super::modules::Module;

const CONSOLE_MAJOR: u32 = 5;
const CONSOLE_MINOR: u32 = 1;

pub fn build(modules: &[Module], has_vprof: bool) -> io::Result<Vec<u8>> {
    let mut archive = Vec::new();
    let mut add = |entry: NewcBuilder, contents: &[u8]| {
        let length = u32::try_from(contents.len()).map_err(io::Error::other)?;
        let mut writer = entry.write(&mut archive, length);
        writer.write_all(contents)?;
        writer.finish().map(drop)
    };
    let entry = |path: &str, mode| NewcBuilder::new(path.trim_start_matches('/')).mode(mode);

    add(entry("/init", libc::S_IFREG | 0o755), guest_images::INIT)?;
    add(entry("/dev", libc::S_IFDIR | 0o755), &[])?;
    let console = entry("/dev/console", libc::S_IFCHR | 0o600);
    add(console.rdev_major(CONSOLE_MAJOR).rdev_minor(CONSOLE_MINOR), &[])?;
    add(entry(MODULE_FOLDER, libc::S_IFDIR | 0o755), &[])?;
    for (order, module) in modules.iter().enumerate() {
        let path = format!("{MODULE_FOLDER}/{order:03}-{}.ko", module.name);
        add(entry(&path, libc::S_IFREG | 0o644), &module.image)?;
    }
    if has_vprof {
        add(entry(TOOL_FOLDER, libc::S_IFDIR | 0o755), &[])?;
        add(entry(&format!("{TOOL_FOLDER}/vprof"), libc::S_IFREG | 0o755), guest_images::VPROF)?;
    }
    cpio::newc::trailer(archive)
}
