//! A stopped vCPU.
//!
//! KVM copies the registers to the shared `kvm_run` page at each exit (`KVM_CAP_SYNC_REGS`), and
//! we walk the page tables ourselves, so looking at a guest takes no system call.

use kvm_bindings::{
    KVM_MP_STATE_HALTED, KVM_MP_STATE_RUNNABLE, Msrs, kvm_mp_state, kvm_msr_entry, kvm_regs,
    kvm_segment, kvm_sregs, kvm_sync_regs,
};
use kvm_ioctls::{SyncReg, VcpuExit, VcpuFd};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::x86_64::Paging;
use tprof_introspect::unwind::x86_64::Registers;
use tprof_sys::Kickable;

use super::cpuid::HOST_HAS_SVM;
use super::layout::PAGE;
use super::long_mode::CR0_PE;
use crate::{Ram, Snapshot};

const RESET_VECTOR: VirtAddr = VirtAddr(0xffff_fff0);
const HLT: u8 = 0xf4;
/// The flags that SYSCALL clears.
pub(crate) const FMASK: u32 = 0xc000_0084;
pub(crate) const KERNEL_GS_BASE: u32 = 0xc000_0102;
const TSS_BUSY: u8 = 1 << 1;
const EFER_SCE: u64 = 1;
const EFER_LMA: u64 = 1 << 10;
pub(crate) const RFLAGS_TF: u64 = 1 << 8;
pub(crate) const RFLAGS_IF: u64 = 1 << 9;
/// The CPU sets it in a fault's frame.
pub(crate) const RFLAGS_RF: u64 = 1 << 16;

/// A vCPU, as of its last exit.
#[derive(Debug)]
pub struct Cpu {
    pub(crate) fd: Kickable,
    pub(crate) ram: Ram,
    kernel_gs_request: Option<Msrs>,
}

impl Cpu {
    pub(crate) fn new(mut fd: VcpuFd, ram: Ram) -> Self {
        // Until the first exit has filled the copy in, it must not be all zeros.
        if let (Ok(regs), Ok(sregs)) = (fd.get_regs(), fd.get_sregs()) {
            (fd.sync_regs_mut().regs, fd.sync_regs_mut().sregs) = (regs, sregs);
        }
        fd.set_sync_valid_reg(SyncReg::Register);
        fd.set_sync_valid_reg(SyncReg::SystemRegister);
        let entry = kvm_msr_entry { index: KERNEL_GS_BASE, ..Default::default() };
        Self { fd: Kickable::new(fd), ram, kernel_gs_request: Msrs::from_entries(&[entry]).ok() }
    }

