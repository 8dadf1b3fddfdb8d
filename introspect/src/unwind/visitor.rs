//! What a kernel stack walk and its caller tell each other.

use super::{Frame, OrcTables, arm64};
use crate::memory::VirtAddr;
use crate::os::linux::SavedReturn;

/// The kind of code that a frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// The kernel's image.
    Image,
    /// A module, with its tables if it has any.
    Module(Option<OrcTables>),
    /// A BPF program or a trampoline. These keep frame pointers.
    Generated,
    /// A copy of the image's instruction that was linked at this address.
    Copy(u64),
    /// Where a kprobe runs the instructions that it has displaced.
    KprobeSlot(KprobeSlot),
    /// None of those.
    Unknown,
}

/// A place in a kprobe's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KprobeSlot {
    /// How many bytes are left of the code that calls the probe's handler.
    pub template_left: u64,
    /// The place in the probed function that the code after those stands for.
    pub original: VirtAddr,
}

/// Takes the frames of a walk, and tells it what the stack does not.
pub trait Visitor {
    /// Takes the next frame, and says what code it is in.
    fn visit(&mut self, frame: Frame) -> Code;

    /// The return addresses that tracers have taken off this stack.
    fn saved_returns(&mut self) -> &[SavedReturn] {
        &[]
    }

    /// What a kretprobe's record would hold, if there is one at this address.
    fn return_hook_at(&self, _: u64) -> Option<SavedReturn> {
        None
    }

    /// A register that few arm64 walks need, as it is where the walk starts.
    fn register(&mut self, _: arm64::Register) -> Option<u64> {
        None
    }
}

impl<F: FnMut(Frame) -> Code> Visitor for F {
    fn visit(&mut self, frame: Frame) -> Code {
        self(frame)
    }
}

/// Why a walk stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End<R> {
    /// At the bottom of a kernel thread or an idle task.
    Entry,
    /// Where user code entered the kernel. Its instruction pointer is right. Its stack and frame
    /// pointers are right or zero; the others are if the kernel had saved them or not yet changed
    /// them.
    User(R),
    /// Short of either.
    Cut,
}
