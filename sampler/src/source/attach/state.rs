//! Another VMM's vCPU at one moment, as capture sees it.

use std::ops::Range;

use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr, VirtualMemory};
use tprof_introspect::paging::AddressSpace;

use super::ram::Ram;
use super::{Host, Paging, Register, Registers};
use crate::capture::{Architecture, GuestMemory, Vcpu};

/// Some bytes, after their virtual address.
pub(super) type Piece<'a> = (u64, &'a [u8]);

/// What was copied at the time of a sample, for a guest that has run on since.
#[derive(Default)]
pub(super) struct Copies<'a> {
    pub(super) pieces: Vec<Piece<'a>>,
    /// Addresses that will have changed, and so cannot be read unless they were copied.
    pub(super) stale: Vec<Range<u64>>,
}

/// The guest's memory as it is now, behind some copies.
#[derive(Clone, Copy)]
pub(super) struct Memory<'a> {
    pub(super) ram: &'a Ram<'a>,
    pub(super) copies: &'a Copies<'a>,
}

struct View<'a> {
    live: AddressSpace<'a, Ram<'a>, Paging>,
    memory: Memory<'a>,
}

impl GuestMemory<Paging> for Memory<'_> {
    fn through(&self, paging: Paging) -> impl VirtualMemory {
        View { live: AddressSpace::new(self.ram, paging), memory: *self }
    }
}

impl VirtualMemory for View<'_> {
    fn read(&self, mut at: VirtAddr, mut into: &mut [u8]) -> Option<()> {
        let Copies { pieces, stale } = self.memory.copies;
        while !into.is_empty() {
            let copied = pieces.iter().find_map(|(start, bytes)| {
                bytes
                    .get(usize::try_from(at.0.wrapping_sub(*start)).ok()?..)
                    .filter(|it| !it.is_empty())
            });
            let Some(copied) = copied else {
                return stale
                    .iter()
                    .all(|it| !it.contains(&at.0))
                    .then(|| self.live.read(at, into))?;
            };
            let length = copied.len().min(into.len());
            into.split_off_mut(..length)?.copy_from_slice(&copied[..length]);
            at = at + length as u64;
        }
        Some(())
    }

    fn read_physical(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.memory.ram.read(at, into)
    }

    fn to_physical(&self, at: VirtAddr) -> Option<PhysAddr> {
        self.live.to_physical(at)
    }
}

/// The registers that a method has got.
pub(super) struct Cpu {
    pub(super) registers: Registers,
    pub(super) is_user: bool,
    pub(super) code_bits: u32,
    pub(super) paging: Paging,
    /// Those that only some samples need.
    pub(super) others: Vec<(Register, u64)>,
}

pub(super) struct State<'a> {
    pub(super) cpu: Cpu,
    pub(super) memory: Memory<'a>,
}

impl<'a> Vcpu for State<'a> {
    type Arch = Host;
    type Memory = Memory<'a>;

    fn ip(&mut self) -> VirtAddr {
        Host::ip(&self.cpu.registers)
    }

    fn is_user(&mut self) -> bool {
        self.cpu.is_user
    }

    fn code_bits(&mut self) -> u32 {
        self.cpu.code_bits
    }

    fn registers(&mut self) -> Registers {
        self.cpu.registers
    }

    fn register(&mut self, register: Register) -> Option<u64> {
        self.cpu.others.iter().find(|it| it.0 == register).map(|it| it.1)
    }

    fn paging(&mut self) -> Paging {
        self.cpu.paging
    }

    fn guest_memory(&self) -> Memory<'a> {
        self.memory
    }
}
