//! A stopped vCPU.
//!
//! Each register takes a system call to read, so it is read only when it is asked for, and only
//! once between two entries.

use kvm_bindings::{KVM_MP_STATE_STOPPED, kvm_guest_debug};
use kvm_ioctls::{VcpuExit, VcpuFd};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::arm::Paging;
use tprof_sys::Kickable;

use super::Registers;
use super::register::{Register, pstate};
use crate::{Ram, Snapshot};

pub(crate) const WFI: u32 = 0xd503_207f;
/// In A32, whatever its condition, and in T32.
const WFI_A32: u32 = 0x0320_f003;
const WFI_T32: u16 = 0xbf30;
const THUMB: u64 = 1 << 5;
/// SCTLR_EL1, TCR_EL1, TTBR0_EL1 and TTBR1_EL1 as a [`Snapshot`] names them.
const PAGING: [(&str, Register); 4] = [
    ("sctlr", Register::SCTLR_EL1),
    ("tcr", Register::TCR_EL1),
    ("ttbr0", Register::TTBR0_EL1),
    ("ttbr1", Register::TTBR1_EL1),
];
/// More registers than any one exit reads.
const CACHE_SIZE: usize = 64;

/// A vCPU, as of its last exit.
#[derive(Debug)]
pub struct Cpu {
    pub(crate) fd: Kickable,
    pub(crate) ram: Ram,
    /// What the next entry is to trap.
    pub(crate) debug: kvm_guest_debug,
    is_32_bit: bool,
    cache: Vec<(Register, u64)>,
}

impl Cpu {
    pub(crate) fn new(fd: VcpuFd, ram: Ram) -> Self {
        let is_32_bit = Register::PSTATE.get(&fd).is_ok_and(|it| it & pstate::AARCH32 != 0);
        let (debug, cache) = (kvm_guest_debug::default(), Vec::with_capacity(CACHE_SIZE));
        Self { fd: Kickable::new(fd), ram, debug, is_32_bit, cache }
    }

