//! `perfvisor guest-tools DIR`: writes out `vprof` and the driver's source, for any Linux guest.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::ending::Ending;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The name and text of each file that the driver is built from.
pub fn driver_sources() -> Vec<(&'static str, String)> {
    let files = guest_images::DRIVER_SOURCES.iter();
    let files = files.map(|&(name, text)| (name, text.replace("@VERSION@", VERSION)));
    files.chain([("perfvisor_abi.h", abi::c_header())]).collect()
}

struct Tool {
    path: PathBuf,
    contents: Cow<'static, [u8]>,
    mode: u32,
}

/// Prints the path of the tool and of the driver's folder, which is named as DKMS wants it.
pub fn run(folder: &Path) -> Result<Ending> {
    let (vprof, driver) = (folder.join("vprof"), folder.join(format!("perfvisor-{VERSION}")));
    let mut tools =
        vec![Tool { path: vprof.clone(), contents: guest_images::VPROF.into(), mode: 0o777 }];
    for (name, text) in driver_sources() {
        tools.push(Tool {
            path: driver.join(name),
            contents: text.into_bytes().into(),
            mode: 0o666,
        });
    }

    // A file that differs may hold the user's changes, so nothing is written until all are checked.
    let mut missing = Vec::new();
    for tool in tools {
        match fs::read(&tool.path) {
            Ok(present) if present == *tool.contents => {}
            Ok(_) => bail!("{:?} exists and differs; remove it, or name another folder", tool.path),
            Err(error) if error.kind() == ErrorKind::NotFound => missing.push(tool),
            Err(error) => bail!("cannot write {:?}: {error}; name another folder", tool.path),
        }
    }
    fs::create_dir_all(&driver).with_context(|| format!("cannot make the folder {driver:?}"))?;
    for Tool { path, contents, mode } in missing {
        let file = File::options().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|mut file| file.write_all(&contents))
            .with_context(|| format!("cannot write {path:?}"))?;
    }

    for path in [vprof, driver] {
        let line = [path.as_os_str().as_encoded_bytes(), b"\n"].concat();
        io::stdout().write_all(&line).context("cannot print the tools' paths")?;
    }
    Ok(Ending::Status(0))
}
