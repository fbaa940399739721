//! `perfvisor fetch-kernel`: caches one of Debian's cloud kernels, with no need for root.
//!
//! APT does the fetching, so the host's mirrors, proxies and signature checks all apply. It works on
//! package lists of our own, since only root may update the system's.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::slice;

use anyhow::{Context, Result, bail, ensure};

use super::kernel::{cache_folder, image_in};
use super::{headers, modules};
use crate::ending::Ending;
use crate::host::cache::claim;
use crate::profilers::driver;

const PREFERRED_SERIES: &str = "6.12";
const IMAGE_PACKAGE_PREFIX: &str = "linux-image-";
/// Depends on the current image of the series that the Debian release came with.
const DEFAULT_META_PACKAGE: &str = "linux-image-cloud-amd64";

const ELSEWHERE: &str = "On another distribution, install its kernel package (`kernel-core` on \
    Fedora, `linux` on Arch, `linux-image-virtual` on Ubuntu): Perfvisor finds any kernel in /boot \
    that you can read. Or unpack a kernel package anywhere, and pass its boot/vmlinuz-* to --kernel";

/// Checks that `text` looks like `6.12`.
pub fn parse_series(text: &str) -> Result<String, &'static str> {
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    match text.split_once('.') {
        Some((major, minor)) if is_number(major) && is_number(minor) => Ok(text.to_owned()),
        _ => Err("a series is two numbers, such as 6.12"),
    }
}

/// Prints the path of the cached image.
pub fn run(series: Option<&str>) -> Result<Ending> {
    let image = fetch_kernel(series)?;
    let line = [image.as_os_str().as_encoded_bytes(), b"\n"].concat();
    io::stdout().write_all(&line).context("cannot print the kernel's path")?;
    Ok(Ending::Status(0))
}

/// Caches the current kernel of `series` unless it is there already, and returns its image.
pub fn fetch_kernel(series: Option<&str>) -> Result<PathBuf> {
    let cache = cache_folder()?;
    let (_turn, work) =
        claim(&cache).with_context(|| format!("cannot write to the cache {}", cache.display()))?;
    let apt = Apt::new(work.path()).context("cannot set up APT's working folder")?;

    eprintln!("Reading the package lists...");
    let is_updated = apt.update()?;
    let Some(package) = apt.image_package(series)? else {
        ensure!(is_updated, "APT could not fetch its package lists; check the network and retry");
        if let Some((series, other)) = series.zip(apt.image_package(None)?) {
            bail!(
                "APT has no cloud kernel of series {series}; leave the series out to get {other}"
            );
        }
        bail!("this host's APT sources have no Debian cloud kernel. {ELSEWHERE}");
    };
    let release = &package[IMAGE_PACKAGE_PREFIX.len()..];
    let destination = cache.join(release);
    let image = image_in(&destination, release);
    if image.exists() {
        eprintln!("Linux {release} is cached already.");
    } else {
        eprintln!("Fetching {package}...");
        let unpacked = apt.download_and_unpack(slice::from_ref(&package), "kernel")?;
        ensure!(image_in(&unpacked, release).exists(), "{package} holds no kernel. {ELSEWHERE}");
        fs::rename(&unpacked, &destination).with_context(|| {
            let folder = destination.display();
            format!("cannot put the kernel in {folder}; remove that folder and retry")
        })?;
    }
    // Only --device needs the driver, so the kernel is of use without it.
    if let Err(error) = prepare_driver(&apt, &destination, release) {
        log::warn!("the kernel is cached, but --device will not work with it: {error:#}");
    }
    Ok(image)
}

/// Adds the headers to the kernel that is cached in `root`, and builds the devices' driver.
fn prepare_driver(apt: &Apt, root: &Path, release: &str) -> Result<()> {
    let modules = modules::folder_under(root, release).context("the package has no modules")?;
    if !modules.join(driver::HEADERS_LINK).exists() {
        let package = format!("linux-headers-{release}");
        eprintln!("Fetching {package}...");
        let mut packages = apt.dependencies(&package)?;
        packages.retain(|name| headers::is_part(name));
        packages.push(package);
        headers::install(&apt.download_and_unpack(&packages, "headers")?, root, &modules, release)
            .context("cannot put the kernel's headers in the cache")?;
    }
    driver::obtain(release, &modules).map(drop)
}