    pub(crate) fn run(&mut self) -> Result<VcpuExit<'_>, kvm_ioctls::Error> {
        self.invalidate_cache();
        self.fd.run()
    }

    /// Call it when the registers may have changed.
    pub(crate) fn invalidate_cache(&mut self) {
        self.cache.clear();
    }

    /// Only registers that every vCPU has are asked for, so the call cannot fail.
    pub(crate) fn get(&mut self, register: Register) -> u64 {
        self.cache.iter().find(|it| it.0 == register).map(|it| it.1).unwrap_or_else(|| {
            let value = register.get(&self.fd).unwrap_or(0);
            self.cache_value(register, value);
            value
        })
    }

    pub(crate) fn set(&mut self, register: Register, value: u64) {
        self.cache.retain(|it| it.0 != register);
        if register.set(&self.fd, value).is_ok() {
            self.cache_value(register, value);
        }
    }

    fn cache_value(&mut self, register: Register, value: u64) {
        if self.cache.len() < CACHE_SIZE {
            self.cache.push((register, value));
        }
    }

    /// Whether its kernel is a 32-bit one.
    pub fn is_32_bit(&self) -> bool {
        self.is_32_bit
    }

    /// The address of the next instruction.
    pub fn ip(&mut self) -> VirtAddr {
        VirtAddr(self.get(Register::PC))
    }

    /// Whether it runs unprivileged code.
    pub fn is_user(&mut self) -> bool {
        self.get(Register::PSTATE) & pstate::MODE == 0
    }

    /// Whether it runs 32-bit code, as a program may under a 64-bit kernel.
    pub fn is_in_aarch32(&mut self) -> bool {
        self.get(Register::PSTATE) & pstate::AARCH32 != 0
    }

    /// PSTATE, in the form in which an exception saves it.
    pub fn pstate(&mut self) -> u64 {
        self.get(Register::PSTATE)
    }

    /// X0 to X30. Any other number gives 0, as in most instructions.
    pub fn general(&mut self, number: u8) -> u64 {
        if number <= 30 { self.get(Register::x(number)) } else { 0 }
    }

    /// SP_EL0, in which Linux keeps its current task while it runs.
    pub fn sp_el0(&mut self) -> u64 {
        self.get(Register::SP_EL0)
    }

    /// ELR_EL1: the address at which it took its last exception.
    pub fn elr_el1(&mut self) -> u64 {
        self.get(Register::ELR_EL1)
    }

    /// SPSR_EL1: the state in which it took its last exception.
    pub fn spsr_el1(&mut self) -> u64 {
        self.get(Register::SPSR_EL1)
    }

    /// TPIDR_EL1, in which Linux keeps the offset of this CPU's own variables.
    pub fn tpidr_el1(&mut self) -> u64 {
        self.get(Register::system(3, 0, 13, 0, 4))
    }

    /// VBAR_EL1: where its exception vectors are.
    pub fn vectors(&mut self) -> VirtAddr {
        VirtAddr(self.get(Register::VBAR_EL1))
    }

    /// What a stack walk starts from.
    pub fn registers(&mut self) -> Registers {
        let has_own_stack = self.get(Register::PSTATE) & pstate::SP_ELX != 0;
        let sp = if has_own_stack { Register::SP_EL1 } else { Register::SP_EL0 };
        let [ip, sp, fp, lr] =
            [Register::PC, sp, Register::FP, Register::LR].map(|it| self.get(it));
        Registers { ip, sp, fp, lr }
    }

    /// How it translates addresses.
    pub fn paging(&mut self) -> Paging {
        paging(self.is_32_bit, PAGING.map(|(_, register)| self.get(register)))
    }

    /// Whether it waits for an interrupt, or has not been started.
    pub fn is_idle(&mut self) -> bool {
        self.waits_for_interrupt() || self.ip().0 == 0 && self.is_off()
    }

    /// KVM does not say. But a kick leaves a vCPU that waits just past its WFI, and a stepped one
    /// on it.
    fn waits_for_interrupt(&mut self) -> bool {
        let (ip, state) = (self.ip().0, self.get(Register::PSTATE));
        let memory = self.memory();
        let before = |bytes: u64| VirtAddr(ip.wrapping_sub(bytes));
        match (state & pstate::AARCH32 != 0, state & THUMB != 0) {
            (false, _) => [4, 0].into_iter().any(|it| memory.read_u32(before(it)) == Some(WFI)),
            (true, false) => memory.read_u32(before(4)).is_some_and(|it| it << 4 == WFI_A32 << 4),
            (true, true) => memory.read_u16(before(2)) == Some(WFI_T32),
        }
    }

    pub(crate) fn is_off(&self) -> bool {
        self.fd.get_mp_state().is_ok_and(|it| it.mp_state == KVM_MP_STATE_STOPPED)
    }

    /// Whether only another vCPU could make it run again. An idle kernel masks interrupts around
    /// its WFI too, so it takes a branch straight back to tell.
    pub(crate) fn is_halted_forever(&mut self) -> bool {
        // `b .-4` and `b .-8`, in A64 and in A32.
        const LOOPS: [u32; 4] = [0x17ff_ffff, 0x17ff_fffe, 0xeaff_fffd, 0xeaff_fffc];
        let (ip, is_masked) = (self.ip(), self.get(Register::PSTATE) & pstate::IRQ_MASK != 0);
        let memory = self.memory();
        let after = if memory.read_u32(ip) == Some(WFI) { ip + 4 } else { ip };
        let loops = memory.read_u32(after).is_some_and(|it| LOOPS.contains(&it));
        self.is_off() || is_masked && loops && self.waits_for_interrupt()
    }

    /// Whether it faults on the first instruction of its fault handler, for ever.
    pub(crate) fn is_in_fault_loop(&mut self) -> bool {
        let (ip, vectors) = (self.ip(), self.vectors());
        let is_at_vector = ip.0.wrapping_sub(vectors.0) < 0x800 && !self.is_user();
        is_at_vector && self.memory().read_u32(ip).is_none() && !self.is_off()
    }

    /// A copy of its state.
    pub fn snapshot(&mut self) -> Snapshot {
        let count = if self.is_32_bit { 24 } else { 31 };
        let general = (0..count).map(|n| (format!("x{n}"), Register::x(n)));
        let others = [
            ("sp0", Register::SP_EL0),
            ("sp1", Register::SP_EL1),
            ("pc", Register::PC),
            ("psr", Register::PSTATE),
            ("elr", Register::ELR_EL1),
            ("esr", Register::ESR_EL1),
            ("far", Register::FAR_EL1),
        ];
        let others = others.into_iter().chain(PAGING).map(|(name, it)| (name.to_owned(), it));
        let registers = general.chain(others).map(|(name, it)| (name, self.get(it))).collect();
        let is_reset = self.ip().0 == 0 && self.is_off();
        self.snapshot_with(registers, is_reset)
    }
}

fn paging(is_32_bit: bool, [sctlr, tcr, ttbr0, ttbr1]: [u64; 4]) -> Paging {
    match is_32_bit {
        true => Paging::aarch32(sctlr, tcr, ttbr0, ttbr1),
        false => Paging::aarch64(sctlr, tcr, ttbr0, ttbr1),
    }
}

impl Snapshot {
    /// How it translated addresses.
    pub fn paging(&self) -> Paging {
        let is_32_bit = self.register("x30").is_none();
        paging(is_32_bit, PAGING.map(|(name, _)| self.register(name).unwrap_or(0)))
    }
}
