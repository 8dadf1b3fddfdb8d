//! Where a breakpoint sees each entry to a kernel function.
//!
//! x86 Linux checks its own code before it patches it, and stops if it finds unexpected bytes. It
//! patches a function's `endbr64`, and the `call __fentry__` that follows: into a NOP early in its
//! boot (`ftrace_init`), and into a call of each tracer. So the place for a breakpoint is the
//! instruction after those. If that too may be patched, or other code jumps to it, the breakpoint
//! takes the NOP, and is removed while a [`Patcher`] runs.
//!
//! Arm's breakpoints change no code, so they go on the first instruction, at any time.

mod patchers;

use serde::{Deserialize, Serialize};

pub use self::patchers::Patcher;
use crate::Arch;
use crate::image::Kernel;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;
use crate::unwind::x86_64::{Registers, follows_call};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// What Linux puts in its place in a function that nothing calls through a pointer.
const SEALED_ENDBR64: [[u8; 4]; 2] = [[0x66, 0x0f, 0x1f, 0x00], [0x0f, 0x1f, 0x40, 0xd6]];
const NOP: Patch = [0x0f, 0x1f, 0x44, 0x00, 0x00];
const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const INT3: u8 = 0xcc;
const GS_PREFIX: u8 = 0x65;

/// As many bytes as Linux patches at once.
pub type Patch = [u8; 5];

/// A function's entry, at link-time addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its first byte.
    pub start: VirtAddr,
    /// Where the breakpoint goes. Nothing before it changes a register.
    pub site: VirtAddr,
    end: VirtAddr,
    /// The `call __fentry__` that is at `site` until `ftrace_init`.
    pub early_call: Option<Patch>,
    /// Whether Linux may patch the instruction at `site`.
    is_patchable: bool,
    is_in_x86_linux: bool,
}

impl Entry {
    /// The entries of all functions called `name`, and of the compiler's copies of them.
    pub fn all(kernel: &Kernel, symbols: &SymbolTable, name: &str) -> Vec<Self> {
        let named = symbols.iter().filter(|it| is_copy_of(it.name, name)).map(|it| it.start);
        // The table's functions go by one name each, and this may be another.
        let alias = symbols.address_of(name).filter(|&at| symbols.lookup(at).is_some());
        let mut starts: Vec<_> = named.chain(alias).collect();
        starts.sort_unstable();
        starts.dedup();
        starts.into_iter().map(|start| Self::at(kernel, symbols, start)).collect()
    }

    /// The starts of the functions whose names are `wanted`, and of the compiler's copies of them.
    pub fn starts(symbols: &SymbolTable, wanted: impl Fn(&str) -> bool) -> Vec<u64> {
        let is_wanted = |symbol: &str| {
            let name = symbol.split('.').next().unwrap_or(symbol);
            // `__pfx_NAME` and `__cfi_NAME` are padding.
            let is_padding = name.starts_with("__pfx_") || name.starts_with("__cfi_");
            !is_padding && is_copy_of(symbol, name) && wanted(name)
        };
        let named = symbols.code_names().filter(|&(name, _)| is_wanted(name)).map(|(_, at)| at);
        let mut starts: Vec<_> = named.filter(|&at| symbols.lookup(at).is_some()).collect();
        starts.sort_unstable();
        starts.dedup();
        starts
    }

    /// That of a module's function, whose `code` has been loaded. `start` is its address less the
    /// KASLR slide, as if it had been linked with the kernel.
    pub fn in_module(arch: Arch, start: VirtAddr, mut code: Vec<u8>) -> Self {
        if arch != Arch::X86 {
            return Self::plain(start);
        }
        // Linux has patched the function's start by now, so that is put back as it was compiled.
        let endbr =
            code.first_chunk_mut().filter(|it| **it == ENDBR64 || SEALED_ENDBR64.contains(it));
        let offset = endbr.map_or(0, |it| std::mem::replace(it, ENDBR64).len());
        let call = code[offset..].first_chunk_mut().filter(|it| **it == NOP || it[0] == CALL);
        let fentry = call.and_then(|it| {
            it[0] = CALL;
            branch_target(start + offset as u64, it)
        });
        let is_jumped_to = |site| may_jump_to(site, start.0, &code);
        Self { early_call: None, ..Self::in_linux(start, &code, fentry, |_| None, is_jumped_to) }
    }

