//! QEMU's version, and the bugs that its x86 emulation has in each.

use std::fmt;

/// A release of QEMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version([u32; 3]);

impl Version {
    /// Reads the output of `-version`, such as `QEMU emulator version 7.2.22 (Debian ...)`.
    pub(crate) fn parse(output: &str) -> Option<Self> {
        let (_, rest) = output.split_once("QEMU emulator version ")?;
        let mut numbers = rest.split(|it: char| !it.is_ascii_digit()).map(|it| it.parse().ok());
        Some(Self([numbers.next()??, numbers.next()??, numbers.next()??]))
    }

    fn is_before(self, major: u32, minor: u32) -> bool {
        self < Self([major, minor, 0])
    }

    /// CMPXCHG8B and CMPXCHG16B compute the flags from stale state after POPF, IRET or a VM entry,
    /// so that an operand becomes RFLAGS. Linux's slab allocator has such a sequence.
    pub(crate) fn corrupts_flags_in_cmpxchg16b(self) -> bool {
        self.is_before(8, 0)
    }

    /// Linux patches its running code by way of a temporary `int3`. With a thread for each CPU,
    /// QEMU can still execute that `int3` after it is gone, and the kernel dies. With one thread
    /// for several CPUs, a nested SMP guest does not get through its boot.
    pub(crate) fn runs_stale_code(self) -> bool {
        self.is_before(8, 2)
    }

    /// Whether it can migrate to a file, and from one.
    pub(crate) fn has_file_migration(self) -> bool {
        !self.is_before(8, 2)
    }

    /// KVM is not told of a guest's XSETBV. Linux notices, warns, and turns XSAVE off.
    pub(crate) fn misses_xsetbv(self) -> bool {
        self.is_before(8, 2)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_their_numbers() {
        let version = |text| Version::parse(&format!("QEMU emulator version {text}\nCopyright"));
        let old = version("7.2.22 (Debian 1:7.2+dfsg-7+deb12u18+b3)").unwrap();
        assert_eq!(old.to_string(), "7.2.22");
        assert!(old < version("10.0.2").unwrap() && old > version("7.2.9v7.2.9").unwrap());
        assert_eq!([version("unknown"), Version::parse("")], [None, None]);
    }
}
