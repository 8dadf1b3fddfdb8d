//! The dictionary that names are compressed with.
//!
//! A character that occurs in any name is the token of its own number, and the numbers left over
//! stand for common substrings. Every kernel has all ten digits in its names, so every token table
//! holds them in a row.

use std::ops::Range;

use memchr::{memchr_iter, memmem};

use super::ALIGNMENTS;
use crate::bytes::u16_at;
use crate::symbols::MAX_NAME_LENGTH;

const TOKENS: usize = 256;
const DIGITS: &[u8] = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\x00";
const FIRST_DIGIT: usize = b'0' as usize;
/// The index has 16-bit offsets.
const MAX_TABLE_SIZE: usize = 1 << 16;
/// A real kernel has a handful of other rows of digits.
const MAX_CANDIDATES: usize = 256;

pub(super) struct Tokens<'a> {
    /// Where the table and its index lie in the image.
    pub span: Range<usize>,
    texts: Vec<&'a str>,
}

impl<'a> Tokens<'a> {
    pub fn find(image: &'a [u8]) -> Option<Self> {
        memmem::find_iter(image, DIGITS).take(MAX_CANDIDATES).find_map(|digits| {
            let rest = image.get(digits..image.len().min(digits + MAX_TABLE_SIZE))?;
            let end = digits + memchr_iter(0, rest).nth(TOKENS - FIRST_DIGIT - 1)? + 1;
            ALIGNMENTS.iter().find_map(|&to| Self::read(image, digits, end.next_multiple_of(to)))
        })
    }

    /// Reads the table around `digits`, if the index at `index` gives the start of every token.
    fn read(image: &'a [u8], digits: usize, index: usize) -> Option<Self> {
        let offset_of = |token: usize| u16_at(image, index + 2 * token).map(usize::from);
        let start = digits.checked_sub(offset_of(FIRST_DIGIT)?)?;
        let mut texts = Vec::with_capacity(TOKENS);
        let mut offset = 0;
        for text in image.get(start..index)?.split(|&byte| byte == 0).take(TOKENS) {
            if offset_of(texts.len())? != offset {
                return None;
            }
            offset += text.len() + 1;
            texts.push(str::from_utf8(text).ok()?);
        }
        (texts.len() == TOKENS).then_some(Self { span: start..index + 2 * TOKENS, texts })
    }

    /// The length of what `compressed` spells.
    pub fn length(&self, compressed: &[u8]) -> usize {
        compressed.iter().filter_map(|&it| self.texts.get(usize::from(it))).map(|it| it.len()).sum()
    }

    /// The type letter and name that `compressed` spells.
    pub fn expand(&self, compressed: &[u8]) -> Option<String> {
        let mut text = String::with_capacity(64);
        for &token in compressed {
            text.push_str(self.texts.get(usize::from(token)).filter(|text| !text.is_empty())?);
            if text.len() > MAX_NAME_LENGTH {
                return None;
            }
        }
        Some(text)
    }
}
