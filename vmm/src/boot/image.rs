//! Reads kernel and initrd files, and tells the kernel formats apart.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{elf, linux, multiboot, release};
use crate::spec::MemorySize;

/// Enough for a vmlinux with its debugging information.
const MAX_KERNEL_SIZE: u64 = 2 << 30;

/// The contents of a file for the guest.
pub struct Payload {
    /// What messages call it.
    pub name: String,
    pub bytes: Cow<'static, [u8]>,
}

impl Payload {
    /// Reads an initrd, unless it is larger than the guest's `memory`.
    pub fn read_initrd(path: &Path, memory: MemorySize) -> Result<Self> {
        let name = name_of(path);
        let bytes = File::open(path)
            .and_then(|file| read_rest(file, Vec::new(), memory.bytes()))
            .with_context(|| format!("cannot read the initrd {name}"))?
            .with_context(|| {
                format!(
                    "too little memory: the initrd {name} is larger than {memory}; raise --memory"
                )
            })?;
        Ok(Self { name, bytes: bytes.into() })
    }
}

/// A way of booting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    BzImage,
    /// A 64-bit ELF file that is entered as Linux is.
    Vmlinux,
    Multiboot {
        header_offset: usize,
    },
}

/// An image that starts like a kernel. The rest is checked when it is loaded.
pub struct Kernel {
    pub(super) file: Payload,
    format: Format,
}

impl Kernel {
    /// Reads a kernel. Anything else is refused on its first few kilobytes.
    pub fn read(path: &Path) -> Result<Self> {
        let name = name_of(path);
        let unreadable = || format!("cannot read the kernel {name}");
        let file = File::open(path).with_context(unreadable)?;
        let mut head = Vec::new();
        (&file)
            .take(multiboot::SEARCH_LIMIT as u64)
            .read_to_end(&mut head)
            .with_context(unreadable)?;
        let format = Format::detect(&name, &head)?;
        let bytes = read_rest(file, head, MAX_KERNEL_SIZE).with_context(unreadable)?.with_context(
            || {
                let limit = MemorySize::covering(MAX_KERNEL_SIZE);
                format!("the kernel {name} is larger than {limit}; strip its debugging information")
            },
        )?;
        Ok(Self { file: Payload { name, bytes: bytes.into() }, format })
    }

    /// A kernel that is part of this program.
    pub fn embedded(name: &str, bytes: &'static [u8]) -> Result<Self> {
        Self::from_bytes(name, bytes.into())
    }

    pub(super) fn from_bytes(name: &str, bytes: Cow<'static, [u8]>) -> Result<Self> {
        let format = Format::detect(name, &bytes)?;
        Ok(Self { file: Payload { name: name.into(), bytes }, format })
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// What `uname -r` will say, if it is Linux.
    pub fn release(&self) -> Option<&str> {
        release::of(self.bytes())
    }

    /// Whether it is a Linux that has `tsc_early_khz=`.
    pub fn can_be_told_tsc_rate(&self) -> bool {
        self.release().is_some_and(|name| release::version(name) >= vec![5, 8])
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes
    }

    /// A part of the file that its own headers say is there.
    pub(super) fn bytes_at(&self, offset: u64, length: u64) -> Result<&[u8]> {
        let (name, bytes) = (&self.file.name, &self.file.bytes);
        let end = offset.saturating_add(length);
        ensure!(
            end <= bytes.len() as u64,
            "the kernel {name} is truncated: it has {} bytes and needs at least {end}; download or \
             build it again",
            bytes.len()
        );
        Ok(&bytes[offset as usize..end as usize])
    }

    /// The error for a file in a known format that cannot be booted.
    pub(super) fn unbootable(&self, reason: impl std::fmt::Display) -> anyhow::Error {
        anyhow!("cannot boot {}: {reason}", self.file.name)
    }
}

impl Format {
    /// A Multiboot image is often an ELF file too, so the order matters.
    fn detect(name: &str, head: &[u8]) -> Result<Self> {
        if linux::is_bzimage(head) {
            Ok(Self::BzImage)
        } else if let Some(header_offset) = multiboot::find_header(head) {
            Ok(Self::Multiboot { header_offset })
        } else if elf::is_elf(head) {
            Ok(Self::Vmlinux)
        } else {
            let what = match head {
                [] => "it is empty",
                [b'M', b'Z', ..] if head.len() < multiboot::SEARCH_LIMIT => "it is truncated",
                _ => "its format is unknown",
            };
            bail!("{name} is not a kernel: {what}; --kernel takes {FORMATS}")
        }
    }
}

/// What `--kernel` accepts, for messages.
pub(super) const FORMATS: &str =
    "an x86-64 bzImage (vmlinuz), an ELF vmlinux or a Multiboot 1 image";

/// A path as messages show it, on one line.
fn name_of(path: &Path) -> String {
    path.to_string_lossy().replace('\n', "\\n")
}

/// Appends the rest of `file` to `bytes`, unless that makes more than `limit`.
fn read_rest(file: File, mut bytes: Vec<u8>, limit: u64) -> io::Result<Option<Vec<u8>>> {
    // A pipe or a device has a size of zero, and is cut off as it is read.
    let size = file.metadata()?.len();
    if size > limit {
        return Ok(None);
    }
    bytes.try_reserve(size as usize)?;
    file.take(limit + 1).read_to_end(&mut bytes)?;
    Ok((bytes.len() as u64 <= limit).then_some(bytes))
}
