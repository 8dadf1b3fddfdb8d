//! Follows a stack from frame to frame.
//!
//! Each step goes by call frame information if the code's file has it, and by a checked guess if
//! not. A walk ends at the first step that fails or leads somewhere implausible: a stack that is
//! cut and marked so misleads less than one that goes on wrongly.
//!
//! Most frames are in a file that the walk has met already, and have a plain row. Those cost a read
//! or two of the stack, and none of their code or of the kernel's records.

use super::cfi::Rows;
use super::place::FileFinder;
use super::programs::KnownProgram;
use super::state::{Isa, State, Value};
use super::{Placed, Programs};
use crate::memory::VirtualMemory;
use crate::unwind::Frame;
use crate::user::mapping::Mappings;

/// How long start-up code is taken to be when neither a symbol nor call frame information tells.
const START_UP_BYTES: u64 = 64;
/// The largest frame, in words, across which start-up code is looked for.
const START_UP_REACH: u64 = 16;

/// Walks stacks for one vCPU, always with the same [`Programs`]. A walk neither allocates nor
/// locks.
pub struct UserWalker {
    rows: Rows,
    finder: FileFinder,
}

/// Why a frame has no caller.
#[derive(PartialEq)]
enum End {
    Outermost,
    Lost,
}

/// A frame's code in a known file.
#[derive(Clone, Copy)]
struct Site<'a> {
    program: u32,
    known: &'a KnownProgram,
    /// At link time.
    address: u64,
}

impl<'a> Site<'a> {
    #[inline]
    fn new(programs: &'a Programs, program: u32, bias: u64, frame: Frame) -> Option<Self> {
        let (known, address) = (programs.get(program)?, frame.instruction().0.wrapping_sub(bias));
        known.header.has_code_at(address).then_some(Self { program, known, address })
    }

    #[inline]
    fn is_in_entry_function(self) -> bool {
        self.known.entry_function.as_ref().is_some_and(|code| code.contains(&self.address))
    }

    /// Whether a walk that can go no further from here has come to its proper end.
    #[inline]
    fn is_start_up(self) -> bool {
        let past_entry = self.address.wrapping_sub(self.known.header.entry);
        self.is_in_entry_function()
            || self.known.entry_function.is_none() && past_entry < START_UP_BYTES
    }

    /// Whether `state` could be moved to its caller by a plain row.
    fn step_plainly<A: Isa>(
        self,
        rows: &mut Rows,
        isa: &A,
        memory: &impl VirtualMemory,
        state: &mut State<A>,
    ) -> bool {
        let row = rows.get(self.program, &self.known.cfi, self.address);
        !self.is_start_up() && row.and_then(|row| row.step_plainly(isa, memory, state)).is_some()
    }
}

impl UserWalker {
    /// Allocates all that walks on the architecture `A` will need.
    pub fn new<A: Isa>() -> Self {
        A::prepare();
        Self { rows: Rows::new(), finder: FileFinder::new() }
    }

    /// Visits a process's frames from the leaf outwards: always the leaf, and at most
    /// `most_frames`. Gives whether the last was the outermost.
    ///
    /// Without `mappings`, files are found by what is in memory alone. Anonymous code has no place.
    /// `registers` are x86-64's [`Registers`](crate::unwind::x86_64::Registers) or AArch64's
    /// [`Thread`](crate::unwind::arm64::Thread).
    pub fn walk<A: Isa>(
        &mut self,
        programs: &Programs,
        memory: &impl VirtualMemory,
        mappings: Option<&impl Mappings>,
        registers: &A,
        most_frames: usize,
        visit: impl FnMut(Frame, Option<&Placed>),
    ) -> bool {
        match registers.narrow() {
            Some(narrow) => self.walk_as(programs, memory, mappings, &narrow, most_frames, visit),
            None => self.walk_as(programs, memory, mappings, registers, most_frames, visit),
        }
    }

    fn walk_as<A: Isa>(
        &mut self,
        programs: &Programs,
        memory: &impl VirtualMemory,
        mappings: Option<&impl Mappings>,
        registers: &A,
        most_frames: usize,
        mut visit: impl FnMut(Frame, Option<&Placed>),
    ) -> bool {
        self.finder.begin(A::WORD);
        let mut state = registers.leaf();
        for depth in 0..most_frames.max(1) {
            let frame = state.frame;
            if let Some(placed) = self.finder.find_seen(memory, frame.instruction().0)
                && let Some(site) =
                    placed.program.and_then(|it| Site::new(programs, it, placed.bias, frame))
                && site.step_plainly(&mut self.rows, registers, memory, &mut state)
            {
                visit(frame, Some(placed));
                continue;
            }
            let entry_sp = state.register(A::SP).least(memory).unwrap_or(0);
            let entry_sp = entry_sp.wrapping_sub(A::WORD.into());
            if let Some(real) = mappings.and_then(|it| it.undo_probe(frame, entry_sp)) {
                state.frame.address = registers.code_address(real);
            }
            // A signal handler returns to the first byte of a trampoline that never called it.
            if state.frame.is_return && A::is_sigreturn(memory, state.frame.address) {
                state.frame.is_return = false;
            }
            let frame = state.frame;
            let placed = self.finder.place(programs, memory, mappings, frame.instruction().0);
            if depth > 0 && placed.is_none() && !could_be_anonymous_code::<A>(memory, frame) {
                return false;
            }
            visit(frame, placed.as_ref());
            let site = placed.and_then(|it| Site::new(programs, it.program?, it.bias, frame));
            let Err(end) = self.step(registers, site, memory, &mut state) else { continue };
            if end == End::Lost
                && site.is_some()
                && depth + 1 < most_frames
                && let Some(mappings) = mappings
                && let Some((frame, placed)) =
                    self.start_up_above(programs, memory, mappings, registers, &state)
            {
                visit(frame, Some(&placed));
                return true;
            }
            return end == End::Outermost;
        }
        false
    }

