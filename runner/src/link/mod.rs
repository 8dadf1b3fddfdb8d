//! The messages between the supervisor and the engine.
//!
//! A message is its length and its postcard encoding. Both ends are built from the same release, so
//! the format is free to change. It must not depend on the architecture, since theirs may differ.

pub(crate) mod disks;
pub(crate) mod payload;
pub(crate) mod window;

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;

use rustix::stdio;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tprof_introspect::user::{ProgramKey, UnwindInfo};
use tprof_machine::{Config, DiskFailure, Snapshot, Stop};
use tprof_sampler::{Backtrace, Description, SearchTables, Settings, TaskList};
use tprof_vpmu::Entry;

use self::window::{Window, WindowEvent};
use crate::Confinement;

/// Identifies the format. Every program that uses the link contains this string.
pub(crate) const RELEASE: &str = concat!("(link of tprof-vmm ", env!("CARGO_PKG_VERSION"), ")");

const MAX_MESSAGE: usize = 256 << 20;

/// Everything that the engine needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) machine: Config,
    pub(crate) init: Init,
    /// Whether the machine is to have a virtio-fs device.
    pub(crate) shares_files: bool,
    /// Left out if the run is unlikely to need it. The engine then asks for it on demand.
    pub(crate) guest_info: Option<Description>,
    pub(crate) sampling: Option<Settings>,
    /// For sampling by BPF. No emulated host needs them.
    #[serde(skip)]
    pub(crate) search_tables: SearchTables,
    pub(crate) window: Window,
    pub(crate) confinement: Confinement,
}

impl Job {
    pub(crate) fn uses_bpf(&self) -> bool {
        self.sampling.as_ref().is_some_and(|it| it.uses_bpf)
    }
}

/// Which program the guest runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Init {
    /// The guest's own, from its initrd or disk. The whole run is profiled, and the user gets the
    /// console.
    Own,
    /// The built-in init, which powers off. The boot is profiled.
    PowerOff,
    /// The built-in init, with a command. That is profiled.
    Command,
}

/// One of our outputs, or the command's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
}

impl Stream {
    /// Writes to our own stream of this name.
    pub fn write_all(self, bytes: &[u8]) -> io::Result<()> {
        tprof_files::Blocking(self.fd()).write_all(bytes)
    }

    /// The descriptor of our own stream of this name.
    pub fn fd(self) -> BorrowedFd<'static> {
        if self == Self::Stdout { stdio::stdout() } else { stdio::stderr() }
    }
}

/// From the supervisor to the engine.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    Stop,
    /// The built-in init is to end the command and finish. Before the command runs, it is a stop.
    EndCommand,
    /// Presses this SysRq key on the console.
    SysRq(u8),
    Window(WindowEvent),
    /// Answered by [`Report::CountersWanted`], which wakes the supervisor.
    Counters,
    /// Each vCPU is to send a [`Report::Backtrace`].
    Backtrace,
    /// One vCPU is to send a [`Report::Tasks`], if the guest is a Linux whose tasks can be listed.
    Tasks,
    /// For the command if there is one, else for the console. Empty at the end of input.
    Input(ByteBuf),
    /// The size of the command's terminal.
    Resize {
        rows: u16,
        columns: u16,
    },
    /// Nobody reads this any more.
    Close(Stream),
    /// The answer to [`Report::WantGuestInfo`].
    GuestInfo(Box<Description>),
    /// Kicks the vCPUs out of the guest: the emulated Arm host's clock stands still while a
    /// guest completes no instruction.
    Kick,
    /// For how many nanoseconds the emulated host's CPUs have really run.
    CpuTime(u64),
    /// The answer to a [`Report::Fuse`] that has room for one.
    FuseReply(ByteBuf),
    /// The answer to [`Report::WantPrograms`].
    Programs(Vec<UnwindInfo>),
}

/// From the engine to the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    /// The guest is about to run its first instruction.
    Started,
    /// The built-in init has finished setting up.
    InitStarted,
    /// A vCPU has entered the function of `--start-on` or `--stop-on`.
    Reached(WindowEvent),
    CountersWanted,
    Notice(String),
    Console(ByteBuf),
    Output(Stream, ByteBuf),
    CopyOut(ByteBuf),
    Fuse(FuseRequest),
    /// Whole records of `/dev/kmsg`.
    KernelLog(ByteBuf),
    /// The last input has been taken.
    WantInput,
    /// The job had none, and a vCPU waits for it.
    WantGuestInfo,
    /// A stack has a frame in a file that may be shared, and its vCPU waits for that.
    WantPrograms(ProgramKey),
    /// An encoded profile batch.
    Batch(ByteBuf),
    /// The next entries in the journal of a vCPU's PMU.
    Journal {
        cpu: u8,
        records: Vec<JournalRecord>,
    },
    Backtrace(RawBacktrace),
    Tasks(TaskList),
    /// A vCPU as the machine stopped, unless init had finished.
    FinalBacktrace(RawBacktrace),
    /// The last message.
    Ended(Result<Ending, String>),
}

/// A vCPU's state and stack, without the names that need files.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RawBacktrace {
    pub(crate) cpu: u8,
    pub(crate) snapshot: Snapshot,
    pub(crate) backtrace: Backtrace,
}

/// What the guest asks of its shared files.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FuseRequest {
    #[serde(with = "serde_bytes")]
    pub(crate) bytes: Vec<u8>,
    /// The size of the guest's buffer for the reply.
    pub(crate) room: usize,
}

/// An entry in a PMU's journal, with its time and place.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct JournalRecord {
    pub(crate) time_ns: u64,
    pub(crate) entry: Entry,
    /// Stands for the place of this vCPU's last `backtrace` with the same slot.
    pub(crate) slot: usize,
    /// A finding always has one.
    pub(crate) backtrace: Option<Backtrace>,
}

/// What the engine knows of how the guest ended.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub(crate) stop: Stop,
    /// What the kernel's own variable says.
    pub(crate) panicked: Option<bool>,
    /// Linux's taint flags.
    pub(crate) taint: Option<u64>,
    pub(crate) init: InitProgress,
    /// How often the guest read or wrote an emulated PMU.
    pub(crate) pmu_accesses: u64,
    pub(crate) disk_failure: Option<DiskFailure>,
}

/// What the built-in init has reported.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct InitProgress {
    /// Whether the kernel could not mount the host's files.
    pub(crate) is_unshared: bool,
    pub(crate) started: bool,
    /// Whether it was told to end the command before that had exited.
    pub(crate) has_ended_command: bool,
    pub(crate) status: Option<u8>,
    pub(crate) taint: Option<u64>,
    pub(crate) failure: Option<String>,
    pub(crate) finished: bool,
}

impl InitProgress {
    /// Whether init, or a command that was left to run, has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.failure.is_some() || !self.has_ended_command && self.status.is_some_and(|it| it != 0)
    }
}

pub(crate) fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&bytes)
}

pub(crate) fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut bytes = vec![0; length];
    from.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
