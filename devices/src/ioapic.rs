//! The I/O APIC: turns 24 interrupt pins into messages, as its redirection table says.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use snapshot::{Section, StateError, require};
use sync::lock;

use crate::{Msi, MsiSink, access};

/// The size of the I/O APIC's register window.
pub const WINDOW_SIZE: u64 = 0x1000;
const PIN_COUNT: usize = 24;

const IOREGSEL: u64 = 0x00;
const IOWIN: u64 = 0x10;
const EOI: u64 = 0x40;

const IOAPICID: u8 = 0x00;
const IOAPICVER: u8 = 0x01;
const IOAPICARB: u8 = 0x02;
const IOREDTBL: u8 = 0x10;
const IOREDTBL_END: u8 = IOREDTBL + 2 * PIN_COUNT as u8;

const ID_BITS: u32 = 0x0F << 24;
/// The first version with an EOI register.
const VERSION: u32 = 0x20;

const VECTOR_AND_DELIVERY_MODE: u64 = 0x7FF;
const DESTINATION_LOGICAL: u64 = 1 << 11;
const POLARITY: u64 = 1 << 13;
const REMOTE_IRR: u64 = 1 << 14;
const TRIGGER_LEVEL: u64 = 1 << 15;
const MASKED: u64 = 1 << 16;
const DESTINATION_SHIFT: u32 = 56;
const WRITABLE: u64 = VECTOR_AND_DELIVERY_MODE
    | DESTINATION_LOGICAL
    | POLARITY
    | TRIGGER_LEVEL
    | MASKED
    | 0xFF << DESTINATION_SHIFT;

/// An I/O APIC. Devices say "asserted", not "high", so an entry's polarity has no effect.
pub struct IoApic {
    state: Mutex<State>,
    sink: Arc<dyn MsiSink>,
}

#[derive(Clone, Debug, Default)]
struct State {
    id: u32,
    selected: u8,
    pins: [Pin; PIN_COUNT],
}

#[derive(Clone, Copy, Debug)]
struct Pin {
    entry: u64,
    is_asserted: bool,
}

/// What a snapshot holds.
#[derive(Serialize, Deserialize)]
struct IoApicState {
    id: u32,
    selected: u8,
    entries: [u64; PIN_COUNT],
    asserted: [bool; PIN_COUNT],
}

impl snapshot::State for IoApicState {
    const KIND: &'static str = "ioapic";
    const VERSION: u32 = 1;
}

impl IoApic {
    /// An I/O APIC with every pin masked.
    pub fn new(sink: Arc<dyn MsiSink>) -> Self {
        Self { state: Mutex::default(), sink }
    }

    /// The I/O APIC's section of a snapshot.
    pub fn save(&self) -> Section {
        let State { id, selected, pins } = *lock(&self.state);
        let (entries, asserted) = (pins.map(|pin| pin.entry), pins.map(|pin| pin.is_asserted));
        Section::new(&IoApicState { id, selected, entries, asserted })
    }

    /// Takes the state in `section`, and sends nothing.
    pub fn restore(&self, section: &Section) -> Result<(), StateError> {
        let IoApicState { id, selected, entries, asserted } = section.decode()?;
        require(
            id & !ID_BITS == 0 && entries.iter().all(|entry| entry & !(WRITABLE | REMOTE_IRR) == 0),
            "the I/O APIC has reserved bits set",
        )?;
        let pins = std::array::from_fn(|n| Pin { entry: entries[n], is_asserted: asserted[n] });
        *lock(&self.state) = State { id, selected, pins };
        Ok(())
    }

    /// Asserts or releases a pin.
    pub fn set_pin(&self, pin: u8, is_asserted: bool) {
        let pin = &mut lock(&self.state).pins[usize::from(pin)];
        let is_rising = is_asserted && !pin.is_asserted;
        pin.is_asserted = is_asserted;
        if is_rising && pin.entry & (MASKED | TRIGGER_LEVEL) == 0 {
            self.sink.send(pin.message());
        }
        pin.send_level(&*self.sink);
    }

    /// Takes a local APIC's EOI for a level-triggered `vector`.
    pub fn end_of_interrupt(&self, vector: u8) {
        for pin in lock(&self.state).pins.iter_mut().filter(|pin| pin.entry as u8 == vector) {
            pin.entry &= !REMOTE_IRR;
            pin.send_level(&*self.sink);
        }
    }

    /// Serves a read at `offset` in the window.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let state = lock(&self.state);
        let value = match (offset, state.selected) {
            (IOREGSEL, selected) => selected.into(),
            (IOWIN, IOAPICID | IOAPICARB) => state.id,
            (IOWIN, IOAPICVER) => (PIN_COUNT as u32 - 1) << 16 | VERSION,
            (IOWIN, register @ IOREDTBL..IOREDTBL_END) => {
                let (pin, shift) = locate_half(register);
                (state.pins[pin].entry >> shift) as u32
            }
            _ => 0,
        };
        access::fill(data, value.into());
    }

    /// Serves a write at `offset` in the window.
    pub fn write(&self, offset: u64, data: &[u8]) {
        let value = access::value_of(data) as u32;
        if offset == EOI {
            return self.end_of_interrupt(value as u8);
        }
        let mut state = lock(&self.state);
        match (offset, state.selected) {
            (IOREGSEL, _) => state.selected = value as u8,
            (IOWIN, IOAPICID) => state.id = value & ID_BITS,
            (IOWIN, register @ IOREDTBL..IOREDTBL_END) => {
                let (pin, shift) = locate_half(register);
                let pin = &mut state.pins[pin];
                let changed = WRITABLE & u64::from(u32::MAX) << shift;
                pin.entry = pin.entry & !changed | u64::from(value) << shift & changed;
                if pin.entry & TRIGGER_LEVEL == 0 {
                    pin.entry &= !REMOTE_IRR;
                }
                pin.send_level(&*self.sink);
            }
            _ => {}
        }
    }
}

