//! Runs this program on an emulated machine whose KVM works.
//!
//! Many machines have no KVM that can run a stock kernel, but QEMU can emulate a CPU with AMD's or
//! Arm's virtualization extensions anywhere. [`Host::start`] boots a Linux with KVM on such a CPU,
//! with the running executable, or a build for that CPU, as its init. That second copy learns where
//! it is from [`inside::is_inside`], and connects with [`inside::enter`].
//!
//! The two copies share a payload, handed over once, and one byte stream. The emulated
//! machine has no network, and sees no file but the disks that it is given. QEMU gets only
//! open descriptors, so there is nothing to clean up, however this process ends.
//!
//! On an x86 host with no disks, all that the inner program does before it connects is kept in a
//! snapshot, which later starts restore in place of a boot.

mod board;
mod boot_files;
pub mod command;
mod cpu_time;
mod emulator;
mod find_error;
mod handover;
mod host;
pub mod inside;
mod kernels;
mod output_summary;
mod payload;
mod program;
mod qemu;
mod qmp;
mod snapshot;
mod sys;
mod version;

use std::fs::File;
use std::path::PathBuf;
use std::{env, io};

pub use board::Arm64;
pub use cpu_time::CpuClock;
pub use emulator::Emulator;
pub use find_error::FindError;
pub use host::Host;
use tprof_guest_images::initramfs::PackError;
pub use version::Version;

/// The environment variable that names the QEMU to use.
const QEMU_VARIABLE: &str = "TPROF_QEMU";
/// The one that [`Arm64::from_environment`] reads.
const ARM_HOST_VARIABLE: &str = "TPROF_ARM_HOST";

/// Where `tools/setup` keeps what it fetches and builds.
pub fn cache_folder() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tprof-vmm"))
}

/// What the inner program needs. The emulated host's own needs are added to it.
#[derive(Debug)]
pub struct Launch {
    /// How many CPUs it can keep busy. It gets no more than the calling thread may use, and only
    /// one on an arm64 host or an old QEMU. Several are numbered from 1.
    pub cpus: u32,
    /// The memory that it will use, not counting the payload.
    pub memory_bytes: u64,
    /// What [`inside::guest_ram`] will return: how much of that it may set up before it connects.
    pub guest_ram: u64,
    /// The parts that [`inside::enter`] will return. This is faster than the stream.
    pub payload: Vec<Vec<u8>>,
    /// A cpio archive, which the host unpacks as it boots. It may be empty.
    pub files: Vec<u8>,
    /// What [`inside::open_disk`] will reach. Each is writable if it was opened so.
    pub disks: Vec<File>,
    /// A statically linked program to run in place of this one. A foreign host needs it.
    pub program: Option<Vec<u8>>,
}

impl Launch {
    /// A launch with an empty payload.
    pub fn new(cpus: u32, memory_bytes: u64) -> Self {
        let (guest_ram, payload, files, disks, program) = Default::default();
        Self { cpus, memory_bytes, guest_ram, payload, files, disks, program }
    }
}

/// Why the emulated host did not start.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Error {
    #[error(
        "the emulated host takes at most {} MiB of files, not {} MiB: give the guest less",
        payload::MAX_BYTES >> 20,
        .0.div_ceil(1 << 20)
    )]
    PayloadTooLarge(usize),
    #[error("cannot pack this program for the emulated host: {0}")]
    Pack(PackError),
    #[error("cannot {action} for the emulated host: {cause}")]
    System { action: &'static str, cause: io::Error },
}

impl Error {
    fn trying_to(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System { action, cause }
    }
}
