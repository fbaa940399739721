//! Works out what the command sees in the guest: its shares and its environment.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use devices::virtio::fs::{Exports, PRIVATE, Share};
use link::{Job, Mount};
use rustix::fs::Mode;

/// The guest's HOME: the first of these that no share covers.
const HOMES: [&str; 2] = ["/run/home", "/dev/shm/home"];
/// What the C library searches when there is no PATH.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// Reads `DIR`, `DIR:ro` or `DIR:rw`. The last is for a folder whose own name ends in `:ro`.
fn parse_share(argument: &OsStr) -> Result<Share> {
    let bytes = argument.as_bytes();
    let (path, is_writable) = match bytes.strip_suffix(b":ro") {
        Some(path) => (path, false),
        None => (bytes.strip_suffix(b":rw").unwrap_or(bytes), true),
    };
    let path = Path::new(OsStr::from_bytes(path));
    let path = path.canonicalize().with_context(|| {
        format!("cannot share {path:?} (--share takes a folder, as DIR or DIR:ro)")
    })?;
    Ok(Share { path, is_writable })
}

/// What the file server exports, and the job, but for what depends on the terminal and the clock.
pub fn plan(command: &[OsString], share_arguments: &[OsString]) -> Result<(Exports, Job)> {
    let directory = env::current_dir()
        .context("cannot find the current directory; change to one that exists")?;
    // A container starts in /, and nobody means to hand over the whole host that way.
    let own = Share { path: directory.clone(), is_writable: directory != Path::new("/") };
    Exports::new(Path::new("/"), std::slice::from_ref(&own))
        .context("cannot share the current directory; change to another one")?;
    let mut shares = vec![own];
    for argument in share_arguments {
        shares.push(parse_share(argument)?);
    }
    if !shares[0].is_writable && shares[1..].iter().all(|share| share.path != directory) {
        log::warn!("the current directory is /, which stays read-only unless --share names it");
    }
    let exports = Exports::new(Path::new("/"), &shares).context("bad --share")?;

    let shares = exports.shares();
    let mut environment = env::vars_os().collect();
    let folders = adapt_environment(&mut environment, &shares);
    let mount = |Share { path, is_writable }| Mount { path, is_writable };
    let job = Job {
        arguments: command.to_vec(),
        environment,
        directory,
        umask: current_umask(),
        mounts: shares.into_iter().map(mount).collect(),
        folders,
        ..Job::default()
    };
    Ok((exports, job))
}

/// What the guest has at a path.
#[derive(PartialEq)]
enum Backing {
    Own,
    Writable,
    ReadOnly,
}

/// `shares` has the root first, and each share after those that hold it.
fn backing(path: &Path, shares: &[Share]) -> Backing {
    let is_own = PRIVATE.iter().chain(&["/dev/shm"]).any(|own| path.starts_with(own));
    let candidates = if is_own { &shares[1..] } else { shares };
    match candidates.iter().rfind(|share| path.starts_with(&share.path)) {
        None => Backing::Own,
        Some(share) if share.is_writable => Backing::Writable,
        Some(_) => Backing::ReadOnly,
    }
}

/// Points HOME, and TMPDIR if need be, to where the guest can write. Returns the folders to make.
fn adapt_environment(
    environment: &mut Vec<(OsString, OsString)>,
    shares: &[Share],
) -> Vec<PathBuf> {
    let home = HOMES.iter().find(|home| backing(Path::new(home), shares) == Backing::Own);
    let home = home.expect("/dev is never shared");
    environment.retain(|(name, _)| name != "HOME");
    environment.push(("HOME".into(), home.into()));

    let mut folders = vec![home.into()];
    for (name, value) in environment {
        let path = Path::new(value);
        let is_plain = path.is_absolute() && path.components().all(|c| c != Component::ParentDir);
        if is_plain && (name == "TMPDIR" || name == "XDG_RUNTIME_DIR") {
            match backing(path, shares) {
                Backing::Own => folders.push(path.to_owned()),
                Backing::ReadOnly if name == "TMPDIR" => *value = "/tmp".into(),
                _ => {}
            }
        }
    }
    folders
}

/// Puts Perfvisor's own programs first on the PATH.
pub fn put_tools_on_path(environment: &mut Vec<(OsString, OsString)>) {
    let given = environment.extract_if(.., |(name, _)| name == "PATH").last();
    let mut path = OsString::from(format!("{}:", link::TOOL_PATH));
    path.push(given.map_or(DEFAULT_PATH.into(), |(_, value)| value));
    environment.push(("PATH".into(), path));
}

/// The mask can only be read by replacing it. No other thread is making files yet.
fn current_umask() -> u32 {
    let mask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
    rustix::process::umask(mask);
    mask.bits()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapt(tmpdir: &str, shared: &str) -> (Vec<String>, Vec<PathBuf>) {
        let shares = [
            Share { path: "/".into(), is_writable: false },
            Share { path: shared.into(), is_writable: true },
        ];
        let mut environment =
            vec![("HOME".into(), "/home/me".into()), ("TMPDIR".into(), tmpdir.into())];
        let folders = adapt_environment(&mut environment, &shares);
        let show = |(name, value): &(OsString, OsString)| {
            format!("{}={}", name.display(), value.display())
        };
        (environment.iter().map(show).collect(), folders)
    }

    #[test]
    fn tmpdir_is_kept_wherever_the_guest_can_write() {
        let (environment, folders) = adapt("/tmp/me", "/work");
        assert_eq!(environment, ["TMPDIR=/tmp/me", "HOME=/run/home"]);
        assert_eq!(folders, [Path::new("/run/home"), Path::new("/tmp/me")]);

        assert_eq!(adapt("/work/tmp", "/work").0[0], "TMPDIR=/work/tmp");
        assert_eq!(adapt("/var/tmp", "/work").0[0], "TMPDIR=/tmp");
    }

    #[test]
    fn no_folder_is_made_in_a_share() {
        let (environment, folders) = adapt("/run/me", "/run");
        assert_eq!(environment, ["TMPDIR=/run/me", "HOME=/dev/shm/home"]);
        assert_eq!(folders, [Path::new("/dev/shm/home")]);
    }
}
