//! Connects the guest's console and the built-in init to the supervisor.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use parking_lot::Mutex;
use tprof_guest_images::protocol::{AGAIN, CLOSED, Request};
use tprof_machine::{Cpu, Handle};
use tprof_sampler::{Sampler, TaskList};
use tprof_sys::monotonic_ns;

use super::bpf::BpfSampler;
use super::fuse::FuseRelay;
use super::guest_info::LazyGuestInfo;
use super::reporter::Reporter;
use crate::link::window::{Window, WindowEvent};
use crate::link::{Init, InitProgress, Order, Report, Stream};

/// `-EINVAL`, for a malformed request.
const INVALID: i32 = -22;

const STILL_BUSY: &str = "the guest's kernel is still busy 10 s after its boot, so the profile \
    has that work too; `analyze --by comm` tells it from the command's";

pub(super) struct Client {
    pub(super) sampler: Option<Sampler>,
    /// Stands in for `sampler`, with `--method bpf`.
    pub(super) bpf: Option<BpfSampler>,
    pub(super) guest_info: LazyGuestInfo,
    pub(super) reporter: Arc<Reporter>,
    /// How often the vCPUs have been asked for their stacks.
    pub(super) stack_requests: AtomicU32,
    /// How often they have been asked for the waiting tasks, and how often one has answered.
    pub(super) task_requests: AtomicU32,
    tasks_listed: Mutex<u32>,
    /// When the machine was ready to run.
    pub(super) started_ns: u64,
    init: Init,
    machine: Handle,
    fuse: Arc<FuseRelay>,
    window: Mutex<Window>,
    command: Mutex<Command>,
}

#[derive(Default)]
struct Command {
    progress: InitProgress,
    input: VecDeque<u8>,
    input_ended: bool,
    /// The rows and columns of its terminal.
    window_size: [u16; 2],
    closed: Vec<Stream>,
}

impl Client {
    pub(super) fn new(
        init: Init,
        window: Window,
        machine: Handle,
        guest_info: LazyGuestInfo,
        (sampler, bpf): (Option<Sampler>, Option<BpfSampler>),
        fuse: Arc<FuseRelay>,
        reporter: &Arc<Reporter>,
    ) -> Self {
        let (stack_requests, task_requests, tasks_listed, command) = Default::default();
        Self {
            sampler,
            bpf,
            guest_info,
            reporter: Arc::clone(reporter),
            stack_requests,
            task_requests,
            tasks_listed,
            started_ns: monotonic_ns(),
            init,
            machine,
            fuse,
            window: Mutex::new(window),
            command,
        }
    }

    pub(super) fn progress(&self) -> InitProgress {
        self.command.lock().progress.clone()
    }

    pub(super) fn handle(&self, order: Order) {
        match order {
            Order::Stop => self.stop(),
            Order::FuseReply(reply) => self.fuse.deliver(reply.into_vec()),
            Order::Programs(files) => {
                if let Some(relay) = &self.guest_info.programs {
                    relay.deliver(files);
                }
            }
            Order::EndCommand => self.end_command(),
            Order::SysRq(key) => {
                self.update_window(WindowEvent::Stop);
                self.machine.console_break(key);
            }
            Order::Window(event) => self.update_window(event),
            Order::Counters => self.reporter.send(&Report::CountersWanted),
            Order::Backtrace => {
                self.stack_requests.fetch_add(1, SeqCst);
                self.machine.kick();
            }
            Order::Tasks => {
                self.task_requests.fetch_add(1, SeqCst);
                self.machine.kick();
            }
            Order::Input(bytes) if self.init == Init::Own => self.machine.console_input(&bytes),
            Order::Input(bytes) => {
                let mut command = self.command.lock();
                command.input_ended |= bytes.is_empty();
                command.input.extend(bytes.as_slice());
                self.machine.ring_doorbell();
            }
            Order::Resize { rows, columns } => {
                self.command.lock().window_size = [rows, columns];
                self.machine.ring_doorbell();
            }
            Order::Close(stream) => self.command.lock().closed.push(stream),
            Order::GuestInfo(info) => self.guest_info.set(*info),
            Order::Kick => self.machine.kick(),
            Order::CpuTime(real_ns) => {
                if let Some(sampler) = &self.sampler {
                    sampler.report_cpu_time(real_ns);
                }
            }
        }
    }

