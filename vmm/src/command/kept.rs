//! The folder that keeps what a guest leaves in `/tmp`, `/var/tmp` and the home folder.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD};

use super::names::quote;

const DAYS: u64 = 7;
const RUN_PREFIX: &str = "run-";
/// Locked for as long as the run lasts. Removing it dates the folder.
const IN_USE: &str = ".in-use";
const PRIVATE: u32 = 0o700;

/// A folder of the guest's whose changes are kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Tmp,
    VarTmp,
    Home,
    Cache,
}

impl Place {
    fn name(self) -> &'static str {
        match self {
            Self::Tmp => "tmp",
            Self::VarTmp => "var/tmp",
            Self::Home => "home",
            Self::Cache => "cache",
        }
    }
}

/// One run's folder. It is removed with this, unless there are files in it.
pub struct Kept {
    path: PathBuf,
    _in_use: File,
}

impl Kept {
    /// Makes the folder, and removes those of earlier runs whose time is up.
    pub fn new() -> Result<Self> {
        let configured = env::var_os("XDG_STATE_HOME").map(PathBuf::from);
        let state = configured
            .filter(|path| path.is_absolute())
            .or_else(|| Some(env::home_dir().filter(|home| home.is_dir())?.join(".local/state")));
        // A container's user often has no home that it can write to.
        let own = format!("perfvisor-{}", rustix::process::geteuid().as_raw());
        let spare = |_| Self::within(&Path::new("/var/tmp").join(&own));
        let state = state.ok_or(io::ErrorKind::NotFound.into());
        (state.and_then(|state| Self::within(&state.join("perfvisor"))).or_else(spare))
            .or_else(|_| Self::within(&env::temp_dir().join(&own)))
            .context(
                "there is no folder for the guest's /tmp; set XDG_STATE_HOME to a writable one",
            )
    }

    fn within(runs: &Path) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(PRIVATE).create(runs)?;
        if runs.symlink_metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        fs::read_dir(runs)?.flatten().filter(is_expired).for_each(|run| remove(run.path()));
        let mut builder = tempfile::Builder::new();
        builder.prefix(RUN_PREFIX).permissions(Permissions::from_mode(PRIVATE));
        let path = builder.tempdir_in(runs)?.keep();
        let in_use = File::create(path.join(IN_USE))?;
        // Where there are no locks, only its age protects the folder.
        let _ = in_use.try_lock();
        Ok(Self { path, _in_use: in_use })
    }

    /// Makes the part for `place`, with the mode that the guest is to see.
    pub fn add(&self, place: Place, mode: u32) -> Result<PathBuf> {
        let path = self.path.join(place.name());
        fs::create_dir_all(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(mode | PRIVATE)))
            .with_context(|| format!("cannot make {path:?}"))?;
        Ok(path)
    }

    /// The part for `place`, if there is one.
    pub fn open(&self, place: Place) -> Option<File> {
        File::open(self.path.join(place.name())).ok()
    }

    /// The folder with the guest's `/tmp/perf-PID.map` files, if it has left any.
    pub fn jit_maps(&self) -> Option<PathBuf> {
        let tmp = self.path.join(Place::Tmp.name());
        let is_map = |entry: fs::DirEntry| {
            let name = entry.file_name();
            name.as_bytes().starts_with(b"perf-") && name.as_bytes().ends_with(b".map")
        };
        fs::read_dir(&tmp).ok()?.flatten().any(is_map).then_some(tmp)
    }

    /// The line that says where the guest's files are, if it has left more than caches.
    pub fn advice(&self) -> Option<String> {
        let home = self.path.join(Place::Home.name());
        let is_cache = |folder: &Path| {
            let is_dot = folder.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."));
            is_dot && folder.parent() == Some(&home)
        };
        let file = [Place::Tmp, Place::VarTmp, Place::Home].iter().find_map(|place| {
            find_file(self.path.join(place.name()), |folder| !is_cache(folder))
        })?;
        Some(format!(
            "what the guest left in its /tmp, /var/tmp and home is kept for {DAYS} days in {}, such as {}; \
             to have it write to the host's own folder, pass --share DIR",
            quote(&self.path),
            quote(file.strip_prefix(&self.path).unwrap_or(&file))
        ))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.join(IN_USE));
        let mut folders = Vec::new();
        let file = find_file(self.path.clone(), |folder| {
            folders.push(folder.to_owned());
            true
        });
        if file.is_some() {
            return log::info!("the guest's files are kept in {}", self.path.display());
        }
        for folder in folders.iter().rev() {
            let _ = rustix::fs::unlinkat(CWD, folder, AtFlags::REMOVEDIR);
        }
    }
}

/// Something below `top` that is no folder, or cannot be looked into. `enter` is asked about each folder.
fn find_file(top: PathBuf, mut enter: impl FnMut(&Path) -> bool) -> Option<PathBuf> {
    let mut folders = vec![top];
    while let Some(folder) = folders.pop() {
        if !enter(&folder) {
            continue;
        }
        let entries = match fs::read_dir(&folder) {
            Ok(entries) => entries.flatten(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(_) => return Some(folder),
        };
        for entry in entries {
            if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                return Some(entry.path());
            }
            folders.push(entry.path());
        }
    }
    None
}

fn is_expired(run: &fs::DirEntry) -> bool {
    let is_old = |status: fs::Metadata| {
        let age = status.modified().ok().and_then(|time| time.elapsed().ok());
        status.is_dir() && age.is_some_and(|age| age > Duration::from_hours(24 * DAYS))
    };
    let is_in_use = || File::open(run.path().join(IN_USE)).is_ok_and(|it| it.try_lock().is_err());
    run.file_name().as_bytes().starts_with(RUN_PREFIX.as_bytes())
        && run.metadata().is_ok_and(is_old)
        && !is_in_use()
}

/// Removes a tree, in which folders may be read-only, as those of Go's modules are.
fn remove(top: PathBuf) {
    let mut folders = vec![top];
    let mut done = 0;
    while let Some(folder) = folders.get(done).cloned() {
        done += 1;
        let _ = fs::set_permissions(&folder, Permissions::from_mode(PRIVATE));
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(entry.path());
            } else {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
    for folder in folders.iter().rev() {
        let _ = fs::remove_dir(folder);
    }
}
