//! Why a file is no kernel that we can use.

use super::Boot;
use super::budget::{MAX_RATIO, MAX_WINDOW};
use crate::symbols::TooManySymbols;

/// What is wrong with a kernel file. The message reads well after `PATH: `.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ImageError {
    /// It has no bytes.
    #[error("the file is empty; a kernel is a bzImage (such as /boot/vmlinuz-*) or an ELF")]
    Empty,
    /// It ends before its headers say.
    #[error("the file is truncated: {size} bytes of at least {expected}; copy or build it again")]
    Truncated {
        /// The bytes that it has.
        size: u64,
        /// The bytes that the headers read so far call for.
        expected: u64,
    },
    /// It is something else, described here.
    #[error("not a kernel but {0}; give a bzImage (such as /boot/vmlinuz-*) or an ELF kernel")]
    NotAKernel(&'static str),
    /// The whole file is compressed, in the way named here.
    #[error("not a kernel but {0} data; an initrd goes after --initrd, a vmlinux must be unpacked")]
    Compressed(&'static str),
    /// It is for 32-bit x86, or too old to say otherwise.
    #[error("built for 32-bit x86, or before Linux 3.8; give an x86-64 kernel")]
    Not64Bit,
    /// It is for the architecture named here.
    #[error("built for {0}; give an x86-64 or Arm kernel")]
    OtherArchitecture(&'static str),
    /// It is built for a big-endian processor.
    #[error("built big-endian, which is not supported; give a little-endian kernel")]
    BigEndian,
    /// It is the ELF of a Linux for 32-bit Arm, which does not say where it is loaded.
    #[error("a 32-bit Arm vmlinux cannot be booted; boot its zImage, and give this to --symbols")]
    ArmVmlinux,
    /// It is a bare-metal Arm program with a segment at this address.
    #[error("it loads at {0:#x}, below an Arm guest's RAM; link it at 0x40000000 or above")]
    BelowRam(u64),
    /// Its ELF headers contradict themselves.
    #[error("the ELF is corrupt ({0}); copy or build it again")]
    MalformedElf(String),
    /// A bzImage's payload does not unpack.
    #[error("the {compression} payload is corrupt ({cause}); copy or build the kernel again")]
    CorruptPayload {
        /// The name of the compression.
        compression: &'static str,
        /// What went wrong.
        cause: String,
    },
    /// A bzImage's payload claims this many bytes.
    #[error("the payload claims to unpack to {0} bytes, over the limit of 1 GiB; is it corrupt?")]
    PayloadTooLarge(u32),
    /// Its symbol table is past the limits.
    #[error(
        "its symbols are over the limit of 4,194,304, with 256 MiB of names and {MAX_RATIO} times \
         the file's size; strip those that are not needed"
    )]
    TooManySymbols,
    /// It is a 32-bit ELF with no way in.
    #[error("built for 32-bit x86, with no Multiboot header or PVH note; add one of them")]
    No32BitEntry,
    /// Its only header is of a version that we do not load.
    #[error("it boots by Multiboot 2, which is not supported; add a Multiboot 1 header")]
    Multiboot2,
    /// Its Multiboot header cannot be followed, for the reason given here.
    #[error("the Multiboot header is wrong ({0}); mend it and build again")]
    MalformedMultiboot(&'static str),
    /// It cannot be started in the way that was asked for.
    #[error("it does not boot by {asked}; {}", alternatives(offered))]
    NotOffered {
        /// What was asked for.
        asked: Boot,
        /// The ways that it has. A bzImage has none of them.
        offered: Vec<Boot>,
    },
    /// It expands far more than a kernel or an initrd does.
    #[error(
        "it unpacks to over the limit of {grant_mib} MiB plus {MAX_RATIO} times its size; if it \
         is no decompression bomb, give it uncompressed"
    )]
    #[non_exhaustive]
    Bomb {
        /// What any file of its kind may unpack to.
        grant_mib: u32,
    },
    /// It is an initrd with far more programs than one of its size has.
    #[error(
        "its programs are over the limit of 64 MiB plus {MAX_RATIO} times its size; if it is no \
         decompression bomb, give it uncompressed"
    )]
    TooManyPrograms,
    /// Its compressor looked further back than we will keep.
    #[error(
        "it is packed with a window or dictionary over the limit of {} MiB; use a smaller one",
        MAX_WINDOW >> 20
    )]
    WindowTooLarge,
    /// It is within the limits, but the system gave us too little memory.
    #[error("there is not enough memory to unpack it; free some, or raise this process's limit")]
    OutOfMemory,
}

fn alternatives(offered: &[Boot]) -> String {
    let names: Vec<_> = offered.iter().map(Boot::to_string).collect();
    match names.is_empty() {
        true => "a bzImage, an Image or a zImage has one way in, so leave --boot out".into(),
        false => format!("it offers --boot {}", names.join(" or ")),
    }
}

impl From<TooManySymbols> for ImageError {
    fn from(_: TooManySymbols) -> Self {
        Self::TooManySymbols
    }
}
