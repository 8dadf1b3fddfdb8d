//! Steps to a caller in 32-bit Arm programs, by reading on to the function's return.
//!
//! C has no unwind tables there, and Thumb code has no chain of frame pointers: GCC points R7 at
//! the locals, whose size only the code knows. So the instructions that move the stack pointer are
//! carried out on a copy of the registers, along any path that returns.

mod decode;

use arrayvec::ArrayVec;

use self::decode::{LR, Operation, PC, SP, decode, ends_with_call};
use super::state::{CachedExit, Isa, State, Value};
use crate::image::elf::THUMB_BIT;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::arm64::Aarch32;

/// The most instructions that one search reads.
const MAX_READ: usize = 1024;
const MAX_BRANCHES: usize = 48;
/// The frame pointer of A32.
const FP: usize = 11;
/// Other registers are written by instructions that are not decoded.
const FOLLOWED: [usize; 4] = [7, FP, SP, LR];

impl Isa for Aarch32 {
    /// R15 has the Thumb bit, which a frame's address lacks.
    type General = [Value; 16];
    type Narrow = Self;
    const WORD: u8 = 4;
    const SP: usize = SP;
    const IP: usize = PC;

    fn leaf(&self) -> State<Self> {
        let Self { pc, r7, r11, sp, lr } = *self;
        Path::new(pc, [r7, r11, sp, lr].map(Some)).state(false)
    }

    fn code_address(&self, saved: u64) -> VirtAddr {
        VirtAddr(saved & !THUMB_BIT)
    }

    fn guess(
        &self,
        memory: &impl VirtualMemory,
        state: &State<Self>,
        _: Option<&mut CachedExit>,
    ) -> Option<State<Self>> {
        let value = |number: usize| state.general[number].get(memory)?.try_into().ok();
        let start = Path::new(value(PC)?, FOLLOWED.map(value));
        let is_called = |it: &Path| ends_with_call(memory, it.pc) == Some(true);
        let by_frame_pointer = || start.frame_records(memory)?.find(is_called);
        let caller = match start.read_on(memory, is_called) {
            None if state.frame.is_return => by_frame_pointer(),
            found => found,
        };
        Some(caller?.state(true))
    }

    fn is_sigreturn(_: &impl VirtualMemory, _: VirtAddr) -> bool {
        false
    }

