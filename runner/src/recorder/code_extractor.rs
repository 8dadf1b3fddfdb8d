//! Extracts the sampled functions from the pages of code that the engine sends.
//!
//! The pages stay here and never reach the file. A function is stored in pieces, one for each page
//! that it lies in, when it first has a sample of its own. A piece that no vCPU has seen is taken
//! from the object's file, and stored again if a later sample brings its page.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Range;

use tprof_introspect::Arch;
use tprof_introspect::image::machine_code;
use tprof_introspect::symbols::SymbolTable;
use tprof_profile::{Batch, Code, Frame, Mapping, Symbol, limits};

const PAGE: u64 = 4096;
/// 64 MiB. The oldest page makes room for a new one.
const MAX_PAGES: usize = 1 << 14;
/// How far from a sample code is stored: a symbol that has no size can span megabytes.
const MAX_DISTANCE: u64 = 32 << 10;
/// The branch targets of one piece. With names of 4 KiB, its record still fits in a chunk.
const MAX_TARGETS: usize = 512;

/// An object's number and a link-time address in it.
type Position = (u32, u64);

/// What the objects' files hold.
pub(super) trait CodeSource {
    /// The `length` bytes at the link-time address `start`.
    fn code(&self, object: u32, start: u64, length: u64) -> Option<&[u8]>;
    fn symbols(&self, object: u32) -> Option<&SymbolTable>;
    fn arch(&self) -> Arch;
}

/// Extracts the code for the batches of one profile, in order.
#[derive(Default)]
pub(super) struct CodeExtractor {
    mappings: Vec<Mapping>,
    frames: Vec<Frame>,
    /// The innermost frame of each stack.
    leaves: Vec<u32>,
    /// The end of each function, by its start.
    functions: BTreeMap<Position, u64>,
    pages: HashMap<Position, Vec<u8>>,
    /// The keys of `pages`, oldest first.
    page_order: VecDeque<Position>,
    /// The pieces that have been dealt with, and whether they came from the guest's memory.
    pieces: HashMap<Position, bool>,
    /// The frames whose functions need not be looked at again until more pages or symbols come.
    checked_frames: HashSet<u32>,
    targets: HashSet<Position>,
    records: usize,
    bytes: usize,
}

impl CodeExtractor {
    /// Replaces the pages in `batch`, whose frames have their symbols, with the code to be stored.
    pub(super) fn extract(&mut self, batch: &mut Batch, files: &impl CodeSource) {
        self.mappings.extend(&batch.mappings);
        self.frames.extend(&batch.frames);
        self.leaves.extend(batch.stacks.iter().map(|stack| stack.frame));
        let bounds = |it: &Symbol| ((it.object, it.start), it.start.saturating_add(it.size));
        self.functions.extend(batch.symbols.iter().map(bounds));
        if !(batch.code.is_empty() && batch.symbols.is_empty()) {
            self.checked_frames.clear();
        }
        for page in std::mem::take(&mut batch.code) {
            self.keep_page(page);
        }
        for sample in &batch.samples {
            if let Some(&leaf) = self.leaves.get(sample.stack as usize) {
                self.store_function(leaf, files, &mut batch.code);
            }
        }
    }

    /// The frames of all batches so far.
    pub(super) fn frames(&self) -> &[Frame] {
        &self.frames
    }

    fn keep_page(&mut self, page: Code) -> Option<()> {
        let position = (self.mappings.get(page.mapping as usize)?.object, page.start);
        if self.pages.insert(position, page.bytes).is_none() {
            self.page_order.push_back(position);
        }
        if self.page_order.len() > MAX_PAGES {
            self.pages.remove(&self.page_order.pop_front()?);
        }
        Some(())
    }

    /// Adds to `out` the code around the frame `leaf` that has yet to be stored.
    pub(super) fn store_function(
        &mut self,
        leaf: u32,
        files: &impl CodeSource,
        out: &mut Vec<Code>,
    ) -> Option<()> {
        self.checked_frames.insert(leaf).then_some(())?;
        let frame = *self.frames.get(leaf as usize)?;
        let mapping = frame.mapping?;
        let &Mapping { object, bias, .. } = self.mappings.get(mapping as usize)?;
        let address = frame.lookup_address(bias);
        let mut before = self.functions.range((object, 0)..=(object, address));
        let (&(_, start), &end) = before.next_back().filter(|(_, end)| address < **end)?;

        // Pages begin at round run-time addresses, which need not be round at link time.
        let into_page = |address: u64| address.wrapping_add(bias) % PAGE;
        let near = address.saturating_sub(MAX_DISTANCE);
        let mut at = start.max(near.saturating_sub(into_page(near)));
        while at < end.min(address.saturating_add(MAX_DISTANCE)) {
            let next = end.min(at.saturating_add(PAGE - into_page(at)));
            if let Some(mut code) = self.piece(object, at..next, into_page(at), files) {
                code.mapping = mapping;
                self.store(code, object, files, out);
            }
            at = next;
        }
        Some(())
    }

