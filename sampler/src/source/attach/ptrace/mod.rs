//! Samples by pausing a vCPU's thread, which needs no privilege over one's own VM.

mod layout;
mod source;

use std::io;

use tprof_introspect::unwind::x86_64::Registers;
use tprof_sys::ptrace::{Pause, RunPage, VcpuRegisters};
use tprof_sys::{Process, Thread, ThreadState};

pub(super) use self::source::Source;
use super::ram::Ram;
use super::state::Cpu;
use super::target::{Found, RunningVcpu};
use super::wait::wait_for;
use super::{AttachError, Paging, Shared, Vm, x86_kernel};
use crate::capture::X86Register;

const CR0_PROTECTED: u64 = 1;

pub(super) struct Access(Vec<RunPage>);

pub(super) fn open(vm: &Vm, process: &Process) -> Result<(Found, Access), AttachError> {
    // KVM fails `KVM_RUN` of such a VM once it is asked for registers.
    if vm.may_be_protected {
        return Err(AttachError::Protected);
    }
    let (mut vcpus, mut pages) = (Vec::new(), Vec::new());
    for (file, thread) in vm.vcpus.iter().zip(find_threads(vm, process)?) {
        let Some(thread) = thread else { continue };
        let page = process.borrow(file.descriptors[0]).and_then(|it| RunPage::map(&it));
        pages.push(page.map_err(AttachError::of_process(vm.pid))?);
        vcpus.push(RunningVcpu { id: file.id, thread });
    }
    let mappings = process.mappings().map_err(AttachError::of_process(vm.pid))?;
    // The tables that a vCPU has may be gone once it runs on.
    let (mut has_run, mut turns) = (false, vcpus.iter().zip(&pages).cycle());
    let found = wait_for(|| {
        let Some((vcpu, page)) = turns.next() else { return Err(AttachError::NotRunning) };
        let (_pause, registers) = page.pause(vcpu.thread.id).map_err(refusal(vm.pid))?;
        let Some(registers) = registers
            .filter(|it| it.system.cr0 & CR0_PROTECTED != 0 && !it.is_nested && !it.is_in_smm)
        else {
            return Ok(None);
        };
        has_run = true;
        Ok(layout::guess(process, &mappings, &registers).map(|it| (it, cpu(&registers).paging)))
    })?;
    let (slots, seen) = found.ok_or_else(|| match has_run {
        true => AttachError::NoPtrace(
            "it cannot tell where the VM's RAM is, as with NUMA nodes, hotplug or encryption"
                .into(),
        ),
        false => AttachError::NotRunning,
    })?;
    let linux = x86_kernel::find(&Ram::new(process, &slots, None), &slots, &[seen])?;
    let (paging, in_kernel) = linux.map_or((seen, Vec::new()), |it| (it.0, vec![it.1]));
    Ok((Found { vcpus, slots, paging, in_kernel }, Access(pages)))
}

fn refusal(pid: u32) -> impl Fn(io::Error) -> AttachError {
    move |cause| match AttachError::of_process(pid)(cause) {
        // Opening the process has taken the same right.
        AttachError::Forbidden(_) => {
            AttachError::NoPtrace("a debugger or another profiler is tracing the VMM".into())
        }
        other => other,
    }
}

/// The thread that runs each vCPU. Only one that is busy has to be paused to tell.
fn find_threads(vm: &Vm, process: &Process) -> Result<Vec<Option<Thread>>, AttachError> {
    let mut threads: Vec<Option<Thread>> = vm.vcpus.iter().map(|_| None).collect();
    wait_for(|| {
        for id in process.thread_ids().map_err(AttachError::of_process(vm.pid))? {
            let is_known = threads.iter().flatten().any(|it| it.id == id);
            let Some(thread) = process.thread(id).ok().filter(|it| !is_known && !it.is_kernels())
            else {
                continue;
            };
            let descriptor = match thread.state() {
                Some(ThreadState::Asleep) => thread.halted_vcpu(),
                Some(ThreadState::Runnable) => match Pause::new(id).map_err(refusal(vm.pid)) {
                    Err(AttachError::Ended) => None,
                    pause => pause?.vcpu().map(|it| it.0),
                },
                _ => None,
            };
            if let Some(index) = vm
                .vcpus
                .iter()
                .position(|it| descriptor.is_some_and(|one| it.descriptors.contains(&one)))
            {
                threads[index] = Some(thread);
            }
        }
        Ok(threads.iter().all(Option::is_some).then_some(()))
    })?;
    Ok(threads)
}

fn cpu(VcpuRegisters { general: it, system, .. }: &VcpuRegisters) -> Cpu {
    let general = [
        it.rax, it.rdx, it.rcx, it.rbx, it.rsi, it.rdi, it.rbp, it.rsp, it.r8, it.r9, it.r10,
        it.r11, it.r12, it.r13, it.r14, it.r15,
    ];
    let (code_bits, base) = match (system.cs.l, system.cs.db) {
        (1, _) => (64, 0),
        (_, 1) => (32, system.cs.base),
        _ => (16, system.cs.base),
    };
    Cpu {
        registers: Registers { ip: it.rip.wrapping_add(base), general, is_32_bit: false },
        is_user: system.ss.dpl == 3,
        code_bits,
        paging: Paging::new(system.cr0, system.cr3, system.cr4, system.efer),
        others: vec![(X86Register::GsBase, system.gs.base)],
    }
}

impl Access {
    pub(super) fn start(self, shared: &Shared) -> Vec<Source> {
        self.0
            .into_iter()
            .zip(&shared.found.vcpus)
            .map(|(page, vcpu)| Source::new(shared, page, vcpu.id))
            .collect()
    }
}
