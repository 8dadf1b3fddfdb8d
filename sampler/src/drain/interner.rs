//! Turns raw samples into profile records, each frame and stack stored once.
//!
//! A guest can show ever new stacks, tasks and modules, so each table has a limit. A sample that
//! would pass one is counted as lost.
//!
//! Numbering a stack takes three look-ups for each frame. Most samples differ from an earlier one
//! only in their inner frames, so the longest known chain of callers is first found by its hash.

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tprof_introspect::os::linux::Module;
use tprof_introspect::symbols::SymbolTable;
use tprof_profile::{Batch, Frame, Mapping, Mode, Sample, Stack, Symbol, Task, limits};
use zerocopy::IntoBytes;

use super::jit::{JitFunction, JitNames};
use crate::capture::{Code, Guest, HostFunction, ObjectId, RawTask, guest_string};
use crate::event::MAX_SOURCES;
use crate::ring::{CodeId, MapPiece, PackedFrame, Page, RawFrame, RawSample, Visitor};

/// When this many chains of callers are known by their hash, all are forgotten.
const MAX_CHAINS: usize = 1 << 18;
/// Of the symbol tables of all modules together.
const MAX_TABLE_BYTES: usize = 256 << 20;
/// Past this many codes, JIT code gets no more, so that the rest still has room.
const MAX_JIT_CODES: usize = limits::MAPPINGS / 2;

/// Numbers distinct values in order of appearance, up to `LIMIT` of them.
struct Numbering<T, const LIMIT: usize>(FxHashMap<T, u32>);

impl<T, const LIMIT: usize> Default for Numbering<T, LIMIT> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq, const LIMIT: usize> Numbering<T, LIMIT> {
    /// `on_new` is called for a value that had no number yet.
    fn number(&mut self, value: T, on_new: impl FnOnce(&T)) -> Option<u32> {
        let next = self.0.len();
        match self.0.entry(value) {
            Entry::Occupied(known) => Some(*known.get()),
            Entry::Vacant(_) if next >= LIMIT => None,
            Entry::Vacant(new) => {
                let next = u32::try_from(next).ok()?;
                on_new(new.key());
                Some(*new.insert(next))
            }
        }
    }
}

/// What tells objects apart.
#[derive(PartialEq, Eq, Hash)]
enum ObjectKey {
    /// Its symbols were read from the guest, and hold for this one place and time.
    Loaded(CodeId),
    Named(ObjectId),
}

/// Builds batches, and remembers what the earlier ones held.
pub(crate) struct Interner<'a> {
    guest: &'a Guest,
    /// For each event.
    pub(crate) lost: [u64; MAX_SOURCES],
    batch: Batch,
    codes: FxHashMap<CodeId, (u32, Mapping)>,
    objects: Numbering<ObjectKey, { limits::OBJECTS }>,
    mappings: Numbering<Mapping, { limits::MAPPINGS }>,
    tasks: Numbering<RawTask, { limits::TASKS }>,
    frames: Numbering<Frame, { limits::FRAMES }>,
    stacks: Numbering<Stack, { limits::STACKS }>,
    /// The stack of some callers, by their hash and by whether they are cut.
    chains: FxHashMap<(u64, bool), u32>,
    /// The stacks that end in [`PackedFrame::VMM`].
    vmm_stacks: FxHashSet<u32>,
    module_symbols: FxHashMap<u32, SymbolTable>,
    table_bytes: usize,
    jit: JitNames,
    /// The symbols of modules and JIT code that have been stored, by object and start.
    named: FxHashSet<(u32, u64)>,
}

impl<'a> Interner<'a> {
    pub(crate) fn new(guest: &'a Guest) -> Self {
        Self {
            guest,
            lost: [0; MAX_SOURCES],
            batch: Batch::default(),
            codes: FxHashMap::default(),
            objects: Numbering::default(),
            mappings: Numbering::default(),
            tasks: Numbering::default(),
            frames: Numbering::default(),
            stacks: Numbering::default(),
            chains: FxHashMap::default(),
            vmm_stacks: FxHashSet::default(),
            module_symbols: FxHashMap::default(),
            table_bytes: 0,
            jit: JitNames::default(),
            named: FxHashSet::default(),
        }
    }

