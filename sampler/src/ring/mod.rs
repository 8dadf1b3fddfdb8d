//! The way from a vCPU's thread to the drain thread: five lock-free queues.
//!
//! A sample is a few words, and two more for each frame: its address, and a hash that stands for
//! its code. The first time that a vCPU meets some code it sends the [`Code`] itself, and for a
//! module also a copy of its symbol tables. Both go ahead of the sample that needs them, and so do
//! the [`pages`] around its innermost frame and any [`perf_maps`].
//!
//! The drain thread reads the rings at intervals. A vCPU whose ring is filling faster than that
//! unparks it, which takes no lock.

mod pages;
mod perf_maps;
mod sample;

use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use rtrb::{Consumer, Producer, RingBuffer};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::unwind::Frame;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

pub(crate) use self::pages::Page;
use self::pages::{PageCopier, PageOwner};
use self::perf_maps::MapCopier;
pub(crate) use self::perf_maps::{MapFile, MapPiece};
pub(crate) use self::sample::{CodeId, MAX_SAMPLE_FRAMES, PackedFrame, RawFrame, RawSample};
use crate::capture::{Code, FrameSink, RawTask, TABLE_BYTES, copy_table, table_bytes};

/// [`Writer::send_or_wait`] looks for room this often, and this many times.
const RETRIES: (Duration, u32) = (Duration::from_millis(5), 1000);
/// 4 MiB, which is 10,900 samples of 20 frames. A slot holds a frame or a part of a header.
const SLOTS: usize = 1 << 18;
/// The drain thread is woken when this many are taken. The rest are for the time that it needs to
/// get a core.
const WAKING_SLOTS: usize = SLOTS / 8;
const CODES: usize = 4096;
/// How many codes a vCPU remembers having sent. One that it forgets is only sent again.
const REMEMBERED: usize = 1 << 13;

/// A [`Code`], and the lengths of the module tables that were sent with it.
struct CodeRecord(CodeId, Code, [usize; 2]);

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    time_ns: u64,
    /// Zero for none.
    weight: u64,
    /// Zero for none.
    periods: u64,
    /// The data address or the vCPU, if a flag says so.
    detail: u64,
    event: u16,
    /// The number of frames, under the flags below.
    frames_and_flags: u16,
    task: RawTask,
}

const HAS_CPU: u16 = 1 << 12;
const HAS_DATA_ADDRESS: u16 = 1 << 13;
const IS_CUT: u16 = 1 << 14;
const HAS_TASK: u16 = 1 << 15;
const FRAMES: u16 = HAS_CPU - 1;

const HEADER_SLOTS: usize = size_of::<Header>() / size_of::<PackedFrame>();

pub(crate) fn new() -> (Writer, Reader) {
    let (samples, codes) = (RingBuffer::new(SLOTS), RingBuffer::new(CODES));
    let (tables, (copier, pages)) = (RingBuffer::new(TABLE_BYTES), pages::new());
    let (drain_thread, (map_copier, maps)) = (Arc::default(), perf_maps::new());
    let writer = Writer {
        sample: RawSample { frames: Vec::with_capacity(MAX_SAMPLE_FRAMES), ..RawSample::default() },
        samples: samples.0,
        codes: codes.0,
        tables: tables.0,
        copier,
        map_copier,
        sent: vec![None; REMEMBERED],
        lacks_code: false,
        drain_thread: Arc::clone(&drain_thread),
    };
    (
        writer,
        Reader { samples: samples.1, codes: codes.1, tables: tables.1, pages, maps, drain_thread },
    )
}

/// The vCPU's end. It never allocates, and waits only when asked to.
pub(crate) struct Writer {
    pub(crate) sample: RawSample,
    samples: Producer<PackedFrame>,
    codes: Producer<CodeRecord>,
    tables: Producer<u8>,
    copier: PageCopier,
    map_copier: MapCopier,
    sent: Vec<Option<CodeId>>,
    /// Whether the sample needs a code that found no room.
    lacks_code: bool,
    drain_thread: Arc<OnceLock<Thread>>,
}