    /// Answers the request of this `number`, unless another vCPU has. The others wait meanwhile, so
    /// the stacks stand still.
    pub(super) fn list_tasks(&self, number: u32, cpu: &mut Cpu) {
        let mut listed = self.tasks_listed.lock();
        if *listed < number
            && let Some(list) =
                TaskList::of(self.guest_info.guest(), cpu, self.init == Init::Command)
        {
            *listed = number;
            self.reporter.send(&Report::Tasks(list));
        }
    }

    pub(super) fn update_window(&self, event: WindowEvent) {
        if !self.is_profiled() {
            return;
        }
        let mut window = self.window.lock();
        let on = window.apply(event);
        self.sampler.as_ref().inspect(|it| it.switch(on));
        self.bpf.as_ref().and_then(BpfSampler::get).inspect(|it| it.switch(on));
        drop(window);
        self.machine.kick();
        if event == WindowEvent::Toggle {
            let state = if on { "on" } else { "off" };
            self.reporter.send(&Report::Notice(format!("sampling is {state}")));
        }
    }

    /// Holds the calling vCPU back until BPF's threads have followed the window.
    fn wait_for_switch(&self) {
        self.bpf.as_ref().and_then(BpfSampler::get).inspect(|it| it.wait_for_switch());
    }

    fn is_profiled(&self) -> bool {
        self.sampler.is_some() || self.bpf.is_some()
    }

    fn end_command(&self) {
        self.update_window(WindowEvent::Stop);
        let progress = &mut self.command.lock().progress;
        progress.has_ended_command = progress.status.is_none();
        if progress.started { self.machine.ring_doorbell() } else { self.stop() }
    }

    pub(super) fn stop(&self) {
        self.machine.stop();
        self.fuse.cancel();
        if let Some(relay) = &self.guest_info.programs {
            relay.set_stopping();
        }
    }

    fn read_input(&self, most: usize) -> Result<Vec<u8>, i32> {
        let mut command = self.command.lock();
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
        if self.command.lock().closed.contains(&stream) {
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
            Request::WindowSize => {
                return Ok(self.command.lock().window_size.map(u16::to_le_bytes).concat());
            }
            Request::Stdout(bytes) => self.write_output(Stream::Stdout, bytes)?,
            Request::Stderr(bytes) => self.write_output(Stream::Stderr, bytes)?,
            Request::CopyOut(piece) => self.reporter.send(&Report::CopyOut(piece.to_vec().into())),
            Request::Loaded if self.is_profiled() && self.window.lock().excludes_boot() => {
                self.bpf.as_ref().inspect(|it| it.attach());
                return Ok(vec![1]);
            }
            Request::ShouldEnd if self.command.lock().progress.has_ended_command => {
                return Ok(vec![1]);
            }
            Request::Loaded | Request::ShouldEnd => {}
            Request::Log(bytes) => self.reporter.send(&Report::KernelLog(bytes.to_vec().into())),
            Request::NotShared => self.command.lock().progress.is_unshared = true,
            Request::Taint(flags) => self.command.lock().progress.taint = Some(flags),
            Request::Started { is_busy } => {
                let is_repeat = mem::replace(&mut self.command.lock().progress.started, true);
                if is_busy && !is_repeat && self.init == Init::Command {
                    self.notice(STILL_BUSY);
                }
                self.update_window(if self.init == Init::PowerOff {
                    WindowEvent::Stop
                } else {
                    WindowEvent::InitStarted
                });
                self.wait_for_switch();
                self.reporter.send(&Report::InitStarted);
            }
            Request::Exited(status) => {
                self.update_window(WindowEvent::Stop);
                self.wait_for_switch();
                self.command.lock().progress.status = Some(status);
            }
            Request::Failed(text) => {
                self.command.lock().progress.failure = Some(String::from_utf8_lossy(text).into());
            }
            Request::Finished => {
                self.command.lock().progress.finished = true;
                self.machine.stop();
            }
        }
        Ok(Vec::new())
    }
}
