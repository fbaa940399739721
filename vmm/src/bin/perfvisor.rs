//! The `perfvisor` binary.

fn main() -> std::process::ExitCode {
    perfvisor::main()
}
