//! COM1: vm-superio's 16550A, with flow control on its input.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::Write;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use snapshot::{Bytes, Section, StateError, require};
use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, SerialState};

use crate::guest_log;

/// The UART's ports.
pub const PORTS: RangeInclusive<u16> = 0x3F8..=0x3FF;
/// The I/O APIC pin of its interrupt.
pub const IRQ: u8 = 4;

/// How much input may wait for the guest.
const BACKLOG_LIMIT: usize = 4096;

const IER: u8 = 1;
const LCR: u8 = 3;
const MCR: u8 = 4;
const LSR: u8 = 5;
const IER_RECEIVED_DATA: u8 = 1 << 0;
const LCR_DLAB: u8 = 1 << 7;
const MCR_RTS: u8 = 1 << 1;

/// A serial port.
///
/// A driver empties the receiver when it probes and opens the port, so input that arrives during
/// boot would be lost. The far end therefore honours RTS, and sends nothing until it is raised. A
/// guest that never sets the modem lines gets its input once it waits for some.
pub struct Serial {
    uart: vm_superio::Serial<Interrupt, NoEvents, Box<dyn Write + Send>>,
    backlog: VecDeque<u8>,
    /// `None` until the guest first writes the MCR or waits for input.
    is_ready_to_receive: Option<bool>,
    /// The last access read the LSR. The transmitter is always ready, so a second is for input.
    has_just_polled: bool,
}

/// What a snapshot holds.
#[derive(Serialize, Deserialize)]
struct UartState {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    fifo: Bytes,
    backlog: Bytes,
    is_ready_to_receive: Option<bool>,
    has_just_polled: bool,
}

impl snapshot::State for UartState {
    const KIND: &'static str = "serial";
    const VERSION: u32 = 1;
}

struct Interrupt(Box<dyn Fn() + Send>);

impl Trigger for Interrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        (self.0)();
        Ok(())
    }
}

impl Serial {
    /// A port that transmits to `output`, and calls `interrupt` for each edge on its line.
    pub fn new(output: Box<dyn Write + Send>, interrupt: impl Fn() + Send + 'static) -> Self {
        let uart = vm_superio::Serial::new(Interrupt(Box::new(interrupt)), output);
        Self { uart, backlog: VecDeque::new(), is_ready_to_receive: None, has_just_polled: false }
    }

    /// As [`new`](Self::new), in the state that `section` holds. If the UART has an interrupt
    /// outstanding, `interrupt` is called for it again.
    pub fn restore(
        section: &Section,
        output: Box<dyn Write + Send>,
        interrupt: impl Fn() + Send + 'static,
    ) -> Result<Self, StateError> {
        const TOO_MUCH: &str = "the serial port has more input than it can hold";
        let saved: UartState = section.decode()?;
        require(saved.backlog.len() <= BACKLOG_LIMIT, TOO_MUCH)?;
        let state = SerialState {
            baud_divisor_low: saved.baud_divisor_low,
            baud_divisor_high: saved.baud_divisor_high,
            interrupt_enable: saved.interrupt_enable,
            interrupt_identification: saved.interrupt_identification,
            line_control: saved.line_control,
            line_status: saved.line_status,
            modem_control: saved.modem_control,
            modem_status: saved.modem_status,
            scratch: saved.scratch,
            in_buffer: saved.fifo.into_vec(),
        };
        let interrupt = Interrupt(Box::new(interrupt));
        Ok(Self {
            uart: vm_superio::Serial::from_state(&state, interrupt, NoEvents, output)
                .map_err(|_| StateError::new(TOO_MUCH))?,
            backlog: saved.backlog.into_vec().into(),
            is_ready_to_receive: saved.is_ready_to_receive,
            has_just_polled: saved.has_just_polled,
        })
    }

    /// The port's section of a snapshot, with the input that the guest has yet to read.
    pub fn save(&self) -> Section {
        let state = self.uart.state();
        Section::new(&UartState {
            baud_divisor_low: state.baud_divisor_low,
            baud_divisor_high: state.baud_divisor_high,
            interrupt_enable: state.interrupt_enable,
            interrupt_identification: state.interrupt_identification,
            line_control: state.line_control,
            line_status: state.line_status,
            modem_control: state.modem_control,
            modem_status: state.modem_status,
            scratch: state.scratch,
            fifo: Bytes::from(state.in_buffer),
            backlog: Bytes::from(self.backlog.clone()),
            is_ready_to_receive: self.is_ready_to_receive,
            has_just_polled: self.has_just_polled,
        })
    }

    /// Serves a read from one of [`PORTS`].
    pub fn read(&mut self, port: u16) -> u8 {
        let register = register_at(port);
        if register == LSR && self.has_just_polled {
            self.is_ready_to_receive.get_or_insert(true);
        }
        self.has_just_polled = register == LSR;
        self.refill();
        self.uart.read(register)
    }

