//! Names the option that a COMMAND's perf has failed for want of.

use std::ffi::OsString;

use cpuid::{Microarchitecture, PmuModel};

/// What to add to the command line, if `command` runs perf in a way that `pmu` is sure to refuse.
pub fn hint(command: &[OsString], pmu: &PmuModel) -> Option<&'static str> {
    let text = command.join(" ".as_ref()).to_string_lossy().to_lowercase();
    let words = text.split(|c: char| c.is_whitespace() || ";&|'\"".contains(c));
    let words = words
        .filter(|word| !word.is_empty())
        .skip_while(|word| word.rsplit('/').next() != Some("perf"));
    let words: Vec<_> = words.take_while(|&word| word != "--").collect();
    let after = |options: &'static [&str]| {
        let apart = words.windows(2).filter(|pair| options.contains(&pair[0])).map(|pair| pair[1]);
        let joined =
            words.iter().filter_map(|word| word.strip_prefix(options[0])?.strip_prefix('='));
        apart.chain(joined).flat_map(|value| value.split(','))
    };
    let events = || after(&["--event", "-e"]).filter_map(|event| event.split([':', '/']).next());
    let is_raw = |event: &str| {
        event.strip_prefix('r').is_some_and(|code| u32::from_str_radix(code, 16).is_ok())
    };

    let samples = matches!(words.get(1), Some(&"record" | &"top"));
    let wants_lbrs = samples
        && (words.iter().any(|&word| matches!(word, "-b" | "-j") || word.starts_with("--branch-"))
            || after(&["--call-graph"]).any(|method| method == "lbr"));
    let wants_counters = samples
        && events().any(|event| is_raw(event) || ["instructions", "branches"].contains(&event));
    let wants_names =
        events().any(|event| event.contains('.') && event.contains('_') && !event.ends_with(".c"));
    if wants_names && pmu.microarchitecture() != Microarchitecture::SapphireRapids {
        Some(
            "perf knows Intel's names for events only on a model that has them: add --vpmu lbr,model=sapphirerapids",
        )
    } else if wants_lbrs && !pmu.has_lbr() {
        Some("perf needs LBRs for that, and this guest has none: add --vpmu lbr")
    } else if wants_counters && !pmu.has_counters() {
        Some("perf needs a PMU for that event, and this guest has none: add --vpmu lbr")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sure_refusal_gets_a_hint() {
        for (pmu, command, expected) in [
            ("off", "perf record -b ./prog", Some("LBRs")),
            (
                "counters",
                "sh -c 'make && /usr/bin/perf record --call-graph=lbr ./prog'",
                Some("LBRs"),
            ),
            ("off", "perf record -e r20c4:u ./prog", Some("a PMU")),
            (
                "lbr",
                "perf record -b -e BR_INST_RETIRED.NEAR_TAKEN:uppp ./prog",
                Some("sapphirerapids"),
            ),
            ("lbr,model=sapphirerapids", "perf stat -e inst_retired.any ./prog", None),
            ("off", "perf record -e cpu-clock -- ./prog -b", None),
            ("off", "./prog -b", None),
        ] {
            let words: Vec<_> = command.split(' ').map(OsString::from).collect();
            let hint = hint(&words, &pmu.parse().unwrap());
            assert_eq!(hint.is_some(), expected.is_some(), "{command}");
            assert!(hint.unwrap_or_default().contains(expected.unwrap_or_default()), "{command}");
        }
    }
}
