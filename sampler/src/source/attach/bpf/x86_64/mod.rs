//! Where x86's KVM keeps a vCPU. `aarch64.rs` has the same names.
//!
//! Every exit saves the general registers. On AMD that includes RSP and RIP. On Intel those stay
//! in the VMCS until KVM needs them: perf asks for RIP, and RSP is [searched](search) for.

mod exits;
mod search;
mod unwinder;

use std::mem::offset_of;
use std::ops::Range;

use raw_cpuid::CpuId;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::Layout;
use tprof_introspect::unwind::x86_64::Registers;

pub use self::unwinder::SearchTables;
pub(super) use self::unwinder::Unwinder;
use super::assembler::Assembler;
use super::assembler::Condition::{Above, AnyBit};
use super::assembler::Register::{R1, R2, R6, R7};
use super::host::HostKernel;
use super::program::STACK_TOP;
use super::record::{Field, Head};
use crate::capture::{Code, X86Register};
use crate::source::attach::ram::{Ram, Slot};
use crate::source::attach::state::Cpu;
use crate::source::attach::{AttachError, Paging, x86_kernel};

pub(super) const TYPES: &[&str] = &[
    "fdtable",
    "file",
    "files_struct",
    "kvm",
    "kvm_memory_slot",
    "kvm_memslots",
    "kvm_vcpu",
    "kvm_vcpu_arch",
    "kvm_vcpu_stat",
    "kvm_vmcb_info",
    "pid",
    "rb_node",
    "task_struct",
    "upid",
    "vcpu_svm",
    "vcpu_vmx",
    "vcpu_vt",
    "vmcb_control_area",
];
/// Linux's `cpu_entry_area` (Documentation/arch/x86/x86_64/mm.rst).
pub(super) const ENTRY_STACKS: Range<u64> = 0xffff_fe00_0000_0000..0xffff_fe80_0000_0000;

