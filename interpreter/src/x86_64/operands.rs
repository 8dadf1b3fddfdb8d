//! Reads and writes an instruction's operands, wherever they are.

use super::Core;
use super::flags::Flags;
use super::op::Op;
use super::state::{RSP, State, mask};

/// Where an operand is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Register,
    /// In the instruction. An operand that is absent is an immediate 0.
    Immediate,
    /// In memory, at a register and a displacement.
    Based,
    /// The same, and a scaled index.
    Indexed,
    /// In the register that was the target of the op before. That op passes the value on, which
    /// spares a chain of instructions the wait for a store and a load at each link.
    Last,
    /// In memory, with an index and the base of FS or GS.
    Segmented,
    /// Anywhere in memory, to be changed atomically.
    Locked,
    /// AH, CH, DH or BH.
    HighByte,
}

impl Place {
    /// Those that quick handlers are made for, by their numbers.
    pub(super) const QUICK: [Self; 5] =
        [Self::Register, Self::Immediate, Self::Based, Self::Indexed, Self::Last];

    #[inline(always)]
    pub(super) fn is_register(self) -> bool {
        matches!(self, Self::Register | Self::Last)
    }

    #[inline(always)]
    pub(super) const fn is_memory(self) -> bool {
        matches!(self, Self::Based | Self::Indexed | Self::Segmented | Self::Locked)
    }
}

/// The size in bytes of an instruction's first operand, and the places of its first two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Form {
    pub(super) size: u8,
    pub(super) target: Place,
    pub(super) source: Place,
    /// False if its flags are certain to be written again before anything can see them.
    pub(super) sets_flags: bool,
}

/// An instruction that is being run. Values are zero-extended.
pub(super) struct Operands<'a, 'm> {
    pub(super) core: &'a mut Core<'m>,
    pub(super) op: &'a Op,
    pub(super) form: Form,
    /// What a bit's number adds to the address of the memory operand.
    pub(super) extra_offset: u64,
    /// In a quick handler, the value of [`Place::Last`].
    last: Option<u64>,
}

impl<'a, 'm> Operands<'a, 'm> {
    #[inline(always)]
    pub(super) fn new(core: &'a mut Core<'m>, op: &'a Op, form: Form, last: Option<u64>) -> Self {
        Self { core, op, form, extra_offset: 0, last }
    }

    /// Lets the compiler infer the argument of a closure.
    #[inline(always)]
    pub(super) fn apply<T>(&mut self, run: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        run(self)
    }

    #[inline(always)]
    pub(super) fn size(&self) -> u8 {
        self.form.size
    }

    #[inline(always)]
    pub(super) fn bits(&self) -> u64 {
        8 * u64::from(self.form.size)
    }

    #[inline(always)]
    pub(super) fn state(&mut self) -> &mut State {
        &mut self.core.state
    }

    #[inline(always)]
    pub(super) fn flags(&self) -> Flags {
        self.core.state.flags
    }

    #[inline(always)]
    pub(super) fn set_flags(&mut self, flags: Flags) -> Option<()> {
        if self.form.sets_flags {
            self.core.state.flags = flags;
        }
        Some(())
    }

    /// As much of a register as the instruction's size takes.
    #[inline(always)]
    pub(super) fn register(&self, register: u8) -> u64 {
        self.core.state[register] & mask(self.size())
    }

    #[inline(always)]
    pub(super) fn set_register(&mut self, register: u8, value: u64) {
        self.core.state.write(register, self.form.size, value);
    }

    #[inline(always)]
    pub(super) fn target(&mut self) -> Option<u64> {
        self.get(self.form.target, self.op.target, self.size())
    }

    #[inline(always)]
    pub(super) fn source(&mut self) -> Option<u64> {
        self.source_of_size(self.size())
    }

    #[inline(always)]
    pub(super) fn source_of_size(&mut self, size: u8) -> Option<u64> {
        self.get(self.form.source, self.op.source, size)
    }

    /// The third operand, which is a register or an immediate.
    #[inline(always)]
    pub(super) fn third(&self) -> u64 {
        (self.core.state[self.op.third] | self.op.immediate) & mask(self.size())
    }

    #[inline(always)]
    pub(super) fn set_target(&mut self, value: u64) -> Option<()> {
        self.set(self.form.target, self.op.target, value)
    }

    /// The source must be a register.
    #[inline(always)]
    pub(super) fn set_source(&mut self, value: u64) -> Option<()> {
        self.set(self.form.source, self.op.source, value)
    }

    /// Changes the target, and gives what it held.
    #[inline(always)]
    pub(super) fn update(&mut self, change: impl Fn(u64) -> u64) -> Option<u64> {
        if self.form.target == Place::Locked {
            return self.core.update_atomically(self.address(Place::Locked), self.size(), &change);
        }
        let old = self.target()?;
        self.set_target(change(old)).map(|()| old)
    }

    #[inline(always)]
    pub(super) fn push(&mut self, value: u64) -> Option<()> {
        let top = self.core.state.sp().wrapping_sub(8);
        self.store(top, 8, value)?;
        self.core.state[RSP] = top;
        Some(())
    }

    /// The word that a pop would take.
    #[inline(always)]
    pub(super) fn top(&mut self) -> Option<u64> {
        self.load(self.core.state.sp(), 8)
    }

    #[inline(always)]
    pub(super) fn drop_top(&mut self) {
        self.core.state[RSP] = self.core.state.sp().wrapping_add(8);
    }

    /// The address of the memory operand, which is in `place`.
    #[inline(always)]
    pub(super) fn address(&self, place: Place) -> u64 {
        let (state, op) = (&self.core.state, self.op);
        let based = state[op.base].wrapping_add(op.displacement).wrapping_add(self.extra_offset);
        let indexed = based.wrapping_add(state[op.index].wrapping_shl(op.scale.into()));
        match place {
            Place::Based => based,
            Place::Indexed => indexed,
            _ => indexed.wrapping_add(state[op.segment]),
        }
    }

    #[inline(always)]
    pub(super) fn load(&mut self, address: u64, size: u8) -> Option<u64> {
        match self.last.is_some() {
            true => self.core.memory.load_quickly(address, size),
            false => self.core.load(address, size),
        }
    }

    #[inline(always)]
    fn store(&mut self, address: u64, size: u8, value: u64) -> Option<()> {
        match self.last.is_some() {
            true => self.core.memory.store_quickly(address, size, value),
            false => self.core.store(address, size, value),
        }
    }

    #[inline(always)]
    fn get(&mut self, place: Place, register: u8, size: u8) -> Option<u64> {
        match place {
            Place::Register => Some(self.core.state[register] & mask(size)),
            Place::Last => Some(self.last.unwrap_or(self.core.state[register]) & mask(size)),
            Place::HighByte => Some(self.core.state[register] >> 8 & 0xff),
            Place::Immediate => Some(self.op.immediate & mask(size)),
            _ => self.load(self.address(place), size),
        }
    }

    #[inline(always)]
    fn set(&mut self, place: Place, register: u8, value: u64) -> Option<()> {
        match place {
            Place::Register | Place::Last => self.set_register(register, value),
            Place::HighByte => {
                let whole = &mut self.core.state[register];
                *whole = *whole & !0xff00 | (value & 0xff) << 8;
            }
            Place::Immediate => return None,
            _ => return self.store(self.address(place), self.size(), value),
        }
        Some(())
    }
}
