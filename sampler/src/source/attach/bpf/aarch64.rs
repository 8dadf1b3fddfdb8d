//! Where arm64's KVM keeps a vCPU. `x86_64/mod.rs` has the same names.
//!
//! Every exit saves X0 to X30, SP_EL0, PC and PSTATE, which is enough for frame records. With VHE
//! the system registers are saved only when the thread loses its core, so only those are used that
//! a running kernel leaves alone.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

use tprof_introspect::image::Kernel;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::Layout;
use tprof_introspect::paging::AddressSpace;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::unwind::arm64::{Register, Registers};

use super::assembler::Assembler;
use super::assembler::Condition::{AnyBit, Equal};
use super::assembler::Register::{R1, R6, R7};
use super::host::HostKernel;
use super::record::{Field, Head};
use crate::capture::{Arm64Register, Code};
use crate::source::attach::programs::MissingProgram;
use crate::source::attach::ram::{Ram, Slot};
use crate::source::attach::state::{Cpu, State};
use crate::source::attach::vcpu_recorder::VcpuRecorder;
use crate::source::attach::{AttachError, Paging, Shared};

pub(super) const TYPES: &[&str] = &[
    "fdtable",
    "file",
    "files_struct",
    "kvm",
    "kvm_cpu_context",
    "kvm_memory_slot",
    "kvm_memslots",
    "kvm_vcpu",
    "kvm_vcpu_arch",
    "pid",
    "rb_node",
    "task_struct",
    "upid",
    "vcpu_sysreg",
];
/// Entry code uses the task's own stack.
pub(super) const ENTRY_STACKS: Range<u64> = 0..0;

// The words of `struct user_pt_regs`.
const SP_OF_AARCH32: usize = 13;
const FP: usize = 29;
const LR: usize = 30;
const SP_EL0: usize = 31;
const PC: usize = 32;
const PSTATE: usize = 33;
/// The bits of PSTATE that are clear in user mode.
const PRIVILEGED: i32 = 0xf;
const AARCH32: i32 = 0x10;
const WFI: u32 = 0xd503_207f;

pub(super) fn check_host(host_stacks: bool) -> Result<(), AttachError> {
    // perf takes all of `KVM_RUN` for the guest there, and gives no stack for it.
    if host_stacks {
        Err(AttachError::Needs("--host-stacks".into(), "an x86 host"))
    } else {
        Ok(())
    }
}

pub(super) struct KvmVcpu {
    pub(super) fields: Vec<Field>,
    /// TPIDR_EL1, which a reset or another boot changes.
    pub(super) per_cpu_base: Option<VirtAddr>,
    paging: Paging,
    /// Its vectors, and where it was.
    code: [u64; 2],
}

impl KvmVcpu {
    pub(super) fn read(
        host: &HostKernel,
        vcpu: u64,
        is_first: bool,
        _wants_exit: bool,
    ) -> Result<Self, AttachError> {
        let context = |name| {
            host.offset(&[
                ("kvm_vcpu", "arch"),
                ("kvm_vcpu_arch", "ctxt"),
                ("kvm_cpu_context", name),
            ])
        };
        let place = |name| {
            Ok::<_, AttachError>(
                vcpu + context("sys_regs")? + 8 * host.offset(&[("vcpu_sysreg", name)])?,
            )
        };
        let (value, general) = (|name| host.word(place(name)?), vcpu + context("regs")?);
        let fields = vec![
            Field { to: offset_of!(Head, registers), length: 8 * (PSTATE + 1), from: general },
            Field {
                to: offset_of!(Head, boot),
                length: 8,
                from: if is_first { place("TPIDR_EL1")? } else { 0 },
            },
        ];
        Ok(Self {
            fields,
            per_cpu_base: Some(VirtAddr(value("TPIDR_EL1")?)),
            paging: Paging::aarch64(value("SCTLR_EL1")?, value("TCR_EL1")?, 0, value("TTBR1_EL1")?),
            code: [value("VBAR_EL1")?, host.word(general + 8 * PC as u64)?],
        })
    }

    /// Sets what the program does not read.
    pub(super) fn prepare(&mut self, head: &mut Head, _: &SearchTables) {
        head.in_guest = 1;
    }

    pub(super) fn find_per_cpu_base(
        &mut self,
        _: Option<&Layout>,
        _: &impl VirtualMemory,
        _: u64,
        _: u32,
    ) {
    }

    pub(super) fn has_restarted(&self, head: &Head) -> bool {
        self.per_cpu_base != Some(VirtAddr(head.boot[0]))
    }

    pub(super) fn ip(&self, head: &Head) -> Option<u64> {
        Some(head.registers[PC])
    }

