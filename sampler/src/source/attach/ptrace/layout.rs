//! Guesses where a guest's RAM lies in its VMM, which only KVM and the VMM know.
//!
//! A PC has RAM from address 0 up to a hole for devices, and the rest from 4 GiB on. A guess is
//! right if the vCPU's page tables then lead to its code and to its code segment's descriptor.
//! Linux puts the tables of that descriptor at the top of RAM, so both parts are put to the test.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::AddressSpace;
use tprof_sys::ptrace::VcpuRegisters;
use tprof_sys::{Process, ProcessMapping};

use crate::source::attach::ram::{Ram, Slot};

const HIGH_RAM: u64 = 4 << 30;
/// Where the hole starts in QEMU's machines, Firecracker, cloud-hypervisor, crosvm and kvmtool.
const HOLES: [u64; 5] = [0x8000_0000, 0xb000_0000, 0xc000_0000, 0xd000_0000, 0xe000_0000];
const LEAST_RAM: u64 = 2 << 20;
/// Only the largest mappings are tried.
const MAX_MAPPINGS: usize = 16;

/// Every way in which RAM may lie in `mappings`.
fn guesses(mappings: &[ProcessMapping]) -> Vec<Vec<Slot>> {
    let data = mappings
        .iter()
        .filter(|it| it.is_data)
        .map(|it| (it.range.end - it.range.start, it.range.start));
    let mut large: Vec<_> = data.filter(|it| it.0 >= LEAST_RAM).collect();
    large.sort_unstable_by(|a, b| b.cmp(a));
    large.truncate(MAX_MAPPINGS);
    let low = |size, host| Slot { guest: 0..size, host };
    let high = |size, host| Slot { guest: HIGH_RAM..HIGH_RAM + size, host };
    let mut all = Vec::new();
    for &(size, start) in &large {
        all.extend((size <= HOLES[HOLES.len() - 1]).then(|| vec![low(size, start)]));
        for hole in HOLES.into_iter().filter(|&it| it < size) {
            all.push(vec![low(hole, start), high(size - hole, start + hole)]);
            // Linux joins two mappings that touch, and puts the later one first.
            all.push(vec![low(hole, start + size - hole), high(size - hole, start)]);
        }
        let others = large.iter().filter(|it| HOLES.contains(&size) && it.1 != start);
        all.extend(others.map(|it| vec![low(size, start), high(it.0, it.1)]));
    }
    all
}

fn fits(ram: &Ram<'_>, registers: &VcpuRegisters) -> Option<bool> {
    /// Present, not a system's, and code.
    const CODE_SEGMENT: u64 = 1 << 47 | 1 << 44 | 1 << 43;
    const IS_64_BIT: u32 = 53;
    let (cpu, system) = (super::cpu(registers), &registers.system);
    let memory = AddressSpace::new(ram, cpu.paging);
    let descriptor =
        memory.read_u64(VirtAddr(system.gdt.base) + u64::from(system.cs.selector & !7))?;
    memory.read_u8(VirtAddr(cpu.registers.ip))?;
    Some(
        descriptor & CODE_SEGMENT == CODE_SEGMENT
            && descriptor >> IS_64_BIT & 1 == u64::from(system.cs.l),
    )
}

/// The RAM on which all the guesses that fit a paused vCPU agree.
pub(super) fn guess(
    process: &Process,
    mappings: &[ProcessMapping],
    registers: &VcpuRegisters,
) -> Option<Vec<Slot>> {
    let fitting = guesses(mappings)
        .into_iter()
        .filter(|it| fits(&Ram::new(process, it, None), registers) == Some(true));
    fitting.reduce(|a, b| common(&a, &b)).filter(|it| !it.is_empty())
}

fn common(a: &[Slot], b: &[Slot]) -> Vec<Slot> {
    let same = a.iter().zip(b).take_while(|(a, b)| a.host == b.host);
    same.map(|(a, b)| Slot { guest: a.guest.start..a.guest.end.min(b.guest.end), host: a.host })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn mapping(start: u64, size: u64) -> ProcessMapping {
        ProcessMapping {
            range: start..start + size,
            is_data: true,
            is_code: false,
            offset: 0,
            path: String::new(),
        }
    }

    #[test]
    fn ram_may_be_one_mapping_or_two_in_either_order() {
        let low = |host| Slot { guest: 0..3 * GIB, host };
        let high = |host| Slot { guest: 4 * GIB..6 * GIB, host };
        let joined = guesses(&[mapping(10 * GIB, 5 * GIB)]);
        assert!(joined.contains(&vec![low(10 * GIB), high(13 * GIB)]));
        assert!(joined.contains(&vec![low(12 * GIB), high(10 * GIB)]));
        let apart = guesses(&[mapping(GIB, 2 * GIB), mapping(10 * GIB, 3 * GIB)]);
        assert!(apart.contains(&vec![low(10 * GIB), high(GIB)]));
    }

    #[test]
    fn guesses_that_differ_above_the_hole_leave_only_what_is_below_both() {
        let all = guesses(&[mapping(GIB, 5 * GIB)]);
        assert_eq!(common(&all[0], &all[4]), [Slot { guest: 0..2 * GIB, host: GIB }]);
        assert_eq!(common(&all[0], &all[1]), []);
    }
}
