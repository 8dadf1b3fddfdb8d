//! Files that are no kernel. The usual mistake is to give the file next to the right one.

use super::{Compression, ImageError, bzimage, multiboot};
use crate::bytes::has;

/// Says what a file in none of the formats of a kernel seems to be.
pub(super) fn describe(file: &[u8]) -> ImageError {
    let starts = |magic: &[u8]| file.starts_with(magic);
    let is_text = |&byte: &u8| byte >= b' ' || byte.is_ascii_whitespace();
    if file.is_empty() {
        ImageError::Empty
    } else if has(file, 0x38, b"RSC\x05") {
        ImageError::OtherArchitecture("RISC-V")
    } else if starts(b"MZ") && file.len() < bzimage::HEADER_END {
        ImageError::Truncated { size: file.len() as u64, expected: bzimage::HEADER_END as u64 }
    } else if starts(b"MZ") {
        ImageError::NotAKernel("an EFI or Windows program")
    } else if starts(b"!<arch>\ndebian") {
        ImageError::NotAKernel("a Debian package (`dpkg-deb -x` unpacks it)")
    } else if starts(b"\xed\xab\xee\xdb") {
        ImageError::NotAKernel("an RPM package (`rpm2cpio` unpacks it)")
    } else if starts(b"07070") {
        ImageError::NotAKernel("a cpio archive (an initrd goes after --initrd)")
    } else if let Some(compression) = Compression::of(file) {
        ImageError::Compressed(compression.name())
    } else if multiboot::Header::find(file).is_some() {
        ImageError::MalformedMultiboot("a file that is no ELF needs flag 16 and the address fields")
    } else if multiboot::has_version_2(file) {
        ImageError::Multiboot2
    } else if file.iter().take(512).all(is_text) {
        ImageError::NotAKernel("text")
    } else {
        ImageError::NotAKernel("data of an unknown kind")
    }
}