    /// Whether `sample`, which it has made, is of the VMM.
    pub(crate) fn is_vmm(&self, sample: &Sample) -> bool {
        self.vmm_stacks.contains(&sample.stack)
    }

    /// What was added since the last call.
    pub(crate) fn take(&mut self) -> Batch {
        std::mem::take(&mut self.batch)
    }

    fn add_code(&mut self, id: CodeId, code: &Code, tables: &[Vec<u8>; 2]) -> Option<()> {
        let (object, bias) = self.guest.object_of(code);
        let key = match code {
            Code::Module(_) | Code::Bpf(_) => ObjectKey::Loaded(id),
            _ => ObjectKey::Named(object.clone()),
        };
        let object = self.objects.number(key, |_| self.batch.objects.push(object.into_record()))?;
        let mapping = Mapping::new(object, bias);
        let number = self.mappings.number(mapping, |&new| self.batch.mappings.push(new))?;
        self.codes.insert(id, (number, mapping));

        let [symtab, strtab] = tables;
        self.table_bytes += symtab.len() + strtab.len();
        match code {
            Code::Module(module) if self.table_bytes <= MAX_TABLE_BYTES => {
                self.module_symbols
                    .insert(object, Module::functions(&module.range, symtab, strtab));
            }
            Code::Bpf(program) => {
                let size = program.range.end.saturating_sub(program.range.start);
                self.batch.symbols.push(Symbol::new(object, 0, size, guest_string(&program.name)));
            }
            Code::Host(HostFunction { symbol: Some((range, name)), .. }) => {
                self.batch.symbols.push(Symbol::new(
                    object,
                    range.start,
                    range.end.saturating_sub(range.start),
                    &**name,
                ));
            }
            _ => {}
        }
        Some(())
    }

    /// `sample` with its frames in the functions of its process's perf map, if it has any.
    fn with_jit_names(&mut self, cpu: u32, sample: &RawSample) -> Option<RawSample> {
        let pid = sample.task.map(|task| task.pid).filter(|&pid| self.jit.has_map(cpu, pid))?;
        let (mut named, listed) = (sample.clone(), CodeId::of(&Code::Anonymous { has_map: true }));
        for frame in named.frames.iter_mut().filter(|it| it.unpack().code == Some(listed)) {
            if let Some(code) =
                self.add_jit_function(cpu, pid, frame.unpack().frame.instruction().0)
            {
                *frame = frame.in_code(code);
            }
        }
        Some(named)
    }

    fn add_jit_function(&mut self, cpu: u32, pid: u32, address: u64) -> Option<CodeId> {
        let bias = self.jit.lookup(cpu, pid, address)?.bias;
        let (code, id) = (Code::Jit(bias), CodeId::of(&Code::Jit(bias)));
        if !self.codes.contains_key(&id) && self.codes.len() < MAX_JIT_CODES {
            self.add_code(id, &code, &Default::default());
        }
        let object = self.codes.get(&id)?.1.object;
        let JitFunction { symbol, .. } = self.jit.lookup(cpu, pid, address)?;
        if self.named.insert((object, symbol.start)) {
            self.batch.symbols.push(Symbol::new(object, symbol.start, symbol.size, symbol.name));
        }
        Some(id)
    }

    fn add_frame(&mut self, raw: &RawFrame) -> Option<u32> {
        let mapping = match raw.code {
            Some(id) => Some(*self.codes.get(&id)?),
            None => None,
        };
        let mode = match (raw.is_on_host, raw.is_user) {
            (true, _) => Mode::Vmm,
            (false, true) => Mode::User,
            (false, false) => Mode::Kernel,
        };
        let mut frame = Frame::new(raw.frame.address.0, mapping.map(|it| it.0), mode);
        frame.is_return = raw.frame.is_return;
        frame.narrow_bits = raw.narrow_bits;
        self.frames.number(frame, |&new| {
            self.batch.frames.push(new);
            if let Some((_, Mapping { object, bias, .. })) = mapping
                && let Some(table) = self.module_symbols.get(&object)
                && let Some(it) = table.lookup(new.lookup_address(bias))
                && self.named.insert((object, it.start))
            {
                self.batch.symbols.push(Symbol::new(object, it.start, it.size, it.name));
            }
        })
    }

