//! The bytes of a perf.data, little-endian.
//!
//! Records and attributes are laid out in perf_event_open(2), and the file around them in Linux's
//! `tools/perf/Documentation/perf.data-file-format.txt`.

use std::ops::Range;

use tprof_profile::{Arch, Event, Mode, Sample};

use crate::format::export::{event_name, is_time};
use crate::text::printable;

const HEADER_BYTES: u64 = 104;
/// `PERF_ATTR_SIZE_VER0`, which every perf can read.
const ATTRIBUTE_BYTES: u16 = 64;
/// An offset and a size.
const SECTION_BYTES: u64 = 16;
/// `KSYM_NAME_LEN`, less the terminator.
pub const NAME_BYTES: usize = 511;
/// The longest build id that a record has room for.
const BUILD_ID_BYTES: usize = 20;

const FEATURE_ARCH: u32 = 6;
const FEATURE_NRCPUS: u32 = 7;
const FEATURE_EVENT_DESC: u32 = 12;

const TYPE_SOFTWARE: u32 = 1;
const TYPE_RAW: u32 = 4;

const SAMPLE_IP: u64 = 1 << 0;
const SAMPLE_TID: u64 = 1 << 1;
const SAMPLE_TIME: u64 = 1 << 2;
const SAMPLE_ADDR: u64 = 1 << 3;
const SAMPLE_CALLCHAIN: u64 = 1 << 5;
const SAMPLE_CPU: u64 = 1 << 7;
const SAMPLE_PERIOD: u64 = 1 << 8;
const SAMPLE_IDENTIFIER: u64 = 1 << 16;

const RECORD_MMAP: u32 = 1;
const RECORD_COMM: u32 = 3;
const RECORD_SAMPLE: u32 = 9;
const RECORD_MMAP2: u32 = 10;
const RECORD_KSYMBOL: u32 = 17;
const RECORD_FINISHED_ROUND: u32 = 68;

const MISC_KERNEL: u16 = 1;
const MISC_USER: u16 = 2;
const MISC_HYPERVISOR: u16 = 3;
const MISC_MMAP_BUILD_ID: u16 = 1 << 14;

const KSYMBOL_TYPE_OOL: u16 = 2;
const KSYMBOL_UNREGISTER: u16 = 1;
const PROT_READ_EXEC: u32 = 5;
const MAP_PRIVATE: u32 = 2;

/// In a call chain, values from here up are not addresses: they say whose frames follow.
pub const CONTEXT_MAX: u64 = 4095u64.wrapping_neg();

/// The marker that goes before a call chain's frames of this mode.
pub fn context(mode: Mode) -> u64 {
    match mode {
        Mode::Kernel => 128u64.wrapping_neg(),
        Mode::User => 512u64.wrapping_neg(),
        _ => 32u64.wrapping_neg(),
    }
}

#[derive(Clone, Copy)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
}

/// The fields that either all of a file's samples have, or none.
#[derive(Clone, Copy)]
pub struct OptionalFields {
    pub chains: bool,
    pub data_addresses: bool,
}

/// All that comes before the records, and all that comes after `data_bytes` of them.
pub fn header_and_features(
    events: &[Event],
    arch: Arch,
    cpus: u32,
    optional: OptionalFields,
    data_bytes: u64,
) -> [Vec<u8>; 2] {
    let count = events.len() as u64;
    let entry_bytes = u64::from(ATTRIBUTE_BYTES) + SECTION_BYTES;
    let ids_at = HEADER_BYTES + count * entry_bytes;
    let data_at = ids_at + count * 8;
    let mut head = Bytes::default()
        .raw(b"PERFILE2")
        .u64s(&[HEADER_BYTES, entry_bytes])
        // The sections: attributes, data, and one that is obsolete.
        .u64s(&[HEADER_BYTES, count * entry_bytes, data_at, data_bytes, 0, 0])
        .u64s(&[1 << FEATURE_ARCH | 1 << FEATURE_NRCPUS | 1 << FEATURE_EVENT_DESC, 0, 0, 0]);
    let mut names = Bytes::default().u32s(&[to_u32(count), ATTRIBUTE_BYTES.into()]);
    let mut ids = Bytes::default();
    for (number, event) in (0..).zip(events) {
        let attribute = attribute(event, optional);
        let name = Bytes::default().text(&event_name(event)).0;
        head = head.raw(&attribute).u64s(&[ids_at + 8 * u64::from(number), 8]);
        ids = ids.u64s(&[id(number)]);
        names = names.raw(&attribute).u32s(&[1, to_u32(name.len() as u64)]);
        names = names.raw(&name).u64s(&[id(number)]);
    }
    let machine = Bytes::default().text(machine(arch)).0;
    let machine = Bytes::default().u32s(&[to_u32(machine.len() as u64)]).raw(&machine);
    // In the order of their numbers.
    let features = [machine.0, Bytes::default().u32s(&[cpus, cpus]).0, names.0];
    let mut at = data_at + data_bytes + features.len() as u64 * SECTION_BYTES;
    let mut sections = Bytes::default();
    for feature in &features {
        sections = sections.u64s(&[at, feature.len() as u64]);
        at += feature.len() as u64;
    }
    [head.raw(&ids.0).0, sections.raw(&features.concat()).0]
}

/// What `uname -m` says in the guest.
fn machine(arch: Arch) -> &'static str {
    match arch {
        Arch::Arm64 => "aarch64",
        Arch::Arm => "armv7l",
        _ => "x86_64",
    }
}

