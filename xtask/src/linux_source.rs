//! Debian's source of Linux 6.12, and the x86 selftests that are built from it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::cargo::run;

const SOURCE_PACKAGE: &str = "linux-source-6.12";

/// The packages that the selftests need. Half of them are 32-bit programs.
pub const SELFTEST_PACKAGES: &[&str] = &["gcc-multilib", "make"];

/// Builds `tools/testing/selftests/x86` in `folder`, and returns where the programs are.
pub fn build_selftests(folder: &Path) -> Result<PathBuf> {
    let parts = ["tools/testing/selftests", "tools/include", "arch/x86/include"];
    let tests = unpack(folder, &parts)?.join("tools/testing/selftests/x86");
    run(Command::new("make").arg("-s").current_dir(&tests))?;
    Ok(tests)
}

/// Unpacks `parts` of the tree in `folder`, or all of it if none is named, unless that has been done.
pub fn unpack(folder: &Path, parts: &[&str]) -> Result<PathBuf> {
    let tree = folder.join(SOURCE_PACKAGE);
    if !tree.exists() {
        eprintln!("fetching {SOURCE_PACKAGE}");
        let staging = folder.join("staging");
        fs::create_dir_all(&staging)?;
        let script = format!(
            "apt-get download {SOURCE_PACKAGE} && dpkg-deb -x *.deb . && tar xf usr/src/{SOURCE_PACKAGE}.tar.xz \"$@\""
        );
        let members = parts.iter().map(|part| format!("{SOURCE_PACKAGE}/{part}"));
        run(Command::new("sh").args(["-c", &script, "sh"]).args(members).current_dir(&staging))?;
        fs::rename(staging.join(SOURCE_PACKAGE), &tree)?;
        fs::remove_dir_all(staging)?;
    }
    Ok(tree)
}
