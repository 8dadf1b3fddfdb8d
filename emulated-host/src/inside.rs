//! The inner program's side: the little that an init must do before KVM and the port work.

use std::fmt::Display;
use std::fs::{self, File};
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, mount};
use rustix::system::finit_module;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use crate::boot_files::MODULES;
use crate::handover;
use crate::qemu::{MARKER, PORTS};

/// The port takes milliseconds to appear. This allows for a machine that is very busy.
const PORT_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether this process was started by [`Host::start`](crate::Host::start).
pub fn is_inside() -> bool {
    process::id() == 1 && env::var_os(MARKER).is_some()
}

/// The launch's [`guest_ram`](crate::Launch::guest_ram).
pub fn guest_ram() -> u64 {
    env::var(MARKER).ok().and_then(|it| it.parse().ok()).unwrap_or(0)
}

/// Makes `/dev/kvm` work, and returns the stream's inner end and the payload.
///
/// Whatever the program has done before this call may go into a snapshot, and serve many launches.
///
/// One thread may read the stream while another writes to a clone of it. A write only queues its
/// bytes, and exiting stops the machine at once, so after its last message the program should wait
/// for the outside to end it. Its standard error goes to [`diagnose`](crate::Emulator::diagnose).
///
/// Do not [`io::copy`] from a pipe to the stream: that splices, and the port's driver takes an
/// empty pipe for a closed one.
pub fn enter() -> io::Result<(File, Vec<Vec<u8>>)> {
    if !is_inside() {
        return Err(io::Error::other("this process is not the emulated host's init"));
    }
    for (kind, place) in [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")] {
        mount(kind, place, kind, MountFlags::empty(), None).map_err(cannot("mount", place))?;
    }
    leave_first_cpu()?;
    load_modules()?;
    let [stream, control] = PORTS.map(|path| move || open_port(path).map_err(cannot("open", path)));
    let payload = handover::take(control()?, &open_block_device(0)?)?;
    // While the port is closed, QEMU holds back the stream's first bytes, and no snapshot has them.
    Ok((stream()?, payload))
}

/// Opens one of the launch's disks, after [`enter`].
///
/// This machine is ended without warning, so its page cache is bypassed: a write that has
/// returned is in the file outside. Buffers, offsets and lengths must be aligned to 512 bytes.
pub fn open_disk(index: u8) -> io::Result<File> {
    open_block_device(index.saturating_add(1))
}

/// The first holds the payload.
fn open_block_device(index: u8) -> io::Result<File> {
    let path = format!("/dev/vd{}", char::from(b'a'.saturating_add(index)));
    let open = |access| rustix::fs::open(&path, access | OFlags::DIRECT, Mode::empty());
    let disk = open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY));
    Ok(disk.map_err(cannot("open", &path))?.into())
}

/// Whenever any of QEMU's CPUs loads its x87 state, it rewrites a word of the first one's with no
/// lock (`cpu_clear_ignne`). That word also says whether the CPU runs a guest, so a guest there can
/// crash itself or the host. What this process starts inherits the choice.
fn leave_first_cpu() -> io::Result<()> {
    let mut cpus = sched_getaffinity(None)?;
    if cpus.count() > 1 {
        cpus.unset(0);
    }
    Ok(sched_setaffinity(None, &cpus)?)
}

fn load_modules() -> io::Result<()> {
    let mut modules =
        fs::read_dir(MODULES)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        finit_module(File::open(&module)?, c"", 0).map_err(cannot("load", module.display()))?;
    }
    Ok(())
}

/// The driver learns of the port, and then that its far end is connected, from messages that it
/// handles in the background. Between the two, a read would report the end of the stream. The port
/// is opened only once, because closing it discards what has arrived.
fn open_port(path: &str) -> io::Result<File> {
    let port = retry_until_timeout(|| File::options().read(true).write(true).open(path))?;
    retry_until_timeout(|| {
        let mut state = [PollFd::new(&port, PollFlags::empty())];
        poll(&mut state, Some(&Timespec::default()))?;
        let hung_up = state[0].revents().contains(PollFlags::HUP);
        if hung_up { Err(io::ErrorKind::NotConnected.into()) } else { Ok(()) }
    })?;
    Ok(port)
}

fn retry_until_timeout<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + PORT_TIMEOUT;
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(5)),
            result => return result,
        }
    }
}

fn cannot<E: Into<io::Error>>(verb: &str, what: impl Display) -> impl FnOnce(E) -> io::Error {
    move |cause| {
        let cause = cause.into();
        io::Error::new(cause.kind(), format!("cannot {verb} {what}: {cause}"))
    }
}
