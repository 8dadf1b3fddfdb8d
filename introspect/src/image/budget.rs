//! Limits how much a file may expand to, in proportion to its size.
//!
//! A fixed limit cannot tell a bomb from a large kernel: it must be above the largest, and a few
//! KiB then suffice to make us unpack that much. What tells them apart is the ratio. Kernels and
//! initrds pack to between a third and a tenth, and their names take about as much memory as their
//! files have bytes. So whatever expands has a grant, for runs of zeros and for small files, and
//! earns the rest by the bytes that it takes from the file.

/// The bytes that each byte of a file earns.
pub(crate) const MAX_RATIO: u64 = 32;

/// The largest window or dictionary that Linux's build asks for, of zstd and of xz.
pub(super) const MAX_WINDOW: u32 = 128 << 20;

/// The bytes that may still be made.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ByteBudget(u64);

impl ByteBudget {
    pub const fn new(grant: u64) -> Self {
        Self(grant)
    }

    /// With what `bytes` of the file earn.
    pub fn earn(self, bytes: usize) -> Self {
        Self(self.0.saturating_add(MAX_RATIO.saturating_mul(bytes as u64)))
    }

    pub fn bytes(self) -> u64 {
        self.0
    }

    /// What is left after making `bytes`, if they may be made.
    pub fn spend(self, bytes: usize) -> Option<Self> {
        self.0.checked_sub(bytes as u64).map(Self)
    }
}