impl Writer {
    /// Whether there was no room for what names a frame of the sample.
    pub(crate) fn lacks_code(&self) -> bool {
        self.lacks_code
    }

    pub(crate) fn begin(&mut self, time_ns: u64, event: usize) {
        let event = event.try_into().unwrap_or_default();
        let mut frames = std::mem::take(&mut self.sample.frames);
        frames.clear();
        self.sample = RawSample { time_ns, event, frames, ..RawSample::default() };
        self.lacks_code = false;
    }

    /// Like [`Self::send`], but gives the drain thread some seconds to make room.
    pub(crate) fn send_or_wait(&mut self) -> bool {
        let (pause, tries) = RETRIES;
        for _ in 0..tries {
            if self.send() {
                return true;
            }
            thread::sleep(pause);
        }
        false
    }

    /// Sends the sample. False if it is lost for lack of room.
    pub(crate) fn send(&mut self) -> bool {
        let RawSample { time_ns, event, weight, periods, data_address, cpu, task, is_cut, .. } =
            self.sample;
        let frames = &self.sample.frames;
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        let header: [PackedFrame; HEADER_SLOTS] = transmute!(Header {
            time_ns,
            weight: weight.unwrap_or(0),
            periods: periods.unwrap_or(0),
            detail: data_address.or(cpu.map(u64::from)).unwrap_or(0),
            event,
            frames_and_flags: u16::try_from(frames.len()).unwrap_or_default()
                | flag(HAS_DATA_ADDRESS, data_address.is_some())
                | flag(HAS_CPU, cpu.is_some())
                | flag(IS_CUT, is_cut)
                | flag(HAS_TASK, task.is_some()),
            task: task.unwrap_or_else(RawTask::new_zeroed),
        });
        let is_sent = !self.lacks_code
            && (self.samples.write_chunk_uninit(HEADER_SLOTS + frames.len()))
                .map(|room| room.fill_from_iter(header.iter().chain(frames).copied()))
                .is_ok();
        if self.samples.slots() <= SLOTS - WAKING_SLOTS
            && let Some(thread) = self.drain_thread.get()
        {
            thread.unpark();
        }
        is_sent
    }

    /// Sends `code` too, unless that is known to have been done.
    fn identify(&mut self, code: Code, memory: &impl VirtualMemory) -> CodeId {
        let id = CodeId::of(&code);
        let slot = usize::try_from(id.0 >> 40).unwrap_or_default() % REMEMBERED;
        if self.sent[slot] != Some(id) {
            match self.send_code(id, code, memory) {
                true => self.sent[slot] = Some(id),
                false => self.lacks_code = true,
            }
        }
        id
    }

    /// False if there is no room.
    fn send_code(&mut self, id: CodeId, code: Code, memory: &impl VirtualMemory) -> bool {
        if self.codes.is_full() {
            return false;
        }
        let mut lengths = [0; 2];
        // Tables that can never fit are left out. For others there may be room next time.
        if let Code::Module(module) = &code
            && table_bytes(module) <= TABLE_BYTES
        {
            if table_bytes(module) > self.tables.slots() {
                return false;
            }
            lengths = [&module.symtab, &module.strtab].map(|table| {
                copy_table(table, memory, |piece| _ = self.tables.push_entire_slice(piece))
            });
        }
        self.codes.push(CodeRecord(id, code, lengths)).is_ok()
    }
}

impl FrameSink for Writer {
    fn push(
        &mut self,
        frame: Frame,
        is_user: bool,
        code: Option<Code>,
        memory: &impl VirtualMemory,
    ) {
        let is_leaf = self.sample.frames.is_empty();
        let owner = if is_leaf { code.as_ref().and_then(PageOwner::of) } else { None };
        let id = code.map(|code| self.identify(code, memory));
        if !self.lacks_code
            && let (Some(id), Some(owner)) = (id, owner)
        {
            self.copier.visit(id, owner, frame.address, memory);
        }
        self.sample.push(PackedFrame::new(frame, is_user, id));
    }

