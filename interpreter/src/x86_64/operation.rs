//! Which operation an instruction performs.

use std::cell::RefCell;

use iced_x86::{Instruction, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, OpAccess};

use crate::Operation;

thread_local! {
    /// It allocates only as it is made.
    static FACTORY: RefCell<InstructionInfoFactory> = RefCell::new(InstructionInfoFactory::new());
}

/// An access that depends on a mask or a repeat count is taken to be made.
pub fn operation(it: &Instruction) -> Operation {
    use Mnemonic::*;
    match it.mnemonic() {
        Nop | Reservednop | Endbr32 | Endbr64 => Operation::Nop,
        Prefetcht0 | Prefetcht1 | Prefetcht2 | Prefetchnta | Prefetchw => Operation::Prefetch,
        Cpuid => Operation::Cpuid,
        Clflush => Operation::CacheFlush,
        Clflushopt | Clwb => Operation::Other,
        _ => FACTORY.with_borrow_mut(|factory| {
            use OpAccess::*;
            let info = factory.info_options(it, InstructionInfoOptions::NO_REGISTER_USAGE);
            let has = |ways: &[_]| info.used_memory().iter().any(|it| ways.contains(&it.access()));
            let both = has(&[ReadWrite, ReadCondWrite]);
            Operation::of_accesses(both || has(&[Read, CondRead]), both || has(&[Write, CondWrite]))
        }),
    }
}
