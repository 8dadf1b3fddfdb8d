//! The two machines that QEMU emulates for us, and their QEMU options and kernel arguments.

use std::str::FromStr;
use std::{env, thread};

use crate::{ARM_HOST_VARIABLE, FindError, Version, sys};

const X86_CPU: &str = "EPYC,+svm,+npt";
const WITHOUT_XSAVE: &str = ",-xsave,-xsaveopt,-xsavec,-xgetbv1,-avx,-avx2,-fma,-f16c";
/// Linux's number for CMPXCHG16B. Neither the host's kernel nor KVM's guests then see it in CPUID,
/// but a program that uses it without asking still runs.
const WITHOUT_CMPXCHG16B: &str = "clearcpuid=141";
/// The architected cipher of pointer authentication, and the vector extensions' state, are slow.
const VHE_CPU: &str = "max,pauth-impdef=on,sve=off,sme=off";
/// An Armv8.0 core, so it has no VHE. Unlike later ones, it runs AArch32 at EL1.
const NVHE_CPU: &str = "cortex-a57";

/// QEMU's PMU counts instructions only if they also drive the clock, here at one a nanosecond.
/// With `sleep=off` the clock would race whenever the machine is idle: waits for the outside
/// would time out, and each periodic thread would spin.
const INSTRUCTION_CLOCK: &str = "shift=0,sleep=on";

const X86_ARGUMENTS: &[&str] = &[
    "console=ttyS0 reboot=t",
    // The emulated CPU reads this machine's TSC. The kernel's checks of it and of the timer's
    // wiring measure only how busy this machine is, and would take the TSC away from KVM's guests.
    "tsc=reliable no_timer_check",
    // These only shorten the boot.
    "8250.nr_uarts=1 i8042.nokbd i8042.noaux",
];

/// Which arm64 machine to emulate. The default has a PMU, VHE and a GICv3.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Arm64 {
    /// The CPU has no PMU.
    pub no_pmu: bool,
    /// The CPU has no Virtualization Host Extensions. Only that one runs 32-bit kernels.
    pub nvhe: bool,
    /// The interrupt controller is a GICv2.
    pub gicv2: bool,
}

impl Arm64 {
    /// The machine that `TPROF_ARM_HOST` describes, with any of `no-pmu`, `nvhe` and `gicv2`.
    pub fn from_environment() -> Result<Self, FindError> {
        env::var_os(ARM_HOST_VARIABLE).unwrap_or_default().to_string_lossy().parse()
    }
}

impl FromStr for Arm64 {
    type Err = FindError;

    fn from_str(list: &str) -> Result<Self, FindError> {
        let mut machine = Self::default();
        for word in list.split(',').filter(|word| !word.is_empty()) {
            match word {
                "no-pmu" => machine.no_pmu = true,
                "nvhe" => machine.nvhe = true,
                "gicv2" => machine.gicv2 = true,
                _ => return Err(FindError::UnknownVariant(word.to_owned())),
            }
        }
        Ok(machine)
    }
}

#[derive(Clone, Copy, Debug, Hash)]
pub(crate) enum Board {
    X86,
    Arm64(Arm64),
}

impl Board {
    pub fn is_native(self) -> bool {
        matches!(self, Self::Arm64(_)) == cfg!(target_arch = "aarch64")
    }

    pub fn program(self) -> &'static str {
        match self {
            Self::X86 => "qemu-system-x86_64",
            Self::Arm64(_) => "qemu-system-aarch64",
        }
    }

    /// The folders that `tools/setup` may fill with a kernel for it, best first.
    pub fn cached_kernels(self) -> [&'static str; 2] {
        match self {
            Self::X86 => ["6.12-cloud", "distribution"],
            Self::Arm64(_) => ["6.12-cloud-arm64", "distribution-arm64"],
        }
    }

    /// What the kernel needs for the ports, the disks and KVM, which on arm64 cannot be a module.
    pub fn drivers(self) -> &'static [&'static str] {
        match self {
            Self::X86 => &["virtio_pci", "virtio_console", "virtio_blk", "kvm_amd"],
            Self::Arm64(_) => &["virtio_pci", "virtio_console", "virtio_blk"],
        }
    }

    /// How many CPUs can each have a thread of QEMU's, and a core for it. Those that count
    /// instructions share one thread.
    pub fn max_cpus(self, qemu: Version) -> u32 {
        if !matches!(self, Self::X86) || qemu.runs_stale_code() {
            return 1;
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        cores.try_into().unwrap_or(u32::MAX)
    }

    /// QEMU's options for the CPU and the machine.
    pub fn options(self, qemu: Version) -> Vec<String> {
        let options = match self {
            Self::X86 => format!(
                "-accel tcg,thread=multi -cpu {X86_CPU}{hidden} \
                 -machine q35,sata=off,smbus=off,vmport=off",
                hidden = if qemu.misses_xsetbv() { WITHOUT_XSAVE } else { "" },
            ),
            Self::Arm64(Arm64 { no_pmu, nvhe, gicv2 }) => format!(
                "-accel tcg -icount {INSTRUCTION_CLOCK} -cpu {cpu},pmu={pmu} \
                 -machine virt,virtualization=on,gic-version={gic}",
                cpu = if nvhe { NVHE_CPU } else { VHE_CPU },
                pmu = if no_pmu { "off" } else { "on" },
                gic = if gicv2 { 2 } else { 3 },
            ),
        };
        options.split(' ').map(Into::into).collect()
    }

    pub fn kernel_arguments(self, qemu: Version) -> String {
        match self {
            Self::X86 => {
                let mut arguments = vec![X86_ARGUMENTS.join(" ")];
                // Left to itself, the kernel times the TSC against emulated devices. On a busy
                // machine that fails, and it then does without a TSC.
                arguments.extend(sys::tsc_khz().map(|khz| format!("tsc_early_khz={khz}")));
                if qemu.corrupts_flags_in_cmpxchg16b() {
                    arguments.push(WITHOUT_CMPXCHG16B.to_owned());
                }
                arguments.join(" ")
            }
            // No device here needs a bounce buffer, or contiguous memory set aside.
            Self::Arm64(_) => "console=ttyAMA0 swiotlb=noforce cma=0 8250.nr_uarts=0".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_words_reach_qemu() {
        let qemu = Version::parse("QEMU emulator version 10.0.0").unwrap();
        let options = Board::Arm64("gicv2,no-pmu".parse().unwrap()).options(qemu).join(" ");
        assert!(options.contains(",pmu=off ") && options.ends_with("gic-version=2"), "{options}");
        assert_eq!("".parse::<Arm64>().unwrap(), Arm64::default());
        let refused = "nvhe,pmu=on".parse::<Arm64>();
        assert!(matches!(refused, Err(FindError::UnknownVariant(it)) if it == "pmu=on"));
    }
}
