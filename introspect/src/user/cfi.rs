//! Steps to a caller by DWARF's call frame information (DWARF 5, section 6.4).
//!
//! For each instruction there is a row: how to compute the canonical frame address (CFA), and from
//! that each of the caller's registers. Compilers' rows only add to `rsp` or `rbp`, but a sample
//! can be anywhere. The dynamic linker's resolver keeps its CFA in `rbx`, a PLT computes it from
//! `rip`, and signal frames, interrupt frames and realigned stacks load it from memory. So all
//! registers are tracked and expressions are evaluated, within a bound since they can loop.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use arrayvec::ArrayVec;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, Encoding, EndianSlice, Evaluation,
    EvaluationResult, LittleEndian, Location, Piece, Register, RegisterRule, UnwindContext,
    UnwindExpression, UnwindSection, UnwindTableRow, Vendor,
};
use serde::{Deserialize, Serialize};

use super::state::{CachedExit, Isa, State, Value};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// Finding a row runs an entry from its start, so a longer one would stall a vCPU.
const MAX_ENTRY_BYTES: usize = 64 << 10;
const MAX_OPERATIONS: u32 = 64;
/// No architecture has more general registers. Rules for others are of no use to a walk.
const REGISTERS: usize = 32;
const CACHED_ROWS: usize = 509;
/// This only adds `DW_CFA_AARCH64_negate_ra_state`, whose code means nothing on x86-64.
const VENDOR: Vendor = Vendor::AArch64;

/// `.eh_frame` or `.debug_frame`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Section {
    pub address: u64,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    pub is_32_bit: bool,
}

impl Section {
    fn bases(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.address)
    }

    fn address_size(&self) -> u8 {
        if self.is_32_bit { 4 } else { 8 }
    }

    fn as_eh_frame(&self) -> EhFrame<Reader<'_>> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(self.address_size());
        section.set_vendor(VENDOR);
        section
    }

    fn as_debug_frame(&self) -> DebugFrame<Reader<'_>> {
        let mut section = DebugFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(self.address_size());
        section.set_vendor(VENDOR);
        section
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x}", self.bytes.len(), self.address)
    }
}

#[derive(Clone, Copy)]
enum Kind {
    EhFrame,
    DebugFrame,
}

/// Where the rows of one function are.
struct Entry {
    code: Range<u64>,
    kind: Kind,
    offset: usize,
}

/// The call frame information of one file.
pub(super) struct Cfi {
    eh_frame: Section,
    debug_frame: Section,
    /// By address. `.eh_frame_hdr` is such an index, but static programs and kernels lack it.
    entries: Vec<Entry>,
}

/// Where the functions start that the `.eh_frame` at `address` describes.
pub(crate) fn function_starts(address: u64, eh_frame: &[u8]) -> impl Iterator<Item = u64> + use<> {
    let eh_frame = Section { address, bytes: eh_frame.to_vec(), is_32_bit: false };
    let cfi = Cfi::new(eh_frame, Section::default());
    cfi.entries.into_iter().map(|entry| entry.code.start)
}

impl Cfi {
    pub fn new(eh_frame: Section, debug_frame: Section) -> Self {
        let mut entries = index(&eh_frame.as_eh_frame(), &eh_frame.bases(), Kind::EhFrame);
        let bases = debug_frame.bases();
        entries.extend(index(&debug_frame.as_debug_frame(), &bases, Kind::DebugFrame));
        entries.sort_by_key(|entry| entry.code.start);
        Self { eh_frame, debug_frame, entries }
    }

    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        self.entry(address).map(|entry| entry.code.clone())
    }

    fn entry(&self, address: u64) -> Option<&Entry> {
        let after = self.entries.partition_point(|entry| entry.code.start <= address);
        self.entries.get(after.checked_sub(1)?).filter(|entry| entry.code.contains(&address))
    }

    fn section(&self, kind: Kind) -> &Section {
        match kind {
            Kind::EhFrame => &self.eh_frame,
            Kind::DebugFrame => &self.debug_frame,
        }
    }

    fn row(&self, context: &mut Context, address: u64) -> Option<Row> {
        let entry = self.entry(address)?;
        let section = self.section(entry.kind);
        let bases = section.bases();
        match entry.kind {
            Kind::EhFrame => Row::find(&section.as_eh_frame(), &bases, entry, context, address),
            Kind::DebugFrame => {
                Row::find(&section.as_debug_frame(), &bases, entry, context, address)
            }
        }
    }
}

