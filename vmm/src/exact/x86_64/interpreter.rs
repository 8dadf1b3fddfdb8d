//! Keeps the interpreter's state and KVM's the same.
//!
//! Between two runs the general and system registers are in the [`Cpu`], where reading and writing
//! them is free. The MSRs and the vector registers cost system calls, so they are read only when an
//! instruction needs them, and are kept until KVM runs one that may change them.

use std::ops::Range;

use kvm_bindings::{kvm_regs, kvm_segment};
use tprof_interpreter::Block;
use tprof_interpreter::x86_64::{self as x86, Bank, Control, Exit, Limits, Msrs, Need, State};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, VolatileMemory};

use super::tsc::TSC;
use super::xsave::Xsave;
use crate::arch::x86_64::cpu::{FMASK, KERNEL_GS_BASE};
use crate::arch::x86_64::instruction::{Instruction, Kind};
use crate::error::Doing;
use crate::exact::BlockHook;
use crate::{Cpu, Error, LazyCpu, Ram};

const STAR: u32 = 0xc000_0081;
const LSTAR: u32 = 0xc000_0082;
const TSC_AUX: u32 = 0xc000_0103;
/// The bits of DR7 that turn a breakpoint on.
const DR7_ENABLES: u64 = 0xff;
/// The types of the segments that SYSCALL and SYSRET load: readable code and writable data.
const CODE: u8 = 11;
const DATA: u8 = 3;

pub(super) struct Interpreter<'a> {
    inner: x86::Interpreter<'a>,
    /// What KVM holds of the MSR that SWAPGS changes, while the state has the MSRs.
    kernel_gs_base: u64,
    /// What it holds of the vector registers, while the state has those.
    xsave: Xsave,
    /// Whether the guest has a hardware breakpoint on, if that is known.
    has_breakpoints: Option<bool>,
    /// How many pauses the machine had had at the last run. `None` if KVM has run the vCPU since.
    pauses: Option<u64>,
    /// Whether KVM may have flushed the guest's TLB since.
    must_flush: bool,
}

impl<'a> Interpreter<'a> {
    pub(super) fn new(ram: &'a Ram, is_only_cpu: bool) -> Self {
        let banks = ram.mmap().iter().map(|bank| Bank {
            start: bank.start_addr().0,
            bytes: VolatileMemory::as_volatile_slice(&**bank),
        });
        let inner = x86::Interpreter::new(banks.collect(), is_only_cpu);
        Self {
            inner,
            kernel_gs_base: 0,
            xsave: Xsave::new(),
            has_breakpoints: None,
            pauses: None,
            must_flush: false,
        }
    }

    /// Runs from where `cpu` is, and leaves it where that ends. `pauses` counts the machine's
    /// pauses, in any of which a trap may have been set or removed.
    pub(super) fn run(
        &mut self,
        limits: Limits,
        watches: &[Range<u64>; 2],
        pauses: u64,
        cpu: &mut Cpu,
        hook: Option<BlockHook<'_>>,
    ) -> Result<Option<x86::Outcome>, Error> {
        if self.has_breakpoints.is_none() {
            let dr7 = cpu.fd.get_debug_regs().doing("read a vCPU's debug registers")?.dr7;
            self.has_breakpoints = Some(dr7 & DR7_ENABLES != 0);
        }
        if self.has_breakpoints == Some(true) {
            return Ok(None);
        }
        if self.pauses.replace(pauses) != Some(pauses) {
            self.inner.recheck_code();
        }
        if std::mem::take(&mut self.must_flush) {
            self.inner.flush();
        }
        self.inner.watch(watches);
        load(self.inner.state(), cpu);
        let kernel_gs_base = &mut self.kernel_gs_base;
        let outcome = match hook {
            None => self.inner.run(limits, None),
            Some(hook) => self.inner.run(
                limits,
                Some(&mut |block: &Block, state: &State| {
                    let update = &mut |cpu: &mut Cpu| store(state, kernel_gs_base, cpu);
                    hook(block, &mut LazyCpu::new(cpu, update))
                }),
            ),
        };
        store(self.inner.state(), &mut self.kernel_gs_base, cpu);
        // A time that was read for an instruction is not kept for a later one.
        self.inner.state().tsc = None;
        if let Exit::Needs(need) = outcome.exit {
            self.provide(need, cpu)?;
        }
        Ok(Some(outcome))
    }