    pub(crate) fn run(&mut self) -> Result<VcpuExit<'_>, kvm_ioctls::Error> {
        self.fd.run()
    }

    pub(crate) fn state(&mut self) -> &kvm_sync_regs {
        self.fd.sync_regs_mut()
    }

    /// The general registers, to be changed at the next entry.
    pub(crate) fn regs_mut(&mut self) -> &mut kvm_regs {
        self.fd.set_sync_dirty_reg(SyncReg::Register);
        &mut self.fd.sync_regs_mut().regs
    }

    /// The system registers, to be changed at the next entry.
    pub(crate) fn sregs_mut(&mut self) -> &mut kvm_sregs {
        self.fd.set_sync_dirty_reg(SyncReg::SystemRegister);
        let sregs = &mut self.fd.sync_regs_mut().sregs;
        // KVM never clears a bit here, and would inject again each one that is written back.
        sregs.interrupt_bitmap = [0; 4];
        // On AMD, KVM adds TR's busy bit as it reads. Written back, that bit makes the emulated
        // host's CPU refuse the guest's I/O permission bitmap.
        if *HOST_HAS_SVM {
            sregs.tr.type_ &= !TSS_BUSY;
        }
        sregs
    }

    /// Lets KVM finish the instruction that exited, and take changed registers, but go no further.
    pub(crate) fn complete_exit(&mut self) {
        self.set_immediate_exit();
        let _ = self.fd.run();
    }

    /// Makes the next entry return before the guest runs.
    pub(crate) fn set_immediate_exit(&mut self) {
        self.fd.set_kvm_immediate_exit(1);
    }

    pub(crate) fn has_changes(&mut self) -> bool {
        self.fd.get_kvm_run().kvm_dirty_regs != 0
    }

    /// Hands changed registers to KVM now, for a call that depends on them.
    pub(crate) fn flush(&mut self) -> Result<(), kvm_ioctls::Error> {
        let changed = std::mem::take(&mut self.fd.get_kvm_run().kvm_dirty_regs);
        let &kvm_sync_regs { regs, sregs, .. } = self.state();
        if changed & SyncReg::SystemRegister as u64 != 0 {
            self.fd.set_sregs(&sregs)?;
        }
        if changed & SyncReg::Register as u64 != 0 {
            self.fd.set_regs(&regs)?;
        }
        Ok(())
    }

    /// Moves past an instruction of this length.
    pub(crate) fn skip(&mut self, length: u64) {
        let regs = self.regs_mut();
        regs.rip = regs.rip.wrapping_add(length);
    }

    pub(crate) fn halt(&self) -> Result<(), kvm_ioctls::Error> {
        self.fd.set_mp_state(kvm_mp_state { mp_state: KVM_MP_STATE_HALTED })
    }

    pub(crate) fn is_protected(&mut self) -> bool {
        self.state().sregs.cr0 & CR0_PE != 0
    }

    pub(crate) fn in_long_mode(&mut self) -> bool {
        self.state().sregs.efer & EFER_LMA != 0
    }

    /// How wide the code is that it runs.
    pub fn bitness(&mut self) -> u32 {
        match self.state().sregs.cs {
            kvm_segment { l: 1, .. } => 64,
            kvm_segment { db: 1, .. } => 32,
            _ => 16,
        }
    }

    /// The linear address of the top of its stack.
    pub(crate) fn sp(&mut self) -> VirtAddr {
        let kvm_sync_regs { regs, sregs, .. } = self.state();
        let mask = if sregs.ss.db == 1 { u32::MAX } else { u16::MAX.into() };
        let legacy = sregs.ss.base.wrapping_add(regs.rsp & u64::from(mask));
        VirtAddr(if sregs.cs.l == 1 { regs.rsp } else { legacy })
    }

    /// Fills `buffer` with the code at `address`, as far as that is mapped.
    pub(crate) fn fetch<'a>(&mut self, address: VirtAddr, buffer: &'a mut [u8]) -> &'a mut [u8] {
        let in_page = usize::try_from(PAGE - address.0 % PAGE).unwrap_or(0).min(buffer.len());
        let memory = self.memory();
        let mut lengths = [buffer.len(), in_page].into_iter();
        let length = lengths.find(|&length| memory.read(address, &mut buffer[..length]).is_some());
        &mut buffer[..length.unwrap_or(0)]
    }

    /// Answers an MSR exit: with a value, or `None` for #GP.
    pub(crate) fn answer_msr(&mut self, answer: Option<u64>) {
        let exit = &mut self.fd.get_kvm_run().__bindgen_anon_1;
        exit.msr.error = answer.is_none().into();
        exit.msr.data = answer.unwrap_or(0);
    }

    pub(crate) fn read_msr(&self, index: u32) -> Option<u64> {
        self.read_msrs([index])[0]
    }

    /// KVM stops at the first that it lacks.
    pub(crate) fn read_msrs<const N: usize>(&self, indices: [u32; N]) -> [Option<u64>; N] {
        let entries = indices.map(|index| kvm_msr_entry { index, ..Default::default() });
        let Ok(mut msrs) = Msrs::from_entries(&entries) else { return [None; N] };
        let count = self.fd.get_msrs(&mut msrs).unwrap_or(0);
        std::array::from_fn(|at| (at < count).then(|| msrs.as_slice()[at].data))
    }

    pub(crate) fn write_msr(&self, index: u32, data: u64) -> Option<()> {
        let msrs = Msrs::from_entries(&[kvm_msr_entry { index, data, ..Default::default() }]);
        (self.fd.set_msrs(&msrs.ok()?) == Ok(1)).then_some(())
    }

    /// The linear address of the next instruction.
    pub fn ip(&mut self) -> VirtAddr {
        let kvm_sync_regs { regs, sregs, .. } = self.state();
        VirtAddr(if sregs.cs.l == 1 { regs.rip } else { sregs.cs.base.wrapping_add(regs.rip) })
    }

    /// Whether it runs unprivileged code.
    pub fn is_user(&mut self) -> bool {
        self.is_protected() && self.state().sregs.cs.selector & 3 != 0
    }

    /// Whether EFER.SCE is set.
    pub fn is_syscall_enabled(&mut self) -> bool {
        self.state().sregs.efer & EFER_SCE != 0
    }

    /// How it translates addresses.
    pub fn paging(&mut self) -> Paging {
        let sregs = &self.state().sregs;
        Paging::new(sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer)
    }

    /// The base of GS.
    pub fn gs_base(&mut self) -> u64 {
        self.state().sregs.gs.base
    }

    /// The MSR that SWAPGS exchanges that with. Reading it takes a system call, but no allocation.
    pub fn kernel_gs_base(&mut self) -> Option<u64> {
        let request = self.kernel_gs_request.as_mut()?;
        (self.fd.get_msrs(request) == Ok(1)).then(|| request.as_slice()[0].data)
    }

    /// Its general registers.
    pub fn registers(&mut self) -> Registers {
        let (ip, r) = (self.ip().0, &self.state().regs);
        #[rustfmt::skip]
        let general = [
            r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp,
            r.r8, r.r9, r.r10, r.r11, r.r12, r.r13, r.r14, r.r15,
        ];
        Registers { ip, general, is_32_bit: false }
    }

    /// At a function's entry, its first two arguments.
    pub fn arguments(&mut self) -> [VirtAddr; 2] {
        let regs = &self.state().regs;
        [regs.rdi, regs.rsi].map(VirtAddr)
    }

    /// Whether it is halted, or has not been started.
    pub fn is_idle(&mut self) -> bool {
        // Asking KVM takes a system call. A started vCPU can only be halted just past a HLT.
        let before = VirtAddr(self.ip().0.wrapping_sub(1));
        let started = self.is_protected();
        let may_be = !started || self.memory().read_u8(before).is_none_or(|byte| byte == HLT);
        may_be && self.mp_state() != KVM_MP_STATE_RUNNABLE
    }

    /// Whether only another vCPU could make it run again.
    pub(crate) fn is_halted_forever(&mut self) -> bool {
        match self.mp_state() {
            KVM_MP_STATE_RUNNABLE => false,
            KVM_MP_STATE_HALTED => self.state().regs.rflags & RFLAGS_IF == 0,
            _ => true,
        }
    }

    fn mp_state(&self) -> u32 {
        self.fd.get_mp_state().map_or(KVM_MP_STATE_RUNNABLE, |state| state.mp_state)
    }

    /// A guest that faults in its fault handlers ends in a triple fault, which KVM reports.
    pub(crate) fn is_in_fault_loop(&mut self) -> bool {
        false
    }

    /// A copy of its state.
    pub fn snapshot(&mut self) -> Snapshot {
        let kvm_sync_regs { regs: r, sregs: s, .. } = self.state();
        #[rustfmt::skip]
        let registers = [
            ("rax", r.rax), ("rbx", r.rbx), ("rcx", r.rcx), ("rdx", r.rdx),
            ("rsi", r.rsi), ("rdi", r.rdi), ("rbp", r.rbp), ("rsp", r.rsp),
            ("r8", r.r8), ("r9", r.r9), ("r10", r.r10), ("r11", r.r11),
            ("r12", r.r12), ("r13", r.r13), ("r14", r.r14), ("r15", r.r15),
            ("rip", r.rip), ("flags", r.rflags), ("cs", s.cs.selector.into()), ("cr2", s.cr2),
            ("cr0", s.cr0), ("cr3", s.cr3), ("cr4", s.cr4), ("efer", s.efer),
        ];
        let is_reset = self.ip() == RESET_VECTOR;
        self.snapshot_with(registers.map(|(name, it)| (name.to_owned(), it)).into(), is_reset)
    }
}

impl Snapshot {
    /// How it translated addresses.
    pub fn paging(&self) -> Paging {
        let [cr0, cr3, cr4, efer] =
            ["cr0", "cr3", "cr4", "efer"].map(|it| self.register(it).unwrap_or(0));
        Paging::new(cr0, cr3, cr4, efer)
    }
}
