//! The way from a vCPU's thread to the drain thread: four lock-free queues.
//!
//! A sample is a few words, and two more for each frame: its address, and a hash that stands for
//! its code. The first time that a vCPU meets some code it sends the [`Code`] itself, and for a
//! module also a copy of its symbol tables. Both go ahead of the sample that needs them, and so do
//! the [`pages`] around its innermost frame.
//!
//! The drain thread comes by at intervals. A vCPU whose ring is filling faster than that unparks
//! it, which takes no lock.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};
use rustc_hash::FxBuildHasher;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{Bpf, Module, Task};
use tprof_introspect::unwind::{Frame, MAX_FRAMES};
use tprof_introspect::user::Placed;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use crate::pages::{self, Body, Copier, Page};

/// The most frames in a sample.
pub(crate) const MOST_FRAMES: usize = 2 * MAX_FRAMES;
/// A patient sender looks for room this often, and this many times.
const PATIENCE: (Duration, u32) = (Duration::from_millis(5), 1000);
/// 4 MiB, which is 10,900 samples of 20 frames. A slot holds a frame or a part of a header.
const SLOTS: usize = 1 << 18;
/// The drain thread is woken when this many are taken. The rest are for the time that it needs to
/// get a core.
const WAKING_SLOTS: usize = SLOTS / 8;
const CODES: usize = 4096;
/// The largest of Debian's modules needs under half of this.
const TABLE_BYTES: usize = 8 << 20;
/// How many codes a vCPU remembers having sent. One that it forgets is only sent again.
const REMEMBERED: usize = 1 << 13;

// The low bits of a frame's second word.
const IS_RETURN: u64 = 1;
const IS_USER: u64 = 2;
const HAS_CODE: u64 = 4;
/// These two are the numbers that they stand for.
const X86_BITS: u64 = 16 | 32;
const FLAGS: u64 = 63;

/// The identity of some code, at the place where it is loaded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Code {
    /// The kernel's image, which is this far from where it was linked.
    Image(u64),
    Decompressor,
    /// What brings a further CPU from real mode into the kernel.
    Trampoline,
    /// A tracer's copy of `ftrace_caller`.
    FtraceTrampoline,
    /// Where a kprobe runs the instructions that it has displaced.
    KprobeSlot,
    Module(Module),
    Bpf(Bpf),
    User(Placed),
    /// No code, but why the code below it left the guest.
    Exit(tprof_machine::Exit),
}

/// Stands for a [`Code`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CodeId(u64);

/// A [`Code`], and the lengths of the module tables that were sent with it.
struct Introduction(CodeId, Code, [usize; 2]);

/// A thread, as Linux names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RawTask {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) comm: [u8; 16],
}

impl From<Task> for RawTask {
    fn from(Task { pid, tid, comm, .. }: Task) -> Self {
        Self { pid, tid, comm }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    time_ns: u64,
    /// Zero for none.
    weight: u64,
    /// Zero for none.
    periods: u64,
    data_address: u64,
    frames: u16,
    event: u16,
    has_data_address: u16,
    is_cut: u8,
    has_task: u8,
    task: RawTask,
}

const HEADER_SLOTS: usize = size_of::<Header>() / size_of::<Packed>();

/// A sample. One without frames is of the VMM.
#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub(crate) time_ns: u64,
    pub(crate) event: u16,
    /// How many equal samples it is, if they have been merged.
    pub(crate) weight: Option<u64>,
    /// How many periods it stands for, if a pacer has said.
    pub(crate) periods: Option<u64>,
    pub(crate) data_address: Option<u64>,
    pub(crate) task: Option<RawTask>,
    pub(crate) is_cut: bool,
    /// Leaf first.
    words: Vec<Packed>,
}

/// A frame as it travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Packed([u64; 2]);

impl Packed {
    #[cfg(test)]
    pub(crate) fn at(address: u64) -> Self {
        Self([address, 0])
    }

    pub(crate) fn address(self) -> VirtAddr {
        VirtAddr(self.0[0])
    }

    pub(crate) fn unpack(self) -> RawFrame {
        let Self([address, word]) = self;
        RawFrame {
            frame: Frame { address: VirtAddr(address), is_return: word & IS_RETURN != 0 },
            is_user: word & IS_USER != 0,
            x86_bits: u32::try_from(word & X86_BITS).ok().filter(|&bits| bits != 0),
            code: (word & HAS_CODE != 0).then_some(CodeId(word & !FLAGS)),
        }
    }

    /// The frame that a call in this one's code leaves behind.
    pub(crate) fn returning_to(self, address: VirtAddr) -> Self {
        Self([address.0, self.0[1] | IS_RETURN])
    }
}

/// One of a sample's frames.
pub(crate) struct RawFrame {
    pub(crate) frame: Frame,
    pub(crate) is_user: bool,
    pub(crate) x86_bits: Option<u32>,
    pub(crate) code: Option<CodeId>,
}

