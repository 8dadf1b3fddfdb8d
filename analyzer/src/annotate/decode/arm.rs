//! Arm instructions: A64 in the syntax of the Arm ARM, and any other as a bare word.

use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

use super::{Decoded, NameOf};

const WORD: usize = 4;
/// ADRP counts from the start of its own page.
const PAGE: u64 = 4096;

pub fn a64(bytes: &[u8], ip: u64, name: NameOf) -> Option<Decoded> {
    let word: &[u8; WORD] = bytes.first_chunk().filter(|_| ip.is_multiple_of(WORD as u64))?;
    let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(word)) else {
        return bare_word(bytes);
    };
    let mut text = instruction.to_string();
    for operand in instruction.operands {
        let Operand::PCOffset(distance) = operand else { continue };
        let is_page = instruction.opcode == Opcode::ADRP;
        let target = (if is_page { ip & !(PAGE - 1) } else { ip }).wrapping_add_signed(distance);
        // A page is the neighbourhood of some variable, and not the function that starts it.
        let named = if is_page { None } else { name(target) };
        let target = named.unwrap_or_else(|| format!("{target:#x}"));
        text = text.replace(&operand.to_string(), &target);
    }
    if let Some((mnemonic, operands)) = text.split_once(' ') {
        text = format!("{mnemonic:<6} {operands}");
    }
    Some(Decoded { length: WORD, text })
}

/// For 32-bit code, where nothing in a profile tells A32 from Thumb.
pub fn bare_word(bytes: &[u8]) -> Option<Decoded> {
    let word = u32::from_le_bytes(*bytes.first_chunk()?);
    Some(Decoded { length: WORD, text: format!(".inst  {word:#010x}") })
}
