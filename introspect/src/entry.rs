//! Where a breakpoint sees each entry to a kernel function.
//!
//! Linux checks its own code before it patches it, and stops if it finds a stranger's bytes. It
//! patches a function's `endbr64`, and turns the `call __fentry__` that follows into a NOP early in
//! its boot (`ftrace_init`). That NOP is then left alone until someone traces the function, and it
//! need not be run, so it is the place for a breakpoint.
//!
//! Arm's breakpoints change no code, so they go on the first instruction, at any time.

use serde::{Deserialize, Serialize};

use crate::image::{Arch, Kernel};
use crate::machine_code;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;
use crate::unwind::{Registers, follows_call};

const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const CALL: u8 = 0xe8;
/// `BYTES_NOP5` of arch/x86/include/asm/nops.h, and the one that kernels before 5.13 used on AMD.
const NOPS: [[u8; 5]; 2] = [[0x0f, 0x1f, 0x44, 0x00, 0x00], [0x66, 0x66, 0x66, 0x66, 0x90]];

/// The way into a function, at link-time addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Its first byte.
    pub start: VirtAddr,
    /// Where the breakpoint goes. Nothing before it changes a register.
    pub site: VirtAddr,
    awaits_nop: bool,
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
        let fentry = symbols.address_of("__fentry__");
        let is_patched = kernel.is_linux() && kernel.arch() == Arch::X86;
        let code = |start| machine_code::in_file(kernel.elf(), start, 9);
        let code = |start| is_patched.then(|| code(start)).flatten().unwrap_or_default();
        starts.into_iter().map(|start| Self::of(VirtAddr(start), code(start), fentry)).collect()
    }

    fn of(start: VirtAddr, code: &[u8], fentry: Option<u64>) -> Self {
        let (site, code) = code.strip_prefix(&ENDBR64).map_or((start, code), |it| (start + 4, it));
        let awaits_nop = match *code {
            [CALL, a, b, c, d, ..] => {
                let distance = i32::from_le_bytes([a, b, c, d]);
                fentry == Some((site + 5).0.wrapping_add_signed(distance.into()))
            }
            _ => false,
        };
        Self { start, site, awaits_nop }
    }

    /// Whether a kernel that runs `bias` above its link-time address can take the breakpoint yet.
    pub fn is_ready(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        let mut code = [0; 5];
        match self.awaits_nop {
            true => memory.read(self.site + bias, &mut code).is_some() && NOPS.contains(&code),
            false => memory.read_u16(self.site + bias).is_some(),
        }
    }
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
    fn only_a_call_of_fentry_is_waited_for() {
        let code = [0xf3, 0x0f, 0x1e, 0xfa, 0xe8, 0xf7, 0xfe, 0xff, 0xff];
        let entry = |code, fentry| {
            let entry = Entry::of(VirtAddr(0x1000), code, Some(fentry));
            (entry.site.0, entry.awaits_nop)
        };
        assert_eq!(entry(&code, 0x1009 - 0x109), (0x1004, true));
        assert_eq!(entry(&code, 0x2000), (0x1004, false));
        assert_eq!(entry(&code[4..], 0x1005 - 0x109), (0x1000, true));
    }
}
