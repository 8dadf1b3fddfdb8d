//! Writes BPF instructions (RFC 9669). All arithmetic has 64 bits.
//!
//! The programs depend on the layouts of two kernels, so they are built when we attach.

use std::os::fd::{AsFd, AsRawFd};

use tprof_sys::bpf::{Instruction, Map};

/// A call takes its arguments from `R1` on, returns `R0`, and keeps `R6` and above.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    R6,
    R7,
    R8,
    R9,
    /// The top of the function's stack.
    Frame,
}

#[derive(Clone, Copy)]
pub(super) enum Operand {
    Register(Register),
    /// It is sign-extended.
    Number(i32),
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<i32> for Operand {
    fn from(number: i32) -> Self {
        Self::Number(number)
    }
}

/// An offset or a length. The guest's own types give some, and one that is too large only makes a
/// read fail.
pub(super) fn number(value: impl TryInto<i32>) -> i32 {
    value.try_into().unwrap_or(i32::MAX)
}

/// Unsigned, unless it says otherwise.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Equal = 0x10,
    Above = 0x20,
    AnyBit = 0x40,
    Unequal = 0x50,
    SignedAbove = 0x60,
    Below = 0xa0,
    NotAbove = 0xb0,
    SignedBelow = 0xc0,
}

/// The kernel's functions, by their numbers in `<linux/bpf.h>`.
#[derive(Clone, Copy)]
pub(super) enum Helper {
    MapLookup = 1,
    Time = 5,
    EventOutput = 25,
    CurrentTask = 35,
    EventCount = 56,
    ReadUser = 112,
    ReadKernel = 113,
    Cookie = 174,
}

#[derive(Clone, Copy)]
pub(super) struct Label(usize);

const ARITHMETIC: u8 = 0x07;
const JUMP: u8 = 0x05;
const CALL: u8 = 0x85;
const FROM_REGISTER: u8 = 0x08;

#[derive(Default)]
pub(super) struct Assembler {
    code: Vec<Instruction>,
    /// Where each label is.
    places: Vec<usize>,
    /// The jumps and calls, by their place.
    uses: Vec<(usize, Label)>,
}

macro_rules! arithmetic {
    ($($name:ident $code:literal)*) => {$(
        pub(super) fn $name(&mut self, to: Register, from: impl Into<Operand>) -> &mut Self {
            self.binary(ARITHMETIC | $code, to, from.into())
        }
    )*};
}

impl Assembler {
    arithmetic!(add 0x00 sub 0x10 or 0x40 and 0x50 shift_left 0x60 shift_right 0x70 set 0xb0);

    fn emit(&mut self, code: u8, to: Register, from: u8, offset: i16, constant: i32) -> &mut Self {
        self.code.push(Instruction { code, registers: to as u8 | from << 4, offset, constant });
        self
    }

    fn binary(&mut self, code: u8, to: Register, from: Operand) -> &mut Self {
        match from {
            Operand::Register(from) => self.emit(code | FROM_REGISTER, to, from as u8, 0, 0),
            Operand::Number(number) => self.emit(code, to, 0, 0, number),
        }
    }

    fn wide(&mut self, to: Register, kind: u8, value: u64) -> &mut Self {
        let [low, high]: [i32; 2] = zerocopy::transmute!(value);
        self.emit(0x18, to, kind, 0, low).emit(0, Register::R0, 0, 0, high)
    }

    pub(super) fn set_wide(&mut self, to: Register, value: u64) -> &mut Self {
        self.wide(to, 0, value)
    }

    pub(super) fn set_to_map(&mut self, to: Register, map: &Map) -> &mut Self {
        self.wide(to, 1, map.as_fd().as_raw_fd().unsigned_abs().into())
    }

    /// Points `to` at the value of a map that has only one.
    pub(super) fn set_to_value(&mut self, to: Register, map: &Map) -> &mut Self {
        self.wide(to, 2, map.as_fd().as_raw_fd().unsigned_abs().into())
    }

