//! The records of a profile.
//!
//! A profile is a sequence of [`Batch`]es, each of which adds to the ones before it. Events,
//! objects, mappings, tasks, frames, stacks and strings are numbered from 0 in order of
//! appearance, and a record refers only to records that came before it or in its own batch. So any
//! prefix of a profile is a profile.
//!
//! The records are Protocol Buffers messages: a tag never changes its meaning, and readers skip
//! the tags that they don't know. Records are built by `Default` and assignment or by their
//! constructors, because later releases add fields.

mod code;
mod lines;
mod trouble;

use prost::{Enumeration, Message};

pub use self::code::Code;
pub use self::lines::{FrameLines, Lines, Location, SourceVersion};
pub use self::trouble::Trouble;

/// Everything that was learned in one stretch of a run.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Batch {
    /// What was run. Only the first batch has it.
    #[prost(message, optional, tag = "1")]
    pub run: Option<Run>,
    /// The sampled events. If not empty it is the whole list, and replaces an earlier one of the
    /// same length: a counter that never fires is replaced by the timer.
    #[prost(message, repeated, tag = "2")]
    pub events: Vec<Event>,
    /// New objects.
    #[prost(message, repeated, tag = "3")]
    pub objects: Vec<Object>,
    /// New mappings.
    #[prost(message, repeated, tag = "4")]
    pub mappings: Vec<Mapping>,
    /// Names for frames. Only symbols that some frame lies in are stored.
    #[prost(message, repeated, tag = "5")]
    pub symbols: Vec<Symbol>,
    /// New tasks.
    #[prost(message, repeated, tag = "6")]
    pub tasks: Vec<Task>,
    /// New frames.
    #[prost(message, repeated, tag = "7")]
    pub frames: Vec<Frame>,
    /// New stacks.
    #[prost(message, repeated, tag = "8")]
    pub stacks: Vec<Stack>,
    /// New samples, in order of time for each vCPU, except for those of [`OFF_CPU`].
    #[prost(message, repeated, tag = "9")]
    pub samples: Vec<Sample>,
    /// The running totals. They replace the earlier ones.
    #[prost(message, optional, tag = "10")]
    pub totals: Option<Totals>,
    /// How the run ended. A profile without it was cut short.
    #[prost(message, optional, tag = "11")]
    pub end: Option<End>,
    /// New strings for `lines`. They come from the guest's files: escape them before showing them.
    #[prost(string, repeated, tag = "12")]
    pub strings: Vec<String>,
    /// Source lines for frames. [`Lines`] fills this and `strings`.
    #[prost(message, repeated, tag = "13")]
    pub lines: Vec<FrameLines>,
    /// The code of functions that have samples of their own.
    #[prost(message, repeated, tag = "14")]
    pub code: Vec<Code>,
    /// What the guest's kernel reported of its own trouble.
    #[prost(message, repeated, tag = "15")]
    pub troubles: Vec<Trouble>,
    /// Which versions of their source files the objects were built from.
    #[prost(message, repeated, tag = "16")]
    pub sources: Vec<SourceVersion>,
}

/// What was run, and where.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Run {
    /// The guest's instruction set.
    #[prost(enumeration = "Arch", tag = "1")]
    pub arch: i32,
    /// Where KVM came from.
    #[prost(enumeration = "Accel", tag = "2")]
    pub accel: i32,
    /// The number of vCPUs.
    #[prost(uint32, tag = "3")]
    pub cpus: u32,
    /// The kernel's file name.
    #[prost(string, tag = "4")]
    pub kernel: String,
    /// The kernel's command line.
    #[prost(string, tag = "5")]
    pub kernel_arguments: String,
    /// The command that ran in the guest, if any.
    #[prost(string, repeated, tag = "6")]
    pub command: Vec<String>,
    /// When the run began, in nanoseconds since the Unix epoch.
    #[prost(uint64, tag = "7")]
    pub started_ns: u64,
    /// Whether the profile covers exactly a Linux boot, up to the start of init.
    #[prost(bool, tag = "8")]
    pub boot_only: bool,
    /// Whether samples have their callers.
    #[prost(bool, tag = "9")]
    pub call_graph: bool,
    /// Whether the kernel is a 32-bit ELF file, whatever the mode that its code runs in.
    #[prost(bool, tag = "10")]
    pub kernel_is_elf32: bool,
    /// Linux's release, as `uname -r` gives it. Empty for any other kernel.
    #[prost(string, tag = "11")]
    pub kernel_release: String,
    /// The kernel's GNU build id. Empty if unknown.
    #[prost(bytes = "vec", tag = "12")]
    pub kernel_build_id: Vec<u8>,
    /// Which VM was attached to, in words. Empty for a guest that we booted.
    #[prost(string, tag = "13")]
    pub vm: String,
    /// How the vCPUs were read.
    #[prost(enumeration = "Method", tag = "14")]
    pub method: i32,
}

