//! The symbolizer: from an address in an object to its function, source lines and code.
//!
//! ```text
//! the kernel, the guest's programs, their DebugFiles, --symbols (file) -> ObjectFiles
//!     -> for each object, ObjectSymbols: a SymbolTable and DebugInfo (dwarf)
//!     -> Symbolizer -> a profile's records
//! ```
//!
//! The recorder, backtraces and `analyze --symbols` all go through [`ObjectFiles`], so that is
//! where a new source of names belongs.

mod budget;
mod debug_files;
mod definition;
pub mod dwarf;
pub mod file;
mod module_lines;
mod object_files;
pub mod source_file;
mod symbolizer;
mod table;

pub(crate) use budget::{MAX_NAME_LENGTH, MAX_SYMBOLS, SymbolBudget, TooManySymbols};
pub use debug_files::DebugFiles;
pub(crate) use definition::{
    Binding, Definition, Definitions, Kind, LINUX_CODE, demangle, is_mapping_symbol,
};
pub use module_lines::{ModuleLines, OtherModuleBuild};
pub use object_files::{Build, ObjectFiles, ObjectSymbols};
pub use symbolizer::Symbolizer;
pub use table::{Symbol, SymbolTable};
