//! Builds the file tree that the command sees, and moves into it.
//!
//! The read-only mounts here only make the guest's view truthful. The host enforces the rules.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use link::{FILE_SYSTEM_TAG, Job, Mount, TOOL_FOLDER, TOOL_PATH};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount_bind, mount_move, mount_remount};

use crate::error::{Context, Result};
use crate::flaws;

/// Where the host's tree is mounted, for the shares to be bound from.
const HOST: &str = "/host";
/// Where the new root is put together.
const NEW_ROOT: &str = "/guest";

const OWN_MOUNTS: [(&str, &str, &CStr); 4] = [
    ("proc", "/proc", c""),
    ("tmpfs", "/run", c"mode=755"),
    ("tmpfs", "/dev/shm", c"mode=1777"),
    ("devpts", "/dev/pts", c"ptmxmode=666"),
];
/// What perf looks for, where the kernel has it.
const OPTIONAL_MOUNTS: [(&str, &str); 3] = [
    ("tracefs", "/sys/kernel/tracing"),
    ("debugfs", "/sys/kernel/debug"),
    ("cgroup2", "/sys/fs/cgroup"),
];
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Mounts a file system that needs no device, making the folder if need be.
pub fn mount(kind: &str, target: impl AsRef<Path>, options: &CStr) -> Result<()> {
    let target = target.as_ref();
    make_folder(target)?;
    rustix::mount::mount(kind, target, kind, MountFlags::empty(), options)
        .context(format_args!("cannot mount {kind} in the guest"))
}

/// Returns `/dev` of the host's file system, which the new root hides.
pub fn enter(job: &Job) -> Result<File> {
    if let Some(host) = &job.host_flaws {
        flaws::correct(host).context("cannot correct the guest's list of CPU flaws")?;
    }
    make_folder(Path::new(HOST))?;
    rustix::mount::mount(FILE_SYSTEM_TAG, HOST, "virtiofs", MountFlags::NODEV, None)
        .context("cannot mount the host's files")?;
    let host_devices = File::open(under(HOST, "/dev")).context("cannot open the host's files")?;

    let mut shares = job.mounts.iter();
    shares.next().map_or(Ok(()), bind)?;
    for mounted in ["/dev", "/sys"] {
        mount_move(mounted, under(NEW_ROOT, mounted))
            .context(format_args!("cannot move {mounted}"))?;
    }
    for (kind, target, options) in OWN_MOUNTS {
        mount(kind, under(NEW_ROOT, target), options)?;
    }
    shares.try_for_each(bind)?;
    if Path::new(TOOL_FOLDER).exists() {
        let target = under(NEW_ROOT, TOOL_PATH);
        make_folder(&target)?;
        mount_bind(TOOL_FOLDER, target).context("cannot mount Perfvisor's tools in the guest")?;
    }

    // The initramfs cannot be unmounted or pivoted away from, only covered.
    rustix::process::chdir(NEW_ROOT)
        .and_then(|()| mount_move(".", "/"))
        .and_then(|()| rustix::process::chroot("."))
        .context("cannot change the guest's root")?;

    for (kind, target) in OPTIONAL_MOUNTS {
        let _ = mount(kind, target, c"");
    }
    for (name, target) in DEVICE_LINKS {
        symlink(target, name).context(format_args!("cannot make {name}"))?;
    }
    // Few commands need any of these.
    for folder in &job.folders {
        let _ = make_folder(folder);
    }
    for folder in &job.host_mounts {
        let _ = rustix::fs::open(folder, OFlags::PATH | OFlags::DIRECTORY, Mode::empty());
    }
    rustix::process::chdir(&job.directory)
        .context(format_args!("cannot enter {}", job.directory.display()))?;
    Ok(host_devices)
}

fn bind(share: &Mount) -> Result<()> {
    let target = under(NEW_ROOT, &share.path);
    make_folder(&target)?;
    let mut result = mount_bind(under(HOST, &share.path), &target);
    if !share.is_writable {
        let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NODEV;
        result = result.and_then(|()| mount_remount(&target, flags, ""));
    }
    result.context(format_args!("cannot mount {} in the guest", share.path.display()))
}

fn make_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("cannot make {} in the guest", path.display()))
}

fn under(root: &str, path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    Path::new(root).join(path.strip_prefix("/").unwrap_or(path))
}
