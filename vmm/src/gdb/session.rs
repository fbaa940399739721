//! One debugger's connection: feeds its packets and the machine's stops to the protocol.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};

use anyhow::{Result, anyhow};
use gdbstub::conn::Connection;
use gdbstub::stub::state_machine::GdbStubStateMachine as State;
use gdbstub::stub::{DisconnectReason, GdbStub, GdbStubError};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::target::{Guest, Stop};
use crate::vcpu::PauseError;

const PACKET_SIZE: usize = 0x4000;

/// How a session has ended.
pub enum Parting {
    Left,
    Killed,
}

struct Wire<'a>(BufWriter<&'a File>);

impl Connection for Wire<'_> {
    type Error = io::Error;

    fn write(&mut self, byte: u8) -> io::Result<()> {
        self.0.write_all(&[byte])
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

type Stub<'a> = State<'a, Guest, Wire<'a>>;

/// Stops the guest, and serves `client` until it goes or the run ends.
pub fn serve(client: File, guest: &mut Guest) -> Result<Parting> {
    let bell = guest.bell();
    let _session = bell.begin_session();
    guest.stop()?;
    let builder = GdbStub::builder(Wire(BufWriter::new(&client))).packet_buffer_size(PACKET_SIZE);
    let mut stub = builder.build()?.run_state_machine(guest).map_err(explain)?;
    let mut input = vec![0; PACKET_SIZE];
    loop {
        if let Some(status) = bell.status() {
            if let State::Running(running) = stub {
                running.report_stop(guest, Stop::Exited(status)).map_err(explain)?;
            }
            return Ok(Parting::Left);
        }
        let mut fds = [PollFd::new(&client, PollFlags::IN), PollFd::new(&*bell, PollFlags::IN)];
        retry_on_intr(|| poll(&mut fds, None))?;
        let [has_input, has_rung] = fds.map(|fd| !fd.revents().is_empty());
        if has_input {
            let length = (&client).read(&mut input)?;
            if length == 0 {
                return Ok(Parting::Left);
            }
            for &byte in &input[..length] {
                stub = match take_byte(stub, guest, byte)? {
                    State::Disconnected(mut gone)
                        if gone.get_reason() == DisconnectReason::Kill =>
                    {
                        // gdb waits for this answer, which the crate leaves out.
                        let _ = gone.borrow_conn().0.write_all(b"$OK#9a");
                        return Ok(Parting::Killed);
                    }
                    State::Disconnected(_) => {
                        guest.let_start();
                        return Ok(Parting::Left);
                    }
                    stub => stub,
                };
            }
        } else if has_rung {
            stub = match (stub, stop_unless_ended(guest)?) {
                (State::Running(running), Some(stop)) => {
                    running.report_stop(guest, stop).map_err(explain)?
                }
                (stub, _) => stub,
            };
        }
    }
}

fn take_byte<'a>(stub: Stub<'a>, guest: &mut Guest, byte: u8) -> Result<Stub<'a>> {
    let was_running = matches!(stub, State::Running(_));
    let stub = match stub {
        State::Idle(idle) => idle.incoming_data(guest, byte),
        State::Running(running) => running.incoming_data(guest, byte),
        stub => Ok(stub),
    };
    match stub.map_err(explain)? {
        State::CtrlCInterrupt(interrupt) => {
            let stop = if was_running { stop_unless_ended(guest)? } else { None };
            interrupt.interrupt_handled(guest, stop).map_err(explain)
        }
        State::Running(mut running) => {
            // A resumption has no answer that would carry its acknowledgement out.
            running.borrow_conn().0.flush()?;
            Ok(running.into())
        }
        stub => Ok(stub),
    }
}

/// If the run is ending, the bell will ring again with its status.
fn stop_unless_ended(guest: &mut Guest) -> Result<Option<Stop>> {
    match guest.stop() {
        Err(PauseError::Ended) => Ok(None),
        stop => Ok(Some(stop?)),
    }
}

fn explain(error: GdbStubError<PauseError, io::Error>) -> anyhow::Error {
    anyhow!("{error}")
}
