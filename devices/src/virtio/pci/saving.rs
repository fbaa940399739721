//! Saves and restores the transport's registers, and where each queue stands.

use std::sync::atomic::Ordering;

use snapshot::{StateError, require};

use super::{DEVICE_NEEDS_RESET, DRIVER_OK, FEATURES_OK, Registers, VirtioPci, common};
use crate::virtio::queue::Layout;
use crate::virtio::state::{QueueState, TransportState};
use crate::virtio::worker::NO_VECTOR;

impl VirtioPci {
    pub(super) fn save_transport(&self) -> TransportState {
        let registers = &self.registers;
        let queues = registers.queues.iter().enumerate().map(|(index, layout)| {
            let Layout { size, is_enabled, descriptor_area, driver_area, device_area, .. } =
                *layout;
            let vector = self.worker.queue_vector(index);
            let vector = vector.map_or(NO_VECTOR, |vector| vector.load(Ordering::Relaxed));
            let (next_available, next_used) = self.worker.position(index).unwrap_or_default();
            QueueState {
                size,
                is_enabled,
                vector,
                descriptor_area,
                driver_area,
                device_area,
                next_available,
                next_used,
            }
        });
        TransportState {
            device_features: self.description.features,
            driver_features: registers.driver_features,
            device_feature_select: registers.device_feature_select,
            driver_feature_select: registers.driver_feature_select,
            status: self.read_common(common::DEVICE_STATUS) as u8,
            config_vector: self.worker.config_vector().load(Ordering::Relaxed),
            queue_select: registers.queue_select as u16,
            queues: queues.collect(),
        }
    }

    /// A queue that is laid out wrongly stops the device, just as when a driver starts it.
    pub(super) fn restore_transport(&mut self, saved: &TransportState) -> Result<(), StateError> {
        let name = self.description.name;
        require(
            saved.device_features & !self.description.features == 0,
            format_args!("its {name} device has features that this Perfvisor lacks; upgrade it"),
        )?;
        // A later release may have more to offer, but the driver has already been told.
        self.description.features = saved.device_features;

        let queue_count = self.description.queue_sizes.len();
        let layouts =
            saved.queues.iter().zip(&self.description.queue_sizes).map(|(saved, &max_size)| {
                let QueueState {
                    size, is_enabled, descriptor_area, driver_area, device_area, ..
                } = *saved;
                Layout { max_size, size, is_enabled, descriptor_area, driver_area, device_area }
            });
        self.registers = Registers {
            device_feature_select: saved.device_feature_select,
            driver_feature_select: saved.driver_feature_select,
            driver_features: saved.driver_features,
            status: saved.status & !DEVICE_NEEDS_RESET,
            queue_select: saved.queue_select.into(),
            queues: layouts.collect(),
        };
        let mut vectors =
            saved.queues.iter().map(|queue| queue.vector).chain([saved.config_vector]);
        let is_valid = saved.queues.len() == queue_count
            && vectors.all(|vector| vector == NO_VECTOR || usize::from(vector) <= queue_count)
            && match saved.status & FEATURES_OK {
                0 => saved.status & DRIVER_OK == 0,
                _ => self.are_features_acceptable(),
            };
        require(is_valid, format_args!("its {name} device has registers that are not valid"))?;

        self.worker.config_vector().store(saved.config_vector, Ordering::Relaxed);
        for (index, queue) in saved.queues.iter().enumerate() {
            if let Some(vector) = self.worker.queue_vector(index) {
                vector.store(queue.vector, Ordering::Relaxed);
            }
        }
        if saved.status & DEVICE_NEEDS_RESET != 0 {
            self.worker.demand_reset();
        } else if saved.status & DRIVER_OK != 0 {
            let queues = self.new_queues().zip(&saved.queues).map(|(queue, saved)| {
                queue.map(|queue| queue.at_position(saved.next_available, saved.next_used))
            });
            self.worker.start(queues.collect());
        }
        Ok(())
    }
}
