//! An Intel PMU with Architectural LBR, as a plain state machine.