    pub(super) fn cpu(&self, head: &Head, ip: u64, paging: Paging) -> Cpu {
        let it = &head.registers;
        let has = |bits: i32| it[PSTATE] & u64::from(bits.unsigned_abs()) != 0;
        let walk = |register, value| (Arm64Register::Walk(register), value);
        let mut others =
            vec![walk(Register::SpEl0, it[SP_EL0]), (Arm64Register::Pstate, it[PSTATE])];
        others.extend(self.per_cpu_base.map(|it| (Arm64Register::Tpidr, it.0)));
        others
            .extend((0..).zip(&it[..=LR]).map(|(number, &value)| walk(Register::X(number), value)));
        Cpu {
            registers: Registers {
                ip,
                sp: if has(PRIVILEGED) { 0 } else { it[SP_EL0] },
                fp: it[FP],
                lr: it[LR],
            },
            is_user: !has(PRIVILEGED),
            code_bits: if has(AARCH32) { 32 } else { 64 },
            paging,
            others,
        }
    }

    pub(super) fn exit(&self, head: &Head) -> Code {
        Code::Exit { action: "reason", target: Some(head.exit) }
    }
}

pub(super) fn find_kernel(
    ram: &Ram<'_>,
    _: &[Slot],
    vcpus: &[KvmVcpu],
) -> Result<Option<(Paging, Vec<VirtAddr>)>, AttachError> {
    // Under page-table isolation the vectors lie apart, and a page behind them points to the real ones.
    let pointers = |it: &KvmVcpu| {
        let (memory, page) = (
            AddressSpace::new(ram, it.paging.without_isolation().unwrap_or(it.paging)),
            it.code[0] & !0xfff,
        );
        [1, 2, 3].map(|pages| {
            memory.read_u64(VirtAddr(page) + (pages << 12)).filter(|it| it % 2048 == 0).unwrap_or(0)
        })
    };
    let code = vcpus.iter().flat_map(|it| it.code.into_iter().chain(pointers(it)));
    let code: Vec<_> = code.filter(|it| it.cast_signed() < 0).map(VirtAddr).collect();
    // The tables of page-table isolation do not map the CPU's own variables or the image.
    let tables =
        vcpus.iter().flat_map(|it| it.paging.without_isolation().into_iter().chain([it.paging]));
    let mapped =
        |paging: &Paging| code.iter().filter(|&&it| paging.translate(ram, it).is_some()).count();
    let paging = tables
        .filter(|it| it.format().is_some() && mapped(it) > 0)
        .min_by_key(|it| std::cmp::Reverse(mapped(it)));
    Ok(paging.map(|it| (it, code)))
}

/// KVM polls for a while before it lets a halted vCPU's thread sleep.
pub(super) fn is_halted(head: &Head, _in_guest: bool, memory: &impl VirtualMemory) -> bool {
    memory.read_u32(VirtAddr(head.registers[PC])) == Some(WFI)
}

/// Sets `R7` to the user's stack pointer, or in the kernel to the frame pointer, below which a walk
/// needs nothing. The [`Head`] is `head` bytes past `R6`.
pub(super) fn load_stack_pointer(code: &mut Assembler, head: usize) {
    let at = |register: usize| head + offset_of!(Head, registers) + 8 * register;
    code.load(R1, R6, at(PSTATE)).load(R7, R6, at(FP));
    code.unless(R1, AnyBit, PRIVILEGED, |it| {
        it.load(R7, R6, at(SP_EL0))
            .and(R1, AARCH32)
            .unless(R1, Equal, 0, |it| it.load(R7, R6, at(SP_OF_AARCH32)))
    });
}

pub(super) fn lower_user_stack_pointer(_: &mut Assembler, _head: usize) {}

/// Empty: no stack pointer has to be searched for.
#[derive(Default)]
pub struct SearchTables(());

impl SearchTables {
    /// It needs nothing of the kernel.
    pub fn new(_: &Kernel, _: &Arc<SymbolTable>, _checks_search: bool) -> Self {
        Self(())
    }
}

pub(super) struct Unwinder;

impl Unwinder {
    pub(super) fn for_each(vcpus: &[KvmVcpu], _: &Shared, _: &SearchTables) -> Vec<Self> {
        vcpus.iter().map(|_| Self).collect()
    }

    pub(super) fn capture(
        &mut self,
        recorder: &mut VcpuRecorder<'_>,
        _: &Head,
        state: &mut State<'_>,
    ) -> Option<MissingProgram> {
        recorder.capture(state)
    }

    pub(super) fn finish(&self, _: &VcpuRecorder<'_>) {}
}
