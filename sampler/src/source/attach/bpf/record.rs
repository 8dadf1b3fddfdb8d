//! What the sampling program works in, and what it sends.

use tprof_sys::Reading;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::source::attach::state::Piece;

/// The most values that are read from KVM for a sample.
pub(super) const MAX_FIELDS: usize = 10;
/// For the pieces of one sample. perf's records have a 16-bit length.
pub(super) const PIECE_ROOM: usize = 56 << 10;

/// One vCPU's value in the program's map. Room for the pieces follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Workspace {
    /// The host's address of each [`Field`], or zero.
    pub(super) fields: [u64; MAX_FIELDS],
    /// The guest's addresses of this CPU's variables, or zero.
    pub(super) task_variable: u64,
    pub(super) irq_top_variable: u64,
    pub(super) on_irq_variable: u64,

    /// The first word of the last piece, or zero if that could not be copied.
    pub(super) word: u64,
    /// The guest's page that was translated last, and the VMM's address of it.
    pub(super) page: u64,
    pub(super) page_in_vmm: u64,
    pub(super) mm: u64,
    /// The physical address of the task's page tables.
    pub(super) user_root: u64,

    pub(super) head: Head,
}

/// The start of a sample. Pieces of the guest's memory follow: each is its virtual address, its
/// length, and that many bytes, padded to a whole word.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    /// The vCPU's index, and in the upper half the event's.
    pub(super) cookie: u64,
    pub(super) began_ns: u64,
    pub(super) count: Reading,
    /// The bytes of all pieces.
    pub(super) length: u64,
    /// Where the copy of the kernel's stack starts, and the top of the task's. Zero if unknown.
    pub(super) stack_start: u64,
    pub(super) stack_top: u64,
    /// Where the copy of the user's stack starts, or zero.
    pub(super) user_sp: u64,

    /// The rest are [`Field`]s, and keep their first value if they are not read.
    pub(super) registers: [u64; 34],
    pub(super) ip: u64,
    /// On x86, a bit for each register that KVM has fetched.
    pub(super) available: u64,
    /// Whether the interrupt has come while the guest ran.
    pub(super) in_guest: u64,
    pub(super) is_nested: u64,
    /// `KVM_MP_STATE_*`.
    pub(super) run_state: u64,
    /// The CPU's code for the last exit.
    pub(super) exit: u64,
    /// Values that stay the same until the guest's kernel stops.
    pub(super) boot: [u64; 2],
}

/// A value of KVM's that goes into the [`Head`].
#[derive(Clone, Copy)]
pub(super) struct Field {
    /// Its offset there.
    pub(super) to: usize,
    pub(super) length: usize,
    /// Its address in the host's kernel. Zero if this vCPU does without it.
    pub(super) from: u64,
}

/// The head of a sample, and its pieces.
pub(super) fn parse(bytes: &[u8]) -> Option<(Head, Vec<Piece<'_>>)> {
    let (head, rest) = Head::read_from_prefix(bytes).ok()?;
    let mut rest = rest.get(..usize::try_from(head.length).ok()?)?;
    let next = || {
        let ([address, length], data) = <[u64; 2]>::read_from_prefix(rest).ok()?;
        let length = usize::try_from(length).ok()?;
        rest = data.get(length.checked_next_multiple_of(size_of::<u64>())?..)?;
        Some((address, &data[..length]))
    };
    Some((head, std::iter::from_fn(next).collect()))
}
