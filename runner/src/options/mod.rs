//! What the user asks for.

mod files;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use tprof_guest_images::payload::Payload;
use tprof_sampler::Settings;
use tprof_share::Share;
use tprof_vpmu::Choice;

pub use self::values::{Accel, BootModule, DiskFile, LogTarget, Pattern, Strictness, When};
use crate::{Boot, Confinement, Transport};

/// One run. The default boots the demo guest and records nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The kernel; none for the demo guest.
    pub kernel: Option<PathBuf>,
    /// The boot protocol; the kernel's first if left out.
    pub boot: Option<Boot>,
    /// The user's own initrd, FreeBSD's memory disk, or the first of `boot_modules`.
    pub initrd: Option<PathBuf>,
    /// The modules of a Multiboot or PVH kernel other than Linux.
    pub boot_modules: Vec<BootModule>,
    /// More for the kernel's command line.
    pub append: Option<String>,
    /// The number of vCPUs; one if left out.
    pub cpus: Option<u8>,
    /// The host cores that the vCPUs are pinned to, in turn; any if empty.
    pub pin: Vec<usize>,
    /// The guest's RAM in bytes; enough if left out.
    pub memory: Option<u64>,
    /// The guest's disks, from `/dev/vda` on.
    pub disks: Vec<DiskFile>,
    /// What carries an x86 guest's virtio devices; what its kernel has a driver for if left out.
    pub virtio: Option<Transport>,
    /// The kernel's modules; those beside it if left out.
    pub modules: Option<PathBuf>,
    /// The command for the built-in init, and its files.
    pub payload: Payload,
    /// The host's folders that the command sees, besides those that it does by default.
    pub shares: Vec<Share>,
    /// Whether the command sees none of the host's files but its copies.
    pub is_isolated: bool,
    /// Where else the kernel's console goes.
    pub console: Option<LogTarget>,
    /// Files and folders with more names.
    pub symbols: Vec<PathBuf>,
    /// The PMU that the guest sees.
    pub pmu: Choice,
    /// Where the guest's use of an emulated PMU is logged: as JSON lines in a file that ends in
    /// `.json` or `.jsonl`, and otherwise as text.
    pub pmu_trace: Option<LogTarget>,
    /// Whether that use is checked, and what a mistake leads to.
    pub pmu_check: Option<Strictness>,
    /// A line of the console or of the command's output that matches one of these ends the run
    /// as a success. If there are any, nothing else is a success.
    pub pass_on: Vec<Pattern>,
    /// A line that matches one of these ends it as a failure, even if it also matches `pass_on`.
    pub fail_on: Vec<Pattern>,
    /// Where KVM comes from; the best if left out.
    pub accel: Option<Accel>,
    /// For how long the guest may run.
    pub timeout: Option<Duration>,
    /// Which threads are put under seccomp filters.
    pub confinement: Confinement,
    /// The profile to take.
    pub recording: Option<Recording>,
    /// A file that the caller writes its own report to, and that the run must leave alone.
    pub report: Option<PathBuf>,
}

/// A profile to take.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recording {
    /// What to sample.
    pub settings: Settings,
    /// The profile file. Without one, only the [`Watcher`](crate::Watcher) gets the profile.
    pub path: Option<PathBuf>,
    /// The size at which the file is closed to further samples.
    pub max_size: Option<u64>,
    /// When sampling starts, if not with the command or else the guest.
    pub start_on: Option<When>,
    /// When it stops, if not with them.
    pub stop_on: Option<When>,
    /// Whether debug files come from the servers of `DEBUGINFOD_URLS`. This starts the program
    /// once more, so its `main` must begin with [`debuginfod::is_wanted`](crate::debuginfod).
    pub uses_debuginfod: bool,
}

impl Recording {
    /// Samples the whole run, and writes no file.
    pub fn new(settings: Settings) -> Self {
        let (path, max_size, start_on, stop_on, uses_debuginfod) = Default::default();
        Self { settings, path, max_size, start_on, stop_on, uses_debuginfod }
    }
}
