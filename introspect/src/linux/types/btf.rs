//! Types from BTF, which most distributions build into the image (Documentation/bpf/btf.rst).

use std::cell::Cell;

use btfparse::{ErrorKind, Integer32Value, Offset, Readable, TypeInformation, TypeVariant};

use super::{MAX_MEMBERS, MAX_NESTING, Type, Types};
use crate::bytes::slice_at;

/// Debian's kernels have about 5 MiB.
const MAX_SIZE: usize = 32 << 20;
/// Types share names, so a real section is read about one and a half times over.
const MAX_PASSES: usize = 8;

impl Types {
    /// Reads the contents of a `.BTF` section.
    pub fn from_btf(bytes: &[u8]) -> Option<Self> {
        if bytes.len() > MAX_SIZE {
            return None;
        }
        let section = Section { bytes, allowance: Cell::new(bytes.len() * MAX_PASSES) };
        let btf = TypeInformation::new(&section).ok()?;

        // The crate's own look-ups confuse a struct with a function of the same name, and follow a
        // type that contains itself for ever.
        let mut types = Self::default();
        for (&id, variant) in btf.get() {
            let name = match variant {
                TypeVariant::Struct(it) => it.name(),
                TypeVariant::Enum(it) => it.name(),
                _ => continue,
            };
            if let Some(tag) = name.as_ref().and_then(|name| types.missing(name.as_bytes())) {
                let mut flat = Flattener { btf: &btf, found: Type::default(), visits: 0 };
                flat.add(id, 0, 0)?;
                types.0.insert(tag, flat.found);
            }
        }
        Some(types)
    }
}

/// Refuses reads past an allowance. The parser copies a name at each use, so a million uses of one
/// long name would otherwise exhaust us.
struct Section<'a> {
    bytes: &'a [u8],
    allowance: Cell<usize>,
}

impl Readable for Section<'_> {
    fn read(&self, offset: u64, into: &mut [u8]) -> btfparse::Result<()> {
        let left = self.allowance.get().checked_sub(into.len());
        let (left, bytes) = left
            .zip(slice_at(self.bytes, offset, into.len() as u64))
            .ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "read past a limit"))?;
        self.allowance.set(left);
        into.copy_from_slice(bytes);
        Ok(())
    }
}

struct Flattener<'a> {
    btf: &'a TypeInformation,
    found: Type,
    visits: usize,
}

impl Flattener<'_> {
    /// Adds the members of the type `id`, which lies `base` bytes into the outermost one.
    fn add(&mut self, id: u32, base: u64, depth: u32) -> Option<()> {
        if depth > MAX_NESTING {
            return None;
        }
        let (size, members) = match self.btf.get().get(&id)? {
            TypeVariant::Struct(it) => (*it.size(), it.member_list()),
            TypeVariant::Union(it) => (*it.size(), it.member_list()),
            TypeVariant::Const(it) => return self.add(*it.tid(), base, depth + 1),
            TypeVariant::Volatile(it) => return self.add(*it.tid(), base, depth + 1),
            TypeVariant::Enum(it) if depth == 0 => {
                let values = it.named_value_list().iter().filter_map(|it| {
                    let value = match it.value {
                        Integer32Value::Signed(value) => u64::try_from(value).ok()?,
                        Integer32Value::Unsigned(value) => value.into(),
                    };
                    Some((it.name.clone(), value))
                });
                self.found.members.extend(values);
                return Some(());
            }
            _ => return Some(()),
        };
        self.visits += members.len();
        if self.visits > MAX_MEMBERS {
            return None;
        }
        if depth == 0 {
            self.found.size = size as u64;
        }
        for member in members {
            let offset = match member.offset() {
                Offset::ByteOffset(bytes) => base + u64::from(bytes),
                Offset::BitOffsetAndSize(..) => continue,
            };
            match member.name() {
                Some(name) => _ = self.found.members.insert(name, offset),
                None => self.add(member.tid(), offset, depth + 1)?,
            }
        }
        Some(())
    }
}
