//! The six arithmetic flags, and the conditions on them.
//!
//! Most are never read, so ZF, SF and PF are worked out from the last result only when they are.

use iced_x86::ConditionCode;

use super::state::{signed, unused_bits};

const CF: u64 = 1;
const PF: u64 = 1 << 2;
const AF: u64 = 1 << 4;
pub(super) const ZF: u64 = 1 << 6;
const SF: u64 = 1 << 7;
const OF: u64 = 1 << 11;
pub(super) const ARITHMETIC: u64 = CF | PF | AF | ZF | SF | OF;

/// No result is both zero and negative, or zero and of odd parity, yet POPF can set such flags.
const FLIPS_SIGN: u16 = 1 << 8;
const FLIPS_PARITY: u16 = 1 << 9;

#[derive(Clone, Copy, Debug)]
pub(super) struct Flags {
    /// Sign-extended.
    result: i64,
    pub(super) carry: bool,
    pub(super) overflow: bool,
    /// The carries into the result's low eight bits, of which one is AF, and the two flips.
    rest: u16,
}

impl Flags {
    /// Those of a logical operation.
    #[inline(always)]
    pub(super) fn of(result: u64, size: u8) -> Self {
        Self { result: signed(result, size), carry: false, overflow: false, rest: 0 }
    }

    #[inline(always)]
    pub(super) fn with(self, carry: bool, overflow: bool) -> Self {
        Self { carry, overflow, ..self }
    }

    #[inline(always)]
    pub(super) fn of_sum(a: u64, b: u64, carry: bool, size: u8) -> Self {
        // At the top of a word, operands of any size carry and overflow alike.
        let [x, y, c] = [a, b, carry.into()].map(|it| it << unused_bits(size));
        let (partial, first) = x.overflowing_add(y);
        let (top, second) = partial.overflowing_add(c);
        let overflow = ((x ^ top) & (y ^ top)).cast_signed() < 0;
        Self::of_top(top, a ^ b, size).with(first | second, overflow)
    }

    #[inline(always)]
    pub(super) fn of_difference(a: u64, b: u64, borrow: bool, size: u8) -> Self {
        let [x, y, c] = [a, b, borrow.into()].map(|it| it << unused_bits(size));
        let (partial, first) = x.overflowing_sub(y);
        let (top, second) = partial.overflowing_sub(c);
        let overflow = ((x ^ y) & (x ^ top)).cast_signed() < 0;
        Self::of_top(top, a ^ b, size).with(first | second, overflow)
    }

    /// `top` is the result at the top of a word, and `without_carries` the operands' XOR.
    #[inline(always)]
    fn of_top(top: u64, without_carries: u64, size: u8) -> Self {
        let result = top.cast_signed() >> unused_bits(size);
        let carries = (without_carries ^ result.cast_unsigned()) as u8;
        Self { result, carry: false, overflow: false, rest: carries.into() }
    }

    pub(super) fn from_rflags(rflags: u64) -> Self {
        let has = |flag| rflags & flag != 0;
        let bit = |bit, is_set| if is_set { bit } else { 0 };
        Self {
            // Either is positive, with even parity.
            result: if has(ZF) { 0 } else { 0x100 },
            carry: has(CF),
            overflow: has(OF),
            rest: (rflags & AF) as u16 | bit(FLIPS_SIGN, has(SF)) | bit(FLIPS_PARITY, !has(PF)),
        }
    }

    pub(super) fn to_rflags(self) -> u64 {
        let flags = [
            (CF, self.carry),
            (PF, self.parity()),
            (ZF, self.zero()),
            (SF, self.sign()),
            (OF, self.overflow),
        ];
        let set = flags.into_iter().map(|(flag, is_set)| if is_set { flag } else { 0 });
        set.sum::<u64>() | u64::from(self.rest) & AF
    }

    #[inline(always)]
    pub(super) fn zero(&self) -> bool {
        self.result == 0
    }

    #[inline(always)]
    fn sign(&self) -> bool {
        (self.result < 0) != (self.rest & FLIPS_SIGN != 0)
    }

    #[inline(always)]
    fn parity(&self) -> bool {
        let is_even = (self.result.cast_unsigned() as u8).count_ones().is_multiple_of(2);
        is_even != (self.rest & FLIPS_PARITY != 0)
    }

    /// Whether a Jcc, CMOVcc or SETcc with this condition acts.
    #[inline(always)]
    pub(super) fn meet(&self, condition: ConditionCode) -> bool {
        use ConditionCode as Cc;
        let is_less = self.sign() != self.overflow;
        match condition {
            Cc::None => true,
            Cc::o => self.overflow,
            Cc::no => !self.overflow,
            Cc::b => self.carry,
            Cc::ae => !self.carry,
            Cc::e => self.zero(),
            Cc::ne => !self.zero(),
            Cc::be => self.carry | self.zero(),
            Cc::a => !(self.carry | self.zero()),
            Cc::s => self.sign(),
            Cc::ns => !self.sign(),
            Cc::p => self.parity(),
            Cc::np => !self.parity(),
            Cc::l => is_less,
            Cc::ge => !is_less,
            Cc::le => is_less | self.zero(),
            Cc::g => !(is_less | self.zero()),
        }
    }
}
