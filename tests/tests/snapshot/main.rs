//! Pausing, saving and restoring a VM.

mod clones;
mod control;
mod files;
mod format;
mod linux;
mod moves;
mod rdpmc;
mod speculation;
mod support;
