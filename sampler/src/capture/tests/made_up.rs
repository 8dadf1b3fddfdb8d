//! A made-up Linux, whose task `dd` has called into the kernel from its C library, and copies of
//! its vCPU. `tests/allocation.rs` uses it too.

use std::rc::Rc;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::GuestOs;
use tprof_introspect::os::linux::{Linux, testing as records};
use tprof_introspect::paging;
use tprof_introspect::unwind::arm64;
use tprof_introspect::unwind::x86_64::testing::{self as code, TEXT, within};

use super::{
    Architecture, Arm64, Arm64Register, Description, Guest, GuestMemory, Vcpu, X86_64, X86Register,
};

const KERNEL_STACK: u64 = 0xffff_c900_0000_0000;
/// The library is mapped at 0x1000..0x3000, and anonymous memory at 0x9000..0xa000.
const LIBRARY: u64 = 0x1000;
const USER_STACK: u64 = 0x9000;
/// The frames in the library, innermost first.
pub const USER_FRAMES: [u64; 2] = [0x1100, 0x2020];
/// ORC entries: two functions with nothing on the stack, and entry code under a `pt_regs`.
const ORC: [(i16, i16, u16); 3] = [(8, 0, 0x205), (8, 0, 0x205), (0, 0, 0xb05)];

/// The frames in the kernel, innermost first.
pub fn kernel_frames() -> [u64; 3] {
    [0, 1, 2].map(within)
}

pub fn linux() -> Guest {
    let (rules, layout) = (code::without_kaslr(&ORC).0, Some(records::without_kaslr().0));
    let linux = Linux { locator: None, rules, layout, panic_cpu: None, tainted_mask: None };
    Guest::new(Description::new(TEXT..TEXT + 0x1000, GuestOs::Linux(Box::new(linux)), &[]))
}

/// Each region's address and bytes.
struct Regions(Vec<(u64, Vec<u8>)>);

impl Regions {
    fn new() -> Self {
        Self(vec![
            (records::BASE, records::without_kaslr().1),
            (TEXT, code::without_kaslr(&ORC).1),
            (KERNEL_STACK, vec![0; 0x1000]),
            (LIBRARY, vec![0xcc; 0x2000]),
            (USER_STACK, vec![0; 0x1000]),
        ])
    }

    /// The index of the region that holds `address`, and the offset in it.
    fn find(&self, address: u64) -> Option<(usize, usize)> {
        self.0.iter().enumerate().find_map(|(index, (start, bytes))| {
            let offset = usize::try_from(address.checked_sub(*start)?).ok()?;
            (offset < bytes.len()).then_some((index, offset))
        })
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        let (index, offset) = self.find(address).unwrap();
        self.0[index].1[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn put(&mut self, address: u64, words: &[u64]) {
        self.write(address, &Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes())));
    }
}

/// Memory that was copied by virtual address, so no page table is read.
#[derive(Clone)]
pub struct Memory {
    regions: Rc<Regions>,
    /// Whether it is seen through the user's tables of page-table isolation.
    hides_kernel: bool,
}

impl VirtualMemory for Memory {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        if self.hides_kernel && at.0.cast_signed() < 0 {
            return None;
        }
        let (index, offset) = self.regions.find(at.0)?;
        into.copy_from_slice(self.regions.0[index].1.get(offset..offset + into.len())?);
        Some(())
    }
}

impl GuestMemory<paging::x86_64::Paging> for Memory {
    fn through(&self, paging: paging::x86_64::Paging) -> impl VirtualMemory {
        Self { hides_kernel: paging.without_isolation().is_some(), ..self.clone() }
    }
}

impl GuestMemory<paging::arm::Paging> for Memory {
    fn through(&self, paging: paging::arm::Paging) -> impl VirtualMemory {
        Self { hides_kernel: paging.without_isolation().is_some(), ..self.clone() }
    }
}

