//! Guest addresses, and the traits through which guest memory arrives.
//!
//! A read copies, because the guest may change its memory at any time. Reads often fail, and need
//! no explanation, so a failure is `None` and not an error.

use std::fmt;
use std::ops::Add;

use serde::{Deserialize, Serialize};

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        /// Wraps, as the processor's address arithmetic does.
        impl Add<u64> for $name {
            type Output = Self;

            fn add(self, offset: u64) -> Self {
                Self(self.0.wrapping_add(offset))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    };
}

address! {
    /// A guest-virtual address.
    VirtAddr
}

address! {
    /// A guest-physical address.
    PhysAddr
}

/// The guest's RAM.
pub trait PhysicalMemory {
    /// Fills `into` from `at`, or gives `None` if any of it is not RAM.
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()>;
}

/// Memory as the guest's code sees it. Integers are little-endian.
pub trait VirtualMemory {
    /// Fills `into` from `at`, or gives `None` if any of it is not mapped to RAM.
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()>;

    /// Like [`PhysicalMemory::read`], for RAM that is known only by its physical address. A copy
    /// of some pages has none.
    fn read_physical(&self, _at: PhysAddr, _into: &mut [u8]) -> Option<()> {
        None
    }

    /// Where `at` leads, if that is known.
    fn to_physical(&self, _at: VirtAddr) -> Option<PhysAddr> {
        None
    }

    /// Reads one byte.
    fn read_u8(&self, at: VirtAddr) -> Option<u8> {
        read_array(self, at).map(u8::from_le_bytes)
    }

    /// Reads two bytes.
    fn read_u16(&self, at: VirtAddr) -> Option<u16> {
        read_array(self, at).map(u16::from_le_bytes)
    }

    /// Reads four bytes.
    fn read_u32(&self, at: VirtAddr) -> Option<u32> {
        read_array(self, at).map(u32::from_le_bytes)
    }

    /// Reads eight bytes.
    fn read_u64(&self, at: VirtAddr) -> Option<u64> {
        read_array(self, at).map(u64::from_le_bytes)
    }
}

/// Reads `N` 64-bit words.
pub(crate) fn words<const N: usize>(memory: &impl VirtualMemory, at: u64) -> Option<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    memory.read(VirtAddr(at), bytes.as_flattened_mut())?;
    Some(bytes.map(u64::from_le_bytes))
}

fn read_array<const N: usize>(
    memory: &(impl VirtualMemory + ?Sized),
    at: VirtAddr,
) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    memory.read(at, &mut bytes)?;
    Some(bytes)
}
