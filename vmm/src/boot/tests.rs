//! The loaders, on images whose headers are damaged.

use std::sync::LazyLock;

use clap::Parser;
use linux_loader::bootparam::setup_header;
use vm_memory::{ByteValued, GuestAddress};

use super::*;
use crate::cli::Cli;
use crate::layout::KERNEL_START;

const RAM_SIZE: u64 = 64 << 20;

fn bzimage(payload: &[u8]) -> Vec<u8> {
    let header = setup_header {
        setup_sects: 1,
        syssize: 0x40,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x020F,
        loadflags: 1,
        xloadflags: 1,
        initrd_addr_max: 0x7FFF_FFFF,
        cmdline_size: 2047,
        pref_address: 0x20_0000,
        init_size: 0x1000,
        kernel_alignment: 0x20_0000,
        payload_length: payload.len() as u32,
        ..setup_header::default()
    };
    let mut image = [&[0; 0x1F1], header.as_slice()].concat();
    image.resize(0x400, 0);
    image.extend(payload);
    image.resize(0x800, 0);
    image
}

/// A Multiboot image that says where it loads, and is no ELF file.
fn flat_multiboot() -> Vec<u8> {
    let (magic, flags, start) = (0x1BAD_B002_u32, 1 << 16, KERNEL_START as u32);
    let checksum = (magic + flags).wrapping_neg();
    let words = [magic, flags, checksum, start, start, 0, start + 0x1000, start + 32, 0xF4];
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// The fuzzer's seeds: each of `files` as it is and as a bzImage's payload, and a Multiboot image.
#[cfg(feature = "fuzzing")]
pub fn images(files: &[Vec<u8>]) -> Vec<Vec<u8>> {
    files.iter().flat_map(|file| [file.clone(), bzimage(file)]).chain([flat_multiboot()]).collect()
}

/// Any file as a kernel. It must start in RAM, or be refused in one line that names it. Returns
/// whether it was loaded.
pub fn fuzz(image: &[u8]) -> bool {
    static MACHINE: LazyLock<(MachineSpec, GuestRam)> = LazyLock::new(|| {
        let ram = devices::allocate_ram(&[(GuestAddress(0), RAM_SIZE as usize)]).unwrap();
        (Cli::parse_from(["perfvisor", "--memory", "64M"]).machine.spec(), ram)
    });
    let loaded = Kernel::from_bytes("the-file", image.to_vec().into()).and_then(|kernel| {
        let initrd = Some(Payload { name: "the-file.cpio".into(), bytes: vec![1; 100].into() });
        load(&Boot { kernel, initrd, cmdline: "quiet".into() }, &MACHINE.0, &MACHINE.1)
    });
    match &loaded {
        Ok(Loaded { entry, .. }) => assert!((KERNEL_START..RAM_SIZE).contains(&entry.rip)),
        Err(error) => {
            let message = format!("{error:#}");
            let is_named = message.contains("the-file") || message.contains("--cmdline");
            assert!(is_named && !message.contains(char::is_control), "{message:?}");
        }
    }
    loaded.is_ok()
}

#[test]
fn a_damaged_header_is_loaded_or_refused_and_never_panics() {
    let multiboot = guest_images::BUILTIN.to_vec();
    let header = multiboot::find_header(&multiboot).unwrap();
    let mut elf = multiboot.clone();
    elf[header] = 0;

    let mut rng = fastrand::Rng::with_seed(8);
    for (image, fields) in [
        (bzimage(&[]), 0x1F1..0x268),
        (multiboot, header..header + 32),
        (flat_multiboot(), 0..28),
        (elf, 0..256),
    ] {
        assert!(fuzz(&image));
        let outcomes = (0..400).map(|_| {
            let mut image = image.clone();
            let filler = [0, 0xFF, rng.u8(..)][rng.usize(..3)];
            image[rng.usize(fields.clone())..][..rng.usize(1..=8)].fill(filler);
            fuzz(&image)
        });
        assert!(outcomes.filter(|is_loaded| !is_loaded).count() > 40);
    }
}
