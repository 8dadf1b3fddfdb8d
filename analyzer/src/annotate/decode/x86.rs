//! x86 instructions in AT&T syntax.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, OpKind, Register};
use tprof_profile::Frame;

use super::{Decoded, NameOf};

/// Where operands start, as in objdump.
const OPERAND_COLUMN: u32 = 7;

pub struct X86 {
    formatter: GasFormatter,
    bitness: u32,
}

impl X86 {
    pub fn new() -> Self {
        let mut formatter = GasFormatter::new();
        let options = formatter.options_mut();
        options.set_first_operand_char_index(OPERAND_COLUMN);
        options.set_uppercase_hex(false);
        options.set_small_hex_numbers_in_decimal(false);
        options.set_branch_leading_zeros(false);
        options.set_rip_relative_addresses(true);
        options.set_show_zero_displacements(true);
        Self { formatter, bitness: 64 }
    }

    /// Decodes from now on in the mode in which `frame` was sampled.
    pub fn set_mode(&mut self, frame: &Frame) {
        self.bitness = frame.narrow_bits.filter(|bits| matches!(bits, 16 | 32)).unwrap_or(64);
    }

    pub fn decode(&mut self, bytes: &[u8], ip: u64, name: NameOf) -> Option<Decoded> {
        let instruction = Decoder::with_ip(self.bitness, bytes, ip, DecoderOptions::NONE).decode();
        if instruction.is_invalid() {
            return None;
        }
        let mut text = String::new();
        if matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64)
            && let Some(target) = name(instruction.near_branch_target())
        {
            self.formatter.format_mnemonic(&instruction, &mut text);
            text = format!("{text:<6} {target}");
        } else {
            // objdump writes a scale of 1 too, but only after an index.
            let has_index = instruction.memory_index() != Register::None;
            self.formatter.options_mut().set_always_show_scale(has_index);
            self.formatter.format(&instruction, &mut text);
        }
        Some(Decoded { length: instruction.len(), text })
    }
}
