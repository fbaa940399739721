//! Pausing, saving and restoring a VM.

mod control;
mod files;
mod linux;
mod moves;
mod support;
