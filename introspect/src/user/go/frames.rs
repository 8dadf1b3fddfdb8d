//! Restates Go's table as a `.debug_frame` (DWARF 5, section 6.4), so that one walker serves Go and
//! the C that it calls.
//!
//! On x86 a frame is the return address, the caller's frame pointer and the locals. On arm64 the
//! link register is at the bottom of a frame, and the caller's frame pointer just below it (Go,
//! src/cmd/compile/abi-internal.md).

use gimli::constants as dw;
use memchr::memmem;

use super::{Function, GoTable};
use crate::bytes::slice_at;
use crate::user::header::Machine;

/// Of rows, and of the names read. Functions may share both, so a small file can have any amount.
const MAX_BYTES: usize = 64 << 20;
/// A goroutine or a thread starts in the first three. The others leave a goroutine for the
/// scheduler, and never return.
const OUTERMOST: [&[u8]; 5] = [
    b"runtime.goexit",
    b"runtime.mstart",
    b"runtime.rt0_go",
    b"runtime.mcall",
    b"runtime.morestack",
];
/// A signal handler makes it seem that any instruction has called these. On arm64 that takes room
/// which their tables omit.
const INJECTED: [&[u8]; 2] = [b"runtime.asyncPreempt", b"runtime.sigpanic"];
/// Up to Go 1.20 on x86-64 these have no frame, and make this call on the thread's own stack.
const FRAMELESS_SWITCHES: [(&[u8], &[u8]); 2] =
    [(b"runtime.systemstack", b"\xff\xd7"), (b"runtime.asmcgocall", b"\xff\xd0")];
/// There R14 leads to the stack that was left: `g.m.curg.sched.sp` (src/runtime/runtime2.go).
const PATH_TO_SAVED_SP: [u64; 3] = [0x30, 0xc0, 0x38];
/// The frame pointer is set within this many bytes of making a frame, and restored within as many
/// of removing it.
const PROLOGUE: u64 = 10;
const EPILOGUE: u64 = 4;

/// How the caller is found in some stretch of code.
#[derive(Clone, Copy)]
enum Rule {
    Outermost,
    Unknown,
    /// With the size of the frame.
    ByStackPointer(u64),
    /// The same, where the stack may have been switched.
    ByFramePointer(u64),
    ByGoroutine,
}

impl GoTable<'_> {
    /// `None` for 32-bit Arm, which is not walked by tables.
    pub fn debug_frame(&self) -> Option<Vec<u8>> {
        let (mut out, mut name_bytes) = (Writer::new(self.machine)?, 0);
        for function in self.functions() {
            // The walker knows a signal's frame by this code.
            if !function.stack_depths.is_empty() && !function.name.starts_with(b"runtime.sigreturn")
            {
                out.function(&function, &self.rules(&function));
            }
            name_bytes += function.name.len();
            if out.bytes.len().max(name_bytes) > MAX_BYTES {
                break;
            }
        }
        Some(out.bytes)
    }

    /// Each rule holds from its offset to that of the next.
    fn rules(&self, function: &Function<'_>) -> Vec<(u64, Rule)> {
        if OUTERMOST.contains(&function.name) {
            return vec![(0, Rule::Outermost)];
        }
        if self.machine == Machine::Arm64 && INJECTED.contains(&function.name) {
            return vec![(0, Rule::Unknown)];
        }
        let depths = function.depths(self.quantum).take(MAX_BYTES / 64);
        if !function.writes_sp {
            return depths.map(|(code, depth)| (code.start, Rule::ByStackPointer(depth))).collect();
        }
        // Go keeps no frame pointer there.
        if self.machine == Machine::I386 {
            return vec![(0, Rule::Unknown)];
        }
        let mut rules = Vec::new();
        let mut prologue = PROLOGUE;
        for (code, depth) in depths {
            rules.push((code.start, Rule::ByStackPointer(depth)));
            if depth > 0 {
                let linked = code.start + std::mem::take(&mut prologue);
                let unlinked = code.end.saturating_sub(EPILOGUE);
                if linked < unlinked {
                    rules.push((linked, Rule::ByFramePointer(depth)));
                    rules.push((unlinked, Rule::ByStackPointer(depth)));
                }
            }
        }
        if prologue == 0 {
            return rules;
        }
        match self.frameless_switch(function) {
            Some(at) => vec![(0, Rule::Unknown), (at, Rule::ByGoroutine), (at + 2, Rule::Unknown)],
            None => vec![(0, Rule::Unknown)],
        }
    }

    /// The offset of the call in one of [`FRAMELESS_SWITCHES`].
    fn frameless_switch(&self, function: &Function<'_>) -> Option<u64> {
        let (_, call) = FRAMELESS_SWITCHES.iter().find(|it| it.0 == function.name)?;
        let (start, text) = self.code.filter(|_| self.machine == Machine::X86_64)?;
        let code = slice_at(text, function.start.checked_sub(start)?, function.size)?;
        memmem::find(code, call).map(|at| at as u64)
    }
}

