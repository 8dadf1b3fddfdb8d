//! Exact counting: each architecture's `Stepper` runs a vCPU so that every instruction that retires
//! is seen. It single-steps through KVM, and on x86 interprets all that it can.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "halts and shadows are x86's"))]
mod interrupt_gate;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::time::Duration;

use tprof_interpreter::Block;

#[cfg(target_arch = "aarch64")]
pub(crate) use self::aarch64::{MAX_STEPS, Stepper};
use self::interrupt_gate::{InterruptGate, LastInstruction};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::x86_64::{MAX_STEPS, Stepper};
use crate::LazyCpu;

/// How often a vCPU that waits to be started is polled. KVM would start it unseen.
const STARTUP_POLL: Duration = Duration::from_millis(1);

/// It is shown each block that the interpreter has run, and says whether to go on.
pub(crate) type BlockHook<'a> = &'a mut dyn FnMut(&Block, &mut LazyCpu<'_>) -> bool;

/// Why a handler has been entered before the next instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Diversion {
    /// That instruction has faulted.
    Fault,
    /// An interrupt or an NMI has come.
    Interrupt,
}

/// The result of one entry of a stepped vCPU.
#[derive(Default)]
pub(crate) struct StepOutcome {
    /// What has retired, one instruction in each. Some steps run more than one.
    pub(crate) steps: [Option<Block>; MAX_STEPS],
    /// What has then led to a handler.
    pub(crate) diversion: Option<Diversion>,
}
