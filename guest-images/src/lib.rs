//! The programs that Perfvisor runs inside its guests, built from source.
