//! Types from BTF, which most distributions build into the image.

use super::{MAX_MEMBERS, MAX_NESTING, Type, Types};
use crate::bytes::u32_at;
use crate::os::linux::btf::{Btf, Record, kind};

/// Debian's kernels have about 5 MiB.
const MAX_SIZE: usize = 32 << 20;
/// A member is its name, its type and its offset in bits. A value is its name and itself.
const MEMBER_SIZE: usize = 12;
const VALUE_SIZE: usize = 8;

impl Types {
    /// Reads the contents of a `.BTF` section. `None` if it has none of the wanted types.
    pub(in crate::os::linux) fn from_btf(bytes: &[u8]) -> Option<Self> {
        let mut types = Self::default();
        types.add(&Numbered::new(Btf::parse(bytes).filter(|_| bytes.len() <= MAX_SIZE)?, None))?;
        (!types.found.is_empty()).then_some(types)
    }

    /// Reads the `wanted` structs and enums of a running kernel and of some of its modules, from
    /// their files in `/sys/kernel/btf`.
    pub fn of_running_kernel(
        wanted: &'static [&'static str],
        kernel: &[u8],
        modules: &[Vec<u8>],
    ) -> Option<Self> {
        let (mut types, base) =
            (Self { wanted, ..Self::default() }, Numbered::new(Btf::parse(kernel)?, None));
        types.add(&base)?;
        for module in modules {
            types.add(&Numbered::new(Btf::parse_split(module)?, Some(&base)))?;
        }
        Some(types)
    }

    fn add(&mut self, btf: &Numbered<'_>) -> Option<()> {
        for record in btf.offsets.iter().filter_map(|&offset| btf.own.record(offset)) {
            if matches!(record.kind, kind::STRUCT | kind::ENUM)
                && let Some(tag) = btf.name(record.name).and_then(|name| self.missing(name))
            {
                let found = Type { size: record.size_or_type.into(), ..Type::default() };
                let mut flat = Flattener { btf, found, visits: 0 };
                match record.kind {
                    kind::ENUM => flat.add_values(&record)?,
                    _ => flat.add_members(&record, 0, 0)?,
                }
                self.found.insert(tag, flat.found);
            }
        }
        Some(())
    }
}

/// Types by number. A module's numbers, and the offsets of its strings, go on from its kernel's.
struct Numbered<'a> {
    own: Btf<'a>,
    offsets: Vec<u32>,
    base: Option<&'a Self>,
}

impl<'a> Numbered<'a> {
    fn new(own: Btf<'a>, base: Option<&'a Self>) -> Self {
        Self { offsets: own.offsets(), own, base }
    }

    fn record(&self, id: u32) -> Option<Record<'a>> {
        match (id as usize).checked_sub(1 + self.base.map_or(0, |it| it.offsets.len())) {
            Some(index) => self.own.record(*self.offsets.get(index)?),
            None => self.base?.record(id),
        }
    }

    fn name(&self, offset: u32) -> Option<&'a [u8]> {
        match (offset as usize).checked_sub(self.base.map_or(0, |it| it.own.strings.len())) {
            Some(own) => self.own.name(own.try_into().ok()?),
            None => self.base?.name(offset),
        }
    }
}

struct Flattener<'a> {
    btf: &'a Numbered<'a>,
    found: Type,
    visits: usize,
}

impl Flattener<'_> {
    fn add_values(&mut self, record: &Record<'_>) -> Option<()> {
        for entry in record.data.chunks(VALUE_SIZE).take(MAX_MEMBERS) {
            let (name, value) = (u32_at(entry, 0)?, u32_at(entry, 4)?);
            if !(record.flag && value.cast_signed() < 0) {
                self.insert(name, value.into());
            }
        }
        Some(())
    }

    /// Adds the members of a struct or union that lies `base` bytes into the outermost one.
    fn add_members(&mut self, record: &Record<'_>, base: u64, depth: u32) -> Option<()> {
        self.visits += record.data.len() / MEMBER_SIZE;
        if self.visits > MAX_MEMBERS {
            return None;
        }
        for member in record.data.chunks(MEMBER_SIZE) {
            let (name, id, bits) = (u32_at(member, 0)?, u32_at(member, 4)?, u32_at(member, 8)?);
            let is_bit_field = record.flag && bits >> 24 != 0 || bits % 8 != 0;
            let offset = base + u64::from(bits / 8);
            match name {
                _ if is_bit_field => {}
                0 => self.add_anonymous(id, offset, depth + 1)?,
                _ => self.insert(name, offset),
            }
        }
        Some(())
    }

    /// The same for a member without a name, whose type is `id`.
    fn add_anonymous(&mut self, id: u32, base: u64, depth: u32) -> Option<()> {
        if depth > MAX_NESTING {
            return None;
        }
        let Some(record) = self.btf.record(id) else { return Some(()) };
        match record.kind {
            kind::STRUCT | kind::UNION => self.add_members(&record, base, depth),
            kind::CONST | kind::VOLATILE | kind::TYPEDEF => {
                self.add_anonymous(record.size_or_type, base, depth + 1)
            }
            _ => Some(()),
        }
    }

    fn insert(&mut self, name: u32, value: u64) {
        if let Some(name) = self.btf.name(name) {
            self.found.members.insert(String::from_utf8_lossy(name).into_owned(), value);
        }
    }
}
