//! Packs the guest init and the kernel modules into an initramfs.

use std::io;

use initramfs::Initramfs;
use link::{MODULE_FOLDER, TOOL_FOLDER};

use super::modules::Module;

const CONSOLE: (u32, u32) = (5, 1);

pub fn build(modules: &[Module], has_vprof: bool) -> io::Result<Vec<u8>> {
    let mut archive = Initramfs::new(Vec::new());
    archive.file("/init", guest_images::INIT)?;
    archive.device("/dev/console", CONSOLE)?;
    archive.folder(MODULE_FOLDER)?;
    for (order, module) in modules.iter().enumerate() {
        archive.file(format!("{MODULE_FOLDER}/{order:03}-{}.ko", module.name), &module.image)?;
    }
    if has_vprof {
        archive.file(format!("{TOOL_FOLDER}/vprof"), guest_images::VPROF)?;
    }
    archive.finish()
}
