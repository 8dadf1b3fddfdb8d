//! A decoded instruction, and the function that runs it.
//!
//! Each op's handler ends by calling the next one's, which the compiler turns into a jump. A block
//! has at most 17 ops, so the stack is safe if it does not.
//!
//! What an instruction does is written once, as a function of its [`Operands`]. The macros here
//! make handlers of it. A *quick* handler has its [`Form`] as a constant, and reaches memory only
//! through the TLB. Where that fails, and for rarer forms, the *general* handler does the work.

use std::cell::Cell;

use super::Core;
use super::operands::{Form, Operands, Place};
use super::state::ZERO;
use crate::Flow;

/// How a block has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    /// With an op that has retired, and set the instruction pointer.
    Retired,
    /// The same, and it has turned interrupts on.
    Enabled,
    /// The same, but from after the next instruction.
    Shadowed,
    /// With one that has retired and changed the privilege.
    Switched,
    /// Before an op that has changed nothing.
    Declined,
}

/// Runs the first of some ops, and then the rest of its block. It gives the last op that was tried,
/// and leaves any other end than [`End::Retired`] in the core. With a pair as its result it would
/// be called, and not jumped to. Its last argument is the value of [`Place::Last`].
pub(super) type Handler = for<'a> fn(&mut Core<'_>, &'a [Op], u64) -> Option<&'a Op>;

/// It fills one cache line.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub(super) struct Op {
    pub(super) handler: Handler,
    /// An immediate operand, or a branch's target.
    pub(super) immediate: u64,
    /// A memory operand is at `segment + base + (index << scale) + displacement`.
    pub(super) displacement: u64,
    pub(super) base: u8,
    pub(super) index: u8,
    pub(super) scale: u8,
    pub(super) segment: u8,
    /// The registers of the operands that are in one.
    pub(super) target: u8,
    pub(super) source: u8,
    pub(super) third: u8,
    pub(super) form: Form,
    /// Of a vector instruction: its memory operand's size, and what that must be aligned to.
    pub(super) memory_size: u8,
    pub(super) alignment: u8,
    pub(super) is_vex: bool,
    /// Where it leads, if it ends its block.
    pub(super) flow: Flow,
    pub(super) length: u8,
    /// The block's instructions up to and with this one.
    pub(super) count: u8,
    /// The conditional branches before it: one bit for each by its place, and their number.
    pub(super) not_taken: u16,
    pub(super) not_taken_count: u8,
    pub(super) address: u64,
    /// Where the block is that has last run after this op. It is only a guess at the next.
    pub(super) successor: Cell<u32>,
    /// Of a block's first op: when it was last compared with memory, and in which mode.
    pub(super) stamp: Cell<u32>,
    /// Of a block's first op: the most instructions that the block can retire.
    pub(super) block_count: u8,
}

impl Op {
    /// An instruction that is left to KVM.
    pub(super) const fn refused() -> Self {
        Self {
            handler: decline,
            immediate: 0,
            displacement: 0,
            base: ZERO,
            index: ZERO,
            scale: 0,
            segment: ZERO,
            target: ZERO,
            source: ZERO,
            third: ZERO,
            form: Form {
                size: 8,
                target: Place::Immediate,
                source: Place::Immediate,
                sets_flags: true,
            },
            memory_size: 0,
            alignment: 1,
            is_vex: false,
            flow: Flow::Straight,
            length: 0,
            count: 1,
            not_taken: 0,
            not_taken_count: 0,
            address: 0,
            successor: Cell::new(0),
            stamp: Cell::new(0),
            block_count: 0,
        }
    }

    /// The address just past it.
    #[inline(always)]
    pub(super) fn next(&self) -> u64 {
        self.address.wrapping_add(self.length.into())
    }

    #[inline(always)]
    fn end(&self, core: &mut Core<'_>, end: End) -> Option<&Self> {
        if end != End::Retired {
            core.end = end;
        }
        Some(self)
    }
}

/// What an instruction does. `None` means that it has declined, and changed nothing.
pub(super) trait Operation {
    fn run(operands: &mut Operands<'_, '_>) -> Option<Option<End>>;
}

/// The result of an operation: nothing if the block goes on, or else how it ends.
pub(super) trait IntoEnd {
    fn into_end(self) -> Option<End>;
}

impl IntoEnd for () {
    #[inline(always)]
    fn into_end(self) -> Option<End> {
        None
    }
}

impl IntoEnd for End {
    #[inline(always)]
    fn into_end(self) -> Option<End> {
        Some(self)
    }
}

impl IntoEnd for Option<End> {
    #[inline(always)]
    fn into_end(self) -> Option<End> {
        self
    }
}

