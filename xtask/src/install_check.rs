//! Installs the last commit in both ways that a user can, with nothing of the build left behind.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cargo::{cargo, checkout, run};
use crate::deb;

/// The clone's name, which cargo also gives its own copies of it.
const CLONE: &str = "perfvisor-install-check";

/// Calls `test` on each installed binary.
pub fn check(test: impl Fn(&Path) -> Result<()>) -> Result<()> {
    deb::set_up()?;
    let work = tempfile::tempdir()?;
    let [source, by_cargo, by_dpkg] = [CLONE, "cargo", "dpkg"].map(|name| work.path().join(name));
    run(Command::new("git").args(["clone", "--quiet"]).arg(checkout()).arg(&source))?;

    // The build folder is kept for the next check, but not under the name that the build saw.
    let [build, kept] =
        ["build", "kept"].map(|name| checkout().join("target/install-check").join(name));
    if kept.exists() {
        fs::rename(&kept, &build)?;
    }
    // Cargo takes the files in its own copies never to change, so it would keep an older commit's crates.
    for folder in ["release/.fingerprint", "release/build"] {
        remove_entries(&build.join(folder), "perfvisor")?;
    }
    let mut install = cargo();
    install.args(["install", "--locked", "--git", &format!("file://{}", source.display())]);
    install.args(["perfvisor", "--root"]).arg(&by_cargo).arg("--target-dir").arg(&build);
    let installed = run(install.current_dir(work.path()));
    remove_cargos_copies()?;
    fs::remove_dir_all(&source)?;
    installed?;
    fs::rename(&build, &kept)?;
    let perfvisor = by_cargo.join("bin/perfvisor");
    test(&perfvisor)?;

    let package = deb::package(&perfvisor, work.path())?;
    fs::remove_dir_all(&by_cargo)?;
    run(Command::new("apt-get").args(["--simulate", "--quiet", "install"]).arg(&package))?;
    run(Command::new("dpkg-deb").arg("--extract").args([&package, &by_dpkg]))?;
    test(&by_dpkg.join("usr/bin/perfvisor"))
}

fn remove_cargos_copies() -> Result<()> {
    let home = PathBuf::from(env::var_os("CARGO_HOME").context("run this as `cargo xtask`")?);
    for folder in ["git/db", "git/checkouts"].map(|folder| home.join(folder)) {
        let copies = remove_entries(&folder, CLONE)?;
        ensure!(copies != 0, "cargo has no copy of the source in {}", folder.display());
    }
    Ok(())
}

/// Removes the folders in `folder` whose names begin with `prefix`, and counts them.
fn remove_entries(folder: &Path, prefix: &str) -> Result<usize> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let chosen: Vec<_> =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).collect();
    chosen.iter().try_for_each(|entry| fs::remove_dir_all(entry.path()))?;
    Ok(chosen.len())
}
