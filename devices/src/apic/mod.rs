//! The local APICs and the bus between them (SDM vol. 3, "Advanced Programmable Interrupt
//! Controller").
//!
//! Times are ticks of the machine's TSC, passed in by the caller. Nothing here reads a clock.

mod bus;
mod local;
mod message;
mod registers;
mod state;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests;
mod timer;
mod vector_set;

pub use bus::ApicBus;
pub use local::{DEFAULT_BASE, LocalApic};
pub use message::Message;
pub use registers::{Broadcast, InvalidAccess};
pub use timer::CrystalRatio;