/// The entries up to the first damage.
fn index<'a>(
    section: &impl UnwindSection<Reader<'a>>,
    bases: &BaseAddresses,
    kind: Kind,
) -> Vec<Entry> {
    let (mut common, mut found) = (HashMap::new(), Vec::new());
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        match entry {
            CieOrFde::Cie(cie) if cie.entry_len() <= MAX_ENTRY_BYTES => {
                common.insert(cie.offset(), cie);
            }
            CieOrFde::Fde(fde) if fde.entry_len() <= MAX_ENTRY_BYTES => {
                let cie = common.get(&gimli::UnwindOffset::into(fde.cie_offset()));
                let Some(Ok(fde)) = cie.map(|cie| fde.parse(|_, _, _| Ok(cie.clone()))) else {
                    continue;
                };
                // A linker leaves the entries of functions that it discarded at address zero.
                let code = fde.initial_address()..fde.end_address();
                if code.start != 0 && !code.is_empty() {
                    found.push(Entry { code, kind, offset: fde.offset() });
                }
            }
            _ => {}
        }
    }
    found
}

/// Fixed storage for gimli, so that it does not allocate.
struct Storage;

impl gimli::UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 48];
    type Stack = [UnwindTableRow<usize, Self>; 8];
}

impl<'a> gimli::EvaluationStorage<Reader<'a>> for Storage {
    type Stack = [gimli::Value; 16];
    type ExpressionStack = [(Reader<'a>, Reader<'a>); 1];
    type Result = [Piece<Reader<'a>>; 1];
}

type Context = UnwindContext<usize, Storage>;

/// The rules at one instruction.
#[derive(Clone)]
pub(super) struct Row {
    kind: Kind,
    cfa: CfaRule<usize>,
    rules: ArrayVec<(usize, RegisterRule<usize>), REGISTERS>,
    /// The register whose rule gives the return address.
    returns_by: usize,
    is_signal_frame: bool,
    /// If the row is a plain one, the return address's distance from the CFA.
    plain_return: Option<i64>,
}

impl Row {
    fn find<'a, S: UnwindSection<Reader<'a>>>(
        section: &S,
        bases: &BaseAddresses,
        entry: &Entry,
        context: &mut Context,
        address: u64,
    ) -> Option<Self> {
        let fde = section.fde_from_offset(bases, entry.offset.into(), S::cie_from_offset).ok()?;
        let row = fde.unwind_info_for_address(section, bases, context, address).ok()?;
        let rules = row.registers().map(|(register, rule)| (register.0.into(), rule.clone()));
        let mut row = Self {
            kind: entry.kind,
            cfa: row.cfa().clone(),
            rules: rules.filter(|&(number, _)| number < REGISTERS).collect(),
            returns_by: fde.cie().return_address_register().0.into(),
            is_signal_frame: fde.is_signal_trampoline(),
            plain_return: None,
        };
        // What follows a function's last byte may be a signal's trampoline, and not a return.
        let is_plain = entry.code.contains(&address.wrapping_add(1))
            && !row.is_signal_frame
            && row.rules.iter().all(|(_, rule)| matches!(rule, RegisterRule::Offset(_)));
        if let (true, Some(&RegisterRule::Offset(offset))) = (is_plain, row.rule(row.returns_by)) {
            row.plain_return = Some(offset);
        }
        Some(row)
    }

    #[inline]
    fn rule(&self, number: usize) -> Option<&RegisterRule<usize>> {
        self.rules.iter().find(|it| it.0 == number).map(|it| &it.1)
    }

    /// An undefined return address marks the outermost frame (DWARF 5, section 6.4.4).
    pub fn is_outermost(&self) -> bool {
        self.rule(self.returns_by) == Some(&RegisterRule::Undefined)
    }

    /// Whether the caller may be on another stack.
    pub fn sets_stack_pointer<A: Isa>(&self) -> bool {
        self.rule(A::SP).is_some()
    }

    /// Turns `state` into its caller's if this is a plain row, as nearly all are: amid a function
    /// that has done no more than push registers. Otherwise `state` is left for [`Self::caller`].
    pub fn step_plainly<A: Isa>(
        &self,
        isa: &A,
        memory: &impl VirtualMemory,
        state: &mut State<A>,
    ) -> Option<()> {
        let CfaRule::RegisterAndOffset { register, offset } = self.cfa else { return None };
        let return_offset = self.plain_return?;
        if self.sets_stack_pointer::<A>() {
            return None;
        }
        let cfa = state.register(register.0.into()).get(memory)?.wrapping_add_signed(offset);
        (cfa > state.register(A::SP).least(memory)?).then_some(())?;
        let saved = A::saved_at(cfa.wrapping_add_signed(return_offset)).get(memory)?;

        state.frame = Frame { address: isa.code_address(saved), is_return: true };
        let general = state.general.as_mut();
        general[A::SP] = Value::Is(cfa);
        for (number, rule) in &self.rules {
            if let (Some(value), RegisterRule::Offset(offset)) = (general.get_mut(*number), rule) {
                *value = A::saved_at(cfa.wrapping_add_signed(*offset));
            }
        }
        Some(())
    }

