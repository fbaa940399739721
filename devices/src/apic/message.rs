//! Interrupt messages between APICs, decoded from the ICR or from an MSI.

use crate::Msi;

const DELIVERY_MODE_SHIFT: u32 = 8;
const LEVEL_ASSERT: u32 = 1 << 14;
const TRIGGER_LEVEL: u32 = 1 << 15;

const ICR_LOGICAL: u32 = 1 << 11;
const ICR_SHORTHAND_SHIFT: u32 = 18;

const MSI_ADDRESS_PREFIX: u64 = 0xFEE;
const MSI_LOGICAL: u64 = 1 << 2;
const MSI_REDIRECTION_HINT: u64 = 1 << 3;

const XAPIC_BROADCAST: u8 = 0xFF;

/// An interrupt on its way to one or more local APICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub(super) destination: Destination,
    pub(super) kind: Kind,
    /// One of the APICs that match takes it, not all of them.
    pub(super) is_arbitrated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Destination {
    Physical(u32),
    Logical(u32),
    All,
    AllExcept(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Vectored { vector: u8, is_level_triggered: bool },
    Nmi,
    Init,
    Startup { page: u8 },
}

/// The field that the ICR, an MSI's data and the LVT share, in bits 10:8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum DeliveryMode {
    Fixed,
    LowestPriority,
    Nmi,
    Init,
    Startup,
    /// SMI, ExtINT or the reserved value. The machine has no SMM and no 8259.
    Unsupported,
}

impl DeliveryMode {
    pub fn of(register: u32) -> Self {
        match register >> DELIVERY_MODE_SHIFT & 0b111 {
            0b000 => Self::Fixed,
            0b001 => Self::LowestPriority,
            0b100 => Self::Nmi,
            0b101 => Self::Init,
            0b110 => Self::Startup,
            _ => Self::Unsupported,
        }
    }
}

impl Message {
    /// The IPI that APIC `sender` sends for this ICR value, if any.
    pub(super) fn from_icr(icr: u64, sender: u32, is_x2apic: bool) -> Option<Self> {
        let (command, high) = (icr as u32, (icr >> 32) as u32);
        let is_logical = command & ICR_LOGICAL != 0;
        let destination = match command >> ICR_SHORTHAND_SHIFT & 0b11 {
            0b00 if is_x2apic => Destination::wide(high, is_logical),
            0b00 => Destination::narrow((high >> 24) as u8, is_logical),
            0b01 => Destination::Physical(sender),
            0b10 => Destination::All,
            _ => Destination::AllExcept(sender),
        };
        let mode = DeliveryMode::of(command);
        let kind = match mode {
            DeliveryMode::Fixed | DeliveryMode::LowestPriority => Kind::edge(command as u8),
            DeliveryMode::Nmi => Kind::Nmi,
            // "INIT level de-assert" only ever set arbitration IDs.
            DeliveryMode::Init if command & (LEVEL_ASSERT | TRIGGER_LEVEL) == TRIGGER_LEVEL => {
                return None;
            }
            DeliveryMode::Init => Kind::Init,
            DeliveryMode::Startup => Kind::Startup { page: command as u8 },
            DeliveryMode::Unsupported => return None,
        };
        Some(Self { destination, kind, is_arbitrated: mode == DeliveryMode::LowestPriority })
    }

    /// The interrupt that this MSI asks for, if any.
    pub(super) fn from_msi(Msi { address, data }: Msi) -> Option<Self> {
        if address >> 20 != MSI_ADDRESS_PREFIX {
            return None;
        }
        let mode = DeliveryMode::of(data);
        let kind = match mode {
            DeliveryMode::Fixed | DeliveryMode::LowestPriority => {
                Kind::Vectored { vector: data as u8, is_level_triggered: data & TRIGGER_LEVEL != 0 }
            }
            DeliveryMode::Nmi => Kind::Nmi,
            DeliveryMode::Init => Kind::Init,
            DeliveryMode::Startup | DeliveryMode::Unsupported => return None,
        };
        Some(Self {
            destination: Destination::narrow((address >> 12) as u8, address & MSI_LOGICAL != 0),
            kind,
            is_arbitrated: mode == DeliveryMode::LowestPriority
                || address & MSI_REDIRECTION_HINT != 0,
        })
    }
}

impl Destination {
    fn narrow(field: u8, is_logical: bool) -> Self {
        if field == XAPIC_BROADCAST { Self::All } else { Self::wide(field.into(), is_logical) }
    }

    fn wide(field: u32, is_logical: bool) -> Self {
        match field {
            u32::MAX => Self::All,
            _ if is_logical => Self::Logical(field),
            _ => Self::Physical(field),
        }
    }
}

impl Kind {
    pub fn edge(vector: u8) -> Self {
        Self::Vectored { vector, is_level_triggered: false }
    }
}