    pub(super) fn set_sum(
        &mut self,
        to: Register,
        base: Register,
        offset: impl TryInto<i32>,
    ) -> &mut Self {
        self.set(to, base).add(to, number(offset))
    }

    /// The verifier refuses an `offset` that does not fit.
    pub(super) fn load(
        &mut self,
        to: Register,
        base: Register,
        offset: impl TryInto<i16>,
    ) -> &mut Self {
        self.emit(0x79, to, base as u8, offset.try_into().unwrap_or(i16::MIN), 0)
    }

    pub(super) fn store(
        &mut self,
        base: Register,
        offset: impl TryInto<i16>,
        value: impl Into<Operand>,
    ) -> &mut Self {
        let offset = offset.try_into().unwrap_or(i16::MIN);
        match value.into() {
            Operand::Register(from) => self.emit(0x7b, base, from as u8, offset, 0),
            Operand::Number(number) => self.emit(0x7a, base, 0, offset, number),
        }
    }

    pub(super) fn label(&mut self) -> Label {
        self.places.push(0);
        Label(self.places.len() - 1)
    }

    /// Puts `label` before the next instruction.
    pub(super) fn here(&mut self, label: Label) -> &mut Self {
        self.places[label.0] = self.code.len();
        self
    }

    fn aim(&mut self, label: Label) -> &mut Self {
        self.uses.push((self.code.len(), label));
        self
    }

    pub(super) fn jump(&mut self, to: Label) -> &mut Self {
        self.aim(to).emit(JUMP, Register::R0, 0, 0, 0)
    }

    pub(super) fn jump_if(
        &mut self,
        left: Register,
        is: Condition,
        right: impl Into<Operand>,
        to: Label,
    ) -> &mut Self {
        self.aim(to).binary(JUMP | is as u8, left, right.into())
    }

    /// Assembles `body`, to be run unless the condition holds.
    pub(super) fn unless(
        &mut self,
        left: Register,
        is: Condition,
        right: impl Into<Operand>,
        body: impl FnOnce(&mut Self) -> &mut Self,
    ) -> &mut Self {
        let end = self.label();
        body(self.jump_if(left, is, right, end)).here(end)
    }

    pub(super) fn call(&mut self, function: Label) -> &mut Self {
        self.aim(function).emit(CALL, Register::R0, 1, 0, 0)
    }

    pub(super) fn call_helper(&mut self, helper: Helper) -> &mut Self {
        self.emit(CALL, Register::R0, 0, 0, helper as i32)
    }

    pub(super) fn exit_with(&mut self, result: impl Into<Operand>) -> &mut Self {
        self.set(Register::R0, result).emit(0x95, Register::R0, 0, 0, 0)
    }

    pub(super) fn finish(mut self) -> Vec<Instruction> {
        for (at, label) in self.uses {
            let (distance, instruction) =
                (number(self.places[label.0]) - number(at + 1), &mut self.code[at]);
            match instruction.code {
                CALL => instruction.constant = distance,
                _ => instruction.offset = distance.try_into().unwrap_or(i16::MIN),
            }
        }
        self.code
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::Register::*;
    use super::*;

    #[test]
    fn jumps_and_calls_count_from_the_next_instruction_and_a_wide_number_takes_two() {
        let mut code = Assembler::default();
        let start = code.label();
        code.here(start).unless(R1, Condition::Below, R2, |it| it.set_wide(R3, 1 << 32 | 2));
        code.call(start).store(Frame, -8, R6);
        let expected: [[u8; 8]; 5] = [
            [0xad, 0x21, 2, 0, 0, 0, 0, 0],
            [0x18, 0x03, 0, 0, 2, 0, 0, 0],
            [0, 0, 0, 0, 1, 0, 0, 0],
            [0x85, 0x10, 0, 0, 0xfc, 0xff, 0xff, 0xff],
            [0x7b, 0x6a, 0xf8, 0xff, 0, 0, 0, 0],
        ];
        assert_eq!(code.finish().as_bytes(), expected.as_flattened());
    }
}
