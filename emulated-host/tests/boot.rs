//! Boots the emulated host with this test's own binary as the inner program.
//!
//! The binary has three roles: the test runner; init, which acts on the payload's first byte; and
//! a parent that starts QEMU in order to be killed.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use libtest_mimic::{Arguments, Failed, Trial};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, getpgid, pidfd_open};
use tprof_emulated_host::{Emulator, Error, Host, Launch, inside};

const ECHO: u8 = b'e';
const PANIC: u8 = b'p';
const PARENT_ROLE: &str = "--act-as-parent";
/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(300);

type Outcome = Result<(), Failed>;

fn main() -> io::Result<()> {
    if inside::is_inside() {
        return act_as_init();
    }
    if env::args().any(|argument| argument == PARENT_ROLE) {
        return act_as_parent();
    }
    let lack = Host::find().err();
    if let Some(lack) = &lack {
        eprintln!("ignoring the emulated host's tests: {lack}; cure: {}", lack.cure());
    }
    let trials = [
        Trial::test("the_inside_has_kvm_the_payload_and_a_lossless_stream", whole_run),
        Trial::test("a_panic_inside_ends_the_stream_and_is_quoted", panic_inside),
        Trial::test("qemu_dies_with_a_killed_parent", killed_parent),
        Trial::test("an_oversized_payload_is_refused", oversized_payload),
    ];
    let trials = trials.map(|trial| trial.with_ignored_flag(lack.is_some()));
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit()
}

/// Checks the machine, sends the payload back, then echoes with one thread for each direction.
fn act_as_init() -> io::Result<()> {
    let (mut port, payload) = inside::enter()?;
    let payload = payload.concat();
    assert!(payload[0] != PANIC, "asked to fail");
    File::options().read(true).write(true).open("/dev/kvm")?;
    let clock = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    assert!(fs::read_to_string(clock)?.starts_with("tsc"));
    assert_eq!(rustix::time::clock_getres(rustix::time::ClockId::Monotonic).tv_nsec, 1);
    assert!(
        fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")?.contains("[always]")
    );

    port.write_all(&payload)?;
    let (queue, queued) = mpsc::channel::<Vec<u8>>();
    let mut output = port.try_clone()?;
    thread::spawn(move || queued.iter().try_for_each(|bytes| output.write_all(&bytes)));
    let mut buffer = [0; 4096];
    while let len @ 1.. = port.read(&mut buffer)? {
        queue.send(buffer[..len].into()).map_err(io::Error::other)?;
    }
    // Exiting would end QEMU, and hide whether the outside can.
    loop {
        thread::park();
    }
}

fn act_as_parent() -> io::Result<()> {
    let (emulator, mut stream) = start(vec![ECHO]);
    // Once booted, QEMU prints nothing, so a broken pipe cannot be what ends it.
    stream.read_exact(&mut [0])?;
    println!("{}", emulator.id());
    io::stdin().read_line(&mut String::new()).map(drop)
}

fn start(payload: Vec<u8>) -> (Emulator, UnixStream) {
    let mut launch = Launch::new(2, 64 << 20);
    launch.payload = payload.chunks(3_000_001).map(Vec::from).collect();
    let (emulator, stream) = Host::find().unwrap().start(launch).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    (emulator, stream)
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id.try_into().unwrap()).unwrap()
}

fn whole_run() -> Outcome {
    let payload = [vec![ECHO], noise(1, 8 << 20)].concat();
    let message = noise(2, 4 << 20);
    let expected = [payload.as_slice(), &message].concat();

    // QEMU must outlive the thread that asked for it.
    let (mut emulator, mut stream) = thread::spawn(|| start(payload)).join().unwrap();
    assert_eq!(getpgid(Some(pid(emulator.id())))?, pid(emulator.id()));

    // This begins long before the inside opens its end.
    let mut writer = stream.try_clone()?;
    thread::spawn(move || writer.write_all(&message));
    let mut received = vec![0; expected.len()];
    stream.read_exact(&mut received).map_err(|_| emulator.diagnose())?;
    assert!(received == expected, "the bytes came back changed");

    let process = format!("/proc/{}", emulator.id());
    drop(emulator);
    assert!(!Path::new(&process).exists());
    Ok(())
}

fn panic_inside() -> Outcome {
    let (mut emulator, mut stream) = start(vec![PANIC]);
    assert_eq!(stream.read(&mut [0])?, 0);
    let diagnosis = emulator.diagnose();
    assert!(diagnosis.contains("asked to fail") && !diagnosis.contains('\n'), "{diagnosis}");
    Ok(())
}

fn killed_parent() -> Outcome {
    let mut parent = Command::new(env::current_exe()?)
        .arg(PARENT_ROLE)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let id = BufReader::new(parent.stdout.take().unwrap()).lines().next().unwrap()?;
    let qemu = pidfd_open(pid(id.parse()?), PidfdFlags::empty())?;
    parent.kill()?;
    parent.wait()?;
    let exits =
        poll(&mut [PollFd::new(&qemu, PollFlags::IN)], Some(&Timespec::try_from(PATIENCE)?));
    assert_eq!(exits, Ok(1));
    Ok(())
}

fn oversized_payload() -> Outcome {
    let mut launch = Launch::new(1, 0);
    // Never touched, so never backed by memory.
    launch.payload = vec![vec![0; 1536 << 20], vec![0]];
    assert!(matches!(Host::find()?.start(launch), Err(Error::PayloadTooLarge(_))));
    Ok(())
}
