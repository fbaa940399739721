//! `--discovery-dir`: a file that tells Prometheus, Parca or Alloy where this VM's API is.
//!
//! A VM that is killed cannot remove its entry. So each holds a lock on its own, and each that
//! starts removes those that nobody holds.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use profile::Label;
use serde_json::{Map, json};

use crate::host::atomic_file::AtomicFile;

const PREFIX: &str = "perfvisor-vm-";
const SUFFIX: &str = ".json";

/// Removes the entry when it is dropped.
pub struct Entry {
    place: AtomicFile,
    _locked: File,
}

impl Entry {
    pub fn publish(folder: &Path, mut address: SocketAddr, labels: &[Label]) -> Result<Self> {
        match address.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let labels: Map<_, _> = labels.iter().map(|l| (l.key().into(), l.value().into())).collect();
        let groups = json!([{ "targets": [address.to_string()], "labels": labels }]);
        // Process ids repeat across containers that share the folder.
        let name = format!("{PREFIX}{}-{:08x}{SUFFIX}", std::process::id(), fastrand::u32(..));
        let publish = || -> io::Result<Self> {
            remove_stale_entries(folder)?;
            let place = AtomicFile::prepare(&folder.join(name))?;
            let file = place
                .replace(|out| out.get_ref().lock().and_then(|()| writeln!(out, "{groups}")))?;
            Ok(Self { place, _locked: file })
        };
        publish().with_context(|| {
            format!("cannot write to {folder:?}; give --discovery-dir a writable folder")
        })
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let _ = self.place.remove();
    }
}

fn remove_stale_entries(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with(PREFIX)
            && name.ends_with(SUFFIX)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            // It may be another user's, or another VM may have got there first.
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
}
