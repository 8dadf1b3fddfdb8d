//! Exact counting: each architecture's `Stepper` single-steps a vCPU, and reports every instruction
//! that retires as a [`Step`].

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "halts and shadows are x86's"))]
mod interrupt_gate;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::time::Duration;

use tprof_introspect::memory::VirtAddr;
use tprof_vpmu::Event;

#[cfg(target_arch = "aarch64")]
pub(crate) use self::aarch64::{MAX_STEPS, Stepper};
use self::interrupt_gate::{InterruptGate, LastInstruction};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::x86_64::{MAX_STEPS, Stepper};
use crate::arch::Registers;

/// How often a vCPU that waits to be started is polled. KVM would start it unseen.
const STARTUP_POLL: Duration = Duration::from_millis(1);

/// Where an instruction sends the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// To the one after it.
    Straight,
    /// Elsewhere, always.
    Jump,
    /// Elsewhere, if its condition holds.
    Conditional {
        /// Whether it did.
        taken: bool,
    },
    /// Into a function.
    Call,
    /// Out of one.
    Return,
    /// Into the kernel: a system call or a software interrupt.
    Enter,
    /// Back from a system call or a handler.
    Leave,
    /// To another code segment.
    Far,
}

/// An instruction that has retired.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// The registers before it. Their instruction pointer is its address.
    pub registers: Registers,
    /// The address just past it.
    pub next: VirtAddr,
    /// Whether it began unprivileged.
    pub is_user: bool,
    /// Where it led.
    pub flow: Flow,
}

impl Step {
    /// The events that steps can count. An instruction takes one cycle.
    pub(crate) const EVENTS: [Event; 8] = [
        Event::Cycles,
        Event::RefCycles,
        Event::Instructions,
        Event::Branches,
        Event::ConditionalBranches,
        Event::TakenBranches,
        Event::Calls,
        Event::Returns,
    ];

    /// Whether it counts as one `event`.
    pub fn is(&self, event: Event) -> bool {
        match (event, self.flow) {
            (Event::Cycles | Event::RefCycles | Event::Instructions, _) => true,
            (_, Flow::Straight) => false,
            (Event::TakenBranches, flow) => flow != Flow::Conditional { taken: false },
            (Event::Branches, _)
            | (Event::ConditionalBranches, Flow::Conditional { .. })
            | (Event::Calls, Flow::Call)
            | (Event::Returns, Flow::Return) => true,
            _ => false,
        }
    }
}

/// The result of one entry of a stepped vCPU.
#[derive(Default)]
pub(crate) struct StepOutcome {
    /// What has retired. Some steps run more than one instruction.
    pub(crate) steps: [Option<Step>; MAX_STEPS],
    /// Whether a fault or an interrupt has then led to a handler.
    pub(crate) is_diverted: bool,
}
