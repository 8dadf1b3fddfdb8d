//! The vendors and architectures that a PMU may be of.

/// Whose register layout and event codes a PMU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    /// Architectural performance monitoring.
    Intel,
    /// Core performance counters.
    Amd,
}

/// The architecture of a PMU's registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Family {
    /// Architectural performance monitoring.
    Intel,
    /// Core performance counters.
    Amd,
    /// PMUv3.
    Armv8,
    /// PMUv2.
    Armv7,
}

impl Family {
    /// Whether its registers are an [`arm::Register`](crate::arm::Register) each, not MSRs.
    pub fn is_arm(self) -> bool {
        matches!(self, Self::Armv8 | Self::Armv7)
    }
}