pub struct CopiedVcpu<A: Architecture> {
    pub registers: A::Registers,
    pub code_bits: u32,
    is_user: bool,
    others: Vec<(A::Register, u64)>,
    paging: A::Paging,
    memory: Memory,
}

impl<A> Vcpu for CopiedVcpu<A>
where
    A: Architecture<Register: PartialEq>,
    Memory: GuestMemory<A::Paging>,
{
    type Arch = A;
    type Memory = Memory;

    fn ip(&mut self) -> VirtAddr {
        A::ip(&self.registers)
    }

    fn is_user(&mut self) -> bool {
        self.is_user
    }

    fn code_bits(&mut self) -> u32 {
        self.code_bits
    }

    fn registers(&mut self) -> A::Registers {
        self.registers
    }

    fn register(&mut self, register: A::Register) -> Option<u64> {
        self.others.iter().find(|it| it.0 == register).map(|it| it.1)
    }

    fn paging(&mut self) -> A::Paging {
        self.paging
    }

    fn guest_memory(&self) -> Memory {
        self.memory.clone()
    }
}

/// Stopped in the kernel, or before the call. User code runs under page-table isolation.
pub fn x86_64(is_user: bool) -> CopiedVcpu<X86_64> {
    let (mut regions, [leaf, middle, entry], [ip, caller]) =
        (Regions::new(), kernel_frames(), USER_FRAMES);
    regions.put(KERNEL_STACK, &[middle, entry]);
    // In `pt_regs`, rbp is word 4 and the frame for IRET starts at word 16.
    regions.put(KERNEL_STACK + 16 + 4 * 8, &[USER_STACK]);
    regions.put(KERNEL_STACK + 16 + 16 * 8, &[ip, 0x33, 0x202, USER_STACK, 0x2b]);
    regions.put(USER_STACK, &[0, caller]);
    regions.write(caller - 5, &[0xe8, 0, 0, 0, 0]);
    let (registers, gs, cr3) = match is_user {
        true => (code::at(ip, USER_STACK, USER_STACK), X86Register::KernelGsBase, 0x3000),
        false => (code::at(leaf, KERNEL_STACK, 0), X86Register::GsBase, 0x2000),
    };
    let paging = paging::x86_64::Paging::new(1 << 31, cr3, 0, 1 << 10);
    let memory = Memory { regions: Rc::new(regions), hides_kernel: false };
    CopiedVcpu {
        registers,
        code_bits: 64,
        is_user,
        others: vec![(gs, records::PER_CPU)],
        paging,
        memory,
    }
}

/// The same on arm64.
pub fn arm64(is_user: bool) -> CopiedVcpu<Arm64> {
    const BL: u32 = 0x9400_0000;
    let (mut regions, [leaf, middle, entry], [ip, caller]) =
        (Regions::new(), kernel_frames(), USER_FRAMES);
    for call in [leaf, middle - 4, entry - 4, ip, caller - 4] {
        regions.write(call, &BL.to_le_bytes());
    }
    // `pt_regs` has X29, X30, SP, PC and PSTATE from word 29, and a blank frame record at 304.
    let saved = KERNEL_STACK + 32;
    regions.put(KERNEL_STACK, &[KERNEL_STACK + 16, middle, saved + 304, entry]);
    regions.put(saved + 29 * 8, &[USER_STACK, 0, USER_STACK, ip, 0]);
    regions.put(USER_STACK, &[0, caller]);
    let (ip, sp, other, asid) = match is_user {
        true => (ip, USER_STACK, (Arm64Register::Tpidr, records::PER_CPU), 1),
        false => {
            (leaf, KERNEL_STACK, (Arm64Register::Walk(arm64::Register::SpEl0), records::TASK), 0)
        }
    };
    let registers = arm64::Registers { ip, sp, fp: sp, lr: 0 };
    let paging = paging::arm::Paging::aarch64(1, 16 << 16 | 16, 0, asid << 48);
    let memory = Memory { regions: Rc::new(regions), hides_kernel: false };
    CopiedVcpu { registers, code_bits: 64, is_user, others: vec![other], paging, memory }
}
