//! Finds the programs in an initrd.
//!
//! An initrd is a series of cpio archives in the "newc" format, each plain or compressed, with any
//! number of zeros between them (Linux,
//! Documentation/driver-api/early-userspace/buffer-format.rst). A member is a header in
//! hexadecimal, a name and the contents; the last two are padded to four bytes. A later member
//! replaces an earlier one of its name.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};
use std::time::{Duration, UNIX_EPOCH};

use super::Program;
use crate::bytes::c_string;
use crate::image::budget::ByteBudget;
use crate::image::elf;
use crate::image::{Compression, Decompressor, ImageError};

/// Of the unpacked bytes.
const MAX_SEARCHED: u64 = 2 << 30;
const PROGRAMS_GRANT: u64 = 64 << 20;
/// Each costs a decoder, which may set aside megabytes.
const MAX_ARCHIVES: usize = 64;
const MAX_NAME: u64 = 4096;

const HEADER_SIZE: usize = 110;
/// The second has checksums, which are not needed here.
const MAGICS: [&[u8]; 2] = [b"070701", b"070702"];
/// The numbers of the header's fields, of eight digits each.
const MODE: usize = 1;
const MODIFIED: usize = 5;
const FILE_SIZE: usize = 6;
const NAME_SIZE: usize = 11;
const FILE_TYPE: u64 = 0o170_000;
const REGULAR: u64 = 0o100_000;

/// The programs so far. They stay in memory, so their budget is less than that of skipped files.
struct InitrdPrograms {
    by_path: BTreeMap<String, Program>,
    bytes_left: ByteBudget,
}

impl InitrdPrograms {
    /// About what is kept of a program, beside its path and its bytes.
    const RECORD_SIZE: usize = 4096;

    fn add(&mut self, path: String, bytes: Vec<u8>, modified: u64) -> io::Result<()> {
        let left = self.bytes_left.spend(Self::RECORD_SIZE + path.len() + bytes.len());
        self.bytes_left = left.ok_or_else(|| io::Error::other(ImageError::TooManyPrograms))?;
        if let Some(mut program) = Program::parse(&path, bytes) {
            // An archive drops the fraction of a second, and a reproducible one the whole time.
            program.modified =
                (modified > 0).then(|| UNIX_EPOCH + Duration::from_secs(modified + 1));
            self.by_path.insert(path, program);
        }
        Ok(())
    }
}

impl Program {
    /// The programs in an initrd, by path. Of a corrupt one, those found until that shows. A
    /// decompression bomb is an error.
    pub fn try_in_initrd(initrd: &[u8]) -> Result<Vec<Self>, ImageError> {
        let bytes_left = ByteBudget::new(PROGRAMS_GRANT).earn(initrd.len());
        let mut found = InitrdPrograms { by_path: BTreeMap::new(), bytes_left };
        match read_archives(initrd, &mut found) {
            Err(limit @ (ImageError::Bomb { .. } | ImageError::TooManyPrograms)) => Err(limit),
            // The guest's kernel will complain of any damage, and may well have the memory that we
            // lack.
            _ => Ok(found.by_path.into_values().collect()),
        }
    }
}

fn read_archives(mut rest: &[u8], found: &mut InitrdPrograms) -> Result<(), ImageError> {
    let (mut decompressor, mut unsearched) = (Decompressor::for_initrd(), MAX_SEARCHED);
    for _ in 0..MAX_ARCHIVES {
        let plain = read_members(&mut rest, found).ok();
        let Some(compression) = plain.and(Compression::of(rest)) else { break };
        let is_whole = decompressor.unpack(compression, &mut rest, |decoder| {
            let mut members = BufReader::new(decoder.take(unsearched));
            read_members(&mut members, found)?;
            unsearched = members.get_ref().limit();
            Ok(members.buffer().is_empty() && unsearched > 0)
        })?;
        if !is_whole {
            break;
        }
    }
    Ok(())
}

/// Reads up to the end, or to something that is not an archive.
fn read_members(input: &mut impl BufRead, found: &mut InitrdPrograms) -> io::Result<()> {
    loop {
        match input.fill_buf()? {
            buffer @ [0, ..] => {
                let zeros = buffer.iter().take_while(|&&byte| byte == 0).count();
                input.consume(zeros);
            }
            [b'0', ..] => read_member(input, found)?,
            _ => return Ok(()),
        }
    }
}

fn read_member(input: &mut impl Read, found: &mut InitrdPrograms) -> io::Result<()> {
    let mut header = [0; HEADER_SIZE];
    input.read_exact(&mut header)?;
    let field = |number: usize| {
        let fields = MAGICS.iter().find_map(|magic| header.strip_prefix(*magic))?;
        u64::from_str_radix(str::from_utf8(fields.chunks(8).nth(number)?).ok()?, 16).ok()
    };
    let [Some(mode), Some(size), Some(name_size @ ..=MAX_NAME)] =
        [MODE, FILE_SIZE, NAME_SIZE].map(field)
    else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let mut name = Vec::new();
    let padded = (HEADER_SIZE as u64 + name_size).next_multiple_of(4) - HEADER_SIZE as u64;
    input.take(padded).read_to_end(&mut name)?;
    let name = String::from_utf8_lossy(c_string(&name, name.len()));
    let path = format!("/{}", name.trim_start_matches("./").trim_start_matches('/'));

    let (mut contents, mut bytes) = (input.take(size), Vec::new());
    (&mut contents).take(elf::MAGIC.len() as u64).read_to_end(&mut bytes)?;
    if mode & FILE_TYPE != REGULAR || bytes != elf::MAGIC {
        return io::copy(&mut contents, &mut io::sink()).map(drop);
    }
    contents.read_to_end(&mut bytes)?;
    if contents.limit() == 0 {
        found.add(path, bytes, field(MODIFIED).unwrap_or(0))?;
    }
    Ok(())
}
