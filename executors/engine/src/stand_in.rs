//! The engine in the place of a hardware KVM. Only builds for tests can ask for that.

use crate::Segment;
use crate::cpu::Core;
use crate::decode::Decoded;

/// An engine that has one behaves as KVM does: PMU MSRs go to the platform, and a planted HLT halts.
#[cfg(feature = "testing")]
#[derive(Clone, Copy, Debug, Default)]
pub struct StandInState {
    /// The address of an XSAVES or XRSTORS that asked for the LBRs.
    pub escaped_xsaves: Option<u64>,
    /// Whether SYSRET is AMD's, which changes only the selector and the ring of SS.
    pub has_amd_sysret: bool,
}

#[cfg(feature = "testing")]
impl Core<'_> {
    pub(crate) fn is_standing_in(&self) -> bool {
        self.stand_in.is_some()
    }

    pub(crate) fn stack_after_sysret(&self) -> Segment {
        let (old, new) = (self.state.segments[crate::bits::seg::SS], self.state.sysret_stack());
        let stays_null = self.stand_in.is_some_and(|it| it.has_amd_sysret) && !old.has(Segment::P);
        if stays_null { Segment::null(new.selector, 3) } else { new }
    }

    /// Notes an XSAVES or XRSTORS, from its handler, with the components that it asks for.
    pub(crate) fn note_supervisor_xsave(&mut self, decoded: &Decoded, mask: u64) {
        if let Some(stand_in) = self.engine.stand_in.as_mut().filter(|_| mask & xsave::LBR != 0) {
            stand_in.escaped_xsaves = Some(self.state.rip.wrapping_sub(decoded.length.into()));
        }
    }
}

#[cfg(not(feature = "testing"))]
impl Core<'_> {
    pub(crate) fn is_standing_in(&self) -> bool {
        false
    }

    pub(crate) fn stack_after_sysret(&self) -> Segment {
        self.state.sysret_stack()
    }

    pub(crate) fn note_supervisor_xsave(&mut self, _: &Decoded, _: u64) {}
}
