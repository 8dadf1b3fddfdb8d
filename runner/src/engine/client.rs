//! Joins the guest's console and the built-in init to the supervisor.

use std::collections::VecDeque;
use std::fs::File;
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tprof_guest_images::protocol::{AGAIN, CLOSED, Request};
use tprof_machine::Handle;
use tprof_sampler::Sampler;
use tprof_sys::monotonic_ns;

use super::guest_info::Insight;
use crate::link::window::{Cue, Window};
use crate::link::{self, Init, InitProgress, Order, Report, Stream};
use crate::lock;

/// The answer to a request that makes no sense.
const INVALID: i32 = -22;

const STILL_BUSY: &str = "the guest's kernel is still busy 10 s after its boot, so the profile \
    has that work too; `analyze --by comm` tells it from the command's";

/// The sending side of the link. It blocks while the supervisor is behind, so a guest that floods
/// its console is slowed down and fills no queue.
pub(super) struct Reporter(Mutex<File>);

impl Reporter {
    pub(super) fn new(link: File) -> Self {
        Self(Mutex::new(link))
    }

    /// If the supervisor is gone, the thread that reads its orders stops the machine.
    pub(super) fn send(&self, report: &Report) {
        let _ = link::send(&*lock(&self.0), report);
    }
}

pub(super) struct Client {
    pub(super) sampler: Option<Sampler>,
    pub(super) insight: Insight,
    pub(super) reporter: Arc<Reporter>,
    /// How often the vCPUs have been asked for their stacks.
    pub(super) stack_requests: AtomicU32,
    /// When the machine was ready to run.
    pub(super) started_ns: u64,
    init: Init,
    machine: Handle,
    window: Mutex<Window>,
    command: Mutex<Command>,
}

#[derive(Default)]
struct Command {
    progress: InitProgress,
    input: VecDeque<u8>,
    input_ended: bool,
    closed: Vec<Stream>,
}

impl Client {
    pub(super) fn new(
        init: Init,
        window: Window,
        machine: Handle,
        insight: Insight,
        sampler: Option<Sampler>,
        reporter: &Arc<Reporter>,
    ) -> Self {
        let (stack_requests, command) = Default::default();
        Self {
            sampler,
            insight,
            reporter: Arc::clone(reporter),
            stack_requests,
            started_ns: monotonic_ns(),
            init,
            machine,
            window: Mutex::new(window),
            command,
        }
    }

    pub(super) fn progress(&self) -> InitProgress {
        lock(&self.command).progress.clone()
    }

    pub(super) fn obey(&self, order: Order) {
        match order {
            Order::Stop => self.machine.stop(),
            Order::EndCommand => self.end_command(),
            Order::SysRq(key) => {
                self.cue(Cue::Stop);
                self.machine.console_break(key);
            }
            Order::Cue(cue) => self.cue(cue),
            Order::Counters => self.reporter.send(&Report::CountersWanted),
            Order::Glance => {
                self.stack_requests.fetch_add(1, SeqCst);
                self.machine.kick();
            }
            Order::Input(bytes) if self.init == Init::Own => self.machine.console_input(&bytes),
            Order::Input(bytes) => {
                let mut command = lock(&self.command);
                command.input_ended |= bytes.is_empty();
                command.input.extend(bytes.as_slice());
                self.machine.ring_bell();
            }
            Order::Close(stream) => lock(&self.command).closed.push(stream),
            Order::Briefing(briefing) => self.insight.learn(*briefing),
            Order::Nudge => self.machine.kick(),
            Order::CpuTime(real_ns) => {
                if let Some(sampler) = &self.sampler {
                    sampler.report_cpu_time(real_ns);
                }
            }
        }
    }

    pub(super) fn cue(&self, cue: Cue) {
        let Some(sampler) = &self.sampler else { return };
        let mut window = lock(&self.window);
        let on = window.follow(cue);
        sampler.switch(on);
        drop(window);
        self.machine.kick();
        if cue == Cue::Toggle {
            let state = if on { "on" } else { "off" };
            self.reporter.send(&Report::Notice(format!("sampling is {state}")));
        }
    }

    fn end_command(&self) {
        self.cue(Cue::Stop);
        let progress = &mut lock(&self.command).progress;
        progress.has_ended_command = progress.status.is_none();
        if progress.started { self.machine.ring_bell() } else { self.machine.stop() }
    }

    fn read_input(&self, most: usize) -> Result<Vec<u8>, i32> {
        let mut command = lock(&self.command);
        if command.input.is_empty() {
            return if command.input_ended { Ok(Vec::new()) } else { Err(AGAIN) };
        }
        let length = most.min(command.input.len());
        let bytes = command.input.drain(..length).collect();
        let wants_more = command.input.is_empty() && !command.input_ended;
        drop(command);
        if wants_more {
            self.reporter.send(&Report::WantInput);
        }
        Ok(bytes)
    }

    fn write_output(&self, stream: Stream, bytes: &[u8]) -> Result<(), i32> {
        if lock(&self.command).closed.contains(&stream) {
            return Err(CLOSED);
        }
        self.reporter.send(&Report::Output(stream, bytes.to_vec().into()));
        Ok(())
    }
}

impl tprof_machine::Client for Client {
    fn console_output(&self, bytes: &[u8]) {
        self.reporter.send(&Report::Console(bytes.to_vec().into()));
    }

    fn notice(&self, text: &str) {
        self.reporter.send(&Report::Notice(text.to_owned()));
    }

    fn console_drained(&self) {
        self.reporter.send(&Report::WantInput);
    }

    fn call(&self, op: u32, data: &[u8]) -> Result<Vec<u8>, i32> {
        match Request::decode(op, data).ok_or(INVALID)? {
            Request::ReadStdin { most } => return self.read_input(most),
            Request::Stdout(bytes) => self.write_output(Stream::Stdout, bytes)?,
            Request::Stderr(bytes) => self.write_output(Stream::Stderr, bytes)?,
            Request::CopyOut(piece) => self.reporter.send(&Report::CopyOut(piece.to_vec().into())),
            Request::Loaded if self.sampler.is_some() && lock(&self.window).excludes_boot() => {
                return Ok(vec![1]);
            }
            Request::ShouldEnd if lock(&self.command).progress.has_ended_command => {
                return Ok(vec![1]);
            }
            Request::Loaded | Request::ShouldEnd => {}
            Request::Log(bytes) => self.reporter.send(&Report::KernelLog(bytes.to_vec().into())),
            Request::Taint(flags) => lock(&self.command).progress.taint = Some(flags),
            Request::Started { is_busy } => {
                let is_repeat = mem::replace(&mut lock(&self.command).progress.started, true);
                if is_busy && !is_repeat && self.init == Init::Command {
                    self.notice(STILL_BUSY);
                }
                self.cue(if self.init == Init::PowerOff { Cue::Stop } else { Cue::InitStarted });
                self.reporter.send(&Report::InitStarted);
            }
            Request::Exited(status) => {
                self.cue(Cue::Stop);
                lock(&self.command).progress.status = Some(status);
            }
            Request::Failed(text) => {
                lock(&self.command).progress.failure = Some(String::from_utf8_lossy(text).into());
            }
            Request::Finished => {
                lock(&self.command).progress.finished = true;
                self.machine.stop();
            }
        }
        Ok(Vec::new())
    }
}