impl Draft {
    /// Leaf first.
    pub(crate) fn frames(&self) -> &[Packed] {
        &self.words
    }

    pub(crate) fn frames_mut(&mut self) -> &mut [Packed] {
        &mut self.words
    }

    /// Notes that the innermost frame ran as 16 or 32-bit x86 code.
    pub(crate) fn set_x86_bits(&mut self, bits: Option<u32>) {
        if let (Some(Packed([_, word])), Some(bits)) = (self.words.first_mut(), bits) {
            *word = *word & !X86_BITS | u64::from(bits);
        }
    }

    /// Adds the caller of the last frame, if there is room.
    pub(crate) fn push(&mut self, frame: Packed) {
        if self.words.len() < MOST_FRAMES {
            self.words.push(frame);
        }
    }
}

pub(crate) fn new() -> (Writer, Reader) {
    with_room(SLOTS, CODES, Some(pages::new()))
}

/// A ring for one sample, without the code around it.
pub(crate) fn for_one_sample() -> (Writer, Reader) {
    with_room(HEADER_SLOTS + MOST_FRAMES, MOST_FRAMES, None)
}

fn with_room(
    slots: usize,
    codes: usize,
    pages: Option<(Copier, Consumer<Page>)>,
) -> (Writer, Reader) {
    let (samples, sent) = (RingBuffer::new(slots), vec![None; codes * REMEMBERED / CODES]);
    let (codes, tables) = (RingBuffer::new(codes), RingBuffer::new(TABLE_BYTES));
    let (copier, pages) = pages.unzip();
    let drainer = Arc::default();
    let writer = Writer {
        draft: Draft { words: Vec::with_capacity(MOST_FRAMES), ..Draft::default() },
        samples: samples.0,
        codes: codes.0,
        tables: tables.0,
        copier,
        sent,
        is_spoilt: false,
        drainer: Arc::clone(&drainer),
    };
    (writer, Reader { samples: samples.1, codes: codes.1, tables: tables.1, pages, drainer })
}

/// The vCPU's end. It never allocates, and waits only when asked to.
pub(crate) struct Writer {
    pub(crate) draft: Draft,
    samples: Producer<Packed>,
    codes: Producer<Introduction>,
    tables: Producer<u8>,
    copier: Option<Copier>,
    sent: Vec<Option<CodeId>>,
    /// Whether the draft needs a code that found no room.
    is_spoilt: bool,
    drainer: Arc<OnceLock<Thread>>,
}

impl Writer {
    pub(crate) fn begin(&mut self, time_ns: u64, event: usize) {
        let event = event.try_into().unwrap_or_default();
        let mut words = std::mem::take(&mut self.draft.words);
        words.clear();
        self.draft = Draft { time_ns, event, words, ..Draft::default() };
        self.is_spoilt = false;
    }

    /// Adds the caller of the last frame. New tables and pages are read from `memory`.
    pub(crate) fn frame(
        &mut self,
        frame: Frame,
        is_user: bool,
        code: Option<Code>,
        memory: &impl VirtualMemory,
    ) {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let body = code.as_ref().filter(|_| self.draft.words.is_empty()).and_then(Body::of);
        let id = code.map(|code| self.identify(code, memory));
        if !self.is_spoilt
            && let (Some(copier), Some(id), Some(body)) = (&mut self.copier, id, body)
        {
            copier.visit(id, body, frame.address, memory);
        }
        let code = id.map_or(0, |id| id.0 | HAS_CODE);
        let word = code | flag(IS_USER, is_user) | flag(IS_RETURN, frame.is_return);
        self.draft.push(Packed([frame.address.0, word]));
    }

    /// Like [`Self::send`], but gives the drain thread some seconds to make room.
    pub(crate) fn send_patiently(&mut self) -> bool {
        let (pause, tries) = PATIENCE;
        for _ in 0..tries {
            if self.send() {
                return true;
            }
            thread::sleep(pause);
        }
        false
    }

    /// Sends the draft. False if it is lost for lack of room.
    pub(crate) fn send(&mut self) -> bool {
        let Draft { time_ns, event, weight, periods, data_address, task, is_cut, ref words } =
            self.draft;
        let header: [Packed; HEADER_SLOTS] = transmute!(Header {
            time_ns,
            weight: weight.unwrap_or(0),
            periods: periods.unwrap_or(0),
            data_address: data_address.unwrap_or(0),
            event,
            has_data_address: data_address.is_some().into(),
            frames: words.len().try_into().unwrap_or_default(),
            is_cut: is_cut.into(),
            has_task: task.is_some().into(),
            task: task.unwrap_or_else(RawTask::new_zeroed),
        });
        let room = self.samples.write_chunk_uninit(HEADER_SLOTS + words.len());
        let room = room.ok().filter(|_| !self.is_spoilt);
        let is_sent =
            room.map(|it| it.fill_from_iter(header.iter().chain(words).copied())).is_some();
        if self.samples.slots() <= SLOTS - WAKING_SLOTS {
            self.drainer.get().into_iter().for_each(Thread::unpark);
        }
        is_sent
    }

