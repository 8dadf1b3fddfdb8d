//! Finds the stack pointer of a sample that lacks it.
//!
//! Each word of the copied stack is tried. A *candidate* is a walk from there that reaches the
//! bottom, and in which every call can have led to the frame above it. Frames that have returned
//! leave their words behind, so there may be several.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tprof_introspect::image::Kernel;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{self, Module, Reader};
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::unwind::x86_64::calls::{Calls, Function, Reach};
use tprof_introspect::unwind::x86_64::{KernelWalker, Registers};
use tprof_introspect::unwind::{Code, End, Frame};
use tprof_sys::thread_time_ns;

use crate::capture::{Guest, TABLE_BYTES, module_functions, table_bytes};

/// The functions of this many modules are kept.
const MAX_MODULES: usize = 64;
/// With more, the stack is not worth the time.
const MAX_CANDIDATES: usize = 64;
/// Nor after this long on a core.
const MAX_TIME_NS: u64 = 100_000_000;
/// The compiler warns of a larger one.
const LARGEST_FRAME: u64 = 2048;

/// The functions of the kernel's image, at link-time addresses.
pub(super) struct ImageFunctions {
    symbols: Arc<SymbolTable>,
    address_taken: FxHashSet<u64>,
    /// Start-up code, whose calls can no longer be read.
    freed: Range<u64>,
}

impl ImageFunctions {
    pub(super) fn new(kernel: &Kernel, symbols: Arc<SymbolTable>) -> Self {
        let [start, end] =
            ["_sinittext", "_einittext"].map(|it| symbols.address_of(it).unwrap_or(0));
        Self { address_taken: kernel.address_taken_functions(&symbols), symbols, freed: start..end }
    }

    /// Whether no call tells anything of the code at `address`. Every function returns through the
    /// same thunks, and amid a context switch the stack is not the task's.
    fn is_anywhere(&self, address: u64) -> bool {
        let parts = ["_return_thunk", "_safe_ret", "_untrain_ret", "__switch_to"];
        self.symbols
            .lookup(address)
            .is_some_and(|it| parts.iter().any(|part| it.name.contains(part)))
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Candidate {
    sp: u64,
    /// Innermost first, from the leaf's caller on.
    callers: Vec<Frame>,
    /// How well the first of them explains the leaf.
    leaf: Reach,
    /// The worst of all its calls.
    weakest: Reach,
    /// How many callers lie outside the innermost of them that is the leaf's own function.
    outside_itself: Option<usize>,
}

/// What a search has come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Found {
    Sure {
        sp: u64,
    },
    /// A walk from `sp` is right except for this many of its innermost callers.
    Unsure {
        sp: u64,
        doubtful: usize,
    },
    Nothing,
}

pub(super) struct Search {
    guest: Arc<Guest>,
    bias: u64,
    image: Arc<ImageFunctions>,
    modules: FxHashMap<Module, SymbolTable>,
    walker: KernelWalker,
    reader: Option<Reader>,
    calls: Calls,
}

impl Search {
    pub(super) fn new(guest: Arc<Guest>, bias: u64, image: Arc<ImageFunctions>) -> Option<Self> {
        let (walker, reader) = (KernelWalker::new(guest.os.unwind_rules()?), guest.os.reader());
        Some(Self {
            guest,
            bias,
            image,
            modules: FxHashMap::default(),
            walker,
            reader,
            calls: Calls::default(),
        })
    }

