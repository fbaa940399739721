//! Wraps a `perfvisor` binary in a Debian package.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cargo::{cargo, output_of, run};
use crate::setup;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Each file under `usr/share` that the program writes itself, and the arguments that make it.
const GENERATED: [(&str, &[&str]); 4] = [
    (MAN_PAGE, &["man"]),
    ("bash-completion/completions/perfvisor", &["completions", "bash"]),
    ("fish/vendor_completions.d/perfvisor.fish", &["completions", "fish"]),
    ("zsh/vendor-completions/_perfvisor", &["completions", "zsh"]),
];
const MAN_PAGE: &str = "man/man1/perfvisor.1";

/// Writes the package into `folder`, and returns its path.
pub fn package(perfvisor: &Path, folder: &Path) -> Result<PathBuf> {
    let work = tempfile::tempdir()?;
    let root = work.path().join("root");
    let (binary, share) = (root.join("usr/bin/perfvisor"), root.join("usr/share"));
    write(&binary, fs::read(perfvisor)?)?;
    run(Command::new("strip").arg("--strip-debug").arg(&binary))?;
    for (path, arguments) in GENERATED {
        write(&share.join(path), output_of(Command::new(perfvisor).args(arguments))?)?;
    }
    run(Command::new("gzip").arg("-9n").arg(share.join(MAN_PAGE)))?;
    write(&share.join("doc/perfvisor/copyright"), copyright()?)?;

    let usr = |program| {
        let mut command = Command::new(program);
        command.current_dir(&root).arg("usr");
        command
    };
    let sums = output_of(usr("find").args(["-type", "f", "-exec", "md5sum", "{}", "+"]))?;
    write(&root.join("DEBIAN/md5sums"), sums)?;
    let size = output_of(usr("du").args(["--summarize", "--apparent-size", "-k"]))?;
    let size = size.split_whitespace().next().context("du printed nothing")?;
    write(&root.join("DEBIAN/control"), control(size, &libraries(work.path(), &binary)?))?;
    // The modes must not depend on the builder's umask.
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
    run(Command::new("chmod").arg("755").arg(&binary))?;

    fs::create_dir_all(folder)?;
    let package = folder.join(format!("perfvisor_{VERSION}_amd64.deb"));
    let mut build = Command::new("dpkg-deb");
    output_of(build.args(["--root-owner-group", "--build"]).args([&root, &package]))?;
    Ok(package)
}

/// Gets Debian's packaging tools. Call it before the long build.
pub fn set_up() -> Result<()> {
    if setup::is_debian_12() {
        setup::install(&["binutils", "dpkg-dev"])?;
    }
    let has_tools = output_of(Command::new("dpkg-shlibdeps").arg("--version")).is_ok();
    ensure!(has_tools, "a .deb is built with dpkg-shlibdeps and dpkg-deb; install dpkg-dev");
    Ok(())
}

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The packages and versions of the shared libraries that `binary` needs.
fn libraries(work: &Path, binary: &Path) -> Result<String> {
    // The tool insists on a source package's control file, and needs nothing from it.
    write(&work.join("debian/control"), "")?;
    let found = output_of(Command::new("dpkg-shlibdeps").arg("-O").arg(binary).current_dir(work))?;
    let list = found.trim().strip_prefix("shlibs:Depends=");
    Ok(list.context("dpkg-shlibdeps named no library")?.to_owned())
}

fn control(kibibytes: &str, libraries: &str) -> String {
    let maintainer = match (env::var("DEBFULLNAME"), env::var("DEBEMAIL")) {
        (Ok(name), Ok(address)) => format!("{name} <{address}>"),
        _ => "none (a local build)".to_owned(),
    };
    format!(
        "Package: perfvisor
Version: {VERSION}
Architecture: amd64
Section: devel
Priority: optional
Maintainer: {maintainer}
Installed-Size: {kibibytes}
Depends: {libraries}
Recommends: linux-perf
Suggests: gcc, libelf1, make
Description: VMM whose guests get an Intel PMU with Architectural LBR
 Perfvisor gives a guest its true branch records on any x86-64 Linux host,
 so `perf record -b` works on AMD, in a cloud VM with no PMU, or with no KVM.
 .
 The suggested packages build the guest's driver for the profiler devices.
"
    )
}

fn copyright() -> Result<String> {
    let mut tree = cargo();
    tree.args(["tree", "--locked", "--edges", "normal,no-proc-macro", "--prefix", "none"]);
    tree.args(["--format", "{p}: {l}", "-p", "perfvisor", "-p", "perfvisor-init", "-p", "vprof"]);
    let tree = output_of(&mut tree)?;
    // Only the workspace's own packages are shown with a path.
    let crates = tree.lines().filter(|line| !line.is_empty() && !line.contains(" (/"));
    let crates: BTreeSet<_> = crates.map(|line| line.trim_end_matches(" (*)")).collect();
    Ok(format!(
        "Perfvisor is under the Apache License 2.0: see /usr/share/common-licenses/Apache-2.0.
The Linux module, whose source it holds, is under MIT or GPL-2.0.
The guest programs inside it are linked with the GNU C Library, under LGPL-2.1-or-later.

It is built with Rust's standard library (MIT OR Apache-2.0) and these crates:

{}
",
        Vec::from_iter(crates).join("\n")
    ))
}
