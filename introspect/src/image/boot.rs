//! The values of `--boot`.

use std::fmt;
use std::str::FromStr;

/// A way to start a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Boot {
    /// By its Multiboot 1 header.
    Multiboot,
    /// At the entry point of a 64-bit ELF: Linux's 64-bit entry, FreeBSD's, or a bare-metal program's.
    Elf,
    /// At the address in its Xen PVH note.
    Pvh,
}

impl fmt::Display for Boot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Multiboot => "multiboot",
            Self::Elf => "elf",
            Self::Pvh => "pvh",
        })
    }
}

/// A word that names no [`Boot`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a way to boot; give multiboot, elf or pvh")]
#[non_exhaustive]
pub struct UnknownBoot;

impl FromStr for Boot {
    type Err = UnknownBoot;

    fn from_str(word: &str) -> Result<Self, UnknownBoot> {
        let all = [Self::Multiboot, Self::Elf, Self::Pvh];
        all.into_iter().find(|boot| boot.to_string() == word).ok_or(UnknownBoot)
    }
}
