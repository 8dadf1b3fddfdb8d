//! `SIGSYS`, which a seccomp filter sends to a thread in place of a forbidden system call.

use std::ffi::{CStr, c_void};
use std::io;
use std::sync::OnceLock;

use vmm_sys_util::signal::register_signal_handler;

/// The `si_code` of a filter's signal.
const SYS_SECCOMP: i32 = 1;

static FIRST: OnceLock<Violation> = OnceLock::new();

/// A system call that was refused.
pub(crate) struct Violation {
    pub(crate) number: i32,
    pub(crate) second_argument: u64,
    name: [u8; 16],
}

impl Violation {
    /// The name of the thread that made it.
    pub(crate) fn thread(&self) -> String {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default().to_string_lossy().into_owned()
    }
}

/// How `siginfo_t` begins for this signal (sigaction(2)).
#[repr(C)]
struct Info {
    signal: i32,
    errno: i32,
    code: i32,
    call_address: usize,
    number: i32,
}

/// Makes the interrupted call return `EPERM`, and returns its second argument.
fn refuse(registers: &mut libc::mcontext_t) -> u64 {
    let result = -i64::from(libc::EPERM);
    #[cfg(target_arch = "x86_64")]
    {
        registers.gregs[libc::REG_RAX as usize] = result;
        registers.gregs[libc::REG_RSI as usize].cast_unsigned()
    }
    #[cfg(target_arch = "aarch64")]
    {
        registers.regs[0] = result.cast_unsigned();
        registers.regs[1]
    }
}

extern "C" fn on_sigsys(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gives an `SA_SIGINFO` handler both, for its use alone.
    let (info, registers) =
        unsafe { (&*info.cast::<Info>(), &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    if info.code != SYS_SECCOMP {
        // SAFETY: `_exit` is safe in a handler. Sent by `kill`, the signal is meant to end us.
        unsafe { libc::_exit(128 + signal) };
    }
    let mut name = [0; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    // This allocates nothing, and can wait only for the same handler on another thread.
    let _ = FIRST.set(Violation { number: info.number, second_argument: refuse(registers), name });
}

/// Installs the handler, unless that has been done: a filter forbids doing it again.
pub(crate) fn install() -> io::Result<()> {
    static INSTALLED: OnceLock<vmm_sys_util::errno::Result<()>> = OnceLock::new();
    Ok((*INSTALLED.get_or_init(|| register_signal_handler(libc::SIGSYS, on_sigsys)))?)
}

pub(crate) fn first() -> Option<&'static Violation> {
    FIRST.get()
}

/// Offers the kernel a filter at address 0. One that takes filters gets as far as reading it.
pub(crate) fn probe() -> io::Result<()> {
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the kernel checks the pointer, and changes nothing when the call fails.
    unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, std::ptr::null::<c_void>()) };
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EFAULT) { Ok(()) } else { Err(error) }
}
