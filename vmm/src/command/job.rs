//! Works out what the command starts with in the guest: its mounts, environment and limits.

use std::env;
use std::ffi::OsString;
use std::path::{Component, Path, PathBuf};

use devices::virtio::fs::{RUN, Share};
use link::{Job, Mount, ResourceLimit};
use rustix::fs::Mode;
use rustix::process::{Resource, getrlimit};

use super::view::View;

/// For a user who has no home folder that the guest could use.
const SPARE_HOME: &str = "/tmp/home";
/// What the C library searches when there is no PATH.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The job, but for what depends on the terminal and the clock.
pub fn plan(command: &[OsString], view: &View) -> Job {
    let mounts = view.exports.mounts();
    let mut environment: Vec<_> = env::vars_os().collect();
    let mut folders = Vec::new();
    if !view.has_home {
        environment.retain(|(name, _)| name != "HOME");
        environment.push(("HOME".into(), SPARE_HOME.into()));
        folders.push(SPARE_HOME.into());
    }
    let shows = |path: &Path| view.exports.shows(path);
    folders.extend(adapt_environment(&mut environment, &mounts, &view.blanks, shows));
    let mount = |Share { path, is_writable }| Mount { path, is_writable };
    Job {
        arguments: command.to_vec(),
        environment,
        directory: view.directory.clone(),
        umask: current_umask(),
        limits: current_limits(),
        mounts: mounts.into_iter().map(mount).collect(),
        host_mounts: view.host_mounts(),
        folders,
        ..Job::default()
    }
}

/// Points TMPDIR to where the guest can write, if need be. Returns the folders to make in the guest.
///
/// `mounts` has the root first, and each folder after those that hold it.
fn adapt_environment(
    environment: &mut [(OsString, OsString)],
    mounts: &[Share],
    blanks: &[PathBuf],
    shows: impl Fn(&Path) -> bool,
) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for (name, value) in environment {
        let path = Path::new(value);
        let is_plain = path.is_absolute() && path.components().all(|c| c != Component::ParentDir);
        if !is_plain || name != "TMPDIR" && name != "XDG_RUNTIME_DIR" {
            continue;
        }
        let is_in_ram = [RUN, "/dev/shm"].iter().any(|own| path.starts_with(own));
        let candidates = if is_in_ram { &mounts[1..] } else { mounts };
        match candidates.iter().rfind(|mount| path.starts_with(&mount.path)) {
            Some(mount) if !blanks.contains(&mount.path) => {
                if name == "TMPDIR" && !(mount.is_writable && shows(path)) {
                    *value = "/tmp".into();
                }
            }
            _ => folders.push(path.to_owned()),
        }
    }
    folders
}

/// As they are before Perfvisor raises any for its own use.
fn current_limits() -> Vec<ResourceLimit> {
    use Resource::*;
    let all = [
        Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending,
        Msgqueue, Nice, Rtprio, Rttime,
    ];
    let limit = |resource| {
        let limit = getrlimit(resource);
        let [soft, hard] = [limit.current, limit.maximum].map(|it| it.unwrap_or(u64::MAX));
        ResourceLimit { resource: resource as u32, soft, hard }
    };
    all.map(limit).into()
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

    /// Returns TMPDIR, and the folders to make.
    fn adapt(tmpdir: &str, shared: &str) -> (OsString, Vec<PathBuf>) {
        let mounts = [("/", false), ("/home/me", true), ("/tmp", true), (shared, true)];
        let mounts = mounts.map(|(path, is_writable)| Share { path: path.into(), is_writable });
        let mut environment = [("TMPDIR".into(), tmpdir.into())];
        let shows = |path: &Path| !path.ends_with("private");
        let folders = adapt_environment(&mut environment, &mounts, &["/tmp".into()], shows);
        (environment[0].1.clone(), folders)
    }

    #[test]
    fn tmpdir_is_kept_wherever_the_guest_can_write() {
        for own in ["/tmp/me", "/run/me", "/dev/shm/me"] {
            assert_eq!(adapt(own, "/work"), (own.into(), vec![own.into()]));
        }
        for writable in ["/work/tmp", "/home/me/tmp"] {
            assert_eq!(adapt(writable, "/work"), (writable.into(), vec![]));
        }
        for closed in ["/scratch", "/home/me/private"] {
            assert_eq!(adapt(closed, "/work"), ("/tmp".into(), vec![]));
        }
    }

    #[test]
    fn no_folder_is_made_in_a_share() {
        assert_eq!(adapt("/run/me", "/run"), ("/run/me".into(), vec![]));
        assert_eq!(adapt("/tmp/job/me", "/tmp/job"), ("/tmp/job/me".into(), vec![]));
    }
}
