//! The APICs, the PCI bus, the serial port, the clock and fw_cfg.

#![no_main]

use devices::fuzz::{apic, fw_cfg, ioapic, pci, rtc, serial};
use perfvisor_fuzz::{one_of, random_seeds, target};

fn fuzz(input: &[u8]) {
    one_of(input, &[|it| _ = apic(it), |it| _ = ioapic(it), pci, serial, rtc, fw_cfg]);
}

target!(random_seeds(4096), fuzz);
