//! The names of user functions, as files that perf can read.
//!
//! perf.data has no record for a user symbol. So each object gets a small ELF that holds only the
//! names of its sampled functions, and is mapped in the object's place, as `perf inject --jit` does
//! for generated code. Its offsets equal its addresses, which are the object's link-time addresses.
//! It lies in a folder named for its contents, so a later export never changes an earlier one's.

use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use foldhash::HashMap;
use tprof_profile::Mode;

use super::records::{Bytes, NAME_BYTES};
use super::{MAX_NAME_BYTES, TOO_MANY_NAMES};
use crate::names::Function;
use crate::text::printable;
use crate::{Profile, View};

/// As many objects as a run records.
const MAX_FILES: usize = 1 << 16;
/// File systems allow 255.
const FILE_NAME_BYTES: usize = 200;
/// perf takes any file whose path starts so for a JIT's list of symbols.
const JIT_MAP: &str = "/tmp/perf-";

const HEADER_BYTES: u16 = 64;
const SEGMENT_BYTES: u16 = 56;
const SECTION_BYTES: u16 = 64;
const SYMBOL_BYTES: u64 = 24;
const ET_DYN: u16 = 3;
const PT_LOAD: u32 = 1;
const PF_READ_EXEC: u32 = 5;
const SHT_SYMTAB: u32 = 2;
const SHT_STRTAB: u32 = 3;
const SHT_NOBITS: u32 = 8;
const SHF_ALLOC_EXEC: u64 = 6;
const GLOBAL_FUNCTION: u8 = 0x12;
/// The start of the one string table: the names of sections 1, 2 and 3, at 1, 7 and 15.
const SECTION_NAMES: &[u8] = b"\0.text\0.symtab\0.strtab\0";

/// Files with the names of a profile's user functions, for its perf.data to refer to.
#[derive(Debug, Default)]
pub struct PerfSymbolFiles {
    /// By object.
    paths: HashMap<u32, String>,
}

impl PerfSymbolFiles {
    /// Writes the files under `folder`, for only the user to read, as a profile is.
    pub fn save(profile: &Profile, folder: &Path) -> io::Result<Self> {
        let objects = functions(profile);
        let names = objects.values().flatten().map(|(_, name)| name.len());
        if names.sum::<usize>() > MAX_NAME_BYTES {
            return Err(io::Error::other(TOO_MANY_NAMES));
        }
        if objects.len() > MAX_FILES {
            return Err(io::Error::other("the profile has over 65,536 programs and libraries"));
        }
        let (folder, mut paths) = (std::path::absolute(folder)?, HashMap::default());
        for (object, functions) in objects {
            let (elf, mut hasher) = (elf(&functions)?, DefaultHasher::new());
            hasher.write(&elf);
            let parent = folder.join(format!("{:016x}", hasher.finish()));
            let path = parent.join(file_name(&profile.objects[object as usize].name));
            paths.insert(object, path_for_perf(&path)?);
            // perf may be reading the file for an earlier export.
            if !fs::read(&path).is_ok_and(|old| old == elf) {
                DirBuilder::new().recursive(true).mode(0o700).create(&parent)?;
                fs::write(&path, elf)?;
            }
        }
        Ok(Self { paths })
    }

    /// Does what [`Format::Perf`](crate::Format::Perf) does, with these files of `profile`.
    pub fn export(&self, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        super::write(profile, view, self, &mut out)?;
        out.flush()
    }

    pub(super) fn path(&self, object: u32) -> Option<&str> {
        self.paths.get(&object).map(String::as_str)
    }
}

/// A record's text is escaped and cut, and a path must come through that unchanged.
fn path_for_perf(path: &Path) -> io::Result<String> {
    let path = path.to_str().filter(|it| printable(it) == *it);
    let path = path.map(|it| if it.starts_with(JIT_MAP) { format!("/.{it}") } else { it.into() });
    let unfit = || io::Error::other("its path is too long, or not printable");
    path.filter(|it| it.len() <= NAME_BYTES).ok_or_else(unfit)
}

