//! The ACPI tables, of a hardware-reduced platform: one with no PIC, PIT, SCI or PM timer to probe.

use std::ops::RangeInclusive;

use acpi_tables::Aml;
use acpi_tables::aml::{self, AddressSpaceCacheable, Device, EISAName, Name, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::mcfg::MCFG;
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use anyhow::Result;
use devices::system_control::{
    GENERATION_IRQ, POWER_BUTTON_IRQ, PVPANIC_PORT, RESET_CONTROL_PORT, RESET_VALUE,
    SLEEP_CONTROL_PORT, SLEEP_STATUS_PORT, SLEEP_TYPE_OFF,
};
use devices::{GuestRam, apic, pci, rtc, serial};
use vm_memory::{Bytes, GuestAddress};

use crate::layout::{ACPI_TABLES, GENERATION_ID, IO_APIC, PCI_ECAM, PCI_WINDOW};

const OEM_ID: [u8; 6] = *b"PERFVR";
const OEM_TABLE_ID: [u8; 8] = *b"PERFVISR";
const OEM_REVISION: u32 = 1;
const TABLE_HEADER_SIZE: u32 = 36;
const TABLE_ALIGNMENT: u64 = 16;
/// From this revision on, AML integers have 64 bits.
const DSDT_REVISION: u8 = 2;

/// The FADT's boot flags. The clear ones also say that there is no 8042 and no ISA device to probe for.
const VGA_NOT_PRESENT: u16 = 1 << 2;

/// Writes the RSDP at [`ACPI_TABLES`], and the tables after it.
pub fn write_tables(ram: &GuestRam, cpus: u32) -> Result<()> {
    let mut next = ACPI_TABLES + Rsdp::len() as u64;
    let mut append = |table: &dyn Aml| -> Result<u64> {
        let (address, bytes) = (next.next_multiple_of(TABLE_ALIGNMENT), encode(table));
        ram.write_slice(&bytes, GuestAddress(address))?;
        next = address + bytes.len() as u64;
        Ok(address)
    };
    let dsdt_address = append(&dsdt())?;
    let mut xsdt = XSDT::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION);
    xsdt.add_entry(append(&fadt(dsdt_address))?);
    xsdt.add_entry(append(&madt(cpus.try_into()?))?);
    xsdt.add_entry(append(&mcfg())?);
    let rsdp = Rsdp::new(OEM_ID, append(&xsdt)?);
    Ok(ram.write_slice(&encode(&rsdp), GuestAddress(ACPI_TABLES))?)
}

fn fadt(dsdt_address: u64) -> impl Aml {
    let byte_port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION)
        .dsdt_64(dsdt_address)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two say that the buttons are not fixed hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = VGA_NOT_PRESENT.into();
    fadt.century = rtc::CENTURY as u8;
    fadt.reset_reg = byte_port(RESET_CONTROL_PORT);
    fadt.reset_value = RESET_VALUE;
    fadt.sleep_control_reg = byte_port(SLEEP_CONTROL_PORT);
    fadt.sleep_status_reg = byte_port(SLEEP_STATUS_PORT);
    fadt.finalize()
}

fn madt(cpus: u8) -> impl Aml {
    let local_apics = LocalInterruptController::Address(apic::DEFAULT_BASE);
    let mut madt = MADT::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION, local_apics);
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, IO_APIC.start as u32, 0));
    madt
}

fn mcfg() -> impl Aml {
    let mut mcfg = MCFG::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION);
    mcfg.add_ecam(PCI_ECAM.start, 0, 0, 0);
    mcfg
}

