//! The guest's life: its command, all that the host joins to it, and the order in which they end.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use link::{Job, Link, Message, Target};
use rustix::process::Signal;

use crate::command::{self, Control};
use crate::error::Result;
use crate::exec::Surroundings;
use crate::{children, ports, recorder, system, worker};

/// Once the command has ended, how long those of `ctl exec` get to end by themselves, and then
/// after SIGTERM. A `perf record` among them has its file to finish.
const EXEC_GRACE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(6)];

/// Returns the command's status, once its output has been sent and its files are written.
pub fn run(
    job: Job,
    host_devices: File,
    link: &Arc<Link>,
    reader: impl Read + Send + 'static,
) -> Result<u8> {
    let forwarder = ports::forward(&job.forwarded_ports, link)?;
    let mut recorder = None;
    let (running, control) = command::start(&job, &host_devices, link, |command| {
        let Some(attributes) = job.perf_event.clone() else { return command::launch(command) };
        let (worker, child) = recorder::launch(command, attributes, link)?;
        recorder = Some(worker);
        Ok(child)
    })?;
    let (surroundings, listener) = (Arc::new(Surroundings { job, host_devices }), Arc::clone(link));
    worker::spawn(move || listen(&listener, reader, &control, &surroundings))?;

    children::reap_while(|| children::running().contains(&running.child.pid));
    end_the_rest()?;
    let status = running.finish(link)?;
    recorder.into_iter().chain(forwarder).for_each(worker::Worker::finish);
    link.finish_sending();
    rustix::fs::sync();
    Ok(status)
}

fn listen(link: &Arc<Link>, mut reader: impl Read, control: &Control, around: &Arc<Surroundings>) {
    while let Ok(message) = link.receive(&mut reader) {
        let Message::Connect(number, target) = message else {
            control.obey(message);
            continue;
        };
        let Some(connection) = link.accept(number) else { continue };
        let around = Arc::clone(around);
        // A connection that cannot be served is dropped, which resets it.
        let _ = worker::spawn(move || match target {
            Target::Port(port) => ports::publish(connection, port),
            Target::Exec => around.serve(connection),
        });
    }
}

/// As in a container, the command takes everything with it. That also ends its streams.
fn end_the_rest() -> Result<()> {
    if !children::running().is_empty() {
        worker::spawn(|| {
            for (grace, signal) in EXEC_GRACE.into_iter().zip([Signal::TERM, Signal::KILL]) {
                thread::sleep(grace);
                children::running().into_iter().for_each(|pid| children::signal(pid, signal));
            }
        })?;
    }
    children::reap_while(|| !children::running().is_empty());
    children::reap_while(|| {
        system::kill_every_other_process();
        true
    });
    Ok(())
}
