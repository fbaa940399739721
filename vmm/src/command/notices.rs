//! What the user is told of the file server's events.

use std::path::Path;
use std::sync::{Arc, Once, OnceLock};

use anyhow::anyhow;
use devices::virtio::fs::Event;

use super::names::quote;
use crate::board::Stopper;
use crate::diagnostics;
use crate::ending::Ending;

/// Holds back the line about a denied file, so that it does not land amid the command's output.
#[derive(Default)]
pub struct Notices {
    denied: Arc<OnceLock<String>>,
}

impl Notices {
    pub fn listener(&self, stopper: Stopper) -> impl Fn(Event) + Send + use<> {
        let (denied, busy) = (Arc::clone(&self.denied), Once::new());
        move |event| {
            match event {
            Event::Denied { path, is_folder } => {
                denied.get_or_init(|| denial(&path, is_folder));
            }
            Event::Busy(path) => busy.call_once(|| {
                log::warn!("{path:?} is busy for the guest while a host process has it mapped");
            }),
            Event::Conflict(path) => stopper.stop(Ending::Failure(anyhow!(
                "the host and the guest are both changing {path:?}, which the guest has mapped; the \
                 host's version stands. Let one finish before the other starts"
            ))),
            Event::Overwritten(path) => stopper.stop(Ending::Failure(anyhow!(
                "{path:?} was overwritten on the host while the guest was running it; to replace a \
                 running program, remove it first or rename the new one over it"
            ))),
        }
        }
    }

    pub fn report(&self) {
        self.denied.get().into_iter().for_each(diagnostics::report);
    }
}

fn denial(path: &Path, is_folder: bool) -> String {
    let folder = path.parent().filter(|_| !is_folder).unwrap_or(path);
    let line = format!(
        "the guest was denied {}, which other users cannot read; to allow it, pass --share {}:ro",
        quote(path),
        quote(folder)
    );
    line.replace('\n', "\\n")
}
