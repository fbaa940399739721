//! How Perfvisor's threads wait for each other.

mod polling;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use polling::Polling;

/// Locks `mutex`, poisoned or not.
///
/// A panic in any thread ends the VM, and the others should not bury it under panics of their own.
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
