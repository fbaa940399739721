//! `perfvisor completions SHELL` and `perfvisor man`, both made from the command line's definition.

use std::io;

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::cli::Cli;
use crate::cpuid_tool::print;
use crate::ending::Ending;

pub fn completions(shell: Shell) -> Result<Ending> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "perfvisor", &mut script);
    print(&String::from_utf8(script)?, 0)
}

/// One page for the program and all its tools.
pub fn man_page() -> Result<Ending> {
    let mut command = Cli::command();
    command.build();
    let man = Man::new(command.clone()).title("PERFVISOR");
    let mut page = Roff::new().render() + &render(&man, Man::render_title)?;
    // Options must not be hyphenated, nor long values spread out.
    page += ".nh\n.ad l\n";
    page += &render(&man, Man::render_name_section)?;
    page += ".SH SYNOPSIS\n";
    page += &usage(&command);
    page += &render(&man, Man::render_options_section)?;
    for paragraph in after_help(&command) {
        let (heading, body) = paragraph.split_once(":\n").unwrap_or(("Notes", &paragraph));
        page += &Roff::new().control("SH", [heading.to_uppercase().as_str()]).to_roff();
        page += &verbatim(body);
    }
    page += ".SH TOOLS\n";
    for tool in command.get_subcommands().filter(|tool| !tool.is_hide_set()) {
        describe_tool(tool, &mut page)?;
    }
    print(&page, 0)
}

type Section = fn(&Man, &mut dyn io::Write) -> io::Result<()>;

/// A section, without the preamble that each brings and a page needs once.
fn render(man: &Man, section: Section) -> Result<String> {
    let mut text = Vec::new();
    section(man, &mut text)?;
    Ok(String::from_utf8(text)?.replace(&Roff::new().render(), ""))
}

fn describe_tool(tool: &Command, page: &mut String) -> Result<()> {
    let name = tool.get_bin_name().unwrap_or(tool.get_name());
    *page += &Roff::new().control("SS", [name]).to_roff();
    *page += &usage(tool);
    // Every tool has these two, and the page gives them once.
    let is_shared = |id: &str| matches!(id, "help" | "verbose");
    let man = Man::new(tool.clone().mut_args(|argument| {
        let is_hidden = argument.is_hide_set() || is_shared(argument.get_id().as_str());
        argument.hide(is_hidden)
    }));
    for section in [Man::render_description_section, Man::render_options_section] {
        for line in render(&man, section)?.split_inclusive('\n') {
            *page += if line.starts_with(".SH ") { ".PP\n" } else { line };
        }
    }
    page.extend(after_help(tool).iter().map(|paragraph| verbatim(paragraph)));
    let mut inner = tool.get_subcommands().filter(|inner| inner.get_name() != "help");
    inner.try_for_each(|inner| describe_tool(inner, page))
}

fn usage(command: &Command) -> String {
    let usage = command.clone().render_usage().to_string();
    let lines = usage.trim_start_matches("Usage:").lines().map(str::trim);
    verbatim(&Vec::from_iter(lines).join("\n"))
}

/// The paragraphs that end `--help`.
fn after_help(command: &Command) -> Vec<String> {
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    text.split_terminator("\n\n").map(String::from).collect()
}

/// Text whose lines and columns must stay as they are.
fn verbatim(text: &str) -> String {
    Roff::new().control("PP", []).control("nf", []).text([roman(text)]).control("fi", []).to_roff()
}
