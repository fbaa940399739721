//! The user's cache of kernels and drivers.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

use anyhow::{Context, Result};
use tempfile::TempDir;

const WORK_FOLDER: &str = ".fetch";

/// The part of the cache that is called `name`.
pub fn folder(name: &str) -> Result<PathBuf> {
    let configured = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = configured
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is no home folder to cache kernels in; set XDG_CACHE_HOME")?;
    Ok(base.join("perfvisor").join(name))
}

/// Waits for other writers, and makes a working folder inside the cache, so that one rename makes a
/// whole entry appear. The lock lasts as long as the returned file.
pub fn claim(cache: &Path) -> io::Result<(File, TempDir)> {
    fs::create_dir_all(cache)?;
    let turn = File::create(cache.join(".lock"))?;
    if turn.try_lock().is_err() {
        eprintln!("Waiting for another Perfvisor to finish with the cache...");
        turn.lock()?;
    }
    // A fetch that was interrupted has left its folder behind.
    let _ = fs::remove_dir_all(cache.join(WORK_FOLDER));
    let work = tempfile::Builder::new().prefix(WORK_FOLDER).rand_bytes(0).tempdir_in(cache)?;
    Ok((turn, work))
}
