//! A guest's thread, in any operating system.

use crate::bytes::c_string;
use crate::memory::{VirtAddr, VirtualMemory};

/// A thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    /// The kernel's record of it.
    pub address: VirtAddr,
    /// Its process's id. Linux calls that `tgid`, and gives its idle tasks zero.
    pub pid: u32,
    /// Its own id, which Linux calls `pid`.
    pub tid: u32,
    /// Its name, padded with zeros.
    pub comm: [u8; Self::NAME_BYTES],
    /// Its `mm_struct`, in Linux. A kernel thread has none.
    pub mm: Option<VirtAddr>,
}

impl Task {
    /// Room for FreeBSD's names, which are the longest.
    pub const NAME_BYTES: usize = 20;

    /// Reads the name in an array of `length` bytes.
    pub(super) fn read_name(
        memory: &impl VirtualMemory,
        at: VirtAddr,
        length: usize,
    ) -> Option<[u8; Self::NAME_BYTES]> {
        let mut name = [0; _];
        memory.read(at, &mut name[..length])?;
        // The end of an earlier, longer name may follow the terminator.
        let end = c_string(&name, length).len();
        name[end..].fill(0);
        Some(name)
    }
}
