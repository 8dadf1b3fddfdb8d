//! The text that `nm` prints, of which System.map and /proc/kallsyms are dialects:
//!
//! ```text
//! ffffffff81000000 T startup_64
//! 0000000000101000 000000000000002a t ring::push(int, long)
//!                  U memcpy
//! ffffffffc0201000 t virtblk_probe    [virtio_blk]
//! ```
//!
//! A line that is none of these is an error. Skipping it could drop a function, whose samples
//! would then go to the one before.

use super::SymbolFileError;
use crate::image::ImageError;
use crate::symbols::{Definition, Definitions, SymbolTable};

const DEBIAN_PLACEHOLDER: &str = "The real System.map is in";

enum Line {
    Defines(Definition),
    /// Blank, undefined, or of a module, which loads at a new address on every boot.
    Irrelevant,
}

pub(super) fn parse(text: &str) -> Result<SymbolTable, SymbolFileError> {
    let text = text.trim_start_matches('\u{feff}');
    match text.lines().find(|line| !line.trim().is_empty()) {
        None => return Err(SymbolFileError::Empty),
        Some(line) if line.contains(DEBIAN_PLACEHOLDER) => {
            return Err(SymbolFileError::Placeholder);
        }
        Some(_) => {}
    }
    let mut definitions = Definitions::default();
    for (line, number) in text.lines().zip(1..) {
        match parse_line(line.trim()).ok_or(SymbolFileError::NotASymbol(number))? {
            Line::Defines(definition) => definitions.push(definition).map_err(ImageError::from)?,
            Line::Irrelevant => {}
        }
    }
    let all = definitions.as_slice();
    if !all.is_empty() && all.iter().all(|definition| definition.address == 0) {
        return Err(SymbolFileError::ZeroAddresses);
    }
    let table = SymbolTable::from_listing(definitions);
    if table.is_empty() { Err(SymbolFileError::NoFunctions) } else { Ok(table) }
}

/// Whether a file that starts with `head` may be a listing, by its first line.
pub(super) fn begins(head: &[u8]) -> bool {
    let text = String::from_utf8_lossy(head);
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.find(|line| !line.is_empty()).and_then(parse_line).is_some()
}

fn parse_line(line: &str) -> Option<Line> {
    if line.is_empty() {
        return Some(Line::Irrelevant);
    }
    let (address, rest) = split_word(line).filter(|_| !line.contains('\0'))?;
    if matches!(address, "U" | "w" | "v") {
        return Some(Line::Irrelevant);
    }
    let address = parse_hex(address)?;
    // `nm -S` pads its sizes, so a single character is the type even if it is a digit in hex.
    let (size, (letter, name)) = match split_word(rest)? {
        (size, rest) if size.len() > 1 => (parse_hex(size)?, split_word(rest)?),
        letter_and_name => (0, letter_and_name),
    };
    let letter = letter.parse().ok().filter(|&c: &char| c.is_ascii_alphabetic() || c == '?')?;
    let in_module = name
        .rsplit_once(char::is_whitespace)
        .is_some_and(|(_, last)| last.starts_with('[') && last.ends_with(']'));
    if in_module || letter == 'U' {
        return Some(Line::Irrelevant);
    }
    Some(Line::Defines(Definition::listed(address, size, letter, name)))
}

fn split_word(text: &str) -> Option<(&str, &str)> {
    text.split_once(char::is_whitespace).map(|(word, rest)| (word, rest.trim_start()))
}

fn parse_hex(word: &str) -> Option<u64> {
    let digits = word.strip_prefix("0x").or_else(|| word.strip_prefix("0X")).unwrap_or(word);
    u64::from_str_radix(digits, 16).ok()
}