// KVM numbers the registers as instructions do.
const SP: usize = 4;
const BP: usize = 5;
const IP: usize = 16;
const IN_DWARFS_ORDER: [usize; 16] = [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
const HALTED: u64 = 3;
/// Linux enables `SYSCALL` as it starts, and no firmware does.
const EFER_SYSCALL: u64 = 1;

fn is_intel() -> bool {
    CpuId::new().get_feature_info().is_some_and(|it| it.has_vmx())
}

pub(super) fn check_host(_host_stacks: bool) -> Result<(), AttachError> {
    let is_amd = CpuId::new()
        .get_extended_processor_and_feature_identifiers()
        .is_some_and(|it| it.has_svm());
    let why = "without vmx or svm, perf cannot see into a guest";
    if is_amd || is_intel() { Ok(()) } else { Err(AttachError::NoBpf(why.to_owned())) }
}

pub(super) struct KvmVcpu {
    pub(super) fields: Vec<Field>,
    pub(super) per_cpu_base: Option<VirtAddr>,
    /// On Intel, its root may be long out of date.
    paging: Paging,
    /// The MSR that places kvmclock, which Linux sets as it starts and clears as it stops.
    clock: u64,
    is_intel: bool,
}

impl KvmVcpu {
    pub(super) fn read(
        host: &HostKernel,
        vcpu: u64,
        is_first: bool,
        wants_exit: bool,
    ) -> Result<Self, AttachError> {
        let arch = |name| {
            Ok::<_, AttachError>(
                vcpu + host.offset(&[("kvm_vcpu", "arch"), ("kvm_vcpu_arch", name)])?,
            )
        };
        let value = |name| host.word(arch(name)?);
        if value("guest_state_protected")? & 0xff != 0 {
            return Err(AttachError::Protected);
        }
        let is_intel = is_intel();
        let exit = || match is_intel {
            true => {
                let shared = host.offset(&[("vcpu_vmx", "vt"), ("vcpu_vt", "exit_reason")]);
                Ok(vcpu + shared.or_else(|_| host.offset(&[("vcpu_vmx", "exit_reason")]))?)
            }
            false => {
                let vmcb = host.read(vcpu, &[("vcpu_svm", "vmcb01"), ("kvm_vmcb_info", "ptr")])?;
                Ok::<_, AttachError>(vmcb + host.offset(&[("vmcb_control_area", "exit_code")])?)
            }
        };
        let nested = host.offset(&[("kvm_vcpu", "stat"), ("kvm_vcpu_stat", "guest_mode")])?;
        let field = |to, length, from| Field { to, length, from };
        let fields = vec![
            field(offset_of!(Head, available), 4, arch("regs_avail")?),
            field(offset_of!(Head, registers), 8 * IP, arch("regs")?),
            field(offset_of!(Head, ip), 8, arch("rip").unwrap_or(arch("regs")? + 8 * IP as u64)),
            field(offset_of!(Head, in_guest), 1, arch("handling_intr_from_guest")?),
            field(offset_of!(Head, is_nested), 1, vcpu + nested),
            field(offset_of!(Head, run_state), 4, arch("mp_state")?),
            field(offset_of!(Head, exit), 2, if wants_exit { exit()? } else { 0 }),
            field(offset_of!(Head, boot), 8, if is_first { arch("efer")? } else { 0 }),
            field(offset_of!(Head, boot) + 8, 8, if is_first { arch("time")? } else { 0 }),
        ];
        let paging = Paging::new(value("cr0")?, value("cr3")?, value("cr4")?, value("efer")?);
        Ok(Self { fields, per_cpu_base: None, paging, clock: value("time")?, is_intel })
    }

    /// Sets what the program does not read.
    pub(super) fn prepare(&mut self, head: &mut Head, tables: &SearchTables) {
        if tables.checks_search {
            (self.fields[0].from, head.available) = (0, !(1 << SP));
        }
    }

    pub(super) fn find_per_cpu_base(
        &mut self,
        layout: Option<&Layout>,
        memory: &impl VirtualMemory,
        bias: u64,
        id: u32,
    ) {
        self.per_cpu_base = layout.and_then(|it| it.per_cpu_base(memory, bias, id));
    }

    pub(super) fn has_restarted(&self, head: &Head) -> bool {
        // System management mode clears EFER too.
        head.boot[1] != self.clock || self.clock == 0 && head.boot[0] & EFER_SYSCALL == 0
    }

    /// The guest's instruction pointer while the host runs, if KVM has fetched it.
    pub(super) fn ip(&self, head: &Head) -> Option<u64> {
        (head.available & 1 << IP != 0).then_some(head.ip)
    }

    pub(super) fn cpu(&self, head: &Head, ip: u64, paging: Paging) -> Cpu {
        let mut general = IN_DWARFS_ORDER.map(|it| head.registers[it]);
        if head.available & 1 << SP == 0 {
            general[Registers::SP] = 0;
        }
        // There are no segments to tell by. A 64-bit program has its stack higher up.
        let is_user = ip.cast_signed() >= 0;
        let is_narrow = is_user && (ip | head.user_sp) >> 32 == 0 && head.user_sp != 0;
        Cpu {
            registers: Registers { ip, general, is_32_bit: false },
            is_user,
            code_bits: if is_narrow { 32 } else { 64 },
            paging,
            others: self
                .per_cpu_base
                .map(|it| (X86Register::KernelGsBase, it.0))
                .into_iter()
                .collect(),
        }
    }

    pub(super) fn exit(&self, head: &Head) -> Code {
        exits::code(head.exit, self.is_intel)
    }
}

pub(super) fn find_kernel(
    ram: &Ram<'_>,
    slots: &[Slot],
    vcpus: &[KvmVcpu],
) -> Result<Option<(Paging, Vec<VirtAddr>)>, AttachError> {
    let seen: Vec<_> = vcpus.iter().map(|it| it.paging).collect();
    Ok(x86_kernel::find(ram, slots, &seen)?.map(|(paging, start)| (paging, vec![start])))
}

/// KVM polls for a while before it lets a halted vCPU's thread sleep.
pub(super) fn is_halted(head: &Head, in_guest: bool, _: &impl VirtualMemory) -> bool {
    !in_guest && head.run_state == HALTED
}

/// Sets `R7` to the stack pointer, or to 0. The [`Head`] is `head` bytes past `R6`.
pub(super) fn load_stack_pointer(code: &mut Assembler, head: usize) {
    code.load(R7, R6, head + offset_of!(Head, registers) + 8 * SP).load(
        R1,
        R6,
        head + offset_of!(Head, available),
    );
    code.unless(R1, AnyBit, 1 << SP, |it| it.set(R7, 0));
}

/// `R7` is where user code last entered the kernel. If that code may be running again, and has a
/// frame pointer a little below, the copy starts from there.
pub(super) fn lower_user_stack_pointer(code: &mut Assembler, head: usize) {
    code.load(R2, R6, head + offset_of!(Head, registers) + 8 * BP).set(R1, R7).sub(R1, R2);
    code.unless(R1, Above, STACK_TOP, |it| it.set(R7, R2));
}