    fn follows_call(memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool> {
        let address = u32::try_from(address.0).ok()?;
        Some(ends_with_call(memory, address)? || ends_with_call(memory, address | 1)?)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Path {
    /// With the Thumb bit.
    pc: u32,
    /// Those of [`FOLLOWED`].
    values: [Option<u32>; 4],
    /// Where the path has pushed each, and what. The guest has not written those slots yet.
    pushed: [Option<(u32, Option<u32>)>; 4],
}

impl Path {
    pub(super) fn new(pc: u32, values: [Option<u32>; 4]) -> Self {
        Self { pc, values, pushed: [None; 4] }
    }

    fn state(&self, is_return: bool) -> State<Aarch32> {
        let value = |number| self.get(number).map_or(Value::Lost, |it| Value::Is(it.into()));
        let mut general: [Value; 16] = std::array::from_fn(value);
        general[PC] = Value::Is(self.pc.into());
        State { frame: Frame { address: VirtAddr((self.pc & !1).into()), is_return }, general }
    }

    pub(super) fn get(&self, register: usize) -> Option<u32> {
        self.values[FOLLOWED.iter().position(|&it| it == register)?]
    }

    fn set(&mut self, register: usize, value: Option<u32>) {
        if let Some(index) = FOLLOWED.iter().position(|&it| it == register) {
            self.values[index] = value;
        }
    }

    /// The first return that is `plausible`. Paths with fewer calls go first, since a call may
    /// never come back, and then other code or constants follow it.
    pub(super) fn read_on(
        self,
        memory: &impl VirtualMemory,
        plausible: impl Fn(&Self) -> bool,
    ) -> Option<Self> {
        let mut starts = ArrayVec::<Self, MAX_BRANCHES>::from_iter([self]);
        let (mut followed, mut left) = (0, MAX_READ);
        while let Some(mut path) = starts.get(followed).copied() {
            followed += 1;
            let mut queue = |path: Self| {
                if !starts.is_full() && starts.iter().all(|start| start.pc != path.pc) {
                    starts.push(path);
                }
            };
            let target = loop {
                left = left.checked_sub(1)?;
                let Some((operation, next)) = decode(memory, path.pc) else { break None };
                path.pc = next;
                match operation {
                    Operation::Other => {}
                    Operation::Conditional(pc) => queue(Self { pc, ..path }),
                    Operation::Jump(pc) => {
                        queue(Self { pc, ..path });
                        break None;
                    }
                    Operation::Call => {
                        path.set(LR, None);
                        queue(path);
                        break None;
                    }
                    Operation::Add { to, from, amount } => {
                        let sum = path.get(from).map(|it| it.wrapping_add(amount));
                        if to == PC {
                            break sum;
                        }
                        path.set(to, sum);
                    }
                    Operation::Push { registers, room } => path.push(registers, room),
                    Operation::Pop { registers, room } => {
                        let target = path.pop(memory, registers, room);
                        if registers >> PC == 1 {
                            break target;
                        }
                    }
                }
            };
            if let Some(pc) = target.filter(|_| path.get(SP).is_some()) {
                path.set(LR, None);
                if let Some(caller) = Some(Self::new(pc, path.values)).filter(&plausible) {
                    return Some(caller);
                }
            }
        }
        None
    }

    fn push(&mut self, registers: u32, room: u32) {
        let sp = self.get(SP).map(|sp| sp.wrapping_sub(room));
        for (index, register) in FOLLOWED.into_iter().enumerate() {
            if let Some(at) = sp.and_then(|sp| slot(sp, registers, register)) {
                self.pushed[index] = Some((at, self.values[index]));
            }
        }
        self.set(SP, sp);
    }

    /// Gives what goes to the program counter.
    fn pop(&mut self, memory: &impl VirtualMemory, registers: u32, room: u32) -> Option<u32> {
        let (sp, pushed) = (self.get(SP)?, self.pushed);
        let load = |at: u32| match pushed.iter().flatten().find(|it| it.0 == at) {
            Some(&(_, value)) => value,
            None => memory.read_u32(VirtAddr(at.into())),
        };
        self.set(SP, Some(sp.wrapping_add(room)));
        for register in FOLLOWED {
            if let Some(at) = slot(sp, registers, register) {
                self.set(register, load(at));
            }
        }
        load(slot(sp, registers, PC)?)
    }

    /// For an A32 function that never returns, its caller if it has a frame pointer. That points
    /// at the saved link register in GCC's code, and at the word before in Clang's.
    fn frame_records(&self, memory: &impl VirtualMemory) -> Option<impl Iterator<Item = Self>> {
        let (fp, sp) = (self.get(FP)?, self.get(SP)?);
        let caller = move |link: u32| {
            let word = |at: u32| memory.read_u32(VirtAddr(at.into()));
            let values = [None, word(link.wrapping_sub(4)), link.checked_add(4), None];
            Some(Self::new(word(link)?, values))
        };
        let is_plausible = self.pc & 1 == 0 && fp >= sp && fp.is_multiple_of(4);
        is_plausible.then(|| [fp, fp.wrapping_add(4)].into_iter().filter_map(caller))
    }
}

/// Where `register` is, if it is one of the `registers` that lie at `start`.
fn slot(start: u32, registers: u32, register: usize) -> Option<u32> {
    let below = registers & ((1 << register) - 1);
    (registers >> register & 1 == 1).then(|| start.wrapping_add(4 * below.count_ones()))
}
