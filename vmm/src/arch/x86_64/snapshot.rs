//! A vCPU's state, kept for a report.

use std::fmt;

use kvm_bindings::kvm_sync_regs;
use serde::{Deserialize, Serialize};
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::paging::x86_64::Paging;

const NAMES: [&str; 24] = [
    "rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15", "rip", "flags", "cs", "cr2", "cr0", "cr3", "cr4", "efer",
];
const RESET_VECTOR: VirtAddr = VirtAddr(0xffff_fff0);

/// Where a vCPU was. It displays as its registers and code bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its next instruction.
    pub ip: VirtAddr,
    /// Whether it ran unprivileged code.
    pub is_user: bool,
    /// Whether it was halted or not started.
    pub is_idle: bool,
    registers: [u64; NAMES.len()],
    code: Vec<u8>,
}

impl Snapshot {
    pub(super) fn new(
        state: &kvm_sync_regs,
        ip: VirtAddr,
        is_user: bool,
        is_idle: bool,
        code: Vec<u8>,
    ) -> Self {
        let (r, s) = (&state.regs, &state.sregs);
        #[rustfmt::skip]
        let registers = [
            r.rax, r.rbx, r.rcx, r.rdx, r.rsi, r.rdi, r.rbp, r.rsp,
            r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
            r.rip, r.rflags, s.cs.selector.into(), s.cr2, s.cr0, s.cr3, s.cr4, s.efer,
        ];
        Self { ip, is_user, is_idle, registers, code }
    }

    /// How it translated addresses.
    pub fn paging(&self) -> Paging {
        let [.., cr0, cr3, cr4, efer] = self.registers;
        Paging::new(cr0, cr3, cr4, efer)
    }

    /// Whether there is RAM at its instruction pointer.
    pub fn has_code(&self) -> bool {
        !self.code.is_empty()
    }

    /// Whether it was never started, or was reset: on AMD, KVM resets a vCPU that triple-faults.
    pub fn is_reset(&self) -> bool {
        self.ip == RESET_VECTOR
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (names, values) in NAMES.chunks(4).zip(self.registers.chunks(4)) {
            names
                .iter()
                .zip(values)
                .try_for_each(|(name, it)| write!(f, " {name:>5} {it:016x}"))?;
            writeln!(f)?;
        }
        write!(f, "  code")?;
        self.code.iter().try_for_each(|byte| write!(f, " {byte:02x}"))
    }
}