/// How a vCPU is read for a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[non_exhaustive]
pub enum Method {
    /// By our own VMM.
    Own = 0,
    /// By a program in the host's kernel.
    Bpf = 1,
    /// By pausing its thread.
    Ptrace = 2,
}

/// An instruction set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[non_exhaustive]
pub enum Arch {
    /// x86-64.
    X86_64 = 0,
    /// AArch64.
    Arm64 = 1,
    /// 32-bit Arm.
    Arm = 2,
}

/// Where KVM came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[non_exhaustive]
pub enum Accel {
    /// The machine's own.
    Kvm = 0,
    /// The emulated host's: times are those of an emulated CPU.
    Emulated = 1,
}

/// A sampled event.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Event {
    /// Its name, with `:u` or `:k` if only one mode was sampled. See also [`crate::Apart`].
    #[prost(string, tag = "1")]
    pub name: String,
    /// What counted it.
    #[prost(enumeration = "Source", tag = "2")]
    pub source: i32,
    /// The distance between samples that was asked for, in `unit`s. See [`Sample::periods`].
    #[prost(uint64, tag = "3")]
    pub period: u64,
    /// `ns` or `events`.
    #[prost(string, tag = "4")]
    pub unit: String,
}

/// What counted an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[non_exhaustive]
pub enum Source {
    /// A host timer, in place of the event.
    Timer = 0,
    /// A counter of the host's PMU.
    Hardware = 1,
    /// The host kernel or the VMM.
    Software = 2,
    /// Single-stepping.
    Exact = 3,
}

/// The label of a frame that stands for callers which could not be told.
pub const GAP: &str = "[gap]";

/// The event whose samples are of threads that are not running.
pub const OFF_CPU: &str = "off-cpu";
/// The labels of the innermost frame of such a sample, which says why the thread waits.
pub const WAIT_STATES: [&str; 3] = ["[sleeping]", "[uninterruptible]", "[runnable]"];

/// A body of code with its own symbols.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Object {
    /// `vmlinux`, a module's name, a file's path, or a label such as `[decompressor]`.
    #[prost(string, tag = "1")]
    pub name: String,
    /// What sort of code it is.
    #[prost(enumeration = "ObjectKind", tag = "2")]
    pub kind: i32,
    /// Its GNU build id. Empty if unknown.
    #[prost(bytes = "vec", tag = "3")]
    pub build_id: Vec<u8>,
    /// Symbols that any symbol file of this build must agree with, at link-time addresses.
    #[prost(message, repeated, tag = "4")]
    pub landmarks: Vec<Symbol>,
    /// A hash of its code, for a bare-metal kernel or a known program with no build id.
    #[prost(bytes = "vec", tag = "5")]
    pub code_digest: Vec<u8>,
    /// For a stripped bare-metal kernel, where its code shows that functions can start.
    #[prost(uint64, repeated, tag = "6")]
    pub outline: Vec<u64>,
    /// For a program with no build id, the CRC of its debug file, from its `.gnu_debuglink`.
    #[prost(fixed32, optional, tag = "7")]
    pub debug_link_crc: Option<u32>,
}

/// What sort of code an object holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[non_exhaustive]
pub enum ObjectKind {
    /// The image that was booted.
    Kernel = 0,
    /// Code with no symbols, such as the decompressor: the object's name stands for all of it.
    Label = 1,
    /// The resident or the init code of a kernel module. Addresses count from its start.
    Module = 2,
    /// A BPF program or trampoline. Addresses count from its start.
    Bpf = 3,
    /// A program, a library or the vDSO. Without a build id, addresses may be file offsets.
    User = 4,
    /// The host's kernel, one of its modules, or a file of another VMM, at run-time addresses.
    Host = 5,
}

/// An object at a place in the guest's address space.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
#[non_exhaustive]
pub struct Mapping {
    /// The object.
    #[prost(uint32, tag = "1")]
    pub object: u32,
    /// The run-time address minus the link-time address, modulo 2^64: the KASLR slide, for one.
    #[prost(uint64, tag = "2")]
    pub bias: u64,
}

