//! Runs cargo and other programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Selects every package, with what only tests need.
pub const WORKSPACE: [&str; 3] = ["--workspace", "--features", "perfvisor/testing"];

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
    Release,
}

/// The top of the checkout.
pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the checkout")
}

/// `cargo`, at the top of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(checkout());
    cargo
}

/// Shows a command, runs it, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    eprintln!("$ {shown}");
    let status = command.status().with_context(|| format!("cannot start `{shown}`"))?;
    ensure!(status.success(), "`{shown}` failed with {status}");
    Ok(())
}

/// What a command prints, unless it fails.
pub fn output_of(command: &mut Command) -> Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start {name}"))?;
    ensure!(output.status.success(), "{name} failed with {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

/// Builds the binary and returns its path.
pub fn build_perfvisor(profile: Profile) -> Result<PathBuf> {
    let mut build = cargo();
    build.args(["build", "--bin", "perfvisor", "--message-format=json-render-diagnostics"]);
    match profile {
        // The features of the whole workspace, so that `cargo test` finds the dependencies built.
        Profile::Dev => build.args(WORKSPACE),
        Profile::Release => build.arg("--release"),
    };
    let output = build.stderr(Stdio::inherit()).output().context("cannot start cargo")?;
    ensure!(output.status.success(), "perfvisor does not build");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<serde_json::Value>()
        .flatten()
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .context("cargo did not name the binary that it built")
}