/// Runs the first of `ops` in this `form`. If that declines, `otherwise` runs.
#[inline(always)]
fn run<'a, O: Operation>(
    core: &mut Core<'_>,
    ops: &'a [Op],
    last: u64,
    form: impl FnOnce(&Op) -> Form,
    is_quick: bool,
    otherwise: Handler,
) -> Option<&'a Op> {
    let [op, next, ..] = ops else { return None };
    let form = form(op);
    match O::run(&mut Operands::new(core, op, form, is_quick.then_some(last))) {
        Some(None) => {
            let last = if form.target.is_register() { core.state[op.target] } else { 0 };
            (next.handler)(core, &ops[1..], last)
        }
        Some(Some(end)) => op.end(core, end),
        None => otherwise(core, ops, last),
    }
}

fn decline<'a>(core: &mut Core<'_>, ops: &'a [Op], _: u64) -> Option<&'a Op> {
    ops.first()?.end(core, End::Declined)
}

#[inline(never)]
pub(super) fn run_general<'a, O: Operation>(
    core: &mut Core<'_>,
    ops: &'a [Op],
    _: u64,
) -> Option<&'a Op> {
    run::<O>(core, ops, 0, |op| op.form, false, decline)
}

fn run_quick<
    'a,
    O: Operation,
    const SIZE: u8,
    const TARGET: usize,
    const SOURCE: usize,
    const FLAGS: bool,
>(
    core: &mut Core<'_>,
    ops: &'a [Op],
    last: u64,
) -> Option<&'a Op> {
    let (target, source) = (Place::QUICK[TARGET], Place::QUICK[SOURCE]);
    let form = Form { size: SIZE, target, source, sets_flags: FLAGS };
    run::<O>(core, ops, last, |_| form, true, run_general::<O>)
}

/// Defines a function that gives the quick handler for these forms, and else the general one.
macro_rules! handlers {
    ($(#[$doc:meta])* $name:ident, $sizes:tt, $([$target:ident, $source:ident]),*) => {
        $(#[$doc])*
        pub(super) fn $name<O: Operation>(form: Form) -> Handler {
            match (form.target, form.source) {
                $((Place::$target, Place::$source) => handlers!(@ form, $sizes, $target, $source),)*
                (Place::Last, _) => $name::<O>(Form { target: Place::Register, ..form }),
                (_, Place::Last) => $name::<O>(Form { source: Place::Register, ..form }),
                _ => run_general::<O>,
            }
        }
    };
    (@ $form:ident, [$($size:literal),*], $target:ident, $source:ident) => {
        {
            const T: usize = Place::$target as _;
            const S: usize = Place::$source as _;
            const IS_IN_REGISTERS: bool = !Place::$target.is_memory() && !Place::$source.is_memory();
            match $form.size {
                $($size if IS_IN_REGISTERS && !$form.sets_flags => run_quick::<O, $size, T, S, false>,
                  $size => run_quick::<O, $size, T, S, true>,)*
                _ => run_general::<O>,
            }
        }
    };
}

handlers! {
    /// For the commonest instructions, which may read or write memory.
    anywhere, [1, 4, 8],
    [Register, Register], [Register, Immediate], [Register, Based], [Register, Indexed],
    [Based, Register], [Based, Immediate], [Indexed, Register], [Indexed, Immediate],
    [Last, Register], [Last, Immediate], [Register, Last]
}

handlers! {
    /// For those that combine a register or memory into a register.
    loading, [4, 8], [Register, Register], [Register, Based], [Register, Indexed],
    [Last, Register], [Register, Last]
}

handlers! {
    /// For those that are seldom used on memory.
    in_registers, [1, 4, 8], [Register, Register], [Register, Immediate], [Last, Immediate]
}

handlers! {
    /// For branches and the stack's instructions, which have at most one operand.
    on_words, [8], [Immediate, Immediate], [Register, Immediate], [Based, Immediate]
}

/// For the rest.
pub(super) fn rare<O: Operation>(_: Form) -> Handler {
    run_general::<O>
}

/// `handler!(CHOICE, form, function)`: the handler that one of the functions above chooses.
macro_rules! handler {
    ($choice:ident, $form:expr, $run:expr) => {{
        use $crate::x86_64::op::{self, End, IntoEnd, Operation};
        use $crate::x86_64::operands::Operands;
        struct This;
        impl Operation for This {
            #[inline(always)]
            fn run(operands: &mut Operands<'_, '_>) -> Option<Option<End>> {
                operands.apply($run).map(IntoEnd::into_end)
            }
        }
        op::$choice::<This>($form)
    }};
}
pub(super) use handler;

/// The same for a function that also takes a condition, which becomes a constant.
macro_rules! conditional_handler {
    ($choice:ident, $form:expr, $condition:expr, $run:ident) => {
        conditional_handler!(
            $choice, $form, $condition, $run, [None o no b ae e ne be a s ns p np l ge le g]
        )
    };
    ($choice:ident, $form:expr, $condition:expr, $run:ident, [$($code:ident)*]) => {
        match $condition {
            $(iced_x86::ConditionCode::$code => {
                handler!($choice, $form, |it| $run(it, iced_x86::ConditionCode::$code))
            })*
        }
    };
}
pub(super) use conditional_handler;
