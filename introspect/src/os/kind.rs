//! What is known of an operating system without reading its kernel.

use serde::{Deserialize, Serialize};

use crate::Arch;

/// Which operating system a kernel is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OsKind {
    /// Linux.
    Linux,
    /// FreeBSD, on amd64.
    FreeBsd,
    /// A bare-metal program, or a kernel whose insides we do not know.
    #[default]
    Bare,
}

impl OsKind {
    /// Whether there is no operating system that we know.
    pub fn is_bare(self) -> bool {
        self == Self::Bare
    }

    /// Whether it always reads its counters with RDPMC, and so cannot do with RDMSR alone.
    pub fn reads_counters_with_rdpmc(self) -> bool {
        !self.is_bare()
    }

    /// Whether its PMU driver takes only the CPU models that it knows.
    pub fn chooses_pmu_by_model(self) -> bool {
        self == Self::FreeBsd
    }

    /// The start of the kernel's command line.
    pub fn default_arguments(self, arch: Arch) -> Option<&'static str> {
        // A console, early too, and a panic or a reboot that ends the run at once.
        match (self, arch) {
            // On AMD's families up to 15h, the early PCI scan tries every slot of 256 buses, twice.
            (Self::Linux, Arch::X86) => {
                Some("console=ttyS0 earlyprintk=ttyS0 panic=-1 reboot=k pci=noearly")
            }
            // The device tree tells where the early console is.
            (Self::Linux, Arch::Arm64 | Arch::Arm) => Some("console=ttyS0 earlycon panic=-1"),
            (Self::FreeBsd, _) => Some(
                "-h hint.uart.0.at=isa hint.uart.0.port=0x3f8 hint.uart.0.irq=4 \
                 hint.uart.0.flags=0x10 debug.debugger_on_panic=0 kern.panic_reboot_wait_time=0",
            ),
            (Self::Bare, _) => None,
        }
    }

    /// The RAM that it needs beyond the kernel's own: the least, and an ample amount. `loaded` is
    /// the size of its initrd and boot modules.
    pub fn extra_memory(self, cpus: u64, loaded: u64) -> (u64, u64) {
        const MIB: u64 = 1 << 20;
        match self {
            // Linux copies its initrd to a file system that may fill half of the RAM.
            Self::Linux => (2 * loaded + (16 + cpus) * MIB, 4 * loaded + (128 + 8 * cpus) * MIB),
            Self::FreeBsd => (loaded + 64 * MIB, loaded + (256 + 8 * cpus) * MIB),
            Self::Bare => (loaded, loaded + 64 * MIB),
        }
    }

    /// Whether it unpacks an initramfs, and so can run the built-in init and a command.
    pub fn takes_initramfs(self) -> bool {
        self == Self::Linux
    }

    /// Whether its console shows the panics and warnings that [`log`](super::linux::log)
    /// recognises.
    pub fn has_kernel_log(self) -> bool {
        self == Self::Linux
    }
}
