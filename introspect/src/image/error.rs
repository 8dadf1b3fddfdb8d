//! Why a file is no kernel that we can use.

use super::Boot;
use super::budget::{MAX_RATIO, MAX_WINDOW};
use crate::symbols::TooManySymbols;

/// What is wrong with a kernel file. The message reads well after `PATH: `.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum ImageError {
    #[error("the file is empty; a kernel is a bzImage (such as /boot/vmlinuz-*) or an ELF")]
    Empty,
    #[error("the file is truncated: {size} bytes of at least {expected}; copy or build it again")]
    Truncated { size: u64, expected: u64 },
    #[error("not a kernel but {0}; give a bzImage (such as /boot/vmlinuz-*) or an ELF kernel")]
    NotAKernel(&'static str),
    #[error("not a kernel but {0} data; an initrd goes after --initrd")]
    Compressed(&'static str),
    #[error("built for 32-bit x86, or before Linux 3.8; give an x86-64 kernel")]
    Not64Bit,
    #[error("built for {0}; give an x86-64 or Arm kernel")]
    OtherArchitecture(&'static str),
    #[error("built big-endian, which is not supported; give a little-endian kernel")]
    BigEndian,
    /// It is the ELF of a Linux for 32-bit Arm, which does not say where it is loaded.
    #[error("a 32-bit Arm vmlinux cannot be booted; boot its zImage, and give this to --symbols")]
    ArmVmlinux,
    #[error(
        "it loads at {0:#x}, below an Arm guest's RAM; link it at 0x40000000 or above, or at 0 with -pie"
    )]
    BelowRam(u64),
    #[error("the ELF is corrupt ({0}); copy or build it again")]
    MalformedElf(String),
    #[error("the {compression} payload is corrupt ({cause}); copy or build the kernel again")]
    CorruptPayload { compression: &'static str, cause: String },
    #[error("the payload claims to unpack to {0} bytes, over the limit of 1 GiB; is it corrupt?")]
    PayloadTooLarge(u32),
    #[error(
        "its symbols are over the limit of 4,194,304, with 256 MiB of names and {MAX_RATIO} times \
         the file's size; strip those that are not needed"
    )]
    TooManySymbols,
    #[error("built for 32-bit x86, with no Multiboot header or PVH note; add one of them")]
    No32BitEntry,
    #[error("it boots by Multiboot 2, which is not supported; add a Multiboot 1 header")]
    Multiboot2,
    #[error("the Multiboot header is wrong ({0}); mend it and build again")]
    MalformedMultiboot(&'static str),
    #[error("it does not boot by {asked}; {}", alternatives(offered))]
    NotOffered { asked: Boot, offered: Vec<Boot> },
    #[error(
        "it unpacks to over the limit of {grant_mib} MiB plus {MAX_RATIO} times its size; if it \
         is no decompression bomb, give it uncompressed"
    )]
    Bomb { grant_mib: u32 },
    #[error("it unpacks to over the limit of {limit_mib} MiB")]
    UnpacksTooLarge { limit_mib: u64 },
    #[error(
        "its programs are over the limit of 64 MiB plus {MAX_RATIO} times its size; if it is no \
         decompression bomb, give it uncompressed"
    )]
    TooManyPrograms,
    #[error(
        "it is packed with a window or dictionary over the limit of {} MiB; use a smaller one",
        MAX_WINDOW >> 20
    )]
    WindowTooLarge,
    #[error("there is not enough memory to unpack it; free some, or raise this process's limit")]
    OutOfMemory,
}

pub(super) fn check_length(file: &[u8], expected: u64) -> Result<(), ImageError> {
    match file.len() as u64 {
        size if size < expected => Err(ImageError::Truncated { size, expected }),
        _ => Ok(()),
    }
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
