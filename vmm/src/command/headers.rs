//! Makes Debian's kernel headers work from the cache, where they were never meant to be.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use crate::profilers::driver::HEADERS_LINK;

const FOLDER: &str = "headers";

/// Whether a dependency of a headers package is a part of them, and not a compiler or the kernel.
pub fn is_part(package: &str) -> bool {
    package.starts_with("linux-headers-") || package.starts_with("linux-kbuild-")
}

/// Moves the `unpacked` packages into the cached kernel's `root`. The link to them, in its `modules`
/// folder, comes last.
pub fn install(unpacked: &Path, root: &Path, modules: &Path, release: &str) -> io::Result<()> {
    let tree = format!("usr/src/linux-headers-{release}");
    // The tree's Makefile includes the common one by its installed path.
    let makefile = unpacked.join(&tree).join("Makefile");
    let beside = "$(dir $(lastword $(MAKEFILE_LIST)))../";
    fs::write(&makefile, fs::read_to_string(&makefile)?.replace("/usr/src/", beside))?;

    let (destination, link) = (root.join(FOLDER), modules.join(HEADERS_LINK));
    // An interrupted fetch may have left either behind.
    let _ = (fs::remove_dir_all(&destination), fs::remove_file(&link));
    fs::rename(unpacked, destination)?;
    let depth = modules.components().count() - root.components().count();
    symlink(Path::new(&"../".repeat(depth)).join(FOLDER).join(tree), link)
}