    /// Tries each word of `stack`.
    pub(super) fn find(
        &mut self,
        memory: &impl VirtualMemory,
        registers: Registers,
        stack: Range<u64>,
    ) -> Found {
        let mut frames = Vec::new();
        // A frame pointer may do without.
        if self.walk(memory, registers, 0, &mut frames) {
            return Found::Sure { sp: 0 };
        }
        let (mut candidates, deadline_ns) =
            (Vec::<Candidate>::new(), thread_time_ns() + MAX_TIME_NS);
        // A new stack is cleared, and most of it is never used.
        let is_unused =
            |&sp: &u64| memory.read_u64(VirtAddr(sp) + LARGEST_FRAME).is_none_or(|it| it == 0);
        for sp in stack.step_by(size_of::<u64>()).skip_while(is_unused) {
            if self.walk(memory, registers, sp, &mut frames)
                && candidates.iter().all(|it| it.callers != frames[1..])
            {
                candidates.extend(self.judge(memory, sp, &frames));
                if candidates.len() > MAX_CANDIDATES || thread_time_ns() > deadline_ns {
                    return Found::Nothing;
                }
            }
        }
        choose(candidates, self.image.is_anywhere(registers.ip.wrapping_sub(self.bias)))
    }

    /// Fills `frames` from `sp`, and says whether they are a whole stack.
    pub(super) fn walk(
        &mut self,
        memory: &impl VirtualMemory,
        mut registers: Registers,
        sp: u64,
        frames: &mut Vec<Frame>,
    ) -> bool {
        let Self { guest, bias, walker, reader, .. } = self;
        frames.clear();
        registers.general[Registers::SP] = sp;
        let visit = |frame: Frame| {
            frames.push(frame);
            if guest.text.contains(&frame.instruction().0.wrapping_sub(*bias)) {
                return Code::Image;
            }
            match reader.as_mut().and_then(|it| it.code(memory, *bias, frame.instruction())) {
                Some(linux::Code::Module(module)) => Code::Module(module.orc),
                Some(linux::Code::Bpf(_)) => Code::Generated,
                None => Code::Unknown,
            }
        };
        walker.walk(memory, *bias, &registers, visit) != End::Cut && !frames.is_empty()
    }

    fn judge(
        &mut self,
        memory: &impl VirtualMemory,
        sp: u64,
        frames: &[Frame],
    ) -> Option<Candidate> {
        let mut calls = std::mem::take(&mut self.calls);
        let (freed, bias) = (self.image.freed.clone(), self.bias);
        let mut function_at = |address| self.function_at(memory, address);
        let reach = |(index, pair): (usize, &[Frame])| {
            let [callee, caller] = [pair[0].instruction().0, pair[1].address.0];
            // A CPU's first return address is pushed by hand.
            let is_start = freed.contains(&caller.wrapping_sub(bias)) || index + 2 == frames.len();
            match pair[1].is_return.then(|| calls.reach(memory, &mut function_at, [caller, callee]))
            {
                Some(Reach::Never | Reach::Unlikely) if is_start && index > 0 => Reach::Possibly,
                reach => reach.unwrap_or(Reach::Surely),
            }
        };
        let reaches: Vec<_> =
            frames.windows(2).enumerate().map(reach).take_while(|&it| it != Reach::Never).collect();
        self.calls = calls;
        (reaches.len() + 1 == frames.len()).then_some(())?;
        let (own, callers) = (self.function_at(memory, frames[0].address.0), frames[1..].to_vec());
        let is_own = |it: &Frame| {
            it.is_return && own.as_ref().is_some_and(|own| own.range.contains(&it.instruction().0))
        };
        Some(Candidate {
            sp,
            leaf: reaches.first().copied().unwrap_or(Reach::Surely),
            weakest: reaches.iter().copied().min().unwrap_or(Reach::Surely),
            outside_itself: callers.iter().position(is_own).map(|index| callers.len() - 1 - index),
            callers,
        })
    }

