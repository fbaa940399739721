//! The command with which the host's perf names the guest's kernel functions and JIT code.

use std::path::{Path, PathBuf};

/// Files that perf would find by itself in the guest, and must be shown on the host.
#[derive(Default)]
pub struct Names {
    /// The kernel's symbols.
    pub kallsyms: Option<PathBuf>,
    /// A folder with `perf-PID.map` files.
    pub jit_maps: Option<PathBuf>,
}

impl Names {
    /// `data` is the recording, where we know it.
    pub fn report_command(&self, data: Option<&Path>) -> String {
        // perf looks for these in /tmp and nowhere else.
        let copy = self
            .jit_maps
            .as_deref()
            .map(|folder| format!("cp {}/perf-*.map /tmp && ", quote(folder)));
        let mut command = copy.unwrap_or_default() + "perf report";
        command.extend(data.map(|path| format!(" -i {}", quote(path))));
        command.extend(self.kallsyms.as_deref().map(|path| format!(" --kallsyms {}", quote(path))));
        command
    }
}

/// `path` as one word for a shell, which no program takes for an option.
pub fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    let prefix = if text.starts_with('-') { "./" } else { "" };
    format!("{prefix}{}", shlex::try_quote(&text).unwrap_or_default())
}
