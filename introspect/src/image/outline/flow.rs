//! Where an instruction sends control. Arm's encodings are those of the Arm ARM, parts C4, F3 and
//! F4.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic, OpKind};

use crate::bytes::{u16_at, u32_at};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Next,
    Padding,
    /// It comes back, unless the callee never returns. A halt or a trap is a call of nothing.
    Call(Option<u64>),
    /// It does not go on: a jump or a return.
    Jump(Option<u64>),
    Branch(u64),
    /// It loads the word at this address.
    Load(u64),
}

#[derive(Clone, Copy)]
pub(crate) enum InstructionSet {
    X86_64,
    I386,
    A64,
    A32,
    Thumb,
}

impl InstructionSet {
    /// The length and flow of the instruction that `bytes`, at `at`, start with. `None` at the end.
    pub(super) fn decode(
        self,
        at: u64,
        bytes: &[u8],
        is_after_jump: bool,
    ) -> Option<(usize, Flow)> {
        match self {
            // Taken in pairs, an odd number of zeros would swallow a byte of what follows.
            Self::X86_64 | Self::I386 if *bytes.first()? == 0 && is_after_jump => {
                Some((1, Flow::Padding))
            }
            Self::X86_64 => Some(x86(64, at, bytes)),
            Self::I386 => Some(x86(32, at, bytes)),
            Self::A64 => Some((4, a64(at, u32_at(bytes, 0)?))),
            Self::A32 => Some((4, a32(at, u32_at(bytes, 0)?))),
            Self::Thumb => match u16_at(bytes, 0)?.into() {
                first @ 0xe800.. => Some((4, wide_thumb(at, first, u16_at(bytes, 2)?.into()))),
                half => Some((2, thumb(at, half))),
            },
        }
    }
}

fn x86(bitness: u32, at: u64, bytes: &[u8]) -> (usize, Flow) {
    let instruction = Decoder::with_ip(bitness, bytes, at, DecoderOptions::NONE).decode();
    let is_direct = matches!(instruction.op0_kind(), OpKind::NearBranch32 | OpKind::NearBranch64);
    let target = is_direct.then(|| instruction.near_branch_target());
    // GNU as pads 32-bit code with `lea 0(%esi),%esi`.
    let is_idle_lea = instruction.memory_base() == instruction.op0_register()
        && instruction.memory_index() == iced_x86::Register::None
        && instruction.memory_displacement64() == 0;
    let flow = match (instruction.mnemonic(), instruction.flow_control()) {
        (Mnemonic::INVALID, _) => return (1, Flow::Call(None)),
        (Mnemonic::Nop | Mnemonic::Int3, _) => Flow::Padding,
        (Mnemonic::Lea, _) if is_idle_lea => Flow::Padding,
        (Mnemonic::Hlt, _) => Flow::Call(None),
        (_, FlowControl::Next) => Flow::Next,
        (_, FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend) => {
            target.map_or(Flow::Next, Flow::Branch)
        }
        (_, FlowControl::Call | FlowControl::IndirectCall | FlowControl::Interrupt) => {
            Flow::Call(target)
        }
        _ => Flow::Jump(target),
    };
    (instruction.len(), flow)
}

/// `from` plus the signed number in the low `bits` of `field`, times `scale`.
fn offset(from: u64, field: u32, bits: u32, scale: i64) -> u64 {
    let signed = (field << (32 - bits)).cast_signed() >> (32 - bits);
    from.wrapping_add_signed(i64::from(signed) * scale)
}

fn a64(at: u64, word: u32) -> Flow {
    let is = |mask: u32, value: u32| word & mask == value;
    match word {
        0 | 0xd503_201f => Flow::Padding,
        // BL, then B.
        _ if is(0xfc00_0000, 0x9400_0000) => Flow::Call(Some(offset(at, word, 26, 4))),
        _ if is(0xfc00_0000, 0x1400_0000) => Flow::Jump(Some(offset(at, word, 26, 4))),
        // B.cond, CBZ and CBNZ; then TBZ and TBNZ.
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
            Flow::Branch(offset(at, word >> 5, 19, 4))
        }
        _ if is(0x7e00_0000, 0x3600_0000) => Flow::Branch(offset(at, word >> 5, 14, 4)),
        // BLR; SVC, HVC, SMC, BRK and HLT; WFE and WFI.
        _ if is(0xfee0_0000, 0xd620_0000) || is(0xff00_0000, 0xd400_0000) => Flow::Call(None),
        0xd503_205f | 0xd503_207f => Flow::Call(None),
        // BR, RET and ERET.
        _ if is(0xfe00_0000, 0xd600_0000) => Flow::Jump(None),
        // LDR (literal). The upper word of an address is mostly zero, and so padding too.
        _ if is(0xbf00_0000, 0x1800_0000) => Flow::Load(offset(at, word >> 5, 19, 4)),
        _ => Flow::Next,
    }
}

