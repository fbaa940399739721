//! True branch records beside native execution.
//!
//! A [`Handover`] runs a vCPU on a native executor, and moves it into the engine whenever that
//! would lose something that the guest has asked its PMU to see. `docs/embedding.md` says how to
//! use one in another VMM. A [`UserHandover`] does the same for an executor of ring 3 alone.

mod engine_side;
mod halt_poll;
mod handover;
mod lbr_switch;
mod payoff;
mod policy;
mod runner;
#[cfg(feature = "testing")]
mod stand_in;
mod stats;
mod traps;
mod user;

pub use handover::Handover;
pub use lbr_switch::SavedLbrs;
pub use policy::{Mode, Settings};
pub use runner::{EngineAlone, Runner, StopHook};
#[cfg(feature = "testing")]
pub use stand_in::StandIn;
pub use stats::{Counts, Stats};
pub use traps::plant_all_traps;
pub use user::UserHandover;
