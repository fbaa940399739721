//! The loaders, on images whose headers are damaged.

use clap::Parser;
use linux_loader::bootparam::setup_header;
use vm_memory::{ByteValued, GuestAddress};

use super::*;
use crate::cli::Cli;

/// A bzImage with no payload that we can unpack.
fn bzimage() -> Vec<u8> {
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
        ..setup_header::default()
    };
    let mut image = [&[0; 0x1F1], header.as_slice()].concat();
    image.resize(0x800, 0);
    image
}

#[test]
fn a_damaged_header_is_loaded_or_refused_and_never_panics() {
    let config = Cli::parse_from(["perfvisor", "--memory", "64M"]).machine;
    let ram = devices::allocate_ram(&[(GuestAddress(0), 64 << 20)]).unwrap();
    let try_load = |image: Vec<u8>| {
        let kernel = Kernel::from_bytes("test", image.into())?;
        let initrd = Some(Payload { name: "initrd".into(), bytes: vec![1; 100].into() });
        load(&Boot { kernel, initrd, cmdline: "quiet".into() }, &config, &ram)
    };

    let multiboot = guest_images::BUILTIN.to_vec();
    let header = multiboot::find_header(&multiboot).unwrap();
    let mut elf = multiboot.clone();
    elf[header] = 0;

    let mut rng = fastrand::Rng::with_seed(8);
    for (image, fields) in
        [(bzimage(), 0x1F1..0x268), (multiboot, header..header + 32), (elf, 0..256)]
    {
        assert!(try_load(image.clone()).is_ok());
        let outcomes = (0..400).map(|_| {
            let mut image = image.clone();
            let filler = [0, 0xFF, rng.u8(..)][rng.usize(..3)];
            image[rng.usize(fields.clone())..][..rng.usize(1..=8)].fill(filler);
            try_load(image)
        });
        assert!(outcomes.filter(Result::is_err).count() > 40);
    }
}
