//! Builds the guest programs from source into `OUT_DIR`, where `src/lib.rs` embeds them.

mod build {
    pub mod builtin;
    pub mod driver;
    pub mod lbr_check;
    pub mod linux;
    pub mod program;
}

fn main() {
    build::builtin::build();
    build::driver::list_sources();
    build::linux::build();
    build::lbr_check::build();
}
