//! Folded stacks, one to a line, and the flame graph that is drawn from them.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use inferno::flamegraph::{self, Options, TextTruncateDirection};

use super::{LOST, escape};
use crate::stacks::{Location, Stack, StackProfile};

/// Stands for a semicolon in a name, while the flame graph is laid out.
const SEMICOLON: char = '\u{E03B}';

impl StackProfile {
    /// Writes `root;...;leaf microseconds` for each stack.
    pub fn write_folded(&self, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.fold().replace(SEMICOLON, "\\x3b").as_bytes())
    }

    /// Writes a flame graph, as SVG.
    pub fn write_flame_graph(&self, out: &mut dyn Write) -> io::Result<()> {
        let labels = self
            .shared
            .settings
            .labels
            .iter()
            .map(|label| format!("{}={}", label.key(), label.value()));
        let facts = format!("{} samples in {:.1} s", self.samples(), self.duration.as_secs_f64());
        let subtitle = [facts].into_iter().chain(labels).collect::<Vec<_>>().join(", ");
        let mut options = Options::default();
        options.title = "Guest CPU time".into();
        options.subtitle = Some(escape(&subtitle, |c| c == SEMICOLON));
        options.count_name = "µs".into();
        options.deterministic = true;
        options.text_truncate_direction = TextTruncateDirection::Right;

        let (folded, mut svg) = (self.fold(), Vec::new());
        // inferno refuses to draw nothing.
        let lines = if folded.is_empty() { "[no samples] 1" } else { &folded };
        flamegraph::from_lines(&mut options, lines.lines(), &mut svg)?;
        out.write_all(String::from_utf8_lossy(&svg).replace(SEMICOLON, ";").as_bytes())
    }

    fn fold(&self) -> String {
        let names: Vec<_> = self.locations.iter().map(|at| frame(&self.describe(at))).collect();
        let mut times = BTreeMap::<String, Duration>::new();
        for stack in &self.stacks {
            let root = frame(&self.root(stack));
            let callers_first = stack.locations.iter().rev().map(|&index| &*names[index]);
            let line = [&*root].into_iter().chain(callers_first).collect::<Vec<_>>().join(";");
            *times.entry(line).or_default() += stack.weight.time;
        }
        times.extend((self.lost.samples != 0).then(|| (LOST.into(), self.lost.time)));
        times.iter().map(|(line, time)| format!("{line} {}\n", time.as_micros().max(1))).collect()
    }

    /// The name of a stack's process, as `ps` has it. Where that is not known, it is that of the program.
    pub(super) fn root(&self, stack: &Stack) -> String {
        if let Some(process) = &stack.origin.process {
            let name = process.name.text();
            return if process.is_kernel_thread || name.is_empty() {
                format!("[{name}]")
            } else {
                name
            };
        }
        let modules = stack.locations.iter().filter_map(|&index| self.locations[index].module);
        let mut modules = modules.map(|index| &self.modules[index]);
        let program = modules.clone().rfind(|module| module.image.is_program());
        match program.or_else(|| modules.next_back()) {
            Some(module) if !module.image.is_in_ring_0() => module.name(),
            _ if stack.origin.is_user => "[unknown]".into(),
            _ => "[kernel]".into(),
        }
    }

    fn describe(&self, location: &Location) -> String {
        let Location { address, module, name } = location;
        match (name, module.map(|index| &self.modules[index])) {
            (Some(name), _) => name.clone(),
            (None, Some(module)) if module.identity.build_id().is_some() => {
                format!("{}+{address:#x}", module.identity)
            }
            (None, Some(module)) => format!("{}+{address:#x}", module.name()),
            (None, None) => format!("{address:#x}"),
        }
    }
}

/// Escapes what a reader of folded stacks would take for something other than a name.
fn frame(name: &str) -> String {
    let last_word = name.rsplit(char::is_whitespace).next().unwrap_or_default();
    // Such a word would be read as a count, `_[k]` as an annotation, and `#` as a comment.
    let ends_in_count = last_word.chars().all(|c| c.is_ascii_digit() || c == '.');
    let has_loose_space = ends_in_count || name.starts_with(char::is_whitespace);
    let is_annotated = ["_[k]", "_[w]", "_[i]", "_[j]"].iter().any(|mark| name.ends_with(mark));
    let is_special = |c: char| match c {
        '\\' | SEMICOLON => true,
        '[' => is_annotated,
        '#' => name.starts_with('#'),
        _ => c.is_whitespace() && (c != ' ' || has_loose_space),
    };
    escape(name, is_special).replace(';', SEMICOLON.encode_utf8(&mut [0; 4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pass_for_syntax() {
        for (name, written) in [
            ("<T as Hash>::{closure#0}", "<T as Hash>::{closure#0}"),
            ("a\nb\\", "a\\x0ab\\x5c"),
            ("f 12", "f\\x2012"),
            ("# f", "\\x23 f"),
            ("f_[k]", "f_\\x5bk]"),
            ("a\u{2028}\u{FFFF}", "a\\u2028\\uffff"),
        ] {
            assert_eq!(frame(name), written);
        }
    }
}
