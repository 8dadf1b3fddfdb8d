//! Who may make which system call.
//!
//! Besides our own calls, the lists hold those that Rust's runtime, glibc and musl make for us.

use std::process;

use seccompiler::SeccompAction::{Allow, Trap};
use syscalls::Sysno;

use super::program::{Call, Policy, failure};
use super::{Filter, requests};

/// System calls by name, with any arguments. Those after `x86_64:` exist only there.
macro_rules! calls {
    ($($name:ident)* $(; x86_64: $($old:ident)*)?) => {
        [$(Sysno::$name,)* $($(#[cfg(target_arch = "x86_64")] Sysno::$old,)*)?].map(Call::any)
    };
}

pub(super) fn of(filter: Filter) -> Policy {
    // Linux caches only the answers that depend on no argument, so each entry runs the program.
    let entry = (vec![ioctl(requests::KVM_RUN)], Allow);
    let no_files = (file_lookups(), failure(libc::EACCES));
    let (lists, otherwise) = match filter {
        Filter::Worker => (vec![(worker(), Allow), no_files], Trap),
        Filter::Devices => (vec![(devices(), Allow), no_files], Trap),
        Filter::Disk => (vec![(disk(), Allow), no_files], Trap),
        Filter::Vcpu { opens_counters } => {
            (vec![entry, (vcpu(opens_counters), Allow), no_files], Trap)
        }
        Filter::Process { child, loads_bpf } => {
            let attaching = if loads_bpf { attaching_to_itself() } else { Vec::new() };
            (vec![entry, ([attaching, whole_process(child)].concat(), Allow)], Trap)
        }
        Filter::BpfReader => return of(Filter::Attached { threads: &[] }),
        Filter::Attached { threads } => {
            let refused = (not_while_attached(), failure(libc::EACCES));
            (vec![refused, ([whole_process(None), tracing(threads)].concat(), Allow)], Trap)
        }
        Filter::Repeater => {
            // Each run has a new link to its engine.
            let link = vec![Call::any(Sysno::socketpair).with(0, libc::AF_UNIX)];
            (vec![entry, ([whole_process(None), link].concat(), Allow)], Trap)
        }
        Filter::Launcher => (vec![entry, (never_needed(), failure(libc::EPERM))], Allow),
    };
    Policy { lists, otherwise }
}

fn ioctl(request: impl Into<i128>) -> Call {
    Call::any(Sysno::ioctl).with(1, request)
}

fn fcntl(command: i32) -> Call {
    Call::any(Sysno::fcntl).with(1, command)
}

fn worker() -> Vec<Call> {
    let no_code = |call: Call| call.with_bits(2, libc::PROT_EXEC.cast_unsigned(), 0);
    let mut list = vec![
        // A signal for the process may be handled on any thread, and passed on through a socket.
        Call::any(Sysno::sendto).with(5, 0),
        // Kicks, and `abort`.
        Call::any(Sysno::tgkill).with(0, process::id()),
        #[cfg(target_env = "musl")]
        Call::any(Sysno::tkill).with(1, libc::SIGABRT),
        Call::any(Sysno::rt_sigaction).unless(0, libc::SIGSYS),
        // For the report of a violation; and glibc may label its mappings.
        Call::any(Sysno::prctl).with(0, libc::PR_GET_NAME),
        Call::any(Sysno::prctl).with(0, libc::PR_SET_VMA),
        // With debug assertions, Rust checks a descriptor before it closes it.
        fcntl(libc::F_GETFD),
    ];
    list.extend(calls!(mmap mprotect).map(no_code));
    list.extend(calls!(brk madvise mremap munmap sched_getaffinity getrandom));
    list.extend(calls!(read write writev close));
    list.extend(calls!(futex sched_yield nanosleep clock_nanosleep clock_gettime gettimeofday));
    list.extend(calls!(rt_sigprocmask rt_sigreturn sigaltstack restart_syscall));
    list.extend(calls!(getpid gettid exit exit_group));
    list
}

/// glibc's malloc reads settings from /proc and /sys when it first needs them, and a panic's
/// backtrace looks for our symbols. Both can do without, so these calls just fail.
fn file_lookups() -> Vec<Call> {
    let mut list = Vec::from(calls!(openat readlinkat getcwd; x86_64: open readlink));
    list.extend(calls!(statx fstat; x86_64: newfstatat stat));
    #[cfg(target_arch = "aarch64")]
    list.extend(calls!(fstatat));
    list
}

fn devices() -> Vec<Call> {
    let mut list = vec![ioctl(requests::KVM_IRQ_LINE)];
    list.extend(calls!(timerfd_settime epoll_pwait; x86_64: epoll_wait));
    [list, worker()].concat()
}

fn disk() -> Vec<Call> {
    let mut list = vec![ioctl(requests::KVM_IRQ_LINE)];
    #[cfg(target_arch = "x86_64")]
    list.push(ioctl(requests::KVM_SIGNAL_MSI));
    list.extend(calls!(pread64 pwrite64 fdatasync));
    [list, worker()].concat()
}

fn vcpu(opens_counters: bool) -> Vec<Call> {
    let mut list = Vec::from(requests::ANY_VCPU.map(ioctl));
    list.extend(requests::THIS_VCPU.map(ioctl));
    list.extend(requests::PERF.map(ioctl));
    // Only such a KVM has shadow page tables that the interpreter must make it drop.
    #[cfg(target_arch = "x86_64")]
    if !crate::has_hardware_virtualization() {
        list.push(ioctl(requests::KVM_SET_USER_MEMORY_REGION));
    }
    list.extend(calls!(timer_settime timer_delete timerfd_settime));
    if opens_counters {
        list.push(Call::any(Sysno::perf_event_open).with(1, 0));
        list.extend([F_SETOWN_EX, F_SETSIG, libc::F_SETFL].map(fcntl));
    }
    // A stepped vCPU serves the disks itself. KVM's statistics are read as they are.
    [list, disk()].concat()
}

// From <asm-generic/fcntl.h>; the libc crate has them only for some targets.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;

/// All that the threads above may do, and all that it takes to set them up.
fn whole_process(child: Option<u32>) -> Vec<Call> {
    let thread = libc::CLONE_THREAD.cast_unsigned();
    let mut list = vec![
        Call::any(Sysno::ioctl).with_bits(1, requests::DRIVER, requests::KVM_DRIVER),
        Call::any(Sysno::clone).with_bits(0, thread, thread),
        Call::any(Sysno::prctl).with(0, libc::PR_SET_NAME),
        Call::any(Sysno::prctl).with(0, libc::PR_SET_NO_NEW_PRIVS),
        Call::any(Sysno::perf_event_open).with(1, 0),
        Call::any(Sysno::prlimit64).with(0, 0),
    ];
    list.extend(requests::PERF.map(ioctl));
    list.extend(calls!(seccomp set_robust_list rseq membarrier sched_setaffinity getcpu));
    list.extend(calls!(timer_create timer_settime timer_delete timerfd_create timerfd_settime));
    list.extend(calls!(eventfd2 epoll_create1 epoll_ctl epoll_pwait; x86_64: epoll_wait));
    list.extend(calls!(ppoll pselect6 pipe2 recvfrom shutdown setsockopt; x86_64: poll select));
    list.extend(calls!(getuid geteuid getgid getegid getppid getpgid; x86_64: getpgrp));
    list.extend(calls!(getrusage sysinfo uname clock_getres));

    list.extend(file_lookups());
    list.extend(calls!(getdents64 lseek readv pread64 pwrite64 fcntl dup dup3; x86_64: dup2));
    list.extend(calls!(flock faccessat statfs fstatfs; x86_64: access lstat));
    list.extend(calls!(fsync fdatasync ftruncate fallocate fgetxattr));
    list.extend(file_changes());

    // Not TIOCSTI, which would type into the user's shell.
    list.extend([libc::TCGETS, libc::TCSETS, libc::TCSETSW, libc::TCSETSF].map(ioctl));
    list.extend([libc::TCGETS2, libc::TCSETS2, libc::TCSETSW2, libc::TCSETSF2].map(ioctl));
    list.extend([libc::TIOCGWINSZ, libc::TIOCGPGRP, libc::FIONBIO, libc::FIOCLEX].map(ioctl));

    let ours = [process::id()].into_iter().chain(child);
    list.extend(ours.map(|id| Call::any(Sysno::kill).with(0, id)));
    list.extend(calls!(wait4 waitid));
    [list, worker()].concat()
}

/// A perf event may be opened on any one thread, since the vCPUs have no ids yet.
fn attaching_to_itself() -> Vec<Call> {
    let mut list = Vec::from(calls!(bpf pidfd_getfd));
    list.push(Call::any(Sysno::pidfd_open).with(0, process::id()));
    list.push(Call::any(Sysno::perf_event_open).unless(1, -1));
    list
}

/// What changes a file that is not open for writing.
fn file_changes() -> Vec<Call> {
    let mut list = Vec::from(calls!(fchmod fchmodat utimensat fchown fsetxattr));
    list.extend(calls!(mkdirat symlinkat linkat unlinkat renameat renameat2));
    list.extend(calls!(; x86_64: mkdir rmdir unlink rename));
    list
}

/// What [`whole_process`] has only for a machine of our own, and for its outputs.
fn not_while_attached() -> Vec<Call> {
    let mut list = vec![
        Call::any(Sysno::ioctl).with_bits(1, requests::DRIVER, requests::KVM_DRIVER),
        Call::any(Sysno::perf_event_open),
        Call::any(Sysno::sched_setaffinity),
    ];
    for flag in [libc::O_WRONLY, libc::O_RDWR, libc::O_CREAT, libc::O_TRUNC] {
        list.push(Call::any(Sysno::openat).with_bits(2, flag.cast_unsigned(), flag));
        #[cfg(target_arch = "x86_64")]
        list.push(Call::any(Sysno::open).with_bits(1, flag.cast_unsigned(), flag));
    }
    // These could send any signal to any process.
    list.extend([libc::F_SETOWN, F_SETOWN_EX, F_SETSIG].map(fcntl));
    [list, file_changes()].concat()
}

/// Pausing one of `threads`, and reading its registers. No request here writes to it.
fn tracing(threads: &[u32]) -> Vec<Call> {
    const GETREGS: u32 = 12;
    let request = |number: i128| Call::any(Sysno::ptrace).with(0, number);
    let seize = |&id: &u32| request(libc::PTRACE_SEIZE.into()).with(1, id).with(3, 0);
    let on_seized = [libc::PTRACE_INTERRUPT.into(), GETREGS.into(), libc::PTRACE_DETACH.into()];
    threads.iter().map(seize).chain(on_seized.map(request)).collect()
}

fn never_needed() -> Vec<Call> {
    let mut list = vec![ioctl(libc::TIOCSTI)];
    list.extend(calls!(socket connect bind listen ptrace process_vm_readv process_vm_writev));
    list.extend(calls!(mount umount2 pivot_root chroot setns unshare swapon reboot));
    list.extend(calls!(init_module finit_module delete_module kexec_load kexec_file_load));
    list.extend(calls!(bpf userfaultfd keyctl add_key request_key open_by_handle_at));
    list
}