/// A named range of an object. Where ranges overlap, the one that starts last names an address.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Symbol {
    /// The object.
    #[prost(uint32, tag = "1")]
    pub object: u32,
    /// The link-time address of its first byte.
    #[prost(fixed64, tag = "2")]
    pub start: u64,
    /// Its length in bytes.
    #[prost(uint64, tag = "3")]
    pub size: u64,
    /// Its demangled name. It comes from the guest: escape it before showing it.
    #[prost(string, tag = "4")]
    pub name: String,
}

/// A guest thread under one name. Of a bare-metal kernel only the address space is known:
/// `pid` and `tid` are the page number of its root table, and `comm` is empty.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
#[non_exhaustive]
pub struct Task {
    /// Its process.
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    /// Its thread.
    #[prost(uint32, tag = "2")]
    pub tid: u32,
    /// Its name. It comes from the guest: escape it before showing it.
    #[prost(string, tag = "3")]
    pub comm: String,
}

/// A place in the guest's code.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
#[non_exhaustive]
pub struct Frame {
    /// The run-time address.
    #[prost(fixed64, tag = "1")]
    pub address: u64,
    /// The mapping that holds it, if known.
    #[prost(uint32, optional, tag = "2")]
    pub mapping: Option<u32>,
    /// Who ran it.
    #[prost(enumeration = "Mode", tag = "3")]
    pub mode: i32,
    /// Whether `address` is a return address. If so, the call is the byte before it.
    #[prost(bool, tag = "4")]
    pub is_return: bool,
    /// 16 or 32, if a sample found code of that width here.
    #[prost(uint32, optional, tag = "5")]
    pub narrow_bits: Option<u32>,
}

/// Who ran a frame's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Enumeration)]
#[non_exhaustive]
pub enum Mode {
    /// The guest, privileged.
    Kernel = 0,
    /// The guest, unprivileged.
    User = 1,
    /// The VMM, on the guest's behalf. Shown as `[vmm]`, unless the frame has a mapping.
    Vmm = 2,
}

/// A frame and the stack that called it. Stacks form a tree, so each is stored once.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
#[non_exhaustive]
pub struct Stack {
    /// The innermost frame.
    #[prost(uint32, tag = "1")]
    pub frame: u32,
    /// The rest, which has a lower number than this stack.
    #[prost(uint32, optional, tag = "2")]
    pub caller: Option<u32>,
    /// For a stack without a caller: whether it had one that could not be found.
    #[prost(bool, tag = "3")]
    pub is_cut: bool,
}

/// One sample. A halted vCPU gives none: see [`EventTotals::idle`].
#[derive(Clone, Copy, PartialEq, Message)]
#[non_exhaustive]
pub struct Sample {
    /// Nanoseconds since the guest's first instruction, or since we attached to it.
    #[prost(uint64, tag = "1")]
    pub time_ns: u64,
    /// The vCPU. For [`OFF_CPU`], the one that the thread last had, or waits for.
    #[prost(uint32, tag = "2")]
    pub cpu: u32,
    /// The event.
    #[prost(uint32, tag = "3")]
    pub event: u32,
    /// Where the vCPU was.
    #[prost(uint32, tag = "4")]
    pub stack: u32,
    /// The running task, if known.
    #[prost(uint32, optional, tag = "5")]
    pub task: Option<u32>,
    /// For how many samples this record stands, all alike but for their times. `None` is 1, and
    /// [`Sample::weight`] reads it so. A weight of 0 counts for nothing.
    #[prost(uint64, optional, tag = "6", default = "1")]
    pub weight: Option<u64>,
    /// The address that the instruction accessed, for an event that has one: a page fault.
    #[prost(fixed64, optional, tag = "7")]
    pub data_address: Option<u64>,
    /// For how many of the event's periods this record stands, if that is not one for each of its
    /// samples: the rate had been lowered, or the sample came late. Read it with [`Sample::span`].
    #[prost(uint64, optional, tag = "8")]
    pub periods: Option<u64>,
}

/// Totals over all vCPUs, for the time that sampling was on.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Totals {
    /// For how long sampling was on.
    #[prost(uint64, tag = "1")]
    pub duration_ns: u64,
    /// vCPU time spent running the guest.
    #[prost(uint64, tag = "2")]
    pub running_ns: u64,
    /// vCPU time spent halted.
    #[prost(uint64, tag = "3")]
    pub idle_ns: u64,
    /// vCPU time spent in the VMM.
    #[prost(uint64, tag = "4")]
    pub vmm_ns: u64,
    /// vCPU time spent waiting for a host core.
    #[prost(uint64, tag = "5")]
    pub waiting_ns: u64,
    /// One entry for each event.
    #[prost(message, repeated, tag = "6")]
    pub events: Vec<EventTotals>,
    /// vCPU time spent taking samples.
    #[prost(uint64, tag = "7")]
    pub sampling_ns: u64,
}

