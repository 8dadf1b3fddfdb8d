//! The BTF format (Documentation/bpf/btf.rst, include/uapi/linux/btf.h), read in place.
//!
//! A header locates the types and their strings. Types are numbered from 1, and each is three
//! words, followed by data whose size depends on its kind. The format grows in two ways: the header
//! gets longer, and kinds are added. From Linux 7.1 the header may locate a *layout* too, which
//! gives each kind's sizes, so that a reader can pass over those that it does not know.

use crate::bytes::{has, u32_at};

/// The magic number and version 1.
pub(crate) const MAGIC: &[u8] = b"\x9f\xeb\x01";
/// Where the header has each section's offset and length.
const TYPES_AT: usize = 8;
const STRINGS_AT: usize = 16;
const LAYOUT_AT: usize = 24;
/// The three words of a type.
const TYPE_SIZE: usize = 12;
/// Longer than any name that is looked for.
const MAX_NAME_LENGTH: usize = 128;

pub(crate) mod kind {
    pub(super) const INT: u8 = 1;
    pub(super) const ARRAY: u8 = 3;
    pub(crate) const STRUCT: u8 = 4;
    pub(crate) const UNION: u8 = 5;
    pub(crate) const ENUM: u8 = 6;
    pub(crate) const TYPEDEF: u8 = 8;
    pub(crate) const VOLATILE: u8 = 9;
    pub(crate) const CONST: u8 = 10;
    pub(super) const FUNC_PROTO: u8 = 13;
    pub(super) const VAR: u8 = 14;
    pub(super) const DATASEC: u8 = 15;
    pub(super) const DECL_TAG: u8 = 17;
    /// The last kind that came before layouts.
    pub(super) const ENUM64: u8 = 19;
}

pub(crate) struct Btf<'a> {
    types: &'a [u8],
    pub strings: &'a [u8],
    layout: &'a [u8],
    /// In bytes, with the header.
    pub length: usize,
}

/// One type.
pub(crate) struct Record<'a> {
    pub kind: u8,
    /// An offset for [`Btf::name`].
    pub name: u32,
    /// For a struct, that its members' offsets have bit-field widths. For an enum, that it is
    /// signed.
    pub flag: bool,
    /// A size in bytes, or the number of the type that this one qualifies or names.
    pub size_or_type: u32,
    /// The members, the values, or whatever else the kind has.
    pub data: &'a [u8],
}

impl<'a> Btf<'a> {
    /// Reads the header that `bytes` begin with.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let has_strings =
            |it: &Self| it.strings.first() == Some(&0) && it.strings.last() == Some(&0);
        Self::parse_split(bytes).filter(has_strings)
    }

    /// The same for a module's types, which have only the strings that their kernel's lack.
    pub fn parse_split(bytes: &'a [u8]) -> Option<Self> {
        if !has(bytes, 0, MAGIC) {
            return None;
        }
        let (header, body) = bytes.split_at_checked(u32_at(bytes, 4)? as usize)?;
        let mut end = 0;
        let mut section = |at| {
            let (offset, length) = (u32_at(header, at)? as usize, u32_at(header, at + 4)? as usize);
            let section = body.get(offset..)?.get(..length)?;
            end = end.max(offset + length);
            Some(section)
        };
        let (types, strings) = (section(TYPES_AT)?, section(STRINGS_AT)?);
        let layout = section(LAYOUT_AT).unwrap_or_default();
        Some(Self { types, strings, layout, length: header.len() + end })
    }

    /// Where each type is, for [`Self::record`], up to the first whose size cannot be told.
    pub fn offsets(&self) -> Vec<u32> {
        let mut at = 0;
        let next = || {
            let end = u32::try_from(at as usize + TYPE_SIZE + self.record(at)?.data.len()).ok()?;
            Some(std::mem::replace(&mut at, end))
        };
        std::iter::from_fn(next).collect()
    }

    pub fn record(&self, offset: u32) -> Option<Record<'a>> {
        let (head, rest) = self.types.get(offset as usize..)?.split_at_checked(TYPE_SIZE)?;
        let (name, info, size_or_type) = (u32_at(head, 0)?, u32_at(head, 4)?, u32_at(head, 8)?);
        let (kind, count) = (info.to_be_bytes()[0] & 0x7f, (info & 0xff_ffff) as usize);
        let (once, each) = self.sizes(kind)?;
        let data = rest.get(..usize::from(once) + usize::from(each) * count)?;
        Some(Record { kind, name, flag: info >> 31 == 1, size_or_type, data })
    }

    /// The string at `offset`, unless it is overlong.
    pub fn name(&self, offset: u32) -> Option<&'a [u8]> {
        let rest = self.strings.get(offset as usize..)?;
        Some(&rest[..rest.iter().take(MAX_NAME_LENGTH).position(|&byte| byte == 0)?])
    }

    /// The bytes of data that a type of `kind` has once, and those for each of its elements.
    fn sizes(&self, kind: u8) -> Option<(u8, u8)> {
        Some(match kind {
            kind::INT | kind::VAR | kind::DECL_TAG => (4, 0),
            kind::ARRAY => (12, 0),
            kind::ENUM | kind::FUNC_PROTO => (0, 8),
            kind::STRUCT | kind::UNION | kind::DATASEC | kind::ENUM64 => (0, 12),
            ..kind::ENUM64 => (0, 0),
            _ => {
                let &[once, each, _, _] = self.layout.as_chunks().0.get(usize::from(kind))?;
                (once, each)
            }
        })
    }
}
