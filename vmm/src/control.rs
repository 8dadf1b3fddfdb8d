//! How a running machine and the outside talk to each other.

mod unhandled;

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use tprof_sys::Kick;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

pub use self::unhandled::UnhandledExit;
use crate::Error;
use crate::arch::{Devices, Traps};
use crate::devices::mailbox::Mailbox;
use crate::error::Doing;
use crate::pause::Turnstile;

/// Why a machine stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Stop {
    /// [`Handle::stop`] was called.
    Asked,
    /// The guest switched the power off.
    PowerOff,
    /// The guest asked for a reset.
    Reset,
    /// The guest wrote this byte to the exit port.
    Exit(u8),
    /// Every vCPU is halted with interrupts off, so none will run again.
    Halted,
    /// This vCPU faulted while it was taking a double fault.
    TripleFault(u8),
    /// KVM could not run this vCPU's next instruction, and may have said why.
    Unrunnable(u8, Option<UnhandledExit>),
}

/// The other end of the guest's devices. It is called from the machine's threads, and holds the
/// guest up for as long as it blocks.
pub trait Client: Sync {
    /// The guest wrote to its console.
    fn console_output(&self, bytes: &[u8]);

    /// The console has taken all the input that it was given.
    fn console_drained(&self);

    /// Something that the user should know.
    fn notice(&self, text: &str);

    /// The guest called the mailbox. The answer is some bytes, or a negative code.
    fn call(&self, op: u32, data: &[u8]) -> Result<Vec<u8>, i32>;
}

/// Reaches a machine from any thread.
#[derive(Clone)]
pub struct Handle(pub(crate) Arc<Shared>);

impl Handle {
    /// Ends the run.
    pub fn stop(&self) {
        self.0.stop(Stop::Asked);
    }

    /// Gives every vCPU's observer a [`Kick::CONTROL`].
    pub fn kick(&self) {
        self.0.kick();
    }

    /// Types on the console. Wait for [`Client::console_drained`] before typing more.
    pub fn console_input(&self, bytes: &[u8]) {
        self.0.devices.console.queue_input(bytes);
    }

    /// Sends a break and then `key` to the console, which is how Linux takes a SysRq key.
    pub fn console_break(&self, key: u8) {
        self.0.devices.console.queue_break(key);
    }

    /// Tells the guest that the mailbox has something for it.
    pub fn ring_bell(&self) {
        self.0.devices.bell.queue_input(b"\n");
    }
}

/// What a machine's threads have in common.
pub(crate) struct Shared {
    pub(crate) devices: Devices,
    pub(crate) mailbox: Mailbox,
    pub(crate) vcpus: Vec<VcpuStatus>,
    pub(crate) turnstile: Turnstile,
    #[cfg_attr(target_arch = "aarch64", expect(dead_code))]
    pub(crate) traps: Traps,
    /// Wakes the event loop when the machine stops.
    pub(crate) stopped: EventFd,
    stop: OnceLock<Stop>,
}

/// What a vCPU's thread tells the others.
#[derive(Default)]
pub(crate) struct VcpuStatus {
    /// The thread's id, once it runs.
    pub(crate) thread: AtomicI32,
    /// Whether it is in `KVM_RUN`, or about to be.
    pub(crate) in_guest: AtomicBool,
    /// For how many control kicks in a row it was halted with interrupts off.
    pub(crate) dead_for: AtomicU32,
}

impl Shared {
    pub(crate) fn new(devices: Devices, cpus: u8) -> Result<Self, Error> {
        Ok(Self {
            devices,
            mailbox: Mailbox::default(),
            vcpus: (0..cpus).map(|_| VcpuStatus::default()).collect(),
            turnstile: Turnstile::default(),
            traps: Traps::default(),
            stopped: EventFd::new(EFD_CLOEXEC).doing("make an event")?,
            stop: OnceLock::new(),
        })
    }

    /// The first reason given is the one that counts.
    pub(crate) fn stop(&self, why: Stop) {
        if self.stop.set(why).is_ok() {
            self.devices.stop.set();
            self.kick();
            self.stopped.write(1).expect("one write cannot overflow an eventfd");
        }
    }

    pub(crate) fn why_stopped(&self) -> Option<Stop> {
        self.stop.get().copied()
    }

    pub(crate) fn kick(&self) {
        let threads = self.vcpus.iter().map(|vcpu| vcpu.thread.load(SeqCst));
        threads.filter(|&thread| thread != 0).for_each(|thread| Kick::CONTROL.send(thread));
    }
}