struct Writer {
    bytes: Vec<u8>,
    machine: Machine,
    /// DWARF's numbers.
    sp: u8,
    fp: u8,
    link: u8,
}

impl Writer {
    fn new(machine: Machine) -> Option<Self> {
        let [sp, fp, link] = match machine {
            Machine::X86_64 => [7, 6, 16],
            Machine::Arm64 => [31, 29, 30],
            Machine::I386 => [4, 5, 8],
            Machine::Arm => return None,
        };
        // A common entry of version 1, by which offsets count bytes downwards.
        let bytes = vec![9, 0, 0, 0, 0xff, 0xff, 0xff, 0xff, 1, 0, 1, 0x7f, link];
        Some(Self { bytes, machine, sp, fp, link })
    }

    fn function(&mut self, function: &Function<'_>, rules: &[(u64, Rule)]) {
        let entry = self.bytes.len();
        self.bytes.extend([0; 8]);
        for word in [function.start, function.size] {
            self.bytes.extend(&word.to_le_bytes()[..self.machine.word_size().into()]);
        }
        let mut at = 0;
        for &(offset, rule) in rules {
            self.bytes.push(dw::DW_CFA_advance_loc4.0);
            self.bytes.extend(&(offset - std::mem::replace(&mut at, offset)).to_le_bytes()[..4]);
            self.row(rule);
        }
        let length = (self.bytes.len() - entry - 4).to_le_bytes();
        self.bytes[entry..][..4].copy_from_slice(&length[..4]);
    }

    fn row(&mut self, rule: Rule) {
        let Self { sp, fp, link, .. } = *self;
        let (word, is_arm64) =
            (u64::from(self.machine.word_size()), self.machine == Machine::Arm64);
        self.bytes.extend([sp, fp, link].map(|register| dw::DW_CFA_restore.0 | register));
        let depth = match rule {
            Rule::Outermost => return self.bytes.extend([dw::DW_CFA_undefined.0, link]),
            // An empty expression has no value.
            Rule::Unknown => return self.bytes.extend([dw::DW_CFA_def_cfa_expression.0, 0]),
            Rule::ByStackPointer(depth) => {
                self.define_frame(sp, if is_arm64 { depth } else { depth + word });
                depth
            }
            Rule::ByFramePointer(depth) => {
                self.define_frame(fp, if is_arm64 { depth + word } else { 2 * word });
                depth
            }
            Rule::ByGoroutine => {
                let mut code = vec![dw::DW_OP_breg14.0, 0];
                for offset in PATH_TO_SAVED_SP {
                    code.push(dw::DW_OP_plus_uconst.0);
                    push_number(&mut code, offset);
                    code.push(dw::DW_OP_deref.0);
                }
                code.extend([dw::DW_OP_plus_uconst.0, 8]);
                self.bytes.push(dw::DW_CFA_def_cfa_expression.0);
                push_number(&mut self.bytes, code.len() as u64);
                self.bytes.extend(code);
                0
            }
        };
        if !matches!(rule, Rule::ByStackPointer(_)) {
            // A rule for the stack pointer lets the caller's frame lie anywhere.
            self.bytes.extend([dw::DW_CFA_val_offset.0, sp, 0]);
        }
        match (self.machine, depth) {
            (Machine::Arm64, 0) => {}
            (Machine::Arm64, _) => self.save(&[(link, depth), (fp, depth + word)]),
            (Machine::X86_64, 1..) => self.save(&[(link, word), (fp, 2 * word)]),
            _ => self.save(&[(link, word)]),
        }
    }

    fn define_frame(&mut self, register: u8, offset: u64) {
        self.bytes.extend([dw::DW_CFA_def_cfa.0, register]);
        push_number(&mut self.bytes, offset);
    }

    /// Each register is so far below the frame's address.
    fn save(&mut self, registers: &[(u8, u64)]) {
        for &(register, distance) in registers {
            self.bytes.push(dw::DW_CFA_offset.0 | register);
            push_number(&mut self.bytes, distance);
        }
    }
}

/// As unsigned LEB128.
fn push_number(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number.to_le_bytes()[0] | 0x80);
        number >>= 7;
    }
    bytes.push(number.to_le_bytes()[0]);
}