    /// Serves a write to one of [`PORTS`].
    pub fn write(&mut self, port: u16, value: u8) {
        let register = register_at(port);
        self.has_just_polled = false;
        if register == MCR {
            self.is_ready_to_receive = Some(value & MCR_RTS != 0);
        } else if register == IER && value & IER_RECEIVED_DATA != 0 && !self.is_dlab_set() {
            self.is_ready_to_receive.get_or_insert(true);
        }
        if let Err(error) = self.uart.write(register, value) {
            guest_log!(Warn, "lost a byte of serial output: {error}");
        }
        self.refill();
    }

    /// Queues as much of `input` as there is room for, and returns how much that was.
    pub fn receive(&mut self, input: &[u8]) -> usize {
        let count = input.len().min(self.room());
        self.backlog.extend(&input[..count]);
        self.refill();
        count
    }

    /// How many bytes [`receive`](Self::receive) would take now.
    pub fn room(&self) -> usize {
        BACKLOG_LIMIT - self.backlog.len()
    }

    /// With DLAB set, the IER's port holds half of the divisor.
    fn is_dlab_set(&mut self) -> bool {
        self.uart.read(LCR) & LCR_DLAB != 0
    }

    fn refill(&mut self) {
        if self.is_ready_to_receive == Some(true) {
            // The only error is a full FIFO.
            let count = self.uart.enqueue_raw_bytes(self.backlog.as_slices().0).unwrap_or(0);
            self.backlog.drain(..count);
        }
    }
}

fn register_at(port: u16) -> u8 {
    (port % 8) as u8
}

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod tests {
    use std::io::{self, Read};
    use std::sync::mpsc;

    use super::*;

    const DATA_PORT: u16 = 0x3F8;
    const IER_PORT: u16 = 0x3F9;
    const MCR_PORT: u16 = 0x3FC;
    const LSR_PORT: u16 = 0x3FD;

    fn drain(serial: &mut Serial) -> Vec<u8> {
        std::iter::from_fn(|| (serial.read(LSR_PORT) & 1 != 0).then(|| serial.read(DATA_PORT)))
            .collect()
    }

    #[test]
    fn output_reaches_the_writer() {
        let (mut reader, writer) = io::pipe().unwrap();
        let mut serial = Serial::new(Box::new(writer), || {});
        b"hi".iter().for_each(|&byte| serial.write(DATA_PORT, byte));
        drop(serial);
        let mut output = String::new();
        reader.read_to_string(&mut output).unwrap();
        assert_eq!(output, "hi");
    }

    #[test]
    fn input_waits_for_rts_and_none_is_lost() {
        let (sender, interrupts) = mpsc::channel();
        let mut serial = Serial::new(Box::new(io::sink()), move || sender.send(()).unwrap());
        let input: Vec<u8> = (0..5000).map(|index| index as u8).collect();
        assert_eq!(serial.receive(&input), BACKLOG_LIMIT);

        serial.write(MCR_PORT, 0);
        serial.write(IER_PORT, 1);
        assert_eq!(drain(&mut serial), []);
        assert!(interrupts.try_recv().is_err());

        serial.write(MCR_PORT, MCR_RTS);
        assert!(interrupts.try_recv().is_ok());
        assert_eq!(drain(&mut serial), input[..BACKLOG_LIMIT]);
    }

    #[test]
    fn a_guest_that_ignores_the_modem_lines_gets_its_input_when_it_waits() {
        let waits: [fn(&mut Serial); 2] =
            [|serial| _ = serial.read(LSR_PORT), |serial| serial.write(IER_PORT, 1)];
        for wait in waits {
            let mut serial = Serial::new(Box::new(io::sink()), || {});
            serial.receive(b"abc");
            for &byte in b"an early console" {
                assert_eq!(serial.read(LSR_PORT) & 1, 0);
                serial.write(DATA_PORT, byte);
            }
            wait(&mut serial);
            assert_eq!(drain(&mut serial), b"abc");
        }
    }

    /// Accesses and input of any kind, under which the backlog must stay bounded.
    pub fn fuzz(input: &[u8]) {
        let mut serial = Serial::new(Box::new(io::sink()), || {});
        let mut rng = choices::Rng::from_bytes(input);
        while rng.has_input() {
            match rng.u8(..3) {
                0 => serial.write(rng.u16(PORTS), rng.u8(..)),
                1 => _ = serial.read(rng.u16(PORTS)),
                _ => {
                    let (length, room) = (rng.usize(..256), serial.room());
                    assert!(
                        (length.min(room)..=length).contains(&serial.receive(&vec![0; length]))
                    );
                }
            }
            assert!(serial.backlog.len() <= BACKLOG_LIMIT);
        }
    }

    #[test]
    fn random_accesses_keep_the_backlog_bounded() {
        choices::inputs(60, 4096).for_each(|input| fuzz(&input));
    }
}
