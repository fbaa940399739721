//! Perfvisor's x86-64 executor.