/// The pin whose entry a register is half of, and that half's position.
fn locate_half(register: u8) -> (usize, u32) {
    let index = register - IOREDTBL;
    (usize::from(index / 2), u32::from(index % 2) * 32)
}

impl Default for Pin {
    fn default() -> Self {
        Self { entry: MASKED, is_asserted: false }
    }
}

impl Pin {
    /// Sends a level-triggered interrupt if it is asserted and the last one has had its EOI.
    fn send_level(&mut self, sink: &dyn MsiSink) {
        if self.is_asserted && self.entry & (MASKED | TRIGGER_LEVEL | REMOTE_IRR) == TRIGGER_LEVEL {
            self.entry |= REMOTE_IRR;
            sink.send(self.message());
        }
    }

    /// An MSI's data has the layout of the entry's low half, with "assert" in place of remote IRR.
    fn message(&self) -> Msi {
        let destination = self.entry >> DESTINATION_SHIFT;
        let is_logical = self.entry & DESTINATION_LOGICAL != 0;
        Msi {
            address: u64::from(crate::apic::DEFAULT_BASE)
                | destination << 12
                | u64::from(is_logical) << 2,
            data: (self.entry & (VECTOR_AND_DELIVERY_MODE | REMOTE_IRR | TRIGGER_LEVEL)) as u32,
        }
    }
}

/// One pin of an I/O APIC, for a device with an edge-triggered interrupt.
pub struct EdgeLine {
    ioapic: Arc<IoApic>,
    pin: u8,
}

impl EdgeLine {
    /// The line to `pin`.
    pub fn new(ioapic: Arc<IoApic>, pin: u8) -> Self {
        assert!(usize::from(pin) < PIN_COUNT, "the I/O APIC has no pin {pin}");
        Self { ioapic, pin }
    }

    /// Whether the guest would hear of a pulse.
    pub fn is_unmasked(&self) -> bool {
        lock(&self.ioapic.state).pins[usize::from(self.pin)].entry & MASKED == 0
    }

    /// Asserts the line and releases it.
    pub fn pulse(&self) {
        self.ioapic.set_pin(self.pin, true);
        self.ioapic.set_pin(self.pin, false);
    }
}

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests {
    use super::*;

    fn rig() -> (Arc<IoApic>, Arc<Mutex<Vec<Msi>>>) {
        let sent = Arc::new(Mutex::new(Vec::new()));
        (Arc::new(IoApic::new(sent.clone())), sent)
    }

    fn write(ioapic: &IoApic, register: u8, value: u32) {
        ioapic.write(IOREGSEL, &[register]);
        ioapic.write(IOWIN, &value.to_le_bytes());
    }

    fn read(ioapic: &IoApic, register: u8) -> u32 {
        let mut data = [0; 4];
        ioapic.write(IOREGSEL, &[register]);
        ioapic.read(IOWIN, &mut data);
        u32::from_le_bytes(data)
    }

    #[test]
    fn an_edge_is_sent_unless_masked() {
        let (ioapic, sent) = rig();
        let line = EdgeLine::new(ioapic.clone(), 4);
        line.pulse();
        write(&ioapic, IOREDTBL + 9, 3 << 24);
        write(&ioapic, IOREDTBL + 8, 0x824);
        assert!(lock(&sent).is_empty());
        line.pulse();
        assert_eq!(*lock(&sent), [Msi { address: 0xFEE0_3004, data: 0x24 }]);
    }

    #[test]
    fn a_level_is_sent_again_after_each_eoi_while_it_lasts() {
        let (ioapic, sent) = rig();
        ioapic.set_pin(0, true);
        write(&ioapic, IOREDTBL, 0x8030);
        ioapic.set_pin(0, true);
        assert_eq!(*lock(&sent), [Msi { address: 0xFEE0_0000, data: 0xC030 }]);
        assert_eq!(read(&ioapic, IOREDTBL), 0xC030);

        ioapic.end_of_interrupt(0x30);
        ioapic.set_pin(0, false);
        ioapic.write(EOI, &[0x30]);
        assert_eq!(lock(&sent).len(), 2);
        assert_eq!(read(&ioapic, IOREDTBL), 0x8030);
    }

    /// Accesses of any kind, which must send only to the APICs. Returns how many messages they sent.
    pub fn fuzz(input: &[u8]) -> usize {
        let (ioapic, sent) = rig();
        let mut rng = choices::Rng::from_bytes(input);
        while rng.has_input() {
            let mut data = vec![0; rng.usize(..=16)];
            rng.fill(&mut data);
            let offset = [IOREGSEL, IOWIN, EOI, rng.u64(..WINDOW_SIZE)][rng.usize(..4)];
            match rng.u8(..5) {
                0 => ioapic.write(offset, &data),
                1 => ioapic.read(offset, &mut data),
                2 => write(&ioapic, rng.u8(..=IOREDTBL_END), rng.u32(..)),
                3 => ioapic.end_of_interrupt(rng.u8(..)),
                _ => ioapic.set_pin(rng.u8(..PIN_COUNT as u8), rng.bool()),
            }
        }
        assert_eq!(read(&ioapic, IOAPICVER), 0x17_0020);
        assert!(lock(&sent).iter().all(|message| message.address >> 20 == 0xFEE));
        lock(&sent).len()
    }

    #[test]
    fn random_accesses_send_only_to_the_apics() {
        assert!(choices::inputs(100, 8192).map(|input| fuzz(&input)).sum::<usize>() > 100);
    }
}
