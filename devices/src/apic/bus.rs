//! Routes IPIs and MSIs to the local APICs.

use std::sync::{Mutex, MutexGuard};

use sync::lock;

use super::message::{Destination, Kind};
use super::{CrystalRatio, LocalApic, Message};
use crate::{Msi, MsiSink, guest_log};

/// Every local APIC of a machine. An APIC's ID is its index.
///
/// No thread holds two APICs at once, and none takes another lock while it holds one.
pub struct ApicBus {
    apics: Vec<Mutex<LocalApic>>,
    notify: Box<dyn Fn(usize) + Send + Sync>,
}

impl ApicBus {
    /// `count` APICs. `notify(index)` follows each delivery, so that the CPU looks at its APIC.
    pub fn new(
        count: u32,
        ratio: CrystalRatio,
        notify: impl Fn(usize) + Send + Sync + 'static,
    ) -> Self {
        let apics = (0..count).map(|id| Mutex::new(LocalApic::new(id, ratio))).collect();
        Self { apics, notify: Box::new(notify) }
    }

    /// Locks one APIC.
    pub fn apic(&self, index: usize) -> MutexGuard<'_, LocalApic> {
        lock(&self.apics[index])
    }

    /// Delivers `message` to the APICs that it addresses.
    pub fn deliver(&self, message: Message) {
        let candidates = match message.destination {
            Destination::Physical(id) => id as usize..self.apics.len().min(id as usize + 1),
            _ => 0..self.apics.len(),
        };
        let addressed =
            candidates.filter(|&index| self.apic(index).is_addressed_by(message.destination));
        if message.is_arbitrated {
            let least_busy = addressed.min_by_key(|&index| {
                let apic = self.apic(index);
                (!apic.is_software_enabled(), apic.ppr())
            });
            least_busy.into_iter().for_each(|index| self.deliver_to(index, message.kind));
        } else {
            addressed.for_each(|index| self.deliver_to(index, message.kind));
        }
    }

    fn deliver_to(&self, index: usize, kind: Kind) {
        self.apic(index).accept(kind);
        (self.notify)(index);
    }
}

impl MsiSink for ApicBus {
    fn send(&self, msi: Msi) {
        match Message::from_msi(msi) {
            Some(message) => self.deliver(message),
            None => guest_log!(Debug, "dropped an MSI that no APIC can take: {msi:x?}"),
        }
    }
}