    fn add_stack(&mut self, frame: u32, caller: Option<u32>, is_cut: bool) -> Option<u32> {
        let mut stack = Stack::new(frame, caller);
        stack.is_cut = is_cut && caller.is_none();
        self.stacks.number(stack, |&new| self.batch.stacks.push(new))
    }

    fn add_call(&mut self, frame: PackedFrame, caller: Option<u32>, is_cut: bool) -> Option<u32> {
        let frame = self.add_frame(&frame.unpack())?;
        self.add_stack(frame, caller, is_cut)
    }

    /// `callers` are innermost first, and not empty.
    fn add_callers(&mut self, callers: &[PackedFrame], is_cut: bool) -> Option<u32> {
        let key = (FxBuildHasher.hash_one(callers.as_bytes()), is_cut);
        if let Some(&known) = self.chains.get(&key) {
            return Some(known);
        }
        let (&innermost, outer) = callers.split_first()?;
        let caller = if outer.is_empty() { None } else { Some(self.add_callers(outer, is_cut)?) };
        let stack = self.add_call(innermost, caller, is_cut)?;
        if self.chains.len() == MAX_CHAINS {
            self.chains.clear();
        }
        self.chains.insert(key, stack);
        Some(stack)
    }

    fn add_sample(&mut self, cpu: u32, sample: &RawSample) -> Option<()> {
        let stack = match sample.frames[..] {
            [] => self.add_call(PackedFrame::VMM, None, false),
            [leaf] => self.add_call(leaf, None, sample.is_cut),
            [leaf, ref callers @ ..] => {
                let caller = self.add_callers(callers, sample.is_cut)?;
                self.add_call(leaf, Some(caller), sample.is_cut)
            }
        }?;
        if sample.frames.first().is_none_or(|&leaf| leaf == PackedFrame::VMM) {
            self.vmm_stacks.insert(stack);
        }
        let cpu = sample.cpu.unwrap_or(cpu);
        let add =
            |it: &RawTask| self.batch.tasks.push(Task::new(it.pid, it.tid, guest_string(&it.comm)));
        let task = sample.task.and_then(|task| self.tasks.number(task, add));
        let mut record = Sample::new(sample.time_ns, cpu, sample.event.into(), stack, task);
        record.weight = sample.weight.filter(|&weight| weight != 1);
        record.periods = sample.periods.filter(|&periods| periods != record.weight());
        record.data_address = sample.data_address;
        self.batch.samples.push(record);
        Some(())
    }
}

