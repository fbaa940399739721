//! The options for profiling from the host.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{ArgGroup, Args};
use profile::Label;

use super::files::Output;
use crate::api::Endpoint;

const HIGHEST_RATE: u32 = 10_000;
const MOST_LABELS: usize = 32;

/// Where profiles and metrics go.
#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Profiling from the host")]
#[command(group(ArgGroup::new("readers").args(["profile", "api"]).multiple(true)))]
pub struct FleetOptions {
    /// Profile the whole run into OUT: a .pb.gz, .svg, .folded, .data or .stacks.data file; may be
    /// repeated
    #[arg(long, value_name = "OUT", value_parser = PathBufValueParser::new().try_map(Output::new))]
    pub profile: Vec<Output>,

    /// Samples for each second that a vCPU runs
    #[arg(long, value_name = "N", default_value_t = 99, requires = "readers")]
    #[arg(value_parser = parse_rate, allow_negative_numbers = true)]
    pub profile_hz: u32,

    /// Lower the rate so that sampling takes at most this much of a vCPU's run time
    #[arg(long, value_name = "PERCENT", requires = "readers")]
    #[arg(value_parser = parse_budget, allow_negative_numbers = true)]
    pub profile_budget: Option<f64>,

    /// A vmlinux, a copy of /proc/kallsyms, a program, or a folder of programs and debug files; may
    /// be repeated
    #[arg(long, value_name = "PATH", requires = "readers")]
    pub symbols: Vec<PathBuf>,

    /// Tag profiles and metrics; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "readers")]
    pub label: Vec<Label>,

    /// Serve profiles, metrics and `perfvisor ctl` over HTTP, at IP:PORT or on a Unix socket
    #[arg(long, value_name = "ADDR|PATH")]
    pub api: Option<Endpoint>,

    /// Have the API ask for the bearer token in FILE; needed for any address but loopback
    #[arg(long, value_name = "FILE", requires = "api")]
    pub api_token_file: Option<PathBuf>,

    /// Start with the guest paused, until `perfvisor ctl resume`
    #[arg(long, requires = "api")]
    pub paused: bool,

    /// Keep a Prometheus file-discovery entry for the API in DIR, while the VM lives
    #[arg(long, value_name = "DIR", requires = "api")]
    pub discovery_dir: Option<PathBuf>,
}

impl FleetOptions {
    /// The rules that span more than one option.
    pub fn check(&self) -> Result<()> {
        ensure!(self.label.len() <= MOST_LABELS, "--label is given over {MOST_LABELS} times");
        for (index, label) in self.label.iter().enumerate() {
            if self.label[..index].iter().any(|earlier| earlier.key() == label.key()) {
                bail!("--label {} is given twice; keep one", label.key());
            }
        }
        ensure!(
            !self.paused
                || self.api_token_file.is_some()
                || matches!(self.api, Some(Endpoint::Unix(_))),
            "nobody could resume a guest that is --paused; give --api a socket's path, or add \
             --api-token-file"
        );
        ensure!(
            self.discovery_dir.is_none() || !matches!(self.api, Some(Endpoint::Unix(_))),
            "Prometheus cannot scrape a Unix socket; with --discovery-dir, use --api 127.0.0.1:0"
        );
        Ok(())
    }
}

fn parse_rate(text: &str) -> Result<u32, String> {
    let rate = text.parse().ok().filter(|rate| (1..=HIGHEST_RATE).contains(rate));
    rate.ok_or_else(|| format!("expected a number from 1 to {HIGHEST_RATE}"))
}

fn parse_budget(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse().ok();
    percent
        .filter(|&percent| percent > 0.0 && percent <= 100.0)
        .ok_or("expected a percentage above 0 and up to 100, such as 0.5")
}
