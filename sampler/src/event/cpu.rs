//! The host's CPU, as far as it decides what an event's code means.

/// A line of CPUs with event codes of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cpu {
    /// `slots`: whether CPUID lists that architectural event. Older cores reuse its code.
    Intel {
        slots: bool,
    },
    Amd {
        family: u8,
    },
    Arm,
    Other,
}

#[cfg(target_arch = "x86_64")]
impl Cpu {
    pub fn of_host() -> Self {
        /// In leaf 0xA's EBX, where a set bit denies an event. EAX[31:24] is the number of bits.
        const SLOTS_BIT: u32 = 7;
        let cpuid = raw_cpuid::CpuId::new();
        let family = cpuid.get_feature_info().map_or(0, |it| it.family_id());
        match cpuid.get_vendor_info().as_ref().map(|it| it.as_str()) {
            Some("GenuineIntel") => {
                let leaf = raw_cpuid::cpuid!(0xa);
                Self::Intel { slots: leaf.eax >> 24 > SLOTS_BIT && leaf.ebx & 1 << SLOTS_BIT == 0 }
            }
            Some("AuthenticAMD") => Self::Amd { family },
            _ => Self::Other,
        }
    }

    /// The general and the fixed counters that CPUID promises. It does so even in a VM that has
    /// none, so this says nothing until a counter has opened.
    pub fn counters_of_host() -> Option<(u8, u8)> {
        let cpuid = raw_cpuid::CpuId::new();
        if let Self::Amd { .. } = Self::of_host() {
            let features = cpuid.get_extended_processor_and_feature_identifiers()?;
            return Some((if features.has_perf_cntr_extensions() { 6 } else { 4 }, 0));
        }
        let leaf = cpuid.get_performance_monitoring_info()?;
        Some((leaf.number_of_counters(), leaf.fixed_function_counters()))
    }
}

#[cfg(not(target_arch = "x86_64"))]
impl Cpu {
    pub fn of_host() -> Self {
        if cfg!(target_arch = "aarch64") { Self::Arm } else { Self::Other }
    }

    /// Arm's PMCR.N cannot be read in user mode.
    pub fn counters_of_host() -> Option<(u8, u8)> {
        None
    }
}
