//! How the built-in init calls the VMM. `init/vmm.c` is the other half.
//!
//! A stock kernel has no driver that could carry a command's streams, so init needs none. It
//! writes the 32-bit virtual address of a request in its own memory to [`PORT`], or on Arm to
//! the physical address 0x0905_0000:
//!
//! ```text
//! struct { u32 op; u32 length; i32 result; u32 serial; u8 data[65536]; }
//! ```
//!
//! Before the vCPU goes on, the VMM reads `length` bytes of `data` through the guest's page
//! tables, writes any reply over them, and sets `result` to the reply's length or a negative
//! code. If it cannot reach a page it leaves `result` alone, and init repeats the call with the
//! same `serial`, by which the VMM knows not to act on it twice.
//!
//! The VMM cannot call init. When there is new input or a new window size, or the command is to
//! end, it rings a doorbell: any byte on `/dev/ttyS1`.

/// The I/O port that takes a request's address.
pub const PORT: u16 = 0x600;
/// The size of a request's `data`.
pub const MAX_DATA: usize = 65536;
/// The result of [`Request::ReadStdin`] when there is no input now: init waits for the doorbell.
pub const AGAIN: i32 = -11;
/// The result of a write that nobody will read: the command then finds its pipe broken.
pub const CLOSED: i32 = -32;

/// What init asks or tells. Unless said otherwise, the reply is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// The command is ready for its first instruction. A reply of any byte asks init to hold it
    /// until the kernel has finished the work of its boot.
    Loaded,
    /// The command is about to run, or there is none and the boot is over.
    Started {
        /// Whether init has given up waiting for the kernel.
        is_busy: bool,
    },
    /// Some of the command's output. May follow `Exited`, and may be answered with [`CLOSED`].
    Stdout(&'a [u8]),
    /// The same for its standard error.
    Stderr(&'a [u8]),
    /// Asks for input. The reply is some bytes, none at the end of the input, or [`AGAIN`].
    ReadStdin {
        /// The longest reply that init has room for; at least 1 and at most [`MAX_DATA`].
        most: usize,
    },
    /// The command ended with this status, as a shell would give it.
    Exited(u8),
    /// The next piece of the copy-out stream. A negative result ends the copying.
    CopyOut(&'a [u8]),
    /// Whole records of `/dev/kmsg`.
    Log(&'a [u8]),
    /// The kernel's taint flags.
    Taint(u64),
    /// A reply of any byte asks init to end the command, and then to go on as if it had exited.
    ShouldEnd,
    /// The kernel lacks what it takes to mount the host's files, so the command runs without.
    NotShared,
    /// Asks for the size of the command's terminal. The reply is two `u16`s: rows and columns.
    WindowSize,
    /// Init itself failed, for this reason, and powers off.
    Failed(&'a [u8]),
    /// Nothing more will come; init powers off.
    Finished,
}

impl<'a> Request<'a> {
    /// The request with this `op` and `data`, or `None` if init would never send it.
    pub fn decode(op: u32, data: &'a [u8]) -> Option<Self> {
        Some(match (op, data) {
            _ if data.len() > MAX_DATA => return None,
            (1, &[is_busy]) => Self::Started { is_busy: is_busy != 0 },
            (2, _) => Self::Stdout(data),
            (3, _) => Self::Stderr(data),
            (4, _) => match u32::from_le_bytes(data.try_into().ok()?) as usize {
                most @ 1..=MAX_DATA => Self::ReadStdin { most },
                _ => return None,
            },
            (5, &[status]) => Self::Exited(status),
            (6, _) => Self::CopyOut(data),
            (7, _) => Self::Failed(data),
            (8, []) => Self::Finished,
            (9, []) => Self::Loaded,
            (10, _) => Self::Log(data),
            (11, _) => Self::Taint(str::from_utf8(data).ok()?.trim().parse().ok()?),
            (12, []) => Self::ShouldEnd,
            (13, []) => Self::NotShared,
            (14, []) => Self::WindowSize,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_that_init_never_sends_are_refused() {
        let long = vec![0; MAX_DATA + 1];
        let (nothing, too_much) = (0u32.to_le_bytes(), 65537u32.to_le_bytes());
        for (op, data) in [
            (0, &[][..]),
            (99, &[]),
            (1, &[]),
            (2, &long),
            (4, &[1]),
            (4, &nothing),
            (4, &too_much),
            (5, &[]),
            (5, &[1, 2]),
            (11, b"-1"),
        ] {
            assert_eq!(Request::decode(op, data), None, "op {op}");
        }
    }
}
