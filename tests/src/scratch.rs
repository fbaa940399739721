//! A test's own folder, and the C fixtures that are compiled into it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{host, workspace_root};

/// The path of a file in `tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    workspace_root().join("tests/fixtures").join(name)
}

/// A temporary folder that is removed when the test passes, and kept when it fails.
pub struct Scratch(TempDir);

impl Scratch {
    /// Makes an empty folder.
    pub fn new() -> Self {
        let parent = std::env::temp_dir().canonicalize().expect("the temporary folder exists");
        Self(TempDir::with_prefix_in("perfvisor-test-", parent).expect("a scratch folder"))
    }

    /// The folder itself.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The path of `name` in the folder.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    /// Writes a file, with any folders that lead to it, and returns its path.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().expect("a file has a parent")).expect("folders are made");
        fs::write(&path, contents).expect("the file is written");
        path
    }

    /// Reads a text file.
    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        let path = self.join(name);
        match fs::read(&path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
            Err(error) => panic!("cannot read {}: {error}", path.display()),
        }
    }

    /// Compiles `tests/fixtures/SOURCE`, with warnings as errors, to a program in this folder that
    /// is named as the source without its extension.
    #[track_caller]
    pub fn compile(&self, source: &str, flags: &[&str]) -> PathBuf {
        let program = self.join(Path::new(source).file_stem().expect("the source has a name"));
        let mut compiler = Command::new("cc");
        compiler.args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(&program).arg(fixture(source));
        host(compiler.args(flags)).success();
        program
    }

    /// As [`compile`](Self::compile), for a 32-bit Multiboot kernel.
    #[track_caller]
    pub fn compile_multiboot(&self, source: &str) -> PathBuf {
        let flags = "-m32 -O1 -ffreestanding -fno-pie -fno-stack-protector -fno-toplevel-reorder \
                     -mgeneral-regs-only -nostdlib -static -Wl,-Ttext-segment=0x100000,--build-id=none";
        let flags: Vec<_> = flags.split_whitespace().collect();
        self.compile(source, &flags)
    }
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.disable_cleanup(true);
            eprintln!("kept {}", self.path().display());
        }
    }
}
