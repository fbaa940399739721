//! Builds Lua and SQLite from Debian's sources, as BOLT wants its input, for `bench record`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::run;

/// The packages that the build needs.
pub const PACKAGES: &[&str] = &["dpkg-dev", "make", "tcl"];

/// BOLT needs relocations, and cannot take functions that GCC has split.
const COMPILE: &str = "cc -O2 -fno-pie -no-pie -fno-reorder-blocks-and-partition -Wl,--emit-relocs";

/// Each program, its source package, and a script that builds it in that package's folder.
const PROGRAMS: [(&str, &str, &str); 2] = [
    // With a fixed seed for its hashes, it takes the same branches in every run.
    (
        "lua",
        "lua5.4",
        "rm src/luac.c && touch src/lua5.4-deb-multiarch.h && \
         $COMPILE '-DDEB_HOST_MULTIARCH=\"x86_64-linux-gnu\"' \
         -DLUA_USE_POSIX '-Dluai_makeseed(L)=1' src/*.c -lm -o lua",
    ),
    (
        "sqlite3",
        "sqlite3",
        "./configure --quiet --disable-tcl && make -s sqlite3.c shell.c >/dev/null && \
         $COMPILE -w -DSQLITE_THREADSAFE=0 -DSQLITE_OMIT_LOAD_EXTENSION shell.c sqlite3.c -lm -o sqlite3",
    ),
];

/// Puts each program that is missing in `folder`.
pub fn build(folder: &Path) -> Result<()> {
    let missing: Vec<_> =
        PROGRAMS.iter().filter(|(name, ..)| !folder.join(name).exists()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let work = folder.join("work");
    let _ = fs::remove_dir_all(&work);
    fs::create_dir_all(work.join("lists/partial"))?;
    fs::write(work.join("sources.list"), source_lines()?)?;
    run(apt_get(&work).arg("update"))?;
    for (name, package, script) in missing {
        run(apt_get(&work).args(["source", package]))?;
        let is_tree = |path: &Path| {
            path.is_dir() && path.to_string_lossy().contains(&format!("/work/{package}-"))
        };
        let mut entries = fs::read_dir(&work)?.flatten().map(|entry| entry.path());
        let tree = entries.find(|path| is_tree(path)).context("APT unpacked no source")?;
        run(Command::new("sh").args(["-c", script]).env("COMPILE", COMPILE).current_dir(&tree))?;
        fs::rename(tree.join(name), folder.join(name))?;
    }
    Ok(fs::remove_dir_all(&work)?)
}

/// A `deb-src` line for each of Debian's archives that the host uses.
fn source_lines() -> Result<Vec<u8>> {
    let mut query = Command::new("apt-get");
    query.args(["indextargets", "--format", "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)"]);
    let answer = query.args(["Created-By: Packages", "Origin: Debian"]).output();
    Ok(answer.context("cannot run apt-get")?.stdout)
}

/// An APT with lists of its own in `work`, since the system's seldom have sources.
fn apt_get(work: &Path) -> Command {
    let mut command = Command::new("apt-get");
    command
        .args(["-qq", "-oDir::Etc::SourceParts=-", "-oAPT::Sandbox::User=root"])
        .current_dir(work);
    let places = [("Etc::SourceList", "sources.list"), ("State::Lists", "lists"), ("Cache", "")];
    command.args(places.map(|(key, path)| format!("-oDir::{key}={}", work.join(path).display())));
    command
}
