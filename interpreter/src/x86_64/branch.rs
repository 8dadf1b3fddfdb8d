//! Which kind of branch an instruction is.

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::flags::Flags;
use crate::Flow;

/// `rflags` are those that it ran with, and `has_branched` says that it did not go straight on.
pub fn flow(it: &Instruction, rflags: u64, has_branched: bool) -> Flow {
    use Mnemonic::*;
    if it.flow_control() == FlowControl::Next {
        return Flow::Straight;
    }
    let is_far = it.is_jmp_far()
        || it.is_jmp_far_indirect()
        || it.is_call_far()
        || it.is_call_far_indirect();
    match it.mnemonic() {
        Syscall | Sysenter | Int | Int1 | Int3 => Flow::Enter,
        Sysret | Sysretq | Sysexit | Sysexitq | Iret | Iretd | Iretq => Flow::Leave,
        Retf => Flow::Far,
        _ if is_far => Flow::Far,
        Call => Flow::Call,
        Ret => Flow::Return,
        Jmp => Flow::Jump,
        _ if it.flow_control() == FlowControl::ConditionalBranch => {
            // A branch to the next instruction shows only in the flags whether it was taken.
            let holds = || {
                it.is_jcc_short_or_near() && Flags::from_rflags(rflags).meet(it.condition_code())
            };
            Flow::conditional(has_branched || holds())
        }
        _ => Flow::Straight,
    }
}
