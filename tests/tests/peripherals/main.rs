//! Disks, taps and entropy, under Linux's own drivers.

mod debian;
mod disks;
mod network;
mod power;

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(8).fill(&mut bytes);
    bytes
}
