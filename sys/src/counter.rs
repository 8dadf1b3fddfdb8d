//! What the host is asked to count.

use std::fmt;

use perf_event_open_sys::bindings as perf;
use serde::{Deserialize, Serialize};

/// A period that never ends. The kernel refuses one with the top bit set.
pub(crate) const NEVER: u64 = 1 << 62;

/// The host's name for something that it can count: the fields of `perf_event_attr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub(crate) kind: u32,
    pub(crate) config: u64,
    pub(crate) config1: u64,
}

impl Counter {
    /// Core cycles.
    pub const CYCLES: Self = Self::hardware(perf::PERF_COUNT_HW_CPU_CYCLES);
    /// Nanoseconds on a host core.
    pub const CPU_CLOCK: Self =
        Self::new(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_CPU_CLOCK as u64);

    /// See perf_event_open(2).
    pub const fn new(kind: u32, config: u64) -> Self {
        Self { kind, config, config1: 0 }
    }

    /// For events that take a second register, such as Intel's offcore responses.
    pub const fn with_config1(self, config1: u64) -> Self {
        Self { config1, ..self }
    }

    /// One of perf's generic hardware events.
    pub const fn hardware(config: u32) -> Self {
        Self::new(perf::PERF_TYPE_HARDWARE, config as u64)
    }

    /// An event by its code in the CPU's manual.
    pub const fn raw(config: u64) -> Self {
        Self::new(perf::PERF_TYPE_RAW, config)
    }

    /// Whether an Arm PMU can count it in its cycle counter.
    pub(crate) fn is_arm_cycles(self) -> bool {
        const CPU_CYCLES: u64 = 0x11;
        match self.kind {
            // The upper half may name a PMU.
            perf::PERF_TYPE_HARDWARE => self.config & perf::PERF_HW_EVENT_MASK as u64 == 0,
            perf::PERF_TYPE_HW_CACHE => false,
            _ => self.config == CPU_CYCLES,
        }
    }

    /// Whether the host's kernel counts it, not its PMU.
    pub fn is_software(self) -> bool {
        self.kind == perf::PERF_TYPE_SOFTWARE
    }
}

impl fmt::Display for Counter {
    /// A raw code is written as perf and `-e` read it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            perf::PERF_TYPE_RAW => write!(f, "r{:04x}", self.config)?,
            kind => write!(f, "type={kind},config={:#x}", self.config)?,
        }
        if self.config1 != 0 {
            write!(f, ",config1={:#x}", self.config1)?;
        }
        Ok(())
    }
}
