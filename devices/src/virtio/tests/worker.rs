//! The thread behind a device.

use snapshot::{Section, StateError};

use super::*;
use crate::pci::{ConfigSpace, Identity};
use crate::virtio::worker::Worker;

/// An entropy device that reports each of its turns.
struct Watched(mpsc::Sender<()>);

impl Device for Watched {
    fn role(&self) -> sandbox::Role {
        Entropy.role()
    }

    fn describe(&self) -> Description {
        Entropy.describe()
    }

    fn process(&mut self, _: &mut [Virtqueue]) -> Result<Option<Interest>, DriverError> {
        self.0.send(()).unwrap();
        Ok(None)
    }

    fn reset(&mut self) {}

    fn save(&mut self, transport: TransportState) -> Result<Section, StateError> {
        Entropy.save(transport)
    }

    fn restore(&mut self, section: &Section) -> Result<TransportState, StateError> {
        Entropy.restore(section)
    }
}

#[test]
fn a_dropped_device_takes_no_further_turn() {
    let ((turn, turns), interrupts) = (mpsc::channel(), Arc::new(Interrupts(mpsc::channel().0)));
    let identity =
        Identity { vendor: 1, device: 1, revision: 0, class: 0, subsystem_vendor: 0, subsystem: 0 };
    let msix = ConfigSpace::new(identity).add_msix(0, 1, interrupts);
    let worker = Worker::spawn(Watched(turn), &Entropy.describe(), msix).unwrap();
    worker.start(Ok(Vec::new()));
    turns.recv().unwrap();
    // The thread goes back to waiting, where the drop wakes it.
    std::thread::sleep(Duration::from_millis(20));
    drop(worker);
    assert_eq!(turns.recv(), Err(mpsc::RecvError));
}
