//! A VM that has been opened: its vCPUs' threads, its RAM, and the way to its kernel.

use tprof_introspect::image::{ImageError, Kernel};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::AddressSpace;
use tprof_sys::{Process, Thread};

use super::ram::{Ram, Slot};
use super::{ARCH, AttachError, Paging, Vm, bpf, ptrace};

/// How the vCPUs' registers are got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// A program in the host's kernel copies them, and the vCPU stays in KVM.
    Bpf,
    /// The vCPU's thread is paused.
    Ptrace,
}

/// A vCPU that has a thread.
pub(super) struct RunningVcpu {
    pub(super) id: u32,
    pub(super) thread: Thread,
}

/// What a method finds out about a VM.
pub(super) struct Found {
    pub(super) vcpus: Vec<RunningVcpu>,
    pub(super) slots: Vec<Slot>,
    /// Tables that map the kernel.
    pub(super) paging: Paging,
    /// Addresses of which one is in the kernel's code, if that is Linux.
    pub(super) in_kernel: Vec<VirtAddr>,
}

/// What a method needs later on.
pub(super) enum Access {
    Bpf(bpf::Access),
    Ptrace(ptrace::Access),
}

/// A running VM whose memory we can read.
pub struct Target {
    /// Which one it is.
    pub vm: Vm,
    /// Why BPF is not used, if no method was asked for.
    pub why_not_bpf: Option<AttachError>,
    pub(super) process: Process,
    pub(super) found: Found,
    pub(super) access: Access,
}

impl Target {
    /// Uses `method`, or else BPF if it can. With `host_stacks`, only BPF will do.
    pub fn open(vm: Vm, method: Option<Method>, host_stacks: bool) -> Result<Self, AttachError> {
        let process = Process::open(vm.pid).map_err(AttachError::of_process(vm.pid))?;
        let by_bpf = || {
            let host = bpf::open_host(host_stacks)?;
            bpf::open(&host, &vm, &process, None, host_stacks).map(|it| (it.0, Access::Bpf(it.1)))
        };
        let by_ptrace = || ptrace::open(&vm, &process).map(|it| (it.0, Access::Ptrace(it.1)));
        let mut why_not_bpf = None;
        let (found, access) = match (method, host_stacks) {
            (Some(Method::Ptrace), true) => {
                Err(AttachError::Needs("--host-stacks".into(), "--method bpf"))
            }
            (Some(Method::Ptrace), false) => by_ptrace(),
            (Some(Method::Bpf), _) | (None, true) => by_bpf(),
            (None, false) => match by_bpf() {
                Err(first @ AttachError::NoBpf(_)) => match by_ptrace() {
                    Err(second @ AttachError::NoPtrace(_)) => {
                        Err(AttachError::Neither(first.into(), second.into()))
                    }
                    other => other.inspect(|_| why_not_bpf = Some(first)),
                },
                other => other,
            },
        }?;
        Ok(Self { vm, why_not_bpf, process, found, access })
    }

    /// The method that it was opened with.
    pub fn method(&self) -> Method {
        match self.access {
            Access::Bpf(_) => Method::Bpf,
            Access::Ptrace(_) => Method::Ptrace,
        }
    }

    /// The threads of the vCPUs that run.
    pub fn threads(&self) -> Vec<u32> {
        self.found.vcpus.iter().map(|it| it.thread.id).collect()
    }

    /// The Linux that it runs, if that has kallsyms.
    pub fn read_kernel(&self) -> Result<Option<Kernel>, ImageError> {
        let ram = Ram::new(&self.process, &self.found.slots, None);
        let memory = AddressSpace::new(&ram, self.found.paging);
        let mut tries =
            self.found.in_kernel.iter().map(|&it| Kernel::from_memory(ARCH, &memory, it));
        tries.find_map(Result::transpose).transpose()
    }

    /// Whether it runs `kernel`.
    pub fn runs(&self, kernel: &Kernel) -> bool {
        const COMPARED: usize = 16;
        let ram = Ram::new(&self.process, &self.found.slots, None);
        let memory = AddressSpace::new(&ram, self.found.paging);
        if let Some(locator) = kernel.locator() {
            return self
                .found
                .in_kernel
                .iter()
                .any(|&it| locator.find_around(&memory, it).is_some());
        }
        let is_loaded = |(_, start): &(&str, u64)| {
            let mut code = [0; COMPARED];
            memory.read(VirtAddr(*start), &mut code).is_some()
                && kernel.code(*start, COMPARED as u64) == Some(&code)
        };
        // A kernel may patch or free a few of its functions.
        let landmarks = kernel.landmarks();
        4 * landmarks.iter().filter(|it| is_loaded(it)).count() > 3 * landmarks.len()
    }
}
