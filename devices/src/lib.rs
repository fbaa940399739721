//! Perfvisor's emulated devices, independent of any executor.
