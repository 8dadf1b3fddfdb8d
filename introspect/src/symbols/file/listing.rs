//! The text that `nm` prints, of which System.map and /proc/kallsyms are dialects:
//!
//! ```text
//! ffffffff81000000 T startup_64
//! 0000000000101000 000000000000002a t ring::push(int, long)
//!                  U memcpy
//! ffffffffc0201000 t virtblk_probe    [virtio_blk]
//! kernel.elf:0000000000101040 T main    /src/main.c:12
//! ```
//!
//! A line that is none of these is an error. Skipping it could drop a function, whose samples
//! would then go to the one before.

use super::SymbolFileError;
use crate::image::ImageError;
use crate::symbols::{Definition, Definitions, SymbolBudget, SymbolTable};

const DEBIAN_PLACEHOLDER: &str = "The real System.map is in";
const MAX_HEX_DIGITS: usize = 16;
const PAGE_SIZE: u64 = 4096;

enum Line {
    Defines(Definition),
    /// Undefined, or of a module, which loads at a new address on every boot.
    Irrelevant,
}

pub(super) fn parse(text: &str) -> Result<SymbolTable, SymbolFileError> {
    if lines(text).next().is_none() {
        return Err(SymbolFileError::Empty);
    }
    let mut definitions = Definitions::new(SymbolBudget::for_file(text.len()));
    for (line, number) in lines(text) {
        match parse_line(line) {
            Some(Line::Defines(it)) if it.name.starts_with(DEBIAN_PLACEHOLDER) => {
                return Err(SymbolFileError::Placeholder);
            }
            Some(Line::Defines(it)) => definitions.push(it).map_err(ImageError::from)?,
            Some(Line::Irrelevant) => {}
            None if starts_in_other_radix(line) => return Err(SymbolFileError::NotHexadecimal),
            None => return Err(SymbolFileError::NotASymbol(number)),
        }
    }
    let all = &definitions.all;
    if !all.is_empty() && all.iter().all(|definition| definition.address == 0) {
        return Err(SymbolFileError::ZeroAddresses);
    }
    if is_decimal(all) {
        return Err(SymbolFileError::NotHexadecimal);
    }
    let table = SymbolTable::from_listing(definitions);
    if table.is_empty() { Err(SymbolFileError::NoFunctions) } else { Ok(table) }
}

/// Whether a file that starts with `head` may be a listing, by its first line.
pub(super) fn begins(head: &[u8]) -> bool {
    lines(&String::from_utf8_lossy(head)).next().and_then(|(line, _)| parse_line(line)).is_some()
}

/// The lines that are not blank, with their numbers. In files that were joined, any may have a
/// byte-order mark.
fn lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let lines = lines.map(|line| line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'));
    lines.zip(1..).filter(|(line, _)| !line.is_empty())
}

/// In decimal or octal, an address in the upper half is negative or too long.
fn starts_in_other_radix(line: &str) -> bool {
    let is_number = |word: &str| word.parse::<i128>().is_ok();
    split_word(line).is_some_and(|(word, _)| is_number(word) && word.len() >= MAX_HEX_DIGITS)
}

/// Decimal addresses pass for hexadecimal ones, and a few of those may have no letter either. But
/// linkers start sections on a page, which then shows only if they are read as decimal.
fn is_decimal(all: &[Definition]) -> bool {
    let as_decimal = |it: &Definition| format!("{:x}", it.address).parse::<u64>().ok();
    let shows_page = |it: &Definition| {
        as_decimal(it).is_some_and(|address| address.is_multiple_of(PAGE_SIZE))
            && !it.address.is_multiple_of(PAGE_SIZE)
    };
    all.iter().all(|it| as_decimal(it).is_some()) && all.iter().any(shows_page)
}

/// `nm -A` puts the file's name and a colon first.
fn parse_line(line: &str) -> Option<Line> {
    let line = Some(line).filter(|line| !line.contains('\0'))?;
    parse_symbol(line).or_else(|| parse_symbol(line.split_once(':')?.1.trim_start()))
}

fn parse_symbol(line: &str) -> Option<Line> {
    let (address, rest) = split_word(line)?;
    if matches!(address, "U" | "w" | "v") {
        return Some(Line::Irrelevant);
    }
    let address = parse_hex(address)?;
    // `nm -S` pads its sizes, so a single character is the type even if it is a digit in hex.
    let (size, rest) = match split_word(rest) {
        Some((size, rest)) if size.len() > 1 => (parse_hex(size)?, rest),
        _ => (0, rest),
    };
    // Arm's linker leaves symbols that have no name.
    let (letter, name) = split_word(rest).unwrap_or((rest, ""));
    let letter = letter.parse().ok().filter(|&c: &char| c.is_ascii_alphabetic() || c == '?')?;
    let in_module = name
        .rsplit_once(char::is_whitespace)
        .is_some_and(|(_, last)| last.starts_with('[') && last.ends_with(']'));
    if in_module || letter == 'U' {
        return Some(Line::Irrelevant);
    }
    Some(Line::Defines(Definition::listed(address, size, letter, without_source(name))))
}

/// `nm -l` adds a tab, a file and a line's number. That may be unknown.
fn without_source(name: &str) -> &str {
    let is_source = |rest: &str| {
        rest.rsplit_once(':').is_some_and(|(_, line)| line == "?" || line.parse::<u32>().is_ok())
    };
    name.split_once('\t').filter(|(_, rest)| is_source(rest)).map_or(name, |it| it.0.trim_end())
}

fn split_word(text: &str) -> Option<(&str, &str)> {
    text.split_once(char::is_whitespace).map(|(word, rest)| (word, rest.trim_start()))
}

fn parse_hex(word: &str) -> Option<u64> {
    let digits = word.strip_prefix("0x").or_else(|| word.strip_prefix("0X")).unwrap_or(word);
    u64::from_str_radix(digits, 16).ok()
}
