//! What differs between instruction sets. Each folder exports the same names.

#[cfg(target_arch = "aarch64")]
pub(crate) mod aarch64;
#[cfg(target_arch = "aarch64")]
pub use aarch64::*;

#[cfg(target_arch = "x86_64")]
pub(crate) mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

use std::fmt::Display;

use kvm_ioctls::Kvm;
use tprof_introspect::memory::{PhysAddr, VirtAddr, VirtualMemory};

use crate::{Error, Ram, Snapshot};

const SMALLEST_PAGE: u64 = 4096;
/// Enough for any one instruction.
const CODE_BYTES: u64 = 15;

pub(crate) fn open_kvm() -> Result<Kvm, Error> {
    let kvm = Kvm::new().map_err(|cause| Error::NoKvm(cause.into()))?;
    let missing = NEEDED_CAPS.into_iter().find(|&(cap, _)| !kvm.check_extension(cap));
    missing.map_or(Ok(kvm), |(_, name)| Err(Error::Lacks(name)))
}

/// Why a kernel cannot be loaded.
fn refuse(why: impl Display) -> Error {
    Error::Load(why.to_string())
}

/// Loads a part of a kernel, or of what it boots with.
fn put(ram: &Ram, at: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
    ram.write(at, bytes).ok_or_else(|| refuse("it does not fit in memory; raise --memory"))
}

impl Cpu {
    pub(crate) fn translate(&mut self, address: VirtAddr) -> Option<PhysAddr> {
        self.paging().translate(&self.ram, address)
    }

    /// The guest's RAM.
    pub fn ram(&self) -> Ram {
        self.ram.clone()
    }

    /// Memory, as it sees it.
    pub fn memory(&mut self) -> AddressSpace<'_, Ram> {
        let paging = self.paging();
        AddressSpace::new(&self.ram, paging)
    }

    /// Writes through its page tables, whatever they permit.
    pub(crate) fn write(&mut self, mut at: VirtAddr, mut bytes: &[u8]) -> Option<()> {
        while !bytes.is_empty() {
            let room = usize::try_from(SMALLEST_PAGE - at.0 % SMALLEST_PAGE).ok()?;
            let (piece, rest) = bytes.split_at(room.min(bytes.len()));
            let physical = self.translate(at)?;
            self.ram.write(physical, piece)?;
            (at, bytes) = (at + piece.len() as u64, rest);
        }
        Some(())
    }

    fn snapshot_with(&mut self, registers: Vec<(String, u64)>, is_reset: bool) -> Snapshot {
        let (ip, is_user, is_idle) = (self.ip(), self.is_user(), self.is_idle());
        let memory = self.memory();
        let code = (0..CODE_BYTES).map_while(|offset| memory.read_u8(ip + offset)).collect();
        Snapshot { ip, is_user, is_idle, is_reset, registers, code }
    }
}

impl Snapshot {
    /// `ram`, as it saw it.
    pub fn memory<'a>(&self, ram: &'a Ram) -> AddressSpace<'a, Ram> {
        AddressSpace::new(ram, self.paging())
    }
}