    fn function_at(&mut self, memory: &impl VirtualMemory, address: u64) -> Option<Function> {
        let linked = address.wrapping_sub(self.bias);
        let placed = |start: u64, size, bias| {
            start.wrapping_add(bias)..start.wrapping_add(bias).saturating_add(size)
        };
        if self.guest.text.contains(&linked) {
            let it = self.image.symbols.lookup(linked)?;
            let is_thunk = ["__x86_indirect_", "__x86_retpoline_"]
                .iter()
                .any(|prefix| it.name.starts_with(prefix));
            let is_address_taken = self.image.address_taken.contains(&it.start);
            return Some(Function {
                range: placed(it.start, it.size, self.bias),
                is_thunk,
                is_address_taken,
            });
        }
        let range = match self.reader.as_mut()?.code(memory, self.bias, VirtAddr(address))? {
            linux::Code::Bpf(program) => program.range,
            linux::Code::Module(module) if table_bytes(&module) <= TABLE_BYTES => {
                if self.modules.len() >= MAX_MODULES {
                    self.modules.clear();
                }
                let start = module.range.start;
                let functions = self
                    .modules
                    .entry(module)
                    .or_insert_with_key(|it| module_functions(it, memory));
                functions.lookup(address - start).map(|it| placed(it.start, it.size, start))?
            }
            linux::Code::Module(_) => return None,
        };
        Some(Function { range, is_thunk: false, is_address_taken: true })
    }
}

/// `candidates` are deepest first.
fn choose(mut candidates: Vec<Candidate>, is_anywhere: bool) -> Found {
    let Some(deepest) = candidates.first().cloned() else { return Found::Nothing };
    let shared = |other: &Candidate| {
        deepest
            .callers
            .iter()
            .rev()
            .zip(other.callers.iter().rev())
            .take_while(|(a, b)| a == b)
            .count()
    };
    let doubtful = deepest.callers.len() - candidates.iter().map(shared).min().unwrap_or(0);

    // The leaf's own indirect calls have left return addresses that seem to have called it.
    let all = candidates.clone();
    candidates.retain(|it| {
        let explained =
            |count| all.iter().any(|other| other.callers == it.callers[it.callers.len() - count..]);
        it.leaf == Reach::Surely || !it.outside_itself.is_some_and(explained)
    });
    let is_direct = candidates.iter().any(|it| it.leaf == Reach::Surely);
    candidates.retain(
        |it| {
            if is_direct { it.leaf == Reach::Surely } else { it.leaf > Reach::Unlikely }
        },
    );
    match &candidates[..] {
        _ if is_anywhere => Found::Unsure { sp: deepest.sp, doubtful },
        [only] => Found::Sure { sp: only.sp },
        // Every indirect call further out is a candidate too.
        [first, rest @ ..]
            if !is_direct
                && first.weakest > Reach::Unlikely
                && rest.iter().all(|it| first.callers.ends_with(&it.callers)) =>
        {
            Found::Sure { sp: first.sp }
        }
        _ => Found::Unsure { sp: deepest.sp, doubtful },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(candidates: Vec<Candidate>) -> Found {
        super::choose(candidates, false)
    }

    fn candidate(sp: u64, callers: &[u64], leaf: Reach) -> Candidate {
        let callers =
            callers.iter().map(|&it| Frame { address: VirtAddr(it), is_return: true }).collect();
        Candidate { sp, callers, leaf, weakest: leaf, outside_itself: None }
    }

    #[test]
    fn a_direct_call_wins_then_the_deepest_indirect_one_and_a_tie_keeps_what_is_shared() {
        let (direct, indirect) = (Reach::Surely, Reach::Possibly);
        let outer = candidate(64, &[1], indirect);
        assert_eq!(
            choose(vec![candidate(8, &[3, 2, 1], indirect), candidate(16, &[2, 1], direct)]),
            Found::Sure { sp: 16 }
        );
        assert_eq!(
            choose(vec![candidate(8, &[3, 2, 1], indirect), outer.clone()]),
            Found::Sure { sp: 8 }
        );
        let own_callee = Candidate { outside_itself: Some(1), ..candidate(8, &[2, 1], indirect) };
        assert_eq!(choose(vec![own_callee, outer]), Found::Sure { sp: 64 });
        let tie = vec![candidate(8, &[4, 2, 1], direct), candidate(16, &[3, 2, 1], direct)];
        assert_eq!(choose(tie), Found::Unsure { sp: 8, doubtful: 1 });
        assert_eq!(choose(Vec::new()), Found::Nothing);
    }
}