    fn provide(&mut self, need: Need, cpu: &Cpu) -> Result<(), Error> {
        let state = self.inner.state();
        match need {
            Need::Msrs => {
                let [star, lstar, fmask, kernel_gs_base, tsc_aux] =
                    cpu.read_msrs([STAR, LSTAR, FMASK, KERNEL_GS_BASE, TSC_AUX]);
                let [star, lstar, fmask, kernel_gs_base] =
                    [star, lstar, fmask, kernel_gs_base].map(present);
                let (star, lstar, fmask) = (star?, lstar?, fmask?);
                self.kernel_gs_base = kernel_gs_base?;
                state.msrs =
                    Some(Msrs { star, lstar, fmask, kernel_gs_base: self.kernel_gs_base, tsc_aux });
            }
            Need::Extended => state.extended = Some(self.xsave.read(cpu)?),
            Need::Tsc => state.tsc = Some(present(cpu.read_msr(TSC))?),
        }
        Ok(())
    }

    /// What the instruction that has asked for the TSC is to read, in place of KVM's.
    pub(super) fn replace_tsc(&mut self, value: u64) {
        if let Some(tsc) = &mut self.inner.state().tsc {
            *tsc = value;
        }
    }

    /// KVM is about to step `instruction`, or with `None` to run anything.
    pub(super) fn hand_over(
        &mut self,
        instruction: Option<&Instruction>,
        cpu: &Cpu,
    ) -> Result<(), Error> {
        let state = self.inner.state();
        if let (Some(extended), Some(_)) = (&mut state.extended, self.pauses.take()) {
            self.xsave.write(extended, cpu)?;
        }
        state.tsc = None;
        let is_harmless = |it: &Instruction| it.is_basic() || matches!(it.kind(), Kind::Iret(_));
        if !instruction.is_some_and(is_harmless) {
            (state.extended, self.must_flush) = (None, true);
        }
        if instruction.is_none_or(|it| it.decoded().is_privileged()) {
            state.msrs = None;
        }
        if instruction.is_none_or(|it| it.decoded().op0_register().is_dr()) {
            self.has_breakpoints = None;
        }
        Ok(())
    }

    /// Whether it may have written to RAM since the last call.
    pub(super) fn take_has_written(&mut self) -> bool {
        self.inner.take_has_written()
    }
}

fn present(msr: Option<u64>) -> Result<u64, Error> {
    msr.ok_or(std::io::Error::from(std::io::ErrorKind::Unsupported)).doing("read a vCPU's MSRs")
}

/// In the order of their encodings.
fn general(it: &mut kvm_regs) -> [&mut u64; 16] {
    #[rustfmt::skip]
    let kvm_regs {
        rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15, ..
    } = it;
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15]
}

fn load(state: &mut State, cpu: &mut Cpu) {
    let (mut regs, it) = (cpu.state().regs, &cpu.state().sregs);
    state.ip = regs.rip;
    state.set_rflags(regs.rflags);
    state.set_general(general(&mut regs).map(|it| *it));
    state.set_bases([it.fs.base, it.gs.base]);
    state.selectors = [&it.es, &it.cs, &it.ss, &it.ds, &it.fs, &it.gs].map(|it| it.selector);
    state.control = Control { cr0: it.cr0, cr2: it.cr2, cr3: it.cr3, cr4: it.cr4, efer: it.efer };
}

/// Marks only what has changed, since KVM takes long to load it.
fn store(state: &State, kernel_gs_base: &mut u64, cpu: &mut Cpu) {
    let mut regs = kvm_regs { rip: state.ip, rflags: state.rflags(), ..Default::default() };
    for (register, value) in general(&mut regs).into_iter().zip(state.general()) {
        *register = value;
    }
    if regs != cpu.state().regs {
        *cpu.regs_mut() = regs;
    }
    let (sregs, [_, cs, ss, ..]) = (&cpu.state().sregs, state.selectors);
    let (has_switched, bases) = (cs != sregs.cs.selector, state.bases());
    if has_switched || bases != [sregs.fs.base, sregs.gs.base] {
        let sregs = cpu.sregs_mut();
        [sregs.fs.base, sregs.gs.base] = bases;
        if has_switched {
            sregs.cs = kvm_segment { type_: CODE, l: 1, ..flat_segment(cs) };
            sregs.ss = kvm_segment { type_: DATA, db: 1, ..flat_segment(ss) };
        }
    }
    if let Some(msrs) = state.msrs
        && std::mem::replace(kernel_gs_base, msrs.kernel_gs_base) != msrs.kernel_gs_base
    {
        cpu.write_msr(KERNEL_GS_BASE, msrs.kernel_gs_base);
    }
}

fn flat_segment(selector: u16) -> kvm_segment {
    let dpl = selector.to_le_bytes()[0] & 3;
    kvm_segment { selector, dpl, limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() }
}
