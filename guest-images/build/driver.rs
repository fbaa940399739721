//! Lists the Linux driver's source files. It is compiled later, against the guest's own kernel.

use std::path::PathBuf;
use std::{env, fs};

use super::program::source;

pub fn list_sources() {
    println!("cargo::rerun-if-changed=driver");
    let entries = fs::read_dir(source("driver")).expect("the driver's folder is readable");
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("it can be listed").path()).collect();
    paths.sort();
    let rows = paths.iter().filter_map(|path| {
        let name = path.file_name()?.to_str()?;
        let is_source = [".c", ".h", "Kbuild", "Makefile", "dkms.conf"];
        let is_source = is_source.iter().any(|ending| name.ends_with(ending));
        is_source.then(|| format!("({name:?}, include_str!({path:?})),"))
    });
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out_dir.join("driver.rs"), format!("&[{}]", rows.collect::<String>()))
        .expect("OUT_DIR is writable");
}
