//! What a machine is made of.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tprof_introspect::Arch;
use tprof_introspect::image::Unpacked;
use tprof_introspect::os::OsKind;
use tprof_vpmu::{Choice, Journal};

use crate::Disk;
use crate::devices::virtio::fs::FuseServer;

/// How a kernel expects to be started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Protocol {
    /// A bzImage, by Linux's 64-bit boot protocol.
    BzImage,
    /// A `vmlinux`, by the same protocol.
    LinuxElf,
    /// Any other ELF, at its entry point.
    PlainElf,
    /// An ELF or a flat image, by its Multiboot 1 header.
    Multiboot,
    /// An ELF, by its PVH note.
    Pvh,
    /// A `vmlinux`, by its PVH note.
    LinuxPvh,
    /// FreeBSD's kernel, as its loader starts it.
    FreeBsd,
    /// An arm64 Linux `Image`, unpacked.
    Arm64Image,
    /// Any other kernel with the header of such an `Image`.
    Arm64Flat,
    /// An arm64 kernel with no header, at its first byte.
    Arm64Raw,
    /// Any other arm64 ELF, at its entry point.
    Arm64Elf,
    /// A 32-bit Arm Linux `zImage`.
    ArmZImage,
    /// A 32-bit Arm kernel with no header, at its first byte.
    ArmRaw,
    /// Any other 32-bit Arm ELF, at its entry point.
    ArmElf,
}

impl Protocol {
    /// The operating system whose protocol this is.
    pub fn os(self) -> OsKind {
        match self {
            Self::BzImage
            | Self::LinuxElf
            | Self::LinuxPvh
            | Self::Arm64Image
            | Self::ArmZImage => OsKind::Linux,
            Self::FreeBsd => OsKind::FreeBsd,
            _ => OsKind::Bare,
        }
    }

    /// The kernel's architecture.
    pub fn arch(self) -> Arch {
        match self {
            Self::Arm64Image | Self::Arm64Flat | Self::Arm64Raw | Self::Arm64Elf => Arch::Arm64,
            Self::ArmZImage | Self::ArmRaw | Self::ArmElf => Arch::Arm,
            _ => Arch::X86,
        }
    }

    /// Whether the kernel is for Arm, of either width.
    pub fn is_arm(self) -> bool {
        self.arch() != Arch::X86
    }

    /// Whether the kernel is for 32-bit Arm.
    pub fn is_armv7(self) -> bool {
        self.arch() == Arch::Arm
    }

    /// Whether this build's KVM is of the kernel's architecture.
    pub fn is_native(self) -> bool {
        self.is_arm() == cfg!(target_arch = "aarch64")
    }
}

/// How an x86 guest finds its virtio devices. An Arm guest's are always memory-mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// On a PCI bus.
    #[default]
    Pci,
    /// At addresses that its command line and ACPI give.
    Mmio,
}

/// A file that a Multiboot or PVH kernel finds in RAM.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Module {
    /// The string that goes with it: by custom its name, and then any arguments.
    pub name: String,
    /// Its contents.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl Module {
    /// A module called `name`.
    pub fn new(name: String, bytes: Vec<u8>) -> Self {
        Self { name, bytes }
    }
}

/// A machine and what it boots.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Config {
    /// How to start `kernel`.
    pub protocol: Protocol,
    /// The kernel image.
    #[serde(with = "serde_bytes")]
    pub kernel: Vec<u8>,
    /// Present if `kernel` is not the bzImage itself, but what its decompressor would make of it.
    pub unpacked: Option<Unpacked>,
    /// The parts of `kernel` that are instructions. An emulated Arm PMU needs to change some.
    pub code: Vec<Range<u64>>,
    /// The initial RAM disk; empty for none.
    #[serde(with = "serde_bytes")]
    pub initrd: Vec<u8>,
    /// The modules of a Multiboot or PVH kernel. If there are none, `initrd` is the only one.
    pub modules: Vec<Module>,
    /// The kernel's command line.
    pub arguments: String,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The host cores that the vCPUs keep to, each to one, in turn. Empty for any.
    pub pin: Vec<usize>,
    /// The size of RAM in bytes, a multiple of the page size.
    pub memory: u64,
    /// The I/O port at which the guest may call the [`Client`](crate::Client). On Arm, any port
    /// stands for the one address.
    pub mailbox: Option<u16>,
    /// The PMU that the guest sees.
    pub pmu: Choice,
    /// What is kept of the guest's use of that PMU.
    pub journal: Journal,
    /// Whether [`Machine::run`](crate::Machine::run) puts the vCPUs' threads, and the one that
    /// calls it, under a [`Filter`](crate::Filter). That lasts as long as the thread does.
    pub confine: bool,
    /// Whether an x86 guest exits when it reads EFER. A kernel does that as it starts, so an
    /// [`Observer`](crate::Observer) can set breakpoints before the first function is called.
    pub exits_on_efer_read: bool,
    /// Whether the guest may never turn on the console's interrupts. If not, input waits for them.
    pub has_polled_console: bool,
    /// Whether an [`Observer`](crate::Observer) may ask for steps or breakpoints. An x86 guest
    /// then gets only the CPU features that those are right under, as it does with a PMU model.
    pub is_instrumented: bool,
    /// Whether one will ask for steps. The vCPUs then serve the disks themselves.
    pub is_stepped: bool,
    /// Whether exact counting on x86 may run instructions outside KVM. The host's PMU does not
    /// count those. And a hardware KVM must have nested paging, or it would miss their writes to
    /// page tables.
    pub interprets: bool,
    /// What carries the virtio devices.
    pub transport: Transport,
    /// The virtio disks. Being open files, they are left out when this is serialized.
    #[serde(skip)]
    pub disks: Vec<Disk>,
    /// What is behind the virtio-fs device, if there is to be one. It is left out likewise.
    #[serde(skip)]
    pub file_server: Option<Arc<dyn FuseServer>>,
}

impl Config {
    /// One vCPU and `memory` bytes, to boot `kernel`.
    pub fn new(protocol: Protocol, kernel: Vec<u8>, memory: u64) -> Self {
        let (initrd, arguments, pmu, disks) = Default::default();
        Self {
            protocol,
            kernel,
            unpacked: None,
            code: Vec::new(),
            initrd,
            modules: Vec::new(),
            arguments,
            cpus: 1,
            pin: Vec::new(),
            memory,
            mailbox: None,
            pmu,
            journal: Journal::default(),
            confine: false,
            exits_on_efer_read: false,
            has_polled_console: true,
            is_instrumented: true,
            is_stepped: false,
            interprets: true,
            transport: Transport::default(),
            disks,
            file_server: None,
        }
    }

    pub(crate) fn virtio_devices(&self) -> usize {
        self.disks.len() + usize::from(self.file_server.is_some())
    }

    /// The name and contents of each module.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn loaded_modules(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let has_initrd = self.modules.is_empty() && !self.initrd.is_empty();
        let modules = self.modules.iter().map(|it| (it.name.as_str(), it.bytes.as_slice()));
        modules.chain(has_initrd.then_some(("", self.initrd.as_slice())))
    }
}
