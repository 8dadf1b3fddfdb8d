//! Types from DWARF.
//!
//! A `vmlinux` has hundreds of megabytes of it, since every compilation unit repeats the types that
//! it uses. So units are skimmed in order, only their top-level structs and enums are decoded, and
//! reading stops as soon as the caller has enough.

use std::cell::Cell;
use std::collections::BTreeSet;

use gimli::{
    Abbreviations, AttributeValue, DebugAbbrev, DebugInfo, DebugStrOffsets, DebugStrOffsetsBase,
    DwTag, EndianSlice, LittleEndian, UnitHeader, UnitOffset,
};

use super::{MAX_MEMBERS, MAX_NESTING, Type, Types};
use crate::bytes::c_string;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Entry<'a> = gimli::DebuggingInformationEntry<Bytes<'a>>;

/// A kernel with everything built in has about a tenth as many.
const MAX_UNITS: usize = 1 << 18;
/// Longer than any name that we look for.
const MAX_NAME: usize = 64;
/// Units may share abbreviations and attributes may take no room, so a file's size does not bound
/// the work by itself. Real files need less than one step a byte.
const STEPS_PER_BYTE: usize = 8;

impl Types {
    /// Reads units until `enough` is true, they run out, or one is malformed. `section` gives
    /// the contents of a section by name.
    pub(in crate::os::linux) fn from_dwarf<'a>(
        section: impl Fn(&str) -> Option<&'a [u8]>,
        enough: impl Fn(&Self) -> bool,
    ) -> Option<Self> {
        let (info, abbreviations) = (section(".debug_info")?, section(".debug_abbrev")?);
        let headers = || {
            let mut units = DebugInfo::new(info, LittleEndian).units();
            std::iter::from_fn(move || units.next().ok().flatten()).take(MAX_UNITS)
        };
        let file = File {
            abbreviations,
            table_starts: headers().map(|header| header.debug_abbrev_offset().0).collect(),
            strings: section(".debug_str").unwrap_or_default(),
            string_offsets: section(".debug_str_offsets").unwrap_or_default(),
            steps: Cell::new((info.len() + abbreviations.len()).saturating_mul(STEPS_PER_BYTE)),
        };
        let mut types = Self::default();
        for header in headers() {
            let known = types.found.len();
            let read = Unit::open(&file, header).and_then(|unit| unit.collect(&mut types));
            if read.is_none() || types.found.len() > known && enough(&types) {
                break;
            }
        }
        Some(types)
    }
}

struct File<'a> {
    abbreviations: &'a [u8],
    /// Where each table of abbreviations starts, and so where the one before must end.
    table_starts: BTreeSet<usize>,
    strings: &'a [u8],
    string_offsets: &'a [u8],
    steps: Cell<usize>,
}

impl File<'_> {
    fn spend(&self, steps: usize) -> Option<()> {
        self.steps.set(self.steps.get().checked_sub(steps)?);
        Some(())
    }
}

/// Unlike `gimli::Unit`, it leaves the line program alone.
struct Unit<'a> {
    file: &'a File<'a>,
    header: UnitHeader<Bytes<'a>>,
    abbreviations: Abbreviations,
    string_base: DebugStrOffsetsBase,
}

impl<'a> Unit<'a> {
    fn open(file: &'a File<'a>, header: UnitHeader<Bytes<'a>>) -> Option<Self> {
        let start = header.debug_abbrev_offset().0;
        let next = file.table_starts.range(start.checked_add(1)?..).next();
        let tables = file.abbreviations.get(..next.copied().unwrap_or(file.abbreviations.len()))?;
        file.spend(tables.len().checked_sub(start)?)?;
        let abbreviations = header.abbreviations(&DebugAbbrev::new(tables, LittleEndian)).ok()?;

        let root = header.entry(&abbreviations, header.root_offset()).ok()?;
        let string_base = match root.attr_value(gimli::DW_AT_str_offsets_base) {
            Some(AttributeValue::DebugStrOffsetsBase(base)) => base,
            _ => DebugStrOffsetsBase(0),
        };
        Some(Self { file, header, abbreviations, string_base })
    }

