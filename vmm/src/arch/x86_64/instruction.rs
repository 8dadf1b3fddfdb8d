//! What stepping and traps must know of an instruction.

use iced_x86::{CpuidFeature, Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use tprof_introspect::memory::VirtAddr;

use crate::{Cpu, Flow};

/// No instruction is longer.
pub(crate) const MAX_LENGTH: usize = 15;

/// The instructions that cannot simply be stepped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    Nop,
    /// A NOP too, since the guest has no IBT.
    Endbr,
    /// Each iteration is a step, and all of them are one instruction.
    Repeated,
    Halt,
    Pause,
    Sti,
    /// It holds the debug trap back until the next instruction has run too.
    LoadSs,
    PushFlags,
    PopFlags,
    /// With the size of each word in its frame.
    Iret(u64),
    Syscall,
    Sysret,
    ReadMsr,
    WriteMsr,
    /// With its vector.
    Interrupt(u8),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Instruction(iced_x86::Instruction, Kind);

impl Instruction {
    /// Bytes that are cut short or mean nothing give a plain instruction, which will fault.
    pub(crate) fn decode(bitness: u32, bytes: &[u8], at: VirtAddr) -> Self {
        let decoded = Decoder::with_ip(bitness, bytes, at.0, DecoderOptions::NONE).decode();
        Self(decoded, Self::classify(&decoded))
    }

    /// The guest's own instruction at `address`, also under a trap.
    pub(crate) fn at(cpu: &mut Cpu, address: VirtAddr) -> Self {
        let mut buffer = [0; MAX_LENGTH];
        Self::decode(cpu.bitness(), cpu.fetch(address, &mut buffer), address)
    }

    pub(crate) fn decoded(&self) -> &iced_x86::Instruction {
        &self.0
    }

    /// Whether it is a valid one that does the same as `other`.
    pub(crate) fn means(&self, other: &Self) -> bool {
        !self.0.is_invalid() && self.0 == other.0
    }

    pub(crate) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    pub(crate) fn kind(&self) -> Kind {
        self.1
    }

    fn classify(it: &iced_x86::Instruction) -> Kind {
        use Mnemonic::*;
        match it.mnemonic() {
            Nop | Reservednop => Kind::Nop,
            Endbr32 | Endbr64 => Kind::Endbr,
            Hlt => Kind::Halt,
            Pause => Kind::Pause,
            Sti => Kind::Sti,
            Mov | Pop if it.op0_register() == Register::SS => Kind::LoadSs,
            Pushf | Pushfd | Pushfq => Kind::PushFlags,
            Popf | Popfd | Popfq => Kind::PopFlags,
            Iret => Kind::Iret(2),
            Iretd => Kind::Iret(4),
            Iretq => Kind::Iret(8),
            Syscall => Kind::Syscall,
            Sysret | Sysretq => Kind::Sysret,
            Rdmsr => Kind::ReadMsr,
            Wrmsr | Wrmsrns => Kind::WriteMsr,
            Int => Kind::Interrupt(it.immediate8()),
            Int1 => Kind::Interrupt(1),
            Int3 => Kind::Interrupt(3),
            _ if it.is_string_instruction() && (it.has_rep_prefix() || it.has_repne_prefix()) => {
                Kind::Repeated
            }
            _ => Kind::Plain,
        }
    }

    /// Whether it names a place in memory. The stack does not count.
    pub(crate) fn has_memory_operand(&self) -> bool {
        self.0.is_string_instruction() || self.0.op_kinds().any(|kind| kind == OpKind::Memory)
    }

    /// Whether it is one of the basic ones that any ring may run, and stays in its code segment.
    pub(crate) fn is_basic(&self) -> bool {
        use CpuidFeature::{CMOV, INTEL186, INTEL386, INTEL8086, MULTIBYTENOP, X64};
        let is_old =
            |it: &_| matches!(it, INTEL8086 | INTEL186 | INTEL386 | X64 | CMOV | MULTIBYTENOP);
        matches!(self.kind(), Kind::Plain | Kind::Nop)
            && !self.flow(0, false).is_far()
            && !self.0.is_privileged()
            && self.0.cpuid_features().iter().all(is_old)
    }

    /// `rflags` are those that it ran with, and `has_branched` says that it did not go straight on.
    pub(crate) fn flow(&self, rflags: u64, has_branched: bool) -> Flow {
        tprof_interpreter::x86_64::flow(&self.0, rflags, has_branched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Instruction {
        Instruction::decode(64, bytes, VirtAddr(0x1000))
    }

    #[test]
    fn a_prefix_repeats_only_string_instructions() {
        assert_eq!(decode(&[0xf3, 0xaa]).kind(), Kind::Repeated); // rep stosb
        assert_eq!(decode(&[0xf3, 0x90]).kind(), Kind::Pause);
        assert_eq!(decode(&[0xf3, 0xc3]).kind(), Kind::Plain); // rep ret
        assert_eq!(decode(&[0xf3, 0xc3]).flow(0, true), Flow::Return);
    }

    #[test]
    fn a_branch_to_the_next_instruction_is_judged_by_the_flags() {
        let (zero, sign) = (1 << 6, 1 << 7);
        let taken = |opcode, flags| decode(&[opcode, 0]).flow(flags, false);
        assert_eq!(taken(0x74, zero), Flow::Taken); // je
        assert_eq!(taken(0x75, zero), Flow::NotTaken); // jne
        assert_eq!(taken(0x7c, sign), Flow::Taken); // jl
        assert_eq!(taken(0x7f, sign), Flow::NotTaken); // jg
    }

    #[test]
    fn a_hypercall_is_no_branch() {
        assert_eq!(decode(&[0x0f, 0x01, 0xd9]).flow(0, false), Flow::Straight);
    }
}
