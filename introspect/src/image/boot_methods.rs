//! The ways to start a kernel that is not a bzImage.
//!
//! One file may offer several: a `vmlinux` has Linux's 64-bit entry and often a PVH note.

use super::elf::{self, Elf};
use super::load::pvh_entry;
use super::{Boot, ImageError, multiboot};
use crate::os::OsKind;

/// The ways to start one file.
#[derive(Default)]
pub(super) struct BootMethods {
    /// The best first.
    offered: Vec<Boot>,
    /// Its entry point is then 32-bit code, which only looks like a plain entry.
    is_multiboot_2_only: bool,
}

impl BootMethods {
    /// `elf` is `file` parsed, if it is an ELF.
    pub fn of(file: &[u8], elf: Option<&Elf<'_>>, os: OsKind) -> Self {
        let multiboot = multiboot::Header::find(file).map(|_| Boot::Multiboot);
        let pvh = elf.and_then(pvh_entry).map(|_| Boot::Pvh);
        let entry = (elf.is_some() && elf::is_64_bit(file)).then_some(Boot::Elf);
        let order = if os.is_bare() { [multiboot, pvh, entry] } else { [multiboot, entry, pvh] };
        Self {
            offered: order.into_iter().flatten().collect(),
            is_multiboot_2_only: os.is_bare()
                && multiboot.or(pvh).is_none()
                && multiboot::has_version_2(file),
        }
    }

    /// An ELF that starts at its entry point, and in no other way.
    pub fn plain_entry() -> Self {
        Self { offered: vec![Boot::Elf], ..Self::default() }
    }

    /// Refuses an ELF that cannot be started in any way.
    pub fn check(&self) -> Result<(), ImageError> {
        match (self.offered.is_empty(), self.is_multiboot_2_only) {
            (true, true) => Err(ImageError::Multiboot2),
            (true, false) => Err(ImageError::No32BitEntry),
            (false, _) => Ok(()),
        }
    }

    pub fn choose(&self, asked: Option<Boot>) -> Result<Option<Boot>, ImageError> {
        match asked {
            None if self.is_multiboot_2_only => Err(ImageError::Multiboot2),
            None => Ok(self.offered.first().copied()),
            Some(asked) if self.offered.contains(&asked) => Ok(Some(asked)),
            Some(asked) => Err(ImageError::NotOffered { asked, offered: self.offered.clone() }),
        }
    }
}
