//! End-to-end tests and benchmarks of the perfvisor binary.
