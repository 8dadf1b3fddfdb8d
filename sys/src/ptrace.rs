//! Reads the registers of another process's x86 vCPU, by pausing its thread.
//!
//! A pause makes `KVM_RUN` fail with `EINTR`, which every VMM takes as a reason to run again. On
//! its way out KVM stores the registers that `kvm_valid_regs` asks for, in the page that it shares
//! with the VMM (Documentation/virt/kvm/api.rst, `KVM_CAP_SYNC_REGS`).

use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, mem, ptr};

use kvm_bindings::{KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, kvm_regs, kvm_run, kvm_sregs};

use crate::process::vcpu_run_by;

const WANTED: u64 = (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS) as u64;
/// `KVM_RUN_X86_SMM`.
const IN_SMM: u16 = 1;
/// `KVM_RUN_X86_GUEST_MODE`, from Linux 6.10.
const IN_NESTED_GUEST: u16 = 1 << 2;

/// A thread that stands still until this is dropped, or we end in any way.
///
/// It is traced only for that long, so that it never waits for us to pass a signal on.
#[derive(Debug)]
pub struct Pause {
    thread: u32,
    /// The signal that it was about to take, or 0.
    signal: i32,
}

/// # Safety
/// `data` must be what `request` takes.
unsafe fn ptrace(request: impl Into<i64>, thread: u32, data: usize) -> io::Result<()> {
    // SAFETY: the caller's.
    match unsafe { libc::syscall(libc::SYS_ptrace, request.into(), i64::from(thread), 0_u64, data) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

impl Pause {
    /// Returns once `thread` has stopped.
    pub fn new(thread: u32) -> io::Result<Self> {
        // SAFETY: neither request takes a pointer, and `info` is plain data that outlives the wait.
        let (code, status) = unsafe {
            ptrace(libc::PTRACE_SEIZE, thread, 0)?;
            // If it is exiting, the wait says so.
            _ = ptrace(libc::PTRACE_INTERRUPT, thread, 0);
            // A wait that took the state would lose the thread its signal, if we were then killed.
            let how = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT | libc::__WALL;
            let mut info: libc::siginfo_t = mem::zeroed();
            while libc::waitid(libc::P_PID, thread, &raw mut info, how) != 0 {
                let error = io::Error::last_os_error();
                if error.kind() != io::ErrorKind::Interrupted {
                    return Err(error);
                }
            }
            (info.si_code, info.si_status())
        };
        // Any other stop has its event above the signal's number.
        let pause = Self { thread, signal: if status >> 8 == 0 { status } else { 0 } };
        match code {
            libc::CLD_TRAPPED => Ok(pause),
            _ => Err(io::Error::from_raw_os_error(libc::ESRCH)),
        }
    }

    /// The descriptor of the vCPU whose `KVM_RUN` the thread has just left, if it has, and whether
    /// the pause was the cause. If not, the vCPU has work for the VMM.
    pub fn vcpu(&self) -> Option<(u32, bool)> {
        // SAFETY: the registers are plain data, and are what the request fills in.
        let own = unsafe {
            let mut own: libc::user_regs_struct = mem::zeroed();
            ptrace(libc::PTRACE_GETREGS, self.thread, &raw mut own as usize).ok()?;
            own
        };
        let is_interrupted = own.rax.cast_signed() == -i64::from(libc::EINTR);
        Some((vcpu_run_by([own.orig_rax, own.rdi, own.rsi])?, is_interrupted))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        // SAFETY: the request takes a signal's number, and the wait a null pointer.
        unsafe {
            if ptrace(libc::PTRACE_DETACH, self.thread, self.signal.unsigned_abs() as usize)
                .is_err()
            {
                // It has been killed. Its parent hears of that only once we have.
                libc::waitpid(self.thread.cast_signed(), ptr::null_mut(), libc::__WALL);
            }
        }
    }
}

/// A vCPU's registers.
#[derive(Clone, Copy, Debug)]
pub struct VcpuRegisters {
    /// The general ones.
    pub general: kvm_regs,
    /// Segments, tables and control registers.
    pub system: kvm_sregs,
    /// Whether they are known to be those of the guest's own guest.
    pub is_nested: bool,
    /// Whether they are those of firmware in system management mode.
    pub is_in_smm: bool,
}

/// The `kvm_run` page of another process's vCPU. It keeps that VM in the host's memory.
#[derive(Debug)]
pub struct RunPage {
    page: *mut kvm_run,
    /// The bits of `kvm_valid_regs` that the VMM had not set itself.
    added: u64,
}

// SAFETY: the mapping belongs to no thread. Others write to it anyway, so every access is volatile.
unsafe impl Send for RunPage {}
// SAFETY: as above.
unsafe impl Sync for RunPage {}

impl RunPage {
    /// Has KVM store the registers of `vcpu` from now on.
    pub fn map(vcpu: &OwnedFd) -> io::Result<Self> {
        let (length, access) = (size_of::<kvm_run>(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel chooses the place, and the mapping is then as long as a `kvm_run`.
        unsafe {
            let page =
                libc::mmap(ptr::null_mut(), length, access, libc::MAP_SHARED, vcpu.as_raw_fd(), 0);
            if page == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let page = page.cast::<kvm_run>();
            Ok(Self { page, added: WANTED & !(&raw const (*page).kvm_valid_regs).read_volatile() })
        }
    }

    fn change_wanted(&self, change: impl FnOnce(u64) -> u64) {
        // SAFETY: the field lies in the mapping.
        unsafe {
            let wanted = &raw mut (*self.page).kvm_valid_regs;
            wanted.write_volatile(change(wanted.read_volatile()));
        }
    }

    /// Pauses the vCPU's `thread`. There are no registers if that was working for the VMM.
    pub fn pause(&self, thread: u32) -> io::Result<(Pause, Option<VcpuRegisters>)> {
        self.change_wanted(|bits| bits | WANTED);
        let pause = Pause::new(thread)?;
        // SAFETY: the fields lie in the mapping, and any bits are valid in them.
        let read = || unsafe {
            VcpuRegisters {
                general: (&raw const (*self.page).s.regs.regs).read_volatile(),
                system: (&raw const (*self.page).s.regs.sregs).read_volatile(),
                is_nested: (&raw const (*self.page).flags).read_volatile() & IN_NESTED_GUEST != 0,
                is_in_smm: (&raw const (*self.page).flags).read_volatile() & IN_SMM != 0,
            }
        };
        let registers = matches!(pause.vcpu(), Some((_, true))).then(read);
        Ok((pause, registers))
    }
}

impl Drop for RunPage {
    fn drop(&mut self) {
        self.change_wanted(|bits| bits & !self.added);
        // SAFETY: the mapping is ours, and nothing refers to it.
        unsafe { libc::munmap(self.page.cast(), size_of::<kvm_run>()) };
    }
}