    /// The code in `range`, which starts `into_page`, unless as good a copy has been stored.
    fn piece(
        &mut self,
        object: u32,
        range: Range<u64>,
        into_page: u64,
        files: &impl CodeSource,
    ) -> Option<Code> {
        let (position, length) = ((object, range.start), range.end - range.start);
        let page = self.pages.get(&(object, range.start.wrapping_sub(into_page)));
        let is_done = self.pieces.get(&position).is_some_and(|&seen| seen || page.is_none());
        if is_done || self.pieces.len() >= limits::CODE_RECORDS {
            return None;
        }
        self.pieces.insert(position, page.is_some());
        let bytes = match page {
            Some(page) => page.get(into_page.try_into().ok()?..)?.get(..length.try_into().ok()?),
            None => files.code(object, range.start, length),
        };
        let mut code = Code::new(0, range.start, bytes?.to_vec());
        code.is_from_file = page.is_none();
        Some(code)
    }

    /// A profile that is full gets no more code.
    fn store(&mut self, mut code: Code, object: u32, files: &impl CodeSource, out: &mut Vec<Code>) {
        let bytes = self.bytes + code.bytes.len();
        if self.records == limits::CODE_RECORDS || bytes > limits::CODE_BYTES {
            return;
        }
        (self.records, self.bytes) = (self.records + 1, bytes);
        let function_at = |at| files.symbols(object)?.lookup(at).filter(|it| it.start == at);
        let targets = machine_code::branch_targets(files.arch(), code.start, &code.bytes);
        code.targets = (targets.into_iter().filter_map(function_at))
            .filter(|it| !self.functions.contains_key(&(object, it.start)))
            .filter(|it| {
                self.targets.len() < limits::TARGETS && self.targets.insert((object, it.start))
            })
            .take(MAX_TARGETS)
            .map(|it| Symbol::new(object, it.start, it.size, it.name))
            .collect();
        out.push(code);
    }
}

#[cfg(test)]
mod tests {
    use tprof_introspect::user::Program;
    use tprof_profile::{Mode, Sample, Stack};

    use super::*;

    struct OneFile(Vec<u8>);

    impl CodeSource for OneFile {
        fn code(&self, _: u32, start: u64, length: u64) -> Option<&[u8]> {
            machine_code::in_file(&self.0, start, length)
        }

        fn symbols(&self, _: u32) -> Option<&SymbolTable> {
            None
        }

        fn arch(&self) -> Arch {
            Arch::X86
        }
    }

    #[test]
    fn code_that_was_not_seen_comes_from_the_file_until_it_is() {
        let file = OneFile(std::fs::read(std::env::current_exe().unwrap()).unwrap());
        let start =
            Program::parse("", file.0.clone()).unwrap().symbols().address_of("main").unwrap();
        let mut batch = Batch::default();
        batch.mappings.push(Mapping::new(0, 0));
        batch.symbols.push(Symbol::new(0, start, 1, "main"));
        batch.frames.push(Frame::new(start, Some(0), Mode::User));
        batch.stacks.push(Stack::new(0, None));
        batch.samples = vec![Sample::new(0, 0, 0, 0, None); 2];
        let mut extractor = CodeExtractor::default();
        extractor.extract(&mut batch, &file);
        assert!(matches!(&batch.code[..], [it] if it.is_from_file && it.start == start));

        let mut later = Batch::default();
        later.samples = batch.samples;
        later.code.push(Code::new(0, start - start % PAGE, vec![0xcc; 4096]));
        extractor.extract(&mut later, &file);
        assert_eq!(later.code, [Code::new(0, start, vec![0xcc])]);
    }

    #[test]
    fn only_the_sampled_function_is_stored_once_and_a_late_page_completes_it() {
        let page = |start, byte| Code::new(0, start, vec![byte; 4096]);
        let mut batch = Batch::default();
        // A BPF program's pages start before it does.
        batch.mappings.push(Mapping::new(0, 0x7ff0));
        batch.symbols = vec![Symbol::new(0, 0, 0x30, "leaf"), Symbol::new(0, 0x30, 8, "caller")];
        batch.frames = [0x8020, 0x7ff4].map(|at| Frame::new(at, Some(0), Mode::Kernel)).into();
        batch.stacks = vec![Stack::new(0, None), Stack::new(1, Some(0))];
        batch.samples = vec![Sample::new(0, 0, 0, 1, None); 2];
        batch.code.push(page(0xff0_u64.wrapping_neg(), 1));
        let mut extractor = CodeExtractor::default();
        extractor.extract(&mut batch, &OneFile(Vec::new()));
        assert_eq!(batch.code, [Code::new(0, 0, vec![1; 0x10])]);

        let mut later = Batch::default();
        later.samples = batch.samples;
        later.code.push(page(0x10, 2));
        extractor.extract(&mut later, &OneFile(Vec::new()));
        assert_eq!(later.code, [Code::new(0, 0x10, vec![2; 0x20])]);
    }
}
