//! The kinds of processor that a guest may have.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The architecture of a kernel or a program. All are little-endian.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Arch {
    /// x86-64, or the 32-bit x86 of a Multiboot or PVH kernel.
    #[default]
    X86,
    /// AArch64.
    Arm64,
    /// 32-bit Arm.
    Arm,
}

impl Arch {
    /// Whether a kernel of this architecture can run such a program.
    pub fn runs(self, program: Self) -> bool {
        self == program || (self, program) == (Self::Arm64, Self::Arm)
    }

    /// Debian's name for it, in the paths of libraries and cross tools.
    pub fn triple(self) -> &'static str {
        match self {
            Self::X86 => "x86_64-linux-gnu",
            Self::Arm64 => "aarch64-linux-gnu",
            Self::Arm => "arm-linux-gnueabihf",
        }
    }

    /// Where an Arm kernel that names no address is loaded: where QEMU puts it.
    pub fn raw_load_address(self) -> u64 {
        match self {
            Self::X86 => 0,
            Self::Arm64 => 0x4008_0000,
            Self::Arm => 0x4001_0000,
        }
    }

    /// The addresses at which Linux may be linked (each architecture's `asm/memory.h`, and
    /// Documentation/arch/x86/x86_64/mm.rst).
    pub(crate) const fn linux_window(self) -> Range<u64> {
        match self {
            Self::X86 => 0xffff_ffff_8000_0000..0xffff_ffff_c000_0000,
            Self::Arm64 => 0xfff0_0000_0000_0000..0xffff_ffff_0000_0000,
            Self::Arm => 0x4000_0000..0xffff_0000,
        }
    }

    /// Linux is always a multiple of this from where it was linked.
    pub(crate) const fn slide_alignment(self) -> u64 {
        match self {
            // A large page, as `CONFIG_PHYSICAL_ALIGN` and `PHYS_OFFSET` must be.
            Self::X86 | Self::Arm => 2 << 20,
            // KASLR moves it by 2 MiB, but keeps the low bits of its physical address.
            Self::Arm64 => 64 << 10,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::X86 => "x86",
            Self::Arm64 => "arm64",
            Self::Arm => "32-bit Arm",
        })
    }
}