    fn collect(&self, types: &mut Types) -> Option<()> {
        let tags = [gimli::DW_TAG_structure_type, gimli::DW_TAG_enumeration_type];
        self.each_child(self.header.root_offset(), &tags, &mut |entry| {
            // A mere declaration has no size.
            let size = entry.attr(gimli::DW_AT_byte_size).and_then(|it| it.udata_value());
            let tag = self.name(entry).and_then(|name| types.missing(name));
            if let Some((tag, size)) = tag.zip(size) {
                let mut found = Type { size, ..Type::default() };
                self.flatten(entry, 0, 0, &mut found)?;
                types.found.insert(tag, found);
            }
            Some(())
        })
    }

    /// Adds the members of `outer`, which lies `base` bytes into `found`.
    fn flatten(&self, outer: &Entry<'a>, base: u64, depth: u32, found: &mut Type) -> Option<()> {
        if depth > MAX_NESTING {
            return None;
        }
        if [gimli::DW_TAG_const_type, gimli::DW_TAG_volatile_type].contains(&outer.tag()) {
            return self.flatten(&self.type_of(outer)?, base, depth + 1, found);
        }
        let tags = [gimli::DW_TAG_member, gimli::DW_TAG_enumerator];
        self.each_child(outer.offset(), &tags, &mut |member| {
            let place = member.attr(gimli::DW_AT_data_member_location);
            // A union's members have no location.
            let value = place.or(member.attr(gimli::DW_AT_const_value));
            let value = value.map_or(Some(0), |it| it.udata_value());
            let (Some(value), false) = (value, member.has_attr(gimli::DW_AT_bit_size)) else {
                return Some(());
            };
            let value = base.wrapping_add(value);
            match self.name(member) {
                Some(name) => _ = found.members.insert(String::from_utf8_lossy(name).into(), value),
                None => self.flatten(&self.type_of(member)?, value, depth + 1, found)?,
            }
            (found.members.len() <= MAX_MEMBERS).then_some(())
        })
    }

    /// Decodes the children of `parent` that have one of `tags`, and skips all else.
    fn each_child(
        &self,
        parent: UnitOffset,
        tags: &[DwTag],
        visit: &mut dyn FnMut(&Entry<'a>) -> Option<()>,
    ) -> Option<()> {
        let mut entries = self.header.entries_raw(&self.abbreviations, Some(parent)).ok()?;
        loop {
            let (depth, offset) = (entries.next_depth(), entries.next_offset());
            if let Some(shape) = entries.read_abbreviation().ok()? {
                self.file.spend(shape.attributes().len() + 1)?;
                entries.skip_attributes(shape.attributes()).ok()?;
                if depth == 1 && tags.contains(&shape.tag()) {
                    visit(&self.header.entry(&self.abbreviations, offset).ok()?)?;
                }
            }
            if entries.next_depth() <= 0 || entries.is_empty() {
                return Some(());
            }
        }
    }

    fn type_of(&self, entry: &Entry<'a>) -> Option<Entry<'a>> {
        let offset = match entry.attr_value(gimli::DW_AT_type)? {
            AttributeValue::UnitRef(offset) => offset,
            AttributeValue::DebugInfoRef(offset) => offset.to_unit_offset(&self.header)?,
            _ => return None,
        };
        self.header.entry(&self.abbreviations, offset).ok()
    }

    fn name(&self, entry: &Entry<'a>) -> Option<&'a [u8]> {
        let text = match entry.attr_value(gimli::DW_AT_name)? {
            AttributeValue::String(text) => text.slice(),
            AttributeValue::DebugStrRef(offset) => self.file.strings.get(offset.0..)?,
            AttributeValue::DebugStrOffsetsIndex(index) => {
                let offsets = Bytes::new(self.file.string_offsets, LittleEndian);
                let offset = DebugStrOffsets::from(offsets)
                    .get_str_offset(self.header.format(), self.string_base, index)
                    .ok()?;
                self.file.strings.get(offset.0..)?
            }
            _ => return None,
        };
        Some(c_string(text, MAX_NAME))
    }
}
