//! The engine's tests on the interpreter, in one binary so that they share their support code and link once.

mod avx512;
mod coherence;
mod debugging;
mod exceptions;
mod fpu;
mod oracle;
mod overflow;
mod paging;
mod random_bytes;
mod recorded;
mod support;
mod unseen;
mod xsave;

const TRANSLATION: perfvisor_engine::Translation = perfvisor_engine::Translation::Off;