    /// The state of the caller, or of the code that was interrupted.
    pub fn caller<A: Isa>(
        &self,
        isa: &A,
        cfi: &Cfi,
        memory: &impl VirtualMemory,
        state: &State<A>,
    ) -> Option<State<A>> {
        let section = &cfi.section(self.kind).bytes;
        let evaluate = |expression: &UnwindExpression<usize>, cfa| {
            let code = section.get(expression.offset..)?.get(..expression.length)?;
            evaluate(code, cfa, memory, state)
        };
        let cfa = match &self.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                state.register(register.0.into()).get(memory)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let recover = |number, rule: &RegisterRule<usize>| match rule {
            RegisterRule::SameValue => Some(state.register(number)),
            RegisterRule::Offset(offset) => Some(A::saved_at(cfa.wrapping_add_signed(*offset))),
            RegisterRule::ValOffset(offset) => Some(Value::Is(cfa.wrapping_add_signed(*offset))),
            RegisterRule::Register(other) => Some(state.register(other.0.into())),
            RegisterRule::Expression(it) => evaluate(it, Some(cfa)).map(A::saved_at),
            RegisterRule::ValExpression(it) => evaluate(it, Some(cfa)).map(Value::Is),
            _ => None,
        };
        let mut general = state.general;
        general.as_mut()[A::SP] = Value::Is(cfa);
        for (number, rule) in &self.rules {
            if let Some(value) = general.as_mut().get_mut(*number) {
                *value = recover(*number, rule).unwrap_or(Value::Lost);
            }
        }
        // A link register that has no rule has not been touched.
        let untouched = (self.returns_by != A::IP).then_some(&RegisterRule::SameValue);
        let saved = recover(self.returns_by, self.rule(self.returns_by).or(untouched)?)?;
        let address = isa.code_address(saved.get(memory)?);
        // No call saves the stack pointer, so a frame that holds it is an interrupt's.
        let interrupted =
            self.is_signal_frame || matches!(general.as_mut()[A::SP], Value::SavedAt(_));
        Some(State { frame: Frame { address, is_return: !interrupted }, general })
    }
}

fn evaluate<A: Isa>(
    code: &[u8],
    cfa: Option<u64>,
    memory: &impl VirtualMemory,
    state: &State<A>,
) -> Option<u64> {
    let code = Reader::new(code, LittleEndian);
    let encoding = Encoding { address_size: A::WORD, format: gimli::Format::Dwarf32, version: 4 };
    let mut evaluation = Evaluation::<_, Storage>::new_in(code, encoding);
    evaluation.set_max_iterations(MAX_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut progress = evaluation.evaluate();
    loop {
        progress = match progress.ok()? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = state.register(register.0.into()).get(memory)?;
                evaluation.resume_with_register(gimli::Value::Generic(value))
            }
            EvaluationResult::RequiresMemory { address, size, .. } => {
                let mut word = [0; 8];
                memory.read(VirtAddr(address), word.get_mut(..size.into())?)?;
                evaluation.resume_with_memory(gimli::Value::Generic(u64::from_le_bytes(word)))
            }
            _ => return None,
        };
    }
    match evaluation.as_result().first()?.location {
        Location::Address { address } => Some(address),
        _ => None,
    }
}

#[derive(Clone, Default)]
struct Slot {
    /// A program and a link-time address, so that all processes share the slot.
    key: Option<(u32, u64)>,
    row: Option<Row>,
    /// Where there is no row: from an instruction, and from the return address that follows it.
    exits: [CachedExit; 2],
}

impl Slot {
    #[cold]
    fn fill(&mut self, key: Option<(u32, u64)>, cfi: &Cfi, context: &mut Context, address: u64) {
        *self = Self { key, row: cfi.row(context, address), exits: Default::default() };
    }
}

/// The rows that were used lately. Most frames of a sample were in the one before.
pub(super) struct Rows {
    context: Box<Context>,
    slots: Vec<Slot>,
}

impl Rows {
    pub fn new() -> Self {
        Self { context: Box::new(Context::new_in()), slots: vec![Slot::default(); CACHED_ROWS] }
    }

    #[inline]
    pub fn get(&mut self, program: u32, cfi: &Cfi, address: u64) -> Option<&Row> {
        self.slot(program, cfi, address)?.row.as_ref()
    }

    pub fn exit(
        &mut self,
        program: u32,
        cfi: &Cfi,
        address: u64,
        is_return: bool,
    ) -> Option<&mut CachedExit> {
        Some(&mut self.slot(program, cfi, address)?.exits[usize::from(is_return)])
    }

    #[inline]
    fn slot(&mut self, program: u32, cfi: &Cfi, address: u64) -> Option<&mut Slot> {
        let index = usize::try_from(address ^ u64::from(program)).ok()? % CACHED_ROWS;
        let (slot, key) = (self.slots.get_mut(index)?, Some((program, address)));
        if slot.key != key {
            slot.fill(key, cfi, &mut self.context, address);
        }
        Some(slot)
    }
}
