//! Builds a small Linux 6.12 with several bugs in its LBR driver, for `check-kernel` to find.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::available_parallelism;

use anyhow::{Context, Result};

use crate::cargo::run;
use crate::linux_source;

const LBR_SOURCE: &str = "arch/x86/events/intel/lbr.c";
/// The line that compares the size in CPUID with the size of the buffer.
const COMPARISON: &str = "!= get_lbr_state_size()";

/// Each kernel's name, a line of `LBR_SOURCE` by a part of it, and what takes that line's place.
const VARIANTS: &[(&str, Option<(&str, &str)>)] = &[
    ("intact", None),
    ("broken", Some((COMPARISON, "if (0)"))),
    (
        "hanging",
        Some((
            COMPARISON,
            "while (xfeature_size(XFEATURE_LBR) != get_lbr_state_size()) { cpu_relax(); } if (0)",
        )),
    ),
    ("without-lbr", Some(("lbr_nr = fls(", "lbr_nr = 0;"))),
];

/// The packages that the build needs.
pub const PACKAGES: &[&str] = &["bc", "bison", "flex", "libelf-dev", "make"];

/// What `check-kernel` needs on top of `tinyconfig`.
const OPTIONS: &[&str] = &[
    "64BIT",
    "ACPI",
    "BINFMT_ELF",
    "BLK_DEV_INITRD",
    "BUG",
    "KALLSYMS",
    "KERNEL_GZIP",
    "PCI",
    "PRINTK",
    "SERIAL_8250",
    "SERIAL_8250_CONSOLE",
    "TTY",
];

/// Builds a bzImage for each of the variants, in `folder`. A second call rebuilds little.
pub fn build(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let tree = linux_source::unpack(folder, &[])?;
    let make = |target: &str| {
        let jobs = available_parallelism().map_or(1, usize::from);
        run(Command::new("make").arg(format!("-sj{jobs}")).arg(target).current_dir(&tree))
    };
    if !tree.join("vmlinux").exists() {
        make("tinyconfig")?;
        let mut config = Command::new(tree.join("scripts/config"));
        config.args(["--disable", "KERNEL_XZ"]).current_dir(&tree);
        run(config.args(OPTIONS.iter().flat_map(|option| ["--enable", option])))?;
        make("olddefconfig")?;
    }

    let original = folder.join("lbr.c");
    if !original.exists() {
        fs::copy(tree.join(LBR_SOURCE), &original)?;
    }
    let intact = fs::read_to_string(original)?;
    for &(name, change) in VARIANTS {
        eprintln!("building the kernel `{name}`");
        let source =
            change.map_or(Ok(intact.clone()), |(mark, new)| replace_line(&intact, mark, new))?;
        fs::write(tree.join(LBR_SOURCE), source)?;
        make("bzImage")?;
        fs::copy(tree.join("arch/x86/boot/bzImage"), folder.join(name))?;
    }
    Ok(())
}

fn replace_line(source: &str, mark: &str, new: &str) -> Result<String> {
    let old = source.lines().find(|line| line.contains(mark));
    Ok(source.replacen(
        old.with_context(|| format!("{LBR_SOURCE} no longer has `{mark}`"))?,
        new,
        1,
    ))
}
