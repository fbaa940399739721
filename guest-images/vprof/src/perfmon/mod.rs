//! `vprof perfmon`: lists the sources, and counts their events while a command runs.

mod catalog;
mod report;
mod source;
mod stat;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use self::source::Source;

#[derive(Subcommand)]
pub enum Action {
    /// Show each source's layout, registers, attributes and events
    List,
    /// Run a command, and print what the whole guest did meanwhile
    Stat(stat::Options),
}

pub fn run(action: Action) -> Result<ExitCode> {
    match action {
        Action::List => list().map(|()| ExitCode::SUCCESS),
        Action::Stat(options) => stat::run(&options),
    }
}

fn list() -> Result<()> {
    let mut output = io::stdout().lock();
    for info in &catalog::SOURCES {
        let source = Source::open(info, false)?;
        let layout = source.layout();
        let (units, counters, fixed) =
            (layout.unit_count, layout.counter_count, layout.fixed_count);
        writeln!(output, "{}: units {units}, counters {counters}, fixed {fixed}", info.name)?;
        writeln!(output, "  registers:  {}", source.register_names()?.join(" "))?;
        writeln!(output, "  attributes: {}", source.attribute_names()?.join(" "))?;
        writeln!(output, "  events:")?;
        for event in info.events {
            writeln!(output, "    {:<19}{}", event.name, event.meaning)?;
        }
    }
    Ok(())
}