    /// That of the kernel's function at `start`.
    pub fn at(kernel: &Kernel, symbols: &SymbolTable, start: u64) -> Self {
        if !kernel.is_linux() || kernel.arch() != Arch::X86 {
            return Self::plain(VirtAddr(start));
        }
        let code = |start, size| kernel.code(start, size);
        let symbol = symbols.lookup(start);
        let whole = symbol.and_then(|it| code(start, (it.start + it.size).wrapping_sub(start)));
        let is_jumped_to = |site| {
            let Some((symbol, whole)) = symbol.zip(whole) else { return true };
            let is_cold_part = |name: &str| {
                name.strip_prefix(symbol.name).is_some_and(|rest| rest.starts_with(".cold"))
            };
            may_jump_to(site, start, whole)
                || symbols.iter().filter(|it| is_cold_part(it.name)).any(|it| {
                    code(it.start, it.size).is_none_or(|code| may_jump_to(site, it.start, code))
                })
        };
        let code = whole.or_else(|| code(start, 9)).unwrap_or_default();
        let function_at = |at| symbols.lookup(at).filter(|it| it.start == at).map(|it| it.name);
        let fentry = symbols.address_of("__fentry__");
        Self::in_linux(VirtAddr(start), code, fentry, function_at, is_jumped_to)
    }

    fn plain(start: VirtAddr) -> Self {
        let (is_patchable, is_in_x86_linux) = (false, false);
        Self { start, site: start, end: start, early_call: None, is_patchable, is_in_x86_linux }
    }

    fn in_linux<'a>(
        start: VirtAddr,
        code: &[u8],
        fentry: Option<u64>,
        function_at: impl Fn(u64) -> Option<&'a str>,
        is_jumped_to: impl Fn(VirtAddr) -> bool,
    ) -> Self {
        let end = start + code.len() as u64;
        let entry = Self { end, is_in_x86_linux: true, ..Self::plain(start) };
        let (site, code) = code.strip_prefix(&ENDBR64).map_or((start, code), |it| (start + 4, it));
        let next = site + size_of::<Patch>() as u64;
        let calls_fentry = |call: &Patch| {
            call[0] == CALL && fentry.is_some() && branch_target(site, call) == fentry
        };
        let is_never_patched = |at, code: &[u8]| match branch_target(at, code) {
            Some(target) => function_at(target).is_some_and(is_ordinary_function),
            None => is_move_or_arithmetic(code),
        };
        match code.split_first_chunk().filter(|(call, _)| calls_fentry(call)) {
            // No loop starts with the saving of a register.
            Some((_, body))
                if is_push(body) || is_never_patched(next, body) && !is_jumped_to(next) =>
            {
                Self { site: next, ..entry }
            }
            Some((&call, _)) => Self { site, early_call: Some(call), is_patchable: true, ..entry },
            None => Self { site, is_patchable: !is_never_patched(site, code), ..entry },
        }
    }

    /// Whether its kernel patches its own code, and so has [`Patcher`]s.
    pub fn is_in_x86_linux(&self) -> bool {
        self.is_in_x86_linux
    }

    /// The instructions that have run by the time that the breakpoint is reached.
    pub fn prologue(&self) -> impl Iterator<Item = VirtAddr> {
        let length = self.site.0.wrapping_sub(self.start.0);
        let (start, endbr) = (self.start, ENDBR64.len() as u64);
        let has_both = length > size_of::<Patch>() as u64;
        [(length > 0).then_some(start), has_both.then_some(start + endbr)].into_iter().flatten()
    }

    /// What is at the site, in a kernel that runs `bias` above its link-time address. `None` while
    /// that is unmapped, or has an `int3` of Linux's: a kprobe, or a patch that is half done.
    pub fn settled_code(&self, memory: &impl VirtualMemory, bias: u64) -> Option<Patch> {
        let mut code = Patch::default();
        let length = if self.is_in_x86_linux { code.len() } else { 1 };
        memory.read(self.site + bias, &mut code[..length])?;
        (!self.is_in_x86_linux || code[0] != INT3).then_some(code)
    }
}

fn without_rex(code: &[u8]) -> &[u8] {
    if let [0x40..=0x4f, rest @ ..] = code { rest } else { code }
}

fn is_push(code: &[u8]) -> bool {
    matches!(without_rex(code), [0x50..=0x57, ..])
}