/// One event's count, and those of its periods that gave no sample.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct EventTotals {
    /// How much was counted, in the event's unit.
    #[prost(uint64, tag = "1")]
    pub count: u64,
    /// Periods that ended on a halted vCPU.
    #[prost(uint64, tag = "2")]
    pub idle: u64,
    /// Samples that were taken and found no room.
    #[prost(uint64, tag = "3")]
    pub lost: u64,
    /// Periods that got no sample of their own, so that the guest could make progress. They are in
    /// the [`Sample::periods`] of the others, except in format 1, which has none.
    #[prost(uint64, tag = "4")]
    pub throttled: u64,
    /// `count`, for each vCPU.
    #[prost(uint64, repeated, tag = "5")]
    pub per_cpu: Vec<u64>,
    /// If it had to share a counter: for what part of the time it had one. The counts are scaled
    /// up to the whole time, and the samples are not.
    #[prost(double, optional, tag = "6")]
    pub multiplexed: Option<f64>,
    /// Whether some occurrences may have gone unseen, because a breakpoint was missing for a while.
    #[prost(bool, tag = "9")]
    pub partial: bool,
}

/// How the run ended.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct End {
    /// The exit status of `tprof-vmm`.
    #[prost(uint32, tag = "1")]
    pub status: u32,
    /// The reason, in words.
    #[prost(string, tag = "2")]
    pub reason: String,
    /// Whether recording stopped before that, at its size limit.
    #[prost(bool, tag = "3")]
    pub reached_max_size: bool,
}

impl Event {
    /// An event that `source` samples every `period` `unit`s.
    pub fn new(name: impl Into<String>, source: Source, period: u64, unit: &str) -> Self {
        Self { name: name.into(), source: source.into(), period, unit: unit.to_owned() }
    }

    /// Whether it is [`OFF_CPU`].
    pub fn is_off_cpu(&self) -> bool {
        self.name == OFF_CPU
    }
}

impl Object {
    /// An object with no build id.
    pub fn new(name: impl Into<String>, kind: ObjectKind) -> Self {
        Self { name: name.into(), kind: kind.into(), ..Self::default() }
    }
}

impl Mapping {
    /// `object`, moved by `bias`.
    pub fn new(object: u32, bias: u64) -> Self {
        Self { object, bias }
    }
}

impl Symbol {
    /// `size` bytes of `object` from `start` on.
    pub fn new(object: u32, start: u64, size: u64, name: impl Into<String>) -> Self {
        Self { object, start, size, name: name.into() }
    }
}

impl Task {
    /// Thread `tid` of process `pid`.
    pub fn new(pid: u32, tid: u32, comm: impl Into<String>) -> Self {
        Self { pid, tid, comm: comm.into() }
    }
}

impl Frame {
    /// The instruction at `address`.
    pub fn new(address: u64, mapping: Option<u32>, mode: Mode) -> Self {
        Self { address, mapping, mode: mode.into(), is_return: false, narrow_bits: None }
    }

    /// The link-time address to look up for this frame, whose mapping has this `bias`.
    pub fn lookup_address(&self, bias: u64) -> u64 {
        self.address.wrapping_sub(bias).wrapping_sub(self.is_return.into())
    }
}

impl Stack {
    /// `frame`, called from `caller`.
    pub fn new(frame: u32, caller: Option<u32>) -> Self {
        Self { frame, caller, is_cut: false }
    }
}

impl Sample {
    /// A sample of `event` on `cpu`.
    pub fn new(time_ns: u64, cpu: u32, event: u32, stack: u32, task: Option<u32>) -> Self {
        Self { time_ns, cpu, event, stack, task, weight: None, data_address: None, periods: None }
    }

    /// For how many of its event's periods it stands. Shares and amounts are sums of this.
    pub fn span(&self) -> u64 {
        self.periods.unwrap_or(self.weight())
    }
}

impl End {
    /// A run that ended with `status`, for `reason`.
    pub fn new(status: u8, reason: impl Into<String>) -> Self {
        Self { status: status.into(), reason: reason.into(), reached_max_size: false }
    }
}
