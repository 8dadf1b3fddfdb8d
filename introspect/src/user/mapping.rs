//! What a kernel knows of a process's address space.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::memory::VirtAddr;
use crate::unwind::Frame;

/// What Linux calls the mapping of its vDSO.
pub(crate) const VDSO: &str = "[vdso]";

/// A file's path, as bytes from the guest. Of a longer one the end is kept.
pub type GuestPath = ArrayVec<u8, 256>;

/// One mapping of a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapped {
    /// Its addresses.
    pub range: Range<u64>,
    /// Where in the file its first byte is.
    pub offset: u64,
    /// The file, unless it is anonymous or the vDSO.
    pub file: Option<FileId>,
}

/// Tells open files apart, also after one has gone and its memory has been reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId {
    /// The kernel's record of its name.
    pub dentry: VirtAddr,
    /// The kernel's record of the file system, as it was reached.
    pub mount: VirtAddr,
    /// Its inode's number.
    pub inode: u64,
    /// Its length in bytes.
    pub size: u64,
}

/// The mappings of one process. No call allocates, and each ends quickly whatever the guest
/// holds.
pub trait Mappings {
    /// The mapping that holds `address`.
    fn find(&self, address: VirtAddr) -> Option<Mapped>;

    /// The path of `file`.
    fn path(&self, file: &FileId) -> GuestPath;

    /// Whether `address` is in the vDSO.
    fn is_vdso(&self, _address: VirtAddr) -> bool {
        false
    }

    /// The address that `frame` stands for, if it is in the code of the kernel's probes. For a
    /// return address, the probed function was entered with a stack pointer of at least `entry_sp`.
    fn undo_probe(&self, _frame: Frame, _entry_sp: u64) -> Option<u64> {
        None
    }
}
