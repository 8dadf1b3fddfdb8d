//! Turns lists of system calls into BPF.
//!
//! seccompiler makes a program with one answer for the calls on a list, which it tests in the order
//! of their numbers. We need three answers, and `KVM_RUN` first. So each list is compiled alone,
//! and where its program would give up, it jumps to the start of the next.

use std::collections::BTreeMap;

use libc::{BPF_ABS, BPF_JA, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule, sock_filter,
};
use syscalls::Sysno;

/// Stands for "not on this list" until the programs are joined.
const NEXT: SeccompAction = SeccompAction::Trace(0);
/// The calls that came after Linux 5.0 are numbered from here on every architecture. So, by their
/// bit 30, are those of x32.
const FIRST_RECENT_CALL: u32 = 424;

/// A system call, if the low halves of its arguments pass these tests.
#[derive(Clone)]
pub(super) struct Call(Sysno, Vec<(u8, SeccompCmpOp, u64)>);

impl Call {
    pub(super) fn any(call: Sysno) -> Self {
        Self(call, Vec::new())
    }

    /// Only if the argument at `index` is `value`.
    pub(super) fn with(self, index: u8, value: impl Into<i128>) -> Self {
        self.with_bits(index, u32::MAX, value)
    }

    /// Only if that argument's bits under `mask` are those of `value`.
    pub(super) fn with_bits(self, index: u8, mask: u32, value: impl Into<i128>) -> Self {
        self.test(index, SeccompCmpOp::MaskedEq(mask.into()), value)
    }

    /// Only if that argument is not `value`.
    pub(super) fn unless(self, index: u8, value: impl Into<i128>) -> Self {
        self.test(index, SeccompCmpOp::Ne, value)
    }

    /// The C libraries disagree on the types of the constants, hence the wide one.
    fn test(mut self, index: u8, how: SeccompCmpOp, value: impl Into<i128>) -> Self {
        let low_half = u64::try_from(value.into() & i128::from(u32::MAX)).unwrap_or_default();
        self.1.push((index, how, low_half));
        self
    }
}

/// Lists and their answers. The first that has a call decides.
pub(super) struct Policy {
    pub(super) lists: Vec<(Vec<Call>, SeccompAction)>,
    /// The answer to a call that is on no list, unless it is a recent one. Those get `ENOSYS`: C
    /// libraries try them first and then fall back, as from `clone3`, whose flags no filter can
    /// see.
    pub(super) otherwise: SeccompAction,
}

pub(super) fn compile(Policy { lists, otherwise }: Policy) -> Result<BpfProgram, BackendError> {
    let mut program = BpfProgram::new();
    for (calls, answer) in lists {
        let part = compile_list(calls, answer)?;
        let distances = (0..u32::try_from(part.len()).unwrap_or(0)).rev();
        program.extend(part.into_iter().zip(distances).map(|(it, to_end)| {
            if it == answer_with(NEXT) { instruction(BPF_JMP | BPF_JA, to_end) } else { it }
        }));
    }
    program.extend([
        instruction(BPF_LD | BPF_W | BPF_ABS, 0),
        sock_filter { jf: 1, ..instruction(BPF_JMP | BPF_JGE, FIRST_RECENT_CALL) },
        answer_with(failure(libc::ENOSYS)),
        answer_with(otherwise),
    ]);
    Ok(program)
}

/// The call is not made, and returns `errno`.
pub(super) fn failure(errno: i32) -> SeccompAction {
    SeccompAction::Errno(errno.cast_unsigned())
}

fn compile_list(calls: Vec<Call>, answer: SeccompAction) -> Result<BpfProgram, BackendError> {
    let (always, sometimes): (Vec<_>, Vec<_>) = calls.into_iter().partition(|it| it.1.is_empty());
    let mut rules = BTreeMap::<i64, Vec<SeccompRule>>::new();
    for Call(call, tests) in sometimes {
        let condition =
            |(index, how, value)| SeccompCondition::new(index, SeccompCmpArgLen::Dword, how, value);
        let conditions = tests.into_iter().map(condition).collect::<Result<_, _>>()?;
        rules.entry(call.id().into()).or_default().push(SeccompRule::new(conditions)?);
    }
    rules.extend(always.into_iter().map(|it| (it.0.id().into(), Vec::new())));
    SeccompFilter::new(rules, NEXT, answer, std::env::consts::ARCH.try_into()?)?.try_into()
}

fn answer_with(action: SeccompAction) -> sock_filter {
    instruction(BPF_RET, action.into())
}

#[expect(clippy::cast_possible_truncation, reason = "libc widens these 8-bit codes")]
fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}
