//! A vCPU as a debugger holds it.

use std::sync::Arc;

use anyhow::Result;
use engine::Cpu;

use super::Vcpu;

/// Called on a vCPU's thread when it stops. It must have the machine pause.
pub type OnStop = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub struct Debugging {
    on_stop: Option<OnStop>,
    /// The debugger runs other vCPUs, and not this one.
    is_frozen: bool,
    /// What ends the run as soon as the debugger lets the vCPU go.
    failure: Option<anyhow::Error>,
}

impl Vcpu {
    pub fn cpu(&mut self) -> &mut Cpu {
        &mut self.cpu
    }

    pub fn awaits_startup(&self) -> bool {
        self.awaits_startup
    }

    /// Says how the vCPU goes on after this pause: with which debugger, and whether at all.
    pub fn debug(&mut self, on_stop: Option<OnStop>, is_frozen: bool) {
        (self.debugging.on_stop, self.debugging.is_frozen) = (on_stop, is_frozen);
    }

    pub fn is_frozen(&self) -> bool {
        self.debugging.is_frozen
    }

    /// Why the vCPU cannot go on, if it has stopped for that.
    pub fn failure(&self) -> Option<&anyhow::Error> {
        self.debugging.failure.as_ref()
    }

    /// Fails, if the vCPU had before the debugger stopped it.
    pub(super) fn check_failure(&mut self) -> Result<()> {
        self.debugging.failure.take().map_or(Ok(()), Err)
    }

    /// Tells the debugger, if there is one, of a stop or of a failure, which is then put off.
    pub(super) fn tell_debugger(&mut self, outcome: Result<()>) -> Result<()> {
        let Some(on_stop) = &self.debugging.on_stop else { return outcome };
        self.debugging.failure = outcome.err();
        if self.debugging.failure.is_some() || self.cpu.engine.stops.hit().is_some() {
            on_stop();
        }
        Ok(())
    }
}