/// The last part of the guest's `path`, which perf shows as the object's name.
fn file_name(path: &str) -> String {
    let name = printable(path.rsplit('/').next().unwrap_or_default());
    let name = &name[..name.floor_char_boundary(FILE_NAME_BYTES)];
    if ["", ".", ".."].contains(&name) { "_".to_owned() } else { name.to_owned() }
}

/// By object, ranges that do not overlap and that cover its named user frames.
fn functions(profile: &Profile) -> HashMap<u32, Vec<(Range<u64>, &str)>> {
    let named = |(number, frame)| {
        let (place, (object, address)) = (profile.place(number), profile.position(frame)?);
        let entry = profile.symbol(number).map_or(address, |it| it.start);
        let is_named = place.mode == Mode::User && place.function != Function::Unknown;
        is_named.then(|| (object, address, entry, place.function.name()))
    };
    let mut frames: Vec<_> = profile.frames.iter().enumerate().filter_map(named).collect();
    frames.sort_unstable();

    let mut objects = HashMap::<_, Vec<(Range<u64>, _)>>::default();
    for run in frames.chunk_by(|a, b| (a.0, a.2, a.3) == (b.0, b.2, b.3)) {
        let ((object, _, entry, name), (_, last, ..)) = (run[0], run[run.len() - 1]);
        let functions = objects.entry(object).or_default();
        let floor = functions.last().map_or(0, |(range, _)| range.end);
        functions.push((entry.max(floor)..last.saturating_add(1), name));
    }
    objects
}

fn elf(functions: &[(Range<u64>, &str)]) -> io::Result<Vec<u8>> {
    let (mut symbols, mut strings) = (Bytes::default().u64s(&[0; 3]), SECTION_NAMES.to_vec());
    for (range, name) in functions {
        let name_at = strings.len().try_into().map_err(io::Error::other)?;
        strings.extend(Bytes::default().text(name).0);
        let size = range.end.saturating_sub(range.start);
        symbols = symbols.u32s(&[name_at]).raw(&[GLOBAL_FUNCTION, 0]).u16s(&[1]);
        symbols = symbols.u64s(&[range.start, size]);
    }
    let end = functions.last().map_or(0, |(range, _)| range.end);
    let sections_at = u64::from(HEADER_BYTES + SEGMENT_BYTES);
    let symbols_at = sections_at + 4 * u64::from(SECTION_BYTES);
    let strings_at = symbols_at + symbols.0.len() as u64;
    let section = |name, kind, flags, (offset, size): (u64, u64), link: [u32; 2], entry_size| {
        let start = Bytes::default().u32s(&[name, kind]).u64s(&[flags, 0, offset, size]);
        start.u32s(&link).u64s(&[1, entry_size]).0
    };
    let (symbol_bytes, string_bytes) = (symbols.0.len() as u64, strings.len() as u64);
    let elf = Bytes::default()
        // 64 bits, little-endian, version 1. It has no code, and so names no machine.
        .raw(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0")
        .u16s(&[ET_DYN, 0])
        .u32s(&[1])
        .u64s(&[0, HEADER_BYTES.into(), sections_at])
        .u32s(&[0])
        .u16s(&[HEADER_BYTES, SEGMENT_BYTES, 1, SECTION_BYTES, 4, 3])
        .u32s(&[PT_LOAD, PF_READ_EXEC])
        .u64s(&[0, 0, 0, 0, end, 1])
        .u64s(&[0; 8])
        .raw(&section(1, SHT_NOBITS, SHF_ALLOC_EXEC, (0, end), [0, 0], 0))
        .raw(&section(7, SHT_SYMTAB, 0, (symbols_at, symbol_bytes), [3, 1], SYMBOL_BYTES))
        .raw(&section(15, SHT_STRTAB, 0, (strings_at, string_bytes), [0, 0], 0));
    Ok(elf.raw(&symbols.0).raw(&strings).0)
}
