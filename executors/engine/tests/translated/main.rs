//! The engine's tests again, with every block translated before it first runs, and the translator
//! in lockstep with the interpreter.

#[path = "../engine/avx512.rs"]
mod avx512;
#[path = "../engine/coherence.rs"]
mod coherence;
#[path = "../engine/debugging.rs"]
mod debugging;
mod eviction;
#[path = "../engine/exceptions.rs"]
mod exceptions;
#[path = "../engine/fpu.rs"]
mod fpu;
mod lending;
mod lockstep;
#[path = "../engine/oracle.rs"]
mod oracle;
#[path = "../engine/paging.rs"]
mod paging;
#[path = "../engine/random_bytes.rs"]
mod random_bytes;
#[path = "../engine/support/mod.rs"]
mod support;
#[path = "../engine/unseen.rs"]
mod unseen;
#[path = "../engine/xsave.rs"]
mod xsave;

const TRANSLATION: perfvisor_engine::Translation = perfvisor_engine::Translation::Always;
