//! The exits that need the vCPU's state to be served.

use super::trap::Hit;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// The vCPU has written these bytes to this port, as a trap would: see `find_trap`.
    Out(u8, [u8; 4]),
    /// It has run into one of our traps, or without one may be in the fallback #GP handler.
    Trap(Option<Hit>),
    /// Read this MSR, or write this value to it.
    Msr(u32, Option<u64>),
}