struct Apt<'a> {
    folder: &'a Path,
}

impl<'a> Apt<'a> {
    /// Drops the hooks that would tell the system's services of an update, and what only they read.
    const CONFIGURATION: &'static str = "\
        #clear APT::Update::Pre-Invoke;\n\
        #clear APT::Update::Post-Invoke;\n\
        #clear APT::Update::Post-Invoke-Success;\n\
        Acquire::IndexTargets::deb::DEP-11::DefaultEnabled false;\n\
        Acquire::IndexTargets::deb::Contents-deb::DefaultEnabled false;\n\
        Acquire::IndexTargets::deb-src::Sources::DefaultEnabled false;\n\
        Acquire::Languages none;\n\
        Acquire::Retries 3;\n";

    fn new(folder: &'a Path) -> io::Result<Self> {
        for needed in ["lists/partial", "cache/archives/partial", "download"] {
            fs::create_dir_all(folder.join(needed))?;
        }
        fs::write(folder.join("apt.conf"), Self::CONFIGURATION)?;
        Ok(Self { folder })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg("--config-file").arg(self.folder.join("apt.conf"));
        for (option, subfolder) in [("Dir::State::Lists=", "lists"), ("Dir::Cache=", "cache")] {
            let mut setting = std::ffi::OsString::from(option);
            setting.push(self.folder.join(subfolder));
            command.arg("--option").arg(setting);
        }
        if rustix::process::geteuid().is_root() {
            // APT's own user cannot enter root's cache. It would warn, then go on as root anyway.
            command.args(["--option", "APT::Sandbox::User=root"]);
        }
        command.env("LC_ALL", "C").stdin(Stdio::null()).stdout(io::stderr());
        command
    }

    /// Returns false if some source failed. The others may well have the kernel.
    fn update(&self) -> Result<bool> {
        match self.command("apt-get").args(["update", "-qq", "--error-on=any"]).status() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("fetch-kernel gets Debian's kernel through APT, which is absent. {ELSEWHERE}")
            }
            result => Ok(result.context("cannot run apt-get")?.success()),
        }
    }

    /// The package with the image that a meta-package points to today.
    fn image_package(&self, series: Option<&str>) -> Result<Option<String>> {
        let named = format!("linux-image-{}-cloud-amd64", series.unwrap_or(PREFERRED_SERIES));
        let prefix =
            format!("{IMAGE_PACKAGE_PREFIX}{}", series.map_or("".into(), |s| format!("{s}.")));
        for meta_package in [&named, DEFAULT_META_PACKAGE] {
            let mut dependencies = self.dependencies(meta_package)?.into_iter();
            if let Some(package) = dependencies.find(|name| name.starts_with(&prefix)) {
                return Ok(Some(package));
            }
        }
        Ok(None)
    }

    fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let mut query = self.command("apt-cache");
        query.args(["depends", "--option", "APT::Cmd::Pattern-Only=true", package]);
        let answer = query.stdout(Stdio::piped()).output().context("cannot run apt-cache")?;
        let answer = String::from_utf8_lossy(&answer.stdout);
        let names = answer.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(str::to_owned).collect())
    }

    /// Unpacks all of `packages` into one new folder, called `name`.
    fn download_and_unpack(&self, packages: &[String], name: &str) -> Result<PathBuf> {
        let (download, unpacked) = (self.folder.join("download"), self.folder.join(name));
        let status =
            self.command("apt-get").arg("download").args(packages).current_dir(&download).status();
        let names = packages.join(", ");
        ensure!(status?.success(), "APT could not fetch {names}; check the network and retry");

        eprintln!("Unpacking...");
        for archive in fs::read_dir(&download)? {
            let archive = archive?.path();
            let status =
                Command::new("dpkg-deb").arg("--extract").args([&archive, &unpacked]).status();
            ensure!(status.context("cannot run dpkg-deb")?.success(), "cannot unpack {names}");
            fs::remove_file(archive)?;
        }
        Ok(unpacked)
    }
}