    /// The start-up code, if it has the next return address on the stack. A C library's function
    /// that calls `main` never returns, so without a table its frame's size is unknown. But each
    /// frame between the two would have left a return address.
    fn start_up_above<A: Isa>(
        &mut self,
        programs: &Programs,
        memory: &impl VirtualMemory,
        mappings: &impl Mappings,
        isa: &A,
        state: &State<A>,
    ) -> Option<(Frame, Placed)> {
        let sp = state.register(A::SP).get(memory).filter(|_| state.frame.is_return)?;
        let slots = (0..START_UP_REACH).map(|index| sp.wrapping_add(index * u64::from(A::WORD)));
        for saved in slots.map_while(|at| A::saved_at(at).get(memory)) {
            let frame = Frame { address: isa.code_address(saved), is_return: true };
            let follows_call = A::follows_call(memory, frame.address);
            if follows_call != Some(false)
                && let Some(placed) =
                    self.finder.place(programs, memory, Some(mappings), frame.instruction().0)
            {
                let site = Site::new(programs, placed.program?, placed.bias, frame)?;
                return (follows_call.is_some() && site.is_start_up()).then_some((frame, placed));
            }
        }
        None
    }

    /// Like [`Self::walk`], for a bare-metal kernel that is program 0 and runs `bias` above where it
    /// was linked. The function that holds its entry point is outermost.
    pub fn walk_image<A: Isa>(
        &mut self,
        programs: &Programs,
        bias: u64,
        memory: &impl VirtualMemory,
        registers: &A,
        most_frames: usize,
        mut visit: impl FnMut(Frame),
    ) -> bool {
        let mut state = registers.leaf();
        for depth in 0..most_frames.max(1) {
            let site = Site::new(programs, 0, bias, state.frame);
            if depth > 0 && site.is_none() {
                return false;
            }
            visit(state.frame);
            if site.is_some_and(Site::is_in_entry_function) {
                return true;
            }
            if let Err(end) = self.step(registers, site, memory, &mut state) {
                return end == End::Outermost;
            }
        }
        false
    }

    fn step<A: Isa>(
        &mut self,
        isa: &A,
        site: Option<Site<'_>>,
        memory: &impl VirtualMemory,
        state: &mut State<A>,
    ) -> Result<(), End> {
        if !site.is_some_and(|site| site.step_plainly(&mut self.rows, isa, memory, state)) {
            *state = self.caller(isa, site, memory, state)?;
        }
        Ok(())
    }

    fn caller<A: Isa>(
        &mut self,
        isa: &A,
        site: Option<Site<'_>>,
        memory: &impl VirtualMemory,
        state: &State<A>,
    ) -> Result<State<A>, End> {
        let described = site.and_then(|Site { program, known, address }| {
            Some((self.rows.get(program, &known.cfi, address)?, &known.cfi))
        });
        let changes_stack = described.is_some_and(|(row, _)| row.sets_stack_pointer::<A>());
        let caller = match described {
            Some((row, _)) if row.is_outermost() => return Err(End::Outermost),
            Some((row, cfi)) => row.caller(isa, cfi, memory, state).or_else(|| {
                let lacks_sp = matches!(state.register(A::SP), Value::AtLeast(_));
                lacks_sp.then(|| isa.guess(memory, state, None))?
            }),
            None => {
                let is_return = state.frame.is_return;
                let cache = site.and_then(|it| {
                    self.rows.exit(it.program, &it.known.cfi, it.address, is_return)
                });
                isa.guess(memory, state, cache)
            }
        };
        // Start-up code has arguments or zeros where another function has its return address.
        let starts_up = site.is_some_and(Site::is_start_up);
        let is_called = |it: &State<A>| A::follows_call(memory, it.frame.address) == Some(true);
        match caller.filter(|caller| changes_stack || advances(memory, state, caller) == Some(true))
        {
            Some(caller) if !starts_up || is_called(&caller) => Ok(caller),
            _ if starts_up => Err(End::Outermost),
            _ => Err(End::Lost),
        }
    }
}

/// A caller's frame lies above its callee's, but an interrupt or a signal may change stacks.
fn advances<A: Isa>(
    memory: &impl VirtualMemory,
    callee: &State<A>,
    caller: &State<A>,
) -> Option<bool> {
    let from = callee.register(A::SP).least(memory)?;
    let to = caller.register(A::SP).least(memory)?;
    let moved = caller.frame.address != callee.frame.address;
    Some(match (callee.frame.is_return, caller.frame.is_return) {
        (_, false) => to != from || moved,
        // A leaf may hold its return address in a register, as `vfork` does.
        (false, true) => to > from || to == from && moved,
        (true, true) => to > from,
    })
}

fn could_be_anonymous_code<A: Isa>(memory: &impl VirtualMemory, frame: Frame) -> bool {
    let in_lower_half = frame.address.0 >> 63 == 0;
    in_lower_half
        && match frame.is_return {
            true => A::follows_call(memory, frame.address) == Some(true),
            false => memory.read_u8(frame.address).is_some(),
        }
}
