//! Reads the raw file that NetBSD's `tprof monitor` writes.
//!
//! It has no header, only records: `tprof_sample_t` of NetBSD's `sys/dev/tprof/tprof_types.h`, as a
//! 64-bit little-endian kernel lays it out. So nothing is known of the events' names, their
//! periods, the run or its duration, and the profile is left without them.

use std::io::{self, BufReader, Read};

use foldhash::HashMap;
use tprof_profile::{
    Batch, Ending, Event, Frame, InvalidBatch, Mapping, Mode, Object, ObjectKind, Source, Stack,
    Task, limits,
};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::Profile;
use crate::buckets::Bucket;
use crate::calls::Numbering;
use crate::count::Count;

const RECORD_BYTES: u64 = size_of::<Record>() as u64;
/// In the low byte of a record's flags.
const IN_KERNEL: u8 = 1;

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Record {
    pid: U32,
    lwp: U32,
    cpu: U32,
    flags: [u8; 3],
    counter: u8,
    pc: U64,
}

/// Why a file could not be read as NetBSD's `tprof.out`.
#[derive(Debug, thiserror::Error)]
pub enum NetbsdError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the file holds no whole record of {RECORD_BYTES} bytes; record it again")]
    Empty,
    #[error(
        "byte {0} starts no record of a 64-bit little-endian NetBSD's tprof; for a profile of \
         tprof-vmm's own, leave out --input-format"
    )]
    NotARecord(u64),
    #[error("{0}; split the file at a multiple of {RECORD_BYTES} bytes")]
    TooLarge(#[from] InvalidBatch),
}

impl Record {
    fn mode(&self) -> Option<Mode> {
        let is_in_range =
            (self.cpu.get() as usize) < limits::CPUS && usize::from(self.counter) < limits::EVENTS;
        match self.flags {
            [IN_KERNEL, 0, 0] if is_in_range => Some(Mode::Kernel),
            [0, 0, 0] if is_in_range => Some(Mode::User),
            _ => None,
        }
    }
}

impl Profile {
    /// Reads all the whole records of NetBSD's `tprof.out`. Its kernel addresses have no names
    /// until [`Profile::add_symbols`].
    pub fn read_netbsd(input: impl Read) -> Result<Self, NetbsdError> {
        let mut input = BufReader::new(input);
        let (mut places, mut threads) = (Numbering::new(), Numbering::new());
        let mut counts = HashMap::<_, u64>::default();
        let mut bytes = Vec::new();
        for offset in (0..).map(|record| record * RECORD_BYTES) {
            bytes.clear();
            input.by_ref().take(RECORD_BYTES).read_to_end(&mut bytes)?;
            let Ok(record) = Record::ref_from_bytes(&bytes) else { break };
            let mode = record.mode().ok_or(NetbsdError::NotARecord(offset))?;
            let place = places.number((record.pc.get(), mode));
            let thread = threads.number((record.pid.get(), record.lwp.get()));
            let bucket = Bucket {
                event: record.counter.into(),
                cpu: record.cpu.get(),
                stack: within("addresses", place, limits::FRAMES)?,
                task: Some(within("threads", thread, limits::TASKS)?),
                data_address: None,
            };
            *counts.entry(bucket).or_default() += 1;
        }
        if counts.is_empty() {
            return Err(NetbsdError::Empty);
        }

        let mut counters: Vec<_> = counts.keys().map(|bucket| bucket.event).collect();
        counters.sort_unstable();
        counters.dedup();
        let mut profile = Self::default();
        profile.add(describe(&counters, &places.values, &threads.values))?;
        let events: HashMap<_, _> = counters.into_iter().zip(0..).collect();
        for (bucket, count) in counts {
            let bucket = Bucket { event: events[&bucket.event], ..bucket };
            profile.counts.count(bucket, Count::plain(count));
        }
        profile.stray_bytes = bytes.len();
        profile.ending = Some(if bytes.is_empty() { Ending::Complete } else { Ending::CutShort });
        Ok(profile)
    }
}

fn within(what: &'static str, number: usize, limit: usize) -> Result<u32, InvalidBatch> {
    match u32::try_from(number) {
        Ok(narrow) if number < limit => Ok(narrow),
        _ => Err(InvalidBatch::TooMany { what, limit }),
    }
}

/// The records that the samples refer to. Each place is a frame, and a stack of the same number.
fn describe(counters: &[u32], places: &[(u64, Mode)], threads: &[(u32, u32)]) -> Batch {
    let event = |counter| Event::new(format!("counter{counter}"), Source::Hardware, 0, "events");
    let frame = |&(pc, mode): &_| Frame::new(pc, (mode == Mode::Kernel).then_some(0), mode);
    let mut batch = Batch::default();
    batch.events = counters.iter().map(event).collect();
    batch.objects = vec![Object::new("netbsd", ObjectKind::Kernel)];
    batch.mappings = vec![Mapping::new(0, 0)];
    batch.frames = places.iter().map(frame).collect();
    batch.stacks = (0..).take(places.len()).map(|frame| Stack::new(frame, None)).collect();
    batch.tasks = threads.iter().map(|&(pid, lwp)| Task::new(pid, lwp, "")).collect();
    batch
}
