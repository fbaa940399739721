//! What Perfvisor itself says, all of it on stderr: errors, the log, and its own panics.

use std::fmt::Display;
use std::io::{self, Write};
use std::{panic, process};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::ending;
use crate::host::terminal;

/// Sets up logging for this many `-v` flags, and makes a panic in any thread end the process.
pub fn install(verbosity: u8) {
    log::set_logger(&Logger).expect("nothing else sets a logger");
    log::set_max_level(match verbosity {
        0 => LevelFilter::Warn,
        1 => LevelFilter::Info,
        2 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    });

    // A guest would wait for ever on a vCPU or a device whose thread had died.
    let print_panic = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        terminal::restore();
        print_panic(panic);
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

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        // Libraries log a guest's mistakes with no rate limit.
        if !record.target().starts_with("perfvisor") {
            return devices::guest_log!(Debug, "{}: {}", record.target(), record.args());
        }
        match record.level() {
            Level::Warn => report(format_args!("warning: {}", record.args())),
            _ => report(record.args()),
        }
    }

    fn flush(&self) {}
}
