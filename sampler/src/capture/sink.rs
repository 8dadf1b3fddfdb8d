//! Where capture puts what it finds.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::unwind::Frame;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::code::Code;
use crate::ring::MapFile;

/// A thread, as its kernel names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RawTask {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) comm: [u8; Task::NAME_BYTES],
}

impl From<Task> for RawTask {
    fn from(Task { pid, tid, comm, .. }: Task) -> Self {
        Self { pid, tid, comm }
    }
}

/// Takes one sample's frames, innermost first.
pub(crate) trait FrameSink {
    /// Adds a frame. Whatever else is to be kept of its `code` must be read from `memory` now.
    fn push(
        &mut self,
        frame: Frame,
        is_user: bool,
        code: Option<Code>,
        memory: &impl VirtualMemory,
    );

    /// Adds a return address in the last frame's code, without copying that code's identity again.
    /// If it returns false, the frame goes to [`Self::push`].
    fn push_in_same_code(&mut self, _: VirtAddr) -> bool {
        false
    }

    /// Keeps the perf map that is to name the sample's [`Code::Anonymous`]. False if it cannot.
    fn keep_perf_map(&mut self, _: &MapFile<'_>) -> bool {
        false
    }

    fn set_task(&mut self, task: Option<RawTask>);

    /// Says whether the outermost frame has callers that could not be found.
    fn set_cut(&mut self, is_cut: bool);

    /// Says that the innermost frame ran as 16 or 32-bit code.
    fn set_narrow_bits(&mut self, _: u32) {}
}