    #[inline]
    fn push_in_same_code(&mut self, address: VirtAddr) -> bool {
        let Some(last) = self.sample.frames.last() else { return false };
        self.sample.push(last.returning_to(address));
        true
    }

    fn keep_perf_map(&mut self, file: &MapFile<'_>) -> bool {
        self.map_copier.update(self.sample.time_ns, file)
    }

    fn set_task(&mut self, task: Option<RawTask>) {
        self.sample.task = task;
    }

    fn set_cut(&mut self, is_cut: bool) {
        self.sample.is_cut = is_cut;
    }

    fn set_narrow_bits(&mut self, bits: u32) {
        self.sample.set_narrow_bits(bits);
    }
}

/// Takes what a [`Reader`] reads.
pub(crate) trait Visitor {
    /// `tables` are a module's symbols and their strings.
    fn code(&mut self, id: CodeId, code: Code, tables: [Vec<u8>; 2]);
    fn page(&mut self, page: &Page);
    fn perf_map(&mut self, cpu: u32, piece: &MapPiece);
    fn sample(&mut self, cpu: u32, sample: &RawSample);
}

/// The drain thread's end.
pub(crate) struct Reader {
    samples: Consumer<PackedFrame>,
    codes: Consumer<CodeRecord>,
    tables: Consumer<u8>,
    pages: Consumer<Page>,
    maps: Consumer<MapPiece>,
    drain_thread: Arc<OnceLock<Thread>>,
}

impl Reader {
    /// From now on the writer unparks the calling thread when the ring is filling.
    pub(crate) fn wake_this_thread(&self) {
        self.drain_thread.get_or_init(thread::current);
    }

    /// Takes what is there now.
    pub(crate) fn drain(&mut self, cpu: u32, sink: &mut impl Visitor) {
        // Counted in this order, so that each sample and page has had its code sent.
        let mut slots_left = self.samples.slots();
        let pages = self.pages.slots();
        for _ in 0..self.codes.slots() {
            let Ok(CodeRecord(id, code, lengths)) = self.codes.pop() else { break };
            let mut tables = lengths.map(|length| vec![0; length]);
            for table in &mut tables {
                _ = self.tables.pop_entire_slice(table);
            }
            sink.code(id, code, tables);
        }
        for page in std::iter::from_fn(|| self.pages.pop().ok()).take(pages) {
            sink.page(&page);
        }
        let (mut raw, mut frames) = ([PackedFrame::new_zeroed(); HEADER_SLOTS], Vec::new());
        while slots_left > 0 && self.samples.pop_entire_slice(&mut raw).is_ok() {
            let header: Header = transmute!(raw);
            let has = |flag| header.frames_and_flags & flag != 0;
            frames.resize((header.frames_and_flags & FRAMES).into(), PackedFrame::new_zeroed());
            // They were sent in one piece with their header.
            _ = self.samples.pop_entire_slice(&mut frames);
            slots_left -= HEADER_SLOTS + frames.len();
            while let Ok(piece) = self.maps.peek()
                && piece.time_ns <= header.time_ns
            {
                sink.perf_map(cpu, piece);
                _ = self.maps.pop();
            }
            let sample = RawSample {
                time_ns: header.time_ns,
                event: header.event,
                weight: (header.weight != 0).then_some(header.weight),
                periods: (header.periods != 0).then_some(header.periods),
                data_address: has(HAS_DATA_ADDRESS).then_some(header.detail),
                cpu: header.detail.try_into().ok().filter(|_| has(HAS_CPU)),
                task: has(HAS_TASK).then_some(header.task),
                is_cut: has(IS_CUT),
                frames,
            };
            sink.sample(cpu, &sample);
            frames = sample.frames;
        }
    }
}