/// The profile does not keep an event's encoding. A time is `cpu-clock`, and all else is raw
/// event 0: perf goes by the name.
fn attribute(event: &Event, optional: OptionalFields) -> Vec<u8> {
    let kind = if is_time(event) { TYPE_SOFTWARE } else { TYPE_RAW };
    let always =
        SAMPLE_IDENTIFIER | SAMPLE_IP | SAMPLE_TID | SAMPLE_TIME | SAMPLE_CPU | SAMPLE_PERIOD;
    let fields = always
        | if optional.chains { SAMPLE_CALLCHAIN } else { 0 }
        | if optional.data_addresses { SAMPLE_ADDR } else { 0 };
    let start = Bytes::default().u32s(&[kind, ATTRIBUTE_BYTES.into()]);
    let mut bytes = start.u64s(&[0, event.period, fields]).0;
    bytes.resize(ATTRIBUTE_BYTES.into(), 0);
    bytes
}

/// perf takes id 0 to mean none.
fn id(event: u32) -> u64 {
    u64::from(event) + 1
}

pub fn sample(
    sample: &Sample,
    thread: Thread,
    (mode, address): (Mode, u64),
    period: u64,
    chain: &[u64],
    optional: OptionalFields,
) -> Vec<u8> {
    let mut body = Bytes(Vec::with_capacity(80 + 8 * chain.len()))
        .u64s(&[id(sample.event), address])
        .u32s(&[thread.pid, thread.tid])
        .u64s(&[sample.time_ns])
        .u64s(optional.data_addresses.then(|| sample.data_address.unwrap_or(0)).as_slice())
        .u32s(&[sample.cpu, 0])
        .u64s(&[period]);
    if optional.chains {
        body = body.u64s(&[chain.len() as u64]).u64s(chain);
    }
    let misc = match mode {
        Mode::Kernel => MISC_KERNEL,
        Mode::User => MISC_USER,
        _ => MISC_HYPERVISOR,
    };
    body.record(RECORD_SAMPLE, misc)
}

pub fn comm(thread: Thread, name: &str) -> Vec<u8> {
    Bytes::default().u32s(&[thread.pid, thread.tid]).text(name).record(RECORD_COMM, 0)
}

/// Names a range of the kernel, or with `None` takes its name away.
pub fn ksymbol(range: &Range<u64>, name: Option<&str>) -> Vec<u8> {
    let flags = if name.is_some() { 0 } else { KSYMBOL_UNREGISTER };
    Bytes::default()
        .u64s(&[range.start])
        .u32s(&[to_u32(range.end - range.start)])
        .u16s(&[KSYMBOL_TYPE_OOL, flags])
        .text(name.unwrap_or_default())
        .record(RECORD_KSYMBOL, 0)
}

/// Without a kernel map, `perf report` warns that it cannot name kernel samples. This one covers an
/// address that no frame has.
pub fn kernel_map() -> Vec<u8> {
    let body = Bytes::default().u32s(&[u32::MAX, 0]).u64s(&[CONTEXT_MAX, 1, CONTEXT_MAX]);
    body.text("[kernel.kallsyms]_text").record(RECORD_MMAP, MISC_KERNEL)
}

/// Maps a file into a thread's process, in place of whatever was in `range`.
pub fn mmap(thread: Thread, range: &Range<u64>, offset: u64, file: &str, id: &[u8]) -> Vec<u8> {
    let mut identity = [0; 4 + BUILD_ID_BYTES];
    let mut misc = MISC_USER;
    if let (1..=BUILD_ID_BYTES, Ok(size)) = (id.len(), u8::try_from(id.len())) {
        identity[0] = size;
        identity[4..][..id.len()].copy_from_slice(id);
        misc |= MISC_MMAP_BUILD_ID;
    }
    Bytes::default()
        .u32s(&[thread.pid, thread.tid])
        .u64s(&[range.start, range.end - range.start, offset])
        .raw(&identity)
        .u32s(&[PROT_READ_EXEC, MAP_PRIVATE])
        .text(file)
        .record(RECORD_MMAP2, misc)
}

/// Says that no earlier record follows.
pub fn finished_round() -> Vec<u8> {
    Bytes::default().record(RECORD_FINISHED_ROUND, 0)
}

fn to_u32(size: u64) -> u32 {
    size.try_into().expect("counts, names and spans are bounded")
}

#[derive(Default)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn u16s(self, values: &[u16]) -> Self {
        values.iter().fold(self, |bytes, value| bytes.raw(&value.to_le_bytes()))
    }

    pub fn u32s(self, values: &[u32]) -> Self {
        values.iter().fold(self, |bytes, value| bytes.raw(&value.to_le_bytes()))
    }

    pub fn u64s(self, values: &[u64]) -> Self {
        values.iter().fold(self, |bytes, value| bytes.raw(&value.to_le_bytes()))
    }

    /// A C string, padded to 8 bytes. perf prints it to terminals as it is, so it is escaped here.
    pub fn text(self, text: &str) -> Self {
        let text = printable(text);
        let length = text.floor_char_boundary(NAME_BYTES);
        self.raw(&text.as_bytes()[..length]).raw(&[0; 8][length % 8..])
    }

    fn record(self, kind: u32, misc: u16) -> Vec<u8> {
        let size = (8 + self.0.len()).try_into().expect("the deepest stack takes 16 KiB");
        Self(Vec::with_capacity(8 + self.0.len())).u32s(&[kind]).u16s(&[misc, size]).raw(&self.0).0
    }
}