fn dsdt() -> impl Aml {
    let buses = aml::AddressSpace::new_bus_number(0u16, 0);
    let (first, last) = (PCI_WINDOW.start, PCI_WINDOW.end - 1);
    let window =
        aml::AddressSpace::new_memory(AddressSpaceCacheable::NotCacheable, true, first, last, None);
    let ecam = aml::Memory32Fixed::new(true, PCI_ECAM.start as u32, pci::ECAM_SIZE as u32);
    let serial_irq = edge(serial::IRQ);
    let soft_off = aml::Package::new(vec![&SLEEP_TYPE_OFF]);

    let mut dsdt =
        Sdt::new(*b"DSDT", TABLE_HEADER_SIZE, DSDT_REVISION, OEM_ID, OEM_TABLE_ID, OEM_REVISION);
    let objects = [
        device(
            "\\_SB_.PCI0",
            &EISAName::new("PNP0A03"),
            &[&buses, &ports(pci::CONFIG_PORTS), &window],
        ),
        // A guest uses ECAM only if a motherboard device reserves it.
        device("\\_SB_.ECAM", &EISAName::new("PNP0C02"), &[&ecam]),
        device("\\_SB_.COM1", &EISAName::new("PNP0501"), &[&ports(serial::PORTS), &serial_irq]),
        device("\\_SB_.RTC_", &EISAName::new("PNP0B00"), &[&ports(rtc::PORTS)]),
        device("\\_SB_.PEVT", &"QEMU0001", &[&ports(PVPANIC_PORT..=PVPANIC_PORT)]),
        events(),
        encode(&Name::new("_S5_".into(), &soft_off)),
    ];
    dsdt.append_slice(&objects.concat());
    dsdt
}

/// The power button, the generation ID, and the generic event device that notifies them.
fn events() -> Vec<u8> {
    const BUTTON: &str = "\\_SB_.PWRB";
    const GENERATION: &str = "\\_SB_.VGEN";
    const STATUS_CHANGE: u8 = 0x80;
    let name = |name: &str, value: &dyn Aml| Name::new(name.into(), value);
    let describe =
        |path: &str, objects: &[&dyn Aml]| encode(&Device::new(path.into(), objects.to_vec()));

    let address = GENERATION_ID.start as u32;
    let address = name("ADDR", &aml::Package::new(vec![&address, &aml::ZERO]));
    let [id, compatible, title] =
        [("_HID", "VMGENCTR"), ("_CID", "VM_Gen_Counter"), ("_DDN", "VM_Gen_Counter")]
            .map(|(key, text)| name(key, &text));

    let (button, generation) = (aml::Path::new(BUTTON), aml::Path::new(GENERATION));
    let [pressed, renewed] = [&button, &generation].map(|it| aml::Notify::new(it, &STATUS_CHANGE));
    let [is_button, is_generation] =
        [&POWER_BUTTON_IRQ, &GENERATION_IRQ].map(|irq| aml::Equal::new(&aml::Arg(0), irq));
    let cases =
        [aml::If::new(&is_button, vec![&pressed]), aml::If::new(&is_generation, vec![&renewed])];
    let handler = aml::Method::new("_EVT".into(), 1, true, vec![&cases[0], &cases[1]]);
    let irqs = [POWER_BUTTON_IRQ, GENERATION_IRQ].map(edge);
    let irqs = name("_CRS", &ResourceTemplate::new(vec![&irqs[0], &irqs[1]]));
    [
        describe(BUTTON, &[&name("_HID", &EISAName::new("PNP0C0C"))]),
        describe(GENERATION, &[&id, &compatible, &title, &address]),
        describe("\\_SB_.GED_", &[&name("_HID", &"ACPI0013"), &irqs, &handler]),
    ]
    .concat()
}

fn edge(irq: u8) -> aml::Interrupt {
    let (is_consumer, is_edge, is_active_low, is_shared) = (true, true, false, false);
    aml::Interrupt::new(is_consumer, is_edge, is_active_low, is_shared, irq.into())
}

fn device(path: &str, hardware_id: &dyn Aml, resources: &[&dyn Aml]) -> Vec<u8> {
    let hardware_id = Name::new("_HID".into(), hardware_id);
    let unique_id = Name::new("_UID".into(), &aml::ZERO);
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources.to_vec()));
    encode(&Device::new(path.into(), vec![&hardware_id, &unique_id, &resources]))
}

fn ports(range: RangeInclusive<u16>) -> aml::IO {
    aml::IO::new(*range.start(), *range.start(), 1, range.len() as u8)
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}
