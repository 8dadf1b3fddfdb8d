//! A sample as it crosses the ring.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::{Frame, MAX_FRAMES};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::capture::{Code, RawTask};

/// The most frames in a sample.
pub(crate) const MAX_SAMPLE_FRAMES: usize = 2 * MAX_FRAMES;

// The low bits of a frame's second word.
const IS_RETURN: u64 = 1;
const IS_USER: u64 = 2;
const HAS_CODE: u64 = 4;
const IS_ON_HOST: u64 = 8;
/// The width of the code, as a number: 16, 32, or 0 for 64.
const NARROW_BITS: u64 = 16 | 32;
const FLAGS: u64 = 63;

/// The hash of a [`Code`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CodeId(pub(super) u64);

impl CodeId {
    pub(crate) fn of(code: &Code) -> Self {
        Self(FxBuildHasher.hash_one(code) & !FLAGS)
    }
}

/// A sample.
#[derive(Clone, Debug, Default)]
pub(crate) struct RawSample {
    pub(crate) time_ns: u64,
    pub(crate) event: u16,
    /// How many equal samples it is, if they have been merged.
    pub(crate) weight: Option<u64>,
    /// How many periods it stands for, if a pacer has said.
    pub(crate) periods: Option<u64>,
    pub(crate) data_address: Option<u64>,
    /// Its vCPU, if that is not the ring's. It then has no data address.
    pub(crate) cpu: Option<u32>,
    pub(crate) task: Option<RawTask>,
    pub(crate) is_cut: bool,
    /// Leaf first.
    pub(crate) frames: Vec<PackedFrame>,
}

/// A frame's address, then its [`CodeId`] and flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct PackedFrame([u64; 2]);

impl PackedFrame {
    /// Somewhere in the VMM. A sample without frames is taken to have this one.
    pub(crate) const VMM: Self = Self([0, IS_ON_HOST]);

    pub(super) fn new(frame: Frame, is_user: bool, code: Option<CodeId>) -> Self {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let code = code.map_or(0, |id| id.0 | HAS_CODE);
        Self([frame.address.0, code | flag(IS_USER, is_user) | flag(IS_RETURN, frame.is_return)])
    }

    #[cfg(test)]
    pub(crate) fn at(address: u64) -> Self {
        Self([address, 0])
    }

    pub(crate) fn address(self) -> VirtAddr {
        VirtAddr(self.0[0])
    }

    pub(crate) fn unpack(self) -> RawFrame {
        let Self([address, word]) = self;
        RawFrame {
            frame: Frame { address: VirtAddr(address), is_return: word & IS_RETURN != 0 },
            is_user: word & IS_USER != 0,
            is_on_host: word & IS_ON_HOST != 0,
            narrow_bits: u32::try_from(word & NARROW_BITS).ok().filter(|&bits| bits != 0),
            code: (word & HAS_CODE != 0).then_some(CodeId(word & !FLAGS)),
        }
    }

    /// The same place in other `code`.
    pub(crate) fn in_code(self, code: CodeId) -> Self {
        Self([self.0[0], self.0[1] & FLAGS | code.0])
    }

    /// Another instruction in the same code.
    pub(crate) fn moved_to(self, address: u64) -> Self {
        Self([address, self.0[1]])
    }

    /// A return address in the same code.
    pub(crate) fn returning_to(self, address: VirtAddr) -> Self {
        Self([address.0, self.0[1] | IS_RETURN])
    }
}

/// One of a sample's frames.
pub(crate) struct RawFrame {
    pub(crate) frame: Frame,
    pub(crate) is_user: bool,
    pub(crate) is_on_host: bool,
    pub(crate) narrow_bits: Option<u32>,
    pub(crate) code: Option<CodeId>,
}

impl RawSample {
    /// Notes that the innermost frame ran as 16 or 32-bit code.
    pub(crate) fn set_narrow_bits(&mut self, bits: u32) {
        if let Some(PackedFrame([_, word])) = self.frames.first_mut() {
            *word = *word & !NARROW_BITS | u64::from(bits);
        }
    }

    /// Notes that the frames so far are the host's, and not the guest's.
    pub(crate) fn set_on_host(&mut self) {
        self.frames.iter_mut().for_each(|PackedFrame([_, word])| *word |= IS_ON_HOST);
    }

    /// Adds the caller of the last frame, if there is room.
    pub(crate) fn push(&mut self, frame: PackedFrame) {
        if self.frames.len() < MAX_SAMPLE_FRAMES {
            self.frames.push(frame);
        }
    }
}
