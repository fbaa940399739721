//! Builds the guest programs from source into `OUT_DIR`, where `src/lib.rs` embeds them.

mod build {
    pub mod builtin;
    pub mod driver;
    pub mod linux;
    pub mod probe;
    pub mod program;
}

fn main() {
    build::builtin::build();
    build::driver::list_sources();
    build::linux::build();
    build::probe::build();
}