/// Where `code`, which is `at` that address, leads if it starts with a direct call or a long jump.
fn branch_target(at: VirtAddr, code: &[u8]) -> Option<u64> {
    let &[CALL | JUMP, a, b, c, d, ..] = code else { return None };
    Some((at + 5).0.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
}

/// Linux patches branches to the trampolines of static calls and to its thunks, and a static branch
/// may lead to a function's cold part.
fn is_ordinary_function(name: &str) -> bool {
    !(name.starts_with("__SCT__") || name.contains("_thunk") || name.contains(".cold"))
}

/// What Linux patches as it runs are NOPs, jumps, calls and LOCK prefixes, and never one of these.
fn is_move_or_arithmetic(code: &[u8]) -> bool {
    match *without_rex(code.strip_prefix(&[GS_PREFIX]).unwrap_or(code)) {
        // ADD, OR, ADC, SBB, AND, SUB, XOR and CMP.
        [opcode @ 0..0x40, ..] if opcode % 8 < 6 => true,
        // MOVZX and MOVSX.
        [0x0f, 0xb6 | 0xb7 | 0xbe | 0xbf, ..] => true,
        // PUSH, MOVSXD, arithmetic with a constant, TEST, MOV, LEA and shifts.
        [0x50..=0x57 | 0x63 | 0x80..=0x85 | 0x88..=0x8b | 0x8d | 0xb0..=0xbf, ..] => true,
        [0xc0 | 0xc1 | 0xc6 | 0xc7 | 0xf6 | 0xf7, ..] => true,
        _ => false,
    }
}

/// Whether any bytes of `code`, which is at `start`, would be a jump to `target`.
fn may_jump_to(target: VirtAddr, start: u64, code: &[u8]) -> bool {
    (0..code.len()).any(|offset| {
        let (length, distance) = match code[offset..] {
            [0x70..=0x7f | 0xe0..=0xe3 | 0xeb, distance, ..] => (2, distance.cast_signed().into()),
            [JUMP, a, b, c, d, ..] => (5, i32::from_le_bytes([a, b, c, d])),
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (6, i32::from_le_bytes([a, b, c, d])),
            _ => return false,
        };
        start.wrapping_add(offset as u64 + length).wrapping_add_signed(distance.into()) == target.0
    })
}

/// The registers of the caller of a function that has just been entered, if a call entered it.
/// Their instruction pointer is the call's last byte.
pub fn caller(memory: &impl VirtualMemory, mut registers: Registers) -> Option<Registers> {
    let slot = VirtAddr(registers.general[Registers::SP]);
    let address = memory.read_u64(slot).filter(|&address| follows_call(memory, address))?;
    (registers.ip, registers.general[Registers::SP]) = (address.wrapping_sub(1), (slot + 8).0);
    Some(registers)
}

/// A `.cold` or `.part` piece is no copy: it is entered from the function, which has been counted.
fn is_copy_of(symbol: &str, name: &str) -> bool {
    let marks_a_copy = |word: &str| {
        matches!(word, "isra" | "constprop" | "lto_priv" | "llvm") || word.parse::<u64>().is_ok()
    };
    symbol.strip_prefix(name).is_some_and(|rest| {
        rest.is_empty() || rest.strip_prefix('.').is_some_and(|it| it.split('.').all(marks_a_copy))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_is_the_whole_function() {
        for symbol in ["f", "f.isra.0", "f.constprop.0.isra.1"] {
            assert!(is_copy_of(symbol, "f"), "{symbol}");
        }
        for symbol in ["fg", "f.", "f.cold", "f.part.0", "f.isra.0.cold", "__pfx_f"] {
            assert!(!is_copy_of(symbol, "f"), "{symbol}");
        }
    }

    #[test]
    fn a_loaded_modules_breakpoint_follows_what_linux_has_patched() {
        let site = |parts: &[&[u8]]| {
            let entry = Entry::in_module(Arch::X86, VirtAddr(0), parts.concat());
            (entry.site.0, entry.is_patchable)
        };
        let (push, static_branch, traced) =
            (&[0x55][..], &[0x66, 0x90][..], &[CALL, 1, 2, 3, 4][..]);
        assert_eq!(site(&[&NOP, push]), (5, false));
        assert_eq!(site(&[&ENDBR64, traced, push]), (9, false));
        assert_eq!(site(&[&SEALED_ENDBR64[0], &NOP, static_branch]), (4, true));
        assert_eq!(site(&[push]), (0, false));
    }

    #[test]
    fn a_breakpoint_avoids_what_linux_patches_and_the_head_of_a_loop() {
        // endbr64; call 0xf00
        let prologue = [0xf3, 0x0f, 0x1e, 0xfa, 0xe8, 0xf7, 0xfe, 0xff, 0xff];
        let site = |body: &[u8], fentry| {
            let code = [&prologue, body].concat();
            let is_jumped_to = |site| may_jump_to(site, 0x1000, &code);
            let function_at = |at| Some(if at == 0x1010 { "schedule" } else { "__SCT__x" });
            let entry =
                Entry::in_linux(VirtAddr(0x1000), &code, Some(fentry), function_at, is_jumped_to);
            (entry.site.0, entry.is_patchable, entry.early_call.is_some(), entry.prologue().count())
        };
        let (after_the_call, on_the_call) = ((0x1009, false, false, 2), (0x1004, true, true, 1));
        assert_eq!(site(&[0x41, 0x57], 0xf00), after_the_call); // push %r15
        assert_eq!(site(&[0x48, 0x8b, 0x3f, 0xc3], 0xf00), after_the_call); // mov (%rdi),%rdi; ret
        assert_eq!(site(&[0x48, 0x8b, 0x3f, 0xeb, 0xfb], 0xf00), on_the_call); // the same in a loop
        assert_eq!(site(&[0x66, 0x90], 0xf00), on_the_call); // a static branch
        assert_eq!(site(&[0xe8, 2, 0, 0, 0], 0xf00), after_the_call); // call schedule
        assert_eq!(site(&[0xe8, 3, 0, 0, 0], 0xf00), on_the_call); // a static call
        assert_eq!(site(&[0x41, 0x57], 0x2000), (0x1004, true, false, 1)); // one that comes first
    }
}
