//! What Perfvisor itself says, all of it on stderr: errors, the log, and its own panics.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Mutex;
use std::time::Instant;
use std::{panic, process, thread};

use devices::guest_log::{BOUNDED, RateLimit};
use log::{Level, LevelFilter, Log, Metadata, Record};
use sync::lock;

use crate::ending::{self, Ending};
use crate::host::{signals, terminal};

/// Sets up logging for this many `-v` flags, and makes a panic in any thread end the process.
pub fn install(verbosity: u8) {
    log::set_boxed_logger(Box::<Logger>::default()).expect("nothing else sets a logger");
    log::set_max_level(match verbosity {
        0 => LevelFilter::Warn,
        1 => LevelFilter::Info,
        2 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    });

    // A guest would wait for ever on a vCPU or a device whose thread had died.
    panic::set_hook(Box::new(|panic| {
        terminal::restore();
        let (thread, frames) = (thread::current(), sandbox::backtrace());
        let name = thread.name().unwrap_or("<unnamed>");
        let frames = frames.as_deref().unwrap_or("RUST_BACKTRACE=1 adds a backtrace").trim_end();
        report(format_args!("thread {name} {panic}\n{frames}"));
        report("this is a bug in Perfvisor; please report it with the lines above");
        process::exit(ending::FAILURE.into());
    }));
}

/// Prints one message. It may quote file names or the guest, so control characters are escaped.
pub fn report(message: impl Display) {
    let mut line = String::from("perfvisor: ");
    for character in message.to_string().chars() {
        if character.is_control() && character != '\n' {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line.push('\n');
    // With stderr gone, there is nobody left to tell.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Says what the user needs to know about how the run has ended, and yields the exit status.
pub fn conclude(ending: Ending) -> ExitCode {
    match &ending {
        Ending::PowerOff => log::info!("the guest powered off"),
        Ending::Reset => log::info!("the guest reset the machine"),
        Ending::Status(_) => {}
        Ending::Panic => report("the guest's kernel panicked; its console says why"),
        Ending::Timeout(limit) => {
            report(format_args!("timed out after {} s (--timeout)", limit.as_secs_f64()));
        }
        Ending::Signal(signal) => signals::die_of(*signal),
        Ending::Failure(error) => report(format_args!("{error:#}")),
    }
    ExitCode::from(ending.status())
}

/// Limits the rate of every call site, so that one which a guest can reach cannot be overlooked.
#[derive(Default)]
struct Logger {
    limits: Mutex<HashMap<Site, RateLimit>>,
}

/// A file and a line.
type Site = (Option<&'static str>, Option<u32>);

impl Logger {
    /// The message to print, if there is one.
    fn admit(&self, record: &Record<'_>, now: Instant) -> Option<String> {
        let dropped = if record.target() == BOUNDED {
            0
        } else {
            let site = (record.file_static(), record.line());
            lock(&self.limits).entry(site).or_default().admit(now)?
        };
        let level = if record.level() == Level::Warn { "warning: " } else { "" };
        Some(match dropped {
            0 => format!("{level}{}", record.args()),
            _ => format!("{level}{} ({dropped} more like this were dropped)", record.args()),
        })
    }
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        // Libraries log a guest's mistakes with no rate limit.
        if !record.target().starts_with("perfvisor") {
            return devices::guest_log!(Debug, "{}: {}", record.target(), record.args());
        }
        self.admit(record, Instant::now()).into_iter().for_each(report);
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_plain_log_call_cannot_flood_or_silence_another() {
        let (logger, start) = (Logger::default(), Instant::now());
        let warn = |target, line, now| {
            let mut record = Record::builder();
            record.level(Level::Warn).target(target).file_static(Some("a.rs")).line(Some(line));
            logger.admit(&record.args(format_args!("odd")).build(), now)
        };
        assert_eq!((0..1000).filter_map(|_| warn("perfvisor_profile", 1, start)).count(), 10);
        assert_eq!(warn("perfvisor_profile", 2, start).unwrap(), "warning: odd");
        assert_eq!((0..1000).filter_map(|_| warn(BOUNDED, 1, start)).count(), 1000);
        assert_eq!(
            warn("perfvisor_profile", 1, start + Duration::from_secs(5)).unwrap(),
            "warning: odd (990 more like this were dropped)"
        );
    }
}
