//! Builds the guest programs from source into `OUT_DIR`, where `src/lib.rs` embeds them.

mod build {
    pub mod builtin;
    pub mod linux;
    pub mod program;
}

fn main() {
    build::builtin::build();
    build::linux::build();
}