/// A literal is at a 12-bit distance from `base`, upwards or downwards.
fn literal(base: u64, field: u32, is_up: bool) -> Flow {
    Flow::Load(offset(base & !3, field & 0xfff, 13, if is_up { 1 } else { -1 }))
}

fn a32(at: u64, word: u32) -> Flow {
    let is = |mask: u32, value: u32| word & mask == value;
    let pc = at.wrapping_add(8);
    let target = offset(pc, word, 24, 4);
    match word {
        0 | 0xe320_f000 | 0xe1a0_0000 => Flow::Padding,
        // BL, B, and BLX to Thumb code; then B and BL with a condition.
        _ if is(0xff00_0000, 0xeb00_0000) => Flow::Call(Some(target)),
        _ if is(0xff00_0000, 0xea00_0000) => Flow::Jump(Some(target)),
        _ if is(0xfe00_0000, 0xfa00_0000) => Flow::Call(None),
        _ if is(0x0e00_0000, 0x0a00_0000) => Flow::Branch(target),
        // BLX to a register; SVC; UDF; WFE and WFI.
        _ if is(0xffff_fff0, 0xe12f_ff30) || is(0xff00_0000, 0xef00_0000) => Flow::Call(None),
        _ if is(0xfff0_00f0, 0xe7f0_00f0) || is(0xffff_fffe, 0xe320_f002) => Flow::Call(None),
        // BX; LDM and LDR with the PC; MOV and SUBS to it; RFE.
        _ if is(0xffff_fff0, 0xe12f_ff10)
            || is(0xfe10_8000, 0xe810_8000)
            || is(0xfc10_f000, 0xe410_f000)
            || is(0xffef_fff0, 0xe1a0_f000)
            || is(0xffff_f000, 0xe25e_f000)
            || is(0xfe50_ffff, 0xf810_0a00) =>
        {
            Flow::Jump(None)
        }
        _ if is(0x0f7f_0000, 0x051f_0000) => literal(pc, word, word & 1 << 23 != 0),
        _ => Flow::Next,
    }
}

fn thumb(at: u64, half: u32) -> Flow {
    let pc = at.wrapping_add(4);
    match half {
        0 | 0xbf00 | 0x46c0 => Flow::Padding,
        // BX, and POP with the PC.
        0x4700..=0x477f | 0xbd00..=0xbdff => Flow::Jump(None),
        // BLX to a register; UDF and SVC; WFE and WFI.
        0x4780..=0x47ff | 0xde00..=0xdfff | 0xbf20 | 0xbf30 => Flow::Call(None),
        0x4800..=0x4fff => literal(pc, (half & 0xff) * 4, true),
        0xd000..=0xddff => Flow::Branch(offset(pc, half, 8, 2)),
        0xe000..=0xe7ff => Flow::Jump(Some(offset(pc, half, 11, 2))),
        // CBZ and CBNZ.
        _ if half & 0xf500 == 0xb100 => {
            Flow::Branch(offset(pc, half >> 4 & 0x20 | half >> 3 & 0x1f, 7, 2))
        }
        _ => Flow::Next,
    }
}

fn wide_thumb(at: u64, first: u32, second: u32) -> Flow {
    let pc = at.wrapping_add(4);
    let (sign, j1, j2) = (first >> 10 & 1, second >> 13 & 1, second >> 11 & 1);
    let top = sign << 2 | (j1 ^ sign ^ 1) << 1 | j2 ^ sign ^ 1;
    let far = offset(pc, top << 21 | (first & 0x3ff) << 11 | second & 0x7ff, 24, 2);
    let near = sign << 19 | j2 << 18 | j1 << 17 | (first & 0x3f) << 11 | second & 0x7ff;
    match (first, second & 0xd000) {
        (0xf3af, _) if second == 0x8000 => Flow::Padding,
        // BL, BLX to A32 code, B, and B with a condition.
        (0xf000..=0xf7ff, 0xd000) => Flow::Call(Some(far)),
        (0xf000..=0xf7ff, 0xc000) => Flow::Call(None),
        (0xf000..=0xf7ff, 0x9000) => Flow::Jump(Some(far)),
        (0xf000..=0xf7ff, 0x8000) if first >> 7 & 7 != 7 => Flow::Branch(offset(pc, near, 20, 2)),
        // POP and LDR with the PC.
        (0xe8bd, 0x8000..) => Flow::Jump(None),
        (0xf85d, _) if second >> 12 == 15 => Flow::Jump(None),
        (0xf85f | 0xf8df, _) => literal(pc, second, first & 0x80 != 0),
        _ => Flow::Next,
    }
}
