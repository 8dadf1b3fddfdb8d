//! A filter cannot be lifted, so each case runs in a process of its own.

use std::fs::{self, File};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, panic, thread};

use rustix::process::{PidfdFlags, getpid, getppid, pidfd_open, test_kill_process};
use vm_memory::mmap::MmapRegionBuilder;

use super::*;

const THREADS: [Filter; 5] = [
    Filter::Worker,
    Filter::Devices,
    Filter::Disk,
    Filter::Vcpu { opens_counters: false },
    Filter::Vcpu { opens_counters: true },
];
const PROCESS: Filter = Filter::Process { child: None, loads_bpf: false };
const LOADING_BPF: Filter = Filter::Process { child: None, loads_bpf: true };

/// Runs the calling test again for each filter, and there `case` on a thread that is under it.
fn under_each(filters: &[Filter], case: impl Fn() + Sync) {
    const CASE: &str = "SECCOMP_TEST_CASE";
    if let Ok(index) = env::var(CASE) {
        let confined = || {
            filters[index.parse::<usize>().unwrap()].apply().unwrap();
            case();
        };
        let builder = thread::Builder::new().name("suspect".into());
        return thread::scope(|scope| drop(builder.spawn_scoped(scope, confined).unwrap()));
    }
    for (index, filter) in filters.iter().enumerate() {
        let mut again = Command::new(env::current_exe().unwrap());
        again.args(["--exact", thread::current().name().unwrap()]).env(CASE, index.to_string());
        let output = again.env("RUST_BACKTRACE", "1").output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("1 passed"), "{filter:?}: {output:?}");
    }
}

fn strict_filters() -> Vec<Filter> {
    THREADS.into_iter().chain([PROCESS, LOADING_BPF, Filter::BpfReader]).collect()
}

#[track_caller]
fn assert_reported(expected: &str) {
    let Err(Error::Forbidden { thread, call }) = check_violations() else { panic!("no report") };
    assert_eq!((thread.as_str(), call.as_str()), ("suspect", expected));
}

#[track_caller]
fn assert_fails<T>(result: Result<T, impl Into<io::Error>>, errno: i32) {
    assert_eq!(result.err().and_then(|error| error.into().raw_os_error()), Some(errno));
}

#[test]
fn no_socket_is_made() {
    under_each(&strict_filters(), || {
        assert_fails(UnixDatagram::unbound(), libc::EPERM);
        assert_reported("socket");
    });
}

#[test]
fn no_program_is_run() {
    under_each(&strict_filters(), || {
        assert_eq!(Command::new("/bin/false").exec().raw_os_error(), Some(libc::EPERM));
        assert_reported("execve");
    });
}

#[test]
fn no_memory_is_made_executable() {
    under_each(&strict_filters(), || {
        let map = |access| {
            let region = MmapRegionBuilder::<()>::new(1 << 16).with_mmap_prot(access);
            region.with_mmap_flags(libc::MAP_ANONYMOUS | libc::MAP_PRIVATE).build().is_ok()
        };
        assert!(map(libc::PROT_READ) && !map(libc::PROT_READ | libc::PROT_EXEC));
        assert_reported("mmap");
    });
}

#[test]
fn no_other_process_is_signalled() {
    let parent = getppid().unwrap();
    under_each(&strict_filters(), || {
        assert_fails(test_kill_process(parent), libc::EPERM);
        assert_reported("kill");
    });
}

#[test]
fn a_process_that_loads_bpf_borrows_only_from_itself() {
    let open = |process| pidfd_open(process, PidfdFlags::empty());
    let parent = getppid().unwrap();
    under_each(&[LOADING_BPF], || {
        open(getpid()).unwrap();
        // That is the answer to any recent call.
        assert_fails(open(parent), libc::ENOSYS);
    });
}

#[test]
fn an_ioctl_is_refused_by_its_number() {
    under_each(&strict_filters(), || {
        assert_fails(rustix::io::ioctl_fionread(io::stdout()), libc::EPERM);
        // FIONREAD in <asm-generic/ioctls.h>.
        assert_reported("ioctl 0x541b");
    });
}

#[test]
fn a_machines_thread_opens_no_file_and_can_still_panic() {
    under_each(&THREADS, || {
        assert_fails(File::open("/"), libc::EACCES);
        assert!(panic::catch_unwind(|| panic!("with a backtrace")).is_err());
        check_violations().unwrap();
    });
}

#[test]
fn the_process_keeps_its_files_and_threads() {
    under_each(&[PROCESS], || {
        let status = thread::spawn(|| fs::read_to_string("/proc/self/status")).join().unwrap();
        // That is the main thread's, which did not ask for the filter.
        assert!(status.unwrap().contains("Seccomp:\t2"));
        check_violations().unwrap();
    });
}

#[test]
fn a_launcher_starts_programs_and_makes_no_socket() {
    under_each(&[Filter::Launcher], || {
        let help = Command::new(env::current_exe().unwrap()).arg("--help").output().unwrap();
        assert!(help.status.success());
        assert_fails(UnixDatagram::unbound(), libc::EPERM);
    });
}