    fn identify(&mut self, code: Code, memory: &impl VirtualMemory) -> CodeId {
        let id = CodeId(FxBuildHasher.hash_one(&code) & !FLAGS);
        let slot = usize::try_from(id.0 >> 40).unwrap_or_default() % self.sent.len();
        if self.sent[slot] != Some(id) {
            match self.introduce(id, code, memory) {
                Some(()) => self.sent[slot] = Some(id),
                None => self.is_spoilt = true,
            }
        }
        id
    }

    fn introduce(&mut self, id: CodeId, code: Code, memory: &impl VirtualMemory) -> Option<()> {
        if self.codes.is_full() {
            return None;
        }
        let mut lengths = [0; 2];
        if let Code::Module(Module { symtab, strtab, .. }) = &code {
            let length = |table: &Range<u64>| table.end.saturating_sub(table.start);
            let total = usize::try_from(length(symtab).saturating_add(length(strtab))).ok()?;
            // Tables that will never fit are left out; for others there may be room next time.
            if total <= TABLE_BYTES {
                (total <= self.tables.slots()).then_some(())?;
                lengths = [symtab, strtab].map(|table| self.copy(table, memory));
            }
        }
        self.codes.push(Introduction(id, code, lengths)).ok()
    }

    /// Sends as much of `range` as can be read, and says how much that is.
    fn copy(&mut self, range: &Range<u64>, memory: &impl VirtualMemory) -> usize {
        let (mut page, mut copied) = ([0; 4096], 0);
        for at in range.clone().step_by(page.len()) {
            let length =
                usize::try_from(range.end - at).map_or(page.len(), |it| it.min(page.len()));
            let piece = &mut page[..length];
            if memory.read(VirtAddr(at), piece).is_none()
                || self.tables.push_entire_slice(piece).is_err()
            {
                break;
            }
            copied += length;
        }
        copied
    }
}

/// What a [`Reader`] hands its finds to.
pub(crate) trait Sink {
    /// `tables` are a module's symbols and their strings.
    fn code(&mut self, id: CodeId, code: Code, tables: [Vec<u8>; 2]);
    fn page(&mut self, page: &Page);
    fn sample(&mut self, cpu: u32, sample: &Draft);
}

/// The drain thread's end.
pub(crate) struct Reader {
    samples: Consumer<Packed>,
    codes: Consumer<Introduction>,
    tables: Consumer<u8>,
    pages: Option<Consumer<Page>>,
    drainer: Arc<OnceLock<Thread>>,
}

impl Reader {
    /// From now on the writer unparks the calling thread when the ring is filling.
    pub(crate) fn wake_this_thread(&self) {
        self.drainer.get_or_init(thread::current);
    }

    /// Takes what is there now.
    pub(crate) fn drain(&mut self, cpu: u32, sink: &mut impl Sink) {
        // Looked at first, in this order, so that all that they need has been sent.
        let mut slots_left = self.samples.slots();
        let pages = self.pages.as_ref().map_or(0, Consumer::slots);
        for _ in 0..self.codes.slots() {
            let Ok(Introduction(id, code, lengths)) = self.codes.pop() else { break };
            let mut tables = lengths.map(|length| vec![0; length]);
            tables.iter_mut().for_each(|table| _ = self.tables.pop_entire_slice(table));
            sink.code(id, code, tables);
        }
        let next_page = || self.pages.as_mut()?.pop().ok();
        std::iter::from_fn(next_page).take(pages).for_each(|it| sink.page(&it));
        let (mut raw, mut words) = ([Packed::new_zeroed(); HEADER_SLOTS], Vec::new());
        while slots_left > 0 && self.samples.pop_entire_slice(&mut raw).is_ok() {
            let header: Header = transmute!(raw);
            words.resize(header.frames.into(), Packed::new_zeroed());
            // They were sent in one piece with their header.
            _ = self.samples.pop_entire_slice(&mut words);
            slots_left -= HEADER_SLOTS + words.len();
            let sample = Draft {
                time_ns: header.time_ns,
                event: header.event,
                weight: (header.weight != 0).then_some(header.weight),
                periods: (header.periods != 0).then_some(header.periods),
                data_address: (header.has_data_address != 0).then_some(header.data_address),
                task: (header.has_task != 0).then_some(header.task),
                is_cut: header.is_cut != 0,
                words,
            };
            sink.sample(cpu, &sample);
            words = sample.words;
        }
    }
}
