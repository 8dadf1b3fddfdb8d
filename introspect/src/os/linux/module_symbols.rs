//! The names in a module, from the symbol table that the kernel keeps for it.
//!
//! The loader has made each symbol's value an address. It also works out `nm`'s type letter for
//! each, which some kernels store over `st_info`, some over `st_size`, and the rest in an array
//! apart. The first symbol shows which: ELF makes it all zeros, so its letter is `U`.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::elf::Sym;

use super::Module;
use crate::image::elf::name_at;
use crate::symbols::{Binding, Definition, Definitions, Kind, SymbolBudget, SymbolTable};

impl Module {
    /// The functions in `range`, at addresses relative to its start, from copies of a module's
    /// [`symtab`](Self::symtab) and [`strtab`](Self::strtab).
    pub fn functions(range: &Range<u64>, symtab: &[u8], strtab: &[u8]) -> SymbolTable {
        let count = symtab.len() / size_of::<Sym64<LE>>();
        let Ok(([null, symbols @ ..], _)) = object::slice_from_bytes::<Sym64<LE>>(symtab, count)
        else {
            return SymbolTable::default();
        };
        // `st_info` is the fifth byte.
        let (has_info, has_size) = (object::bytes_of(null)[4] == 0, null.st_size(LE) == 0);

        let mut definitions = Definitions::new(SymbolBudget::for_file(symtab.len() + strtab.len()));
        for symbol in symbols {
            let address = symbol.st_value(LE);
            let name = name_at(strtab, symbol.st_name(LE) as usize);
            let is_code = !has_info || [elf::STT_FUNC, elf::STT_NOTYPE].contains(&symbol.st_type());
            // `$x` and `$d` only mark where Arm's code and data begin.
            let is_name = !matches!(name, [] | [b'$', ..]);
            if !range.contains(&address) || !is_code || symbol.is_undefined(LE) || !is_name {
                continue;
            }
            let size = if has_size { symbol.st_size(LE).min(range.end - address) } else { 0 };
            // Every module has these aliases for functions with names of their own.
            let is_alias = matches!(name, b"init_module" | b"cleanup_module");
            let binding = if is_alias { Binding::Weak } else { Binding::Global };
            let name = String::from_utf8_lossy(name);
            let function = Definition::new(address - range.start, size, Kind::Code, binding, &name);
            if definitions.push(function).is_err() {
                return SymbolTable::default();
            }
        }
        SymbolTable::new(definitions, vec![range.end.saturating_sub(range.start)])
    }
}
