//! The state that a machine's threads share, and the handle by which other threads reach it.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};

use tprof_sys::Kick;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EventFd};

use crate::arch::Devices;
use crate::devices::mailbox::Mailbox;
use crate::error::Doing;
use crate::pause::PauseGate;
use crate::{Error, Stop};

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
        self.0.pause_gate.kick_all(Kick::CONTROL);
    }

    /// Types on the console. Wait for [`Client::console_drained`](crate::Client::console_drained)
    /// before typing more.
    pub fn console_input(&self, bytes: &[u8]) {
        self.0.devices.console.queue_input(bytes);
    }

    /// Sends a break and then `key` to the console, which is how Linux takes a SysRq key.
    pub fn console_break(&self, key: u8) {
        self.0.devices.console.queue_break(key);
    }

    /// Tells the guest that the mailbox has something for it.
    pub fn ring_doorbell(&self) {
        self.0.devices.doorbell.queue_input(b"\n");
    }
}

/// What a machine's threads have in common.
pub(crate) struct Shared {
    pub(crate) devices: Devices,
    pub(crate) mailbox: Mailbox,
    /// For each vCPU, how many control kicks in a row found it halted with interrupts off.
    pub(crate) halted_checks: Vec<AtomicU32>,
    pub(crate) pause_gate: PauseGate,
    #[cfg(target_arch = "x86_64")]
    pub(crate) traps: crate::arch::Traps,
    /// Wakes the event loop when the machine stops.
    pub(crate) stopped: EventFd,
    stop: OnceLock<Stop>,
}

impl Shared {
    pub(crate) fn new(devices: Devices, cpus: u8) -> Result<Self, Error> {
        Ok(Self {
            devices,
            mailbox: Mailbox::default(),
            halted_checks: (0..cpus).map(|_| AtomicU32::new(0)).collect(),
            pause_gate: PauseGate::new(cpus),
            #[cfg(target_arch = "x86_64")]
            traps: Default::default(),
            stopped: EventFd::new(EFD_CLOEXEC).doing("make an event")?,
            stop: OnceLock::new(),
        })
    }

    /// The first reason given is the one that counts.
    pub(crate) fn stop(&self, why: Stop) {
        if self.stop.set(why).is_ok() {
            self.pause_gate.kick_all(Kick::CONTROL);
            self.devices.queues.iter().for_each(|it| it.stop());
            self.stopped.write(1).expect("one write cannot overflow an eventfd");
        }
    }

    pub(crate) fn why_stopped(&self) -> Option<Stop> {
        self.stop.get().copied()
    }
}