impl Visitor for Interner<'_> {
    fn code(&mut self, id: CodeId, code: Code, tables: [Vec<u8>; 2]) {
        if !self.codes.contains_key(&id) && self.codes.len() < limits::MAPPINGS {
            self.add_code(id, &code, &tables);
        }
    }

    fn page(&mut self, page: &Page) {
        if let Some(&(number, mapping)) = self.codes.get(&page.code) {
            let start = page.address.0.wrapping_sub(mapping.bias);
            self.batch.code.push(tprof_profile::Code::new(number, start, page.bytes.into()));
        }
    }

    fn perf_map(&mut self, cpu: u32, piece: &MapPiece) {
        self.jit.add(cpu, piece);
    }

    fn sample(&mut self, cpu: u32, sample: &RawSample) {
        let named = self.with_jit_names(cpu, sample);
        if self.add_sample(cpu, named.as_ref().unwrap_or(sample)).is_none() {
            self.lost[usize::from(sample.event)] += sample.weight.unwrap_or(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use tprof_introspect::os::GuestOs;

    use super::*;
    use crate::{Description, ring};

    #[test]
    fn samples_share_a_stack_only_if_their_frames_and_their_cut_are_the_same() {
        let guest = Guest::new(Description::new(0..0, GuestOs::Bare, &[]));
        let ((mut writer, mut reader), mut interner) = (ring::new(), Interner::new(&guest));
        let mut rng = fastrand::Rng::with_seed(1);
        let mut draw = || (Vec::from_iter((0..rng.u8(1..6)).map(|_| rng.u64(..3))), rng.bool());
        let sent: Vec<_> = (0..5000).map(|_| draw()).collect();
        for (addresses, is_cut) in &sent {
            writer.begin(0, 0);
            writer.sample.is_cut = *is_cut;
            for &address in addresses {
                writer.sample.push(PackedFrame::at(address));
            }
            assert!(writer.send());
        }
        reader.drain(0, &mut interner);

        let Batch { samples, stacks, frames, .. } = interner.take();
        let read_back = |sample: &Sample| {
            let callers = |it: &Stack| Some(stacks[it.caller? as usize]);
            let path = std::iter::successors(Some(stacks[sample.stack as usize]), callers);
            let addresses = path.clone().map(|it| frames[it.frame as usize].address);
            (Vec::from_iter(addresses), path.last().unwrap().is_cut)
        };
        assert!(samples.iter().map(read_back).eq(sent));
        assert_eq!(stacks.iter().collect::<FxHashSet<_>>().len(), stacks.len());
    }

    #[test]
    fn jit_code_has_the_name_that_its_map_gave_at_the_time() {
        use tprof_introspect::memory::{VirtAddr, VirtualMemory};

        use crate::capture::FrameSink;

        struct NoMemory;
        impl VirtualMemory for NoMemory {
            fn read(&self, _: VirtAddr, _: &mut [u8]) -> Option<()> {
                None
            }
        }

        let guest = Guest::new(Description::new(0..0, GuestOs::Bare, &[]));
        let ((mut writer, mut reader), mut interner) = (ring::new(), Interner::new(&guest));
        // It takes two samples to send.
        let long = format!("1000 10 a\n1004 8 b\n{}1000 8 c\n", "\n".repeat(300 << 10));
        let steps = [
            (1, "", "?"),
            (1, "1000 10 a\n", "a"),
            (2, "1000 10 z\n", "z"),
            (1, "1000 10 a\n1004 8 b", "a"),
            (1, "1000 10 a\n1004 8 b\n", "b"),
            (1, long.as_str(), "?"),
            (1, long.as_str(), "c"),
            (1, "1000 10 d\n", "d"),
            (1, "1000 10 e\n", "e"),
            (1, "2000 10 e\n", "?"),
        ];
        for (time, (pid, text, _)) in (0..).zip(steps) {
            let read = &|at: u64, into: &mut [u8]| {
                into.copy_from_slice(&text.as_bytes()[at.try_into().unwrap()..][..into.len()]);
                Some(())
            };
            writer.begin(time, 0);
            writer.set_task(Some(RawTask { pid, tid: pid, comm: [0; _] }));
            let file = ring::MapFile { pid, inode: VirtAddr(1), size: text.len() as u64, read };
            let code = Code::Anonymous { has_map: writer.keep_perf_map(&file) };
            let leaf =
                tprof_introspect::unwind::Frame { address: VirtAddr(0x1004), is_return: false };
            writer.push(leaf, true, Some(code), &NoMemory);
            assert!(writer.send());
        }
        reader.drain(0, &mut interner);

        let batch = interner.take();
        let name = |sample: &Sample| {
            let frame = batch.frames[batch.stacks[sample.stack as usize].frame as usize];
            let Mapping { object, bias, .. } = batch.mappings[frame.mapping.unwrap() as usize];
            let holds = |it: &&Symbol| {
                it.object == object && frame.lookup_address(bias).wrapping_sub(it.start) < it.size
            };
            batch.symbols.iter().find(holds).map_or("?", |it| it.name.as_str())
        };
        assert_eq!(Vec::from_iter(batch.samples.iter().map(name)), steps.map(|it| it.2));
    }

    #[test]
    fn a_filling_ring_wakes_a_thread_that_would_sleep_for_ever() {
        // More than a ring holds.
        const SAMPLES: usize = 100_000;
        let (mut writer, mut reader) = ring::new();
        let drain_thread = std::thread::spawn(move || {
            let guest = Guest::new(Description::new(0..0, GuestOs::Bare, &[]));
            let mut interner = Interner::new(&guest);
            reader.wake_this_thread();
            reader.drain(0, &mut interner);
            while interner.batch.samples.len() < SAMPLES {
                std::thread::park();
                reader.drain(0, &mut interner);
            }
        });
        assert!((0..SAMPLES).all(|_| writer.send_or_wait()));
        drain_thread.thread().unpark();
        drain_thread.join().unwrap();
    }
}
