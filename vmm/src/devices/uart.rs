//! A 16550 with a line that is buffered both ways.
//!
//! The guest writes a byte per exit. Passing each on by itself would cost more than the exit, so
//! output is sent in batches. Input waits until the FIFO has room, so none is dropped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};

use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Client, Config, Error};

const OUTPUT_DELAY_NS: i64 = 10_000_000;
const OUTPUT_LIMIT: usize = 4096;
/// IER's bit for received data, and MCR's OUT2, which on a PC lets interrupts out.
const RECEIVE_INTERRUPT: u8 = 1 << 0;
const INTERRUPT_GATE: u8 = 1 << 3;
/// LSR, and its bit that says that the next byte in the FIFO stands for a break.
const LINE_STATUS: u8 = 5;
const BREAK: u8 = 1 << 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// For a guest that may never turn interrupts on.
    PolledConsole,
    /// A driver empties the FIFO while it probes and opens a port, and turns interrupts on last.
    InterruptConsole,
    /// Output is thrown away, and one pending byte of input is as good as many.
    Doorbell,
}

impl Role {
    pub(crate) fn console_of(config: &Config) -> Self {
        if config.has_polled_console { Self::PolledConsole } else { Self::InterruptConsole }
    }
}

struct Interrupt(Arc<Vm>, u32);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.pulse_irq(self.1)
    }
}

pub(crate) struct Uart {
    role: Role,
    line: Mutex<Line>,
    /// Goes off when [`Self::catch_up`] has work.
    timer: OwnedFd,
}

struct Line {
    chip: Serial<Interrupt, NoEvents, Vec<u8>>,
    input: VecDeque<u8>,
    /// The byte that is to follow a break. Both go before `input`, once the FIFO is empty.
    after_break: Option<u8>,
    /// Whether the FIFO starts with a break that LSR has not shown yet.
    has_break: bool,
}

impl Line {
    fn is_listening(&self) -> bool {
        let state = self.chip.state();
        state.interrupt_enable & RECEIVE_INTERRUPT != 0 && state.modem_control & INTERRUPT_GATE != 0
    }
}

impl Uart {
    pub(crate) fn new(vm: &Arc<Vm>, irq: u32, role: Role) -> Result<Self, Error> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let line = Line {
            chip: Serial::new(Interrupt(Arc::clone(vm), irq), Vec::new()),
            input: VecDeque::new(),
            after_break: None,
            has_break: false,
        };
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, flags).doing("make a timer")?;
        Ok(Self { role, line: Mutex::new(line), timer })
    }

    pub(crate) fn read(&self, register: u8, client: &dyn Client) -> u8 {
        let mut line = self.line.lock();
        let mut value = line.chip.read(register);
        if register == LINE_STATUS && std::mem::take(&mut line.has_break) {
            value |= BREAK;
        }
        self.feed(&mut line, client);
        value
    }

    pub(crate) fn write(&self, register: u8, value: u8, client: &dyn Client) {
        let mut line = self.line.lock();
        let before = line.chip.writer().len();
        // Neither a vector nor an interrupt line refuses a write.
        let _ = line.chip.write(register, value);
        match (before, line.chip.writer().len()) {
            (0, 1) => self.catch_up_in(OUTPUT_DELAY_NS),
            (_, OUTPUT_LIMIT..) => self.emit(&mut line, client),
            _ => {}
        }
        self.feed(&mut line, client);
    }

    pub(crate) fn queue_input(&self, bytes: &[u8]) {
        let mut line = self.line.lock();
        if self.role == Role::Doorbell {
            line.input.clear();
        }
        line.input.extend(bytes);
        self.catch_up_in(1);
    }

    pub(crate) fn queue_break(&self, then: u8) {
        self.line.lock().after_break = Some(then);
        self.catch_up_in(1);
    }

    pub(crate) fn timer_fd(&self) -> RawFd {
        self.timer.as_raw_fd()
    }

    /// Moves whatever is waiting, in both directions.
    pub(crate) fn catch_up(&self, client: &dyn Client) {
        // The timer may have been set anew since it went off; then there is nothing to read.
        let _ = rustix::io::read(&self.timer, &mut [0; 8]);
        let mut line = self.line.lock();
        self.emit(&mut line, client);
        self.feed(&mut line, client);
    }

    pub(crate) fn flush(&self, client: &dyn Client) {
        self.emit(&mut self.line.lock(), client);
    }

    fn catch_up_in(&self, tv_nsec: i64) {
        let it_value = Timespec { tv_sec: 0, tv_nsec };
        let when = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &when)
            .expect("the timer and the time are valid");
    }

    fn emit(&self, line: &mut Line, client: &dyn Client) {
        let output = line.chip.writer_mut();
        if self.role != Role::Doorbell && !output.is_empty() {
            client.console_output(output);
        }
        output.clear();
    }

    fn feed(&self, line: &mut Line, client: &dyn Client) {
        let is_idle = line.input.is_empty() && line.after_break.is_none();
        if is_idle || self.role != Role::PolledConsole && !line.is_listening() {
            return;
        }
        if let Some(byte) = line.after_break {
            if line.chip.state().in_buffer.is_empty() {
                line.has_break = line.chip.enqueue_raw_bytes(&[0, byte]).is_ok();
                line.after_break = None;
            }
            return;
        }
        let taken = line.chip.enqueue_raw_bytes(line.input.make_contiguous()).unwrap_or(0);
        line.input.drain(..taken);
        if line.input.is_empty() && self.role != Role::Doorbell {
            client.console_drained();
        }
    }
}
