//! The ring into which the host's kernel writes an event's samples: perf_event_open(2), "MMAP
//! layout".
//!
//! A control page is followed by records, each a whole number of 64-bit words. The kernel moves the
//! head and we move the tail, and it overwrites nothing that we have not passed.

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{io, ptr, slice};

use perf_event_open_sys::bindings::{self as perf, perf_event_mmap_page as Control};

/// Room for 5,461 samples. It counts against the user's locked memory.
const DATA_BYTES: usize = 128 << 10;
/// `PERF_REG_ARM64_PC`.
const ARM64_PC: u32 = 32;
const WORD: usize = size_of::<u64>();
/// A throttled event starts again at the host's next tick. In any longer pause its thread slept.
const LONGEST_TICK_NS: u64 = 10_000_000;

/// What the host's interrupt found a thread doing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostSample {
    /// When, on [`monotonic_ns`](crate::monotonic_ns).
    pub time_ns: u64,
    /// The guest's instruction pointer, unless the host's own code was running.
    pub guest_ip: Option<u64>,
    /// Whether the guest was running unprivileged code. On x86 it may be stale before Linux 6.7.
    pub is_user: bool,
    /// Where the host took the interrupt, if the ring was asked for that.
    pub host_pc: Option<u64>,
}

/// What a ring holds at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// The samples in it.
    pub samples: u64,
    /// Those that found it full.
    pub lost: u64,
    /// For how long the kernel had stopped the event, for overflowing too often.
    pub throttled_ns: u64,
    head: u64,
}

/// A `struct perf_event_header`.
#[derive(zerocopy::FromBytes)]
#[repr(C)]
struct Header {
    kind: u32,
    misc: u16,
    size: u16,
}

pub(super) fn is_in_guest(misc: u16) -> bool {
    let mode = u32::from(misc) & perf::PERF_RECORD_MISC_CPUMODE_MASK;
    matches!(mode, perf::PERF_RECORD_MISC_GUEST_USER | perf::PERF_RECORD_MISC_GUEST_KERNEL)
}

enum Record {
    Sample(HostSample),
    Lost(u64),
    /// Both have their time.
    Throttle(u64),
    Unthrottle(u64),
    Other,
}

#[derive(Debug)]
pub(super) struct Ring {
    start: *const AtomicU64,
    bytes: usize,
    data_bytes: usize,
    has_host_pc: bool,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    /// Asks for the fields that [`Self::drain`] expects in a sample. Only arm64 has a `host_pc`.
    pub(super) fn ask_for_fields(attr: &mut perf::perf_event_attr, has_host_pc: bool) {
        attr.sample_type = (perf::PERF_SAMPLE_IP | perf::PERF_SAMPLE_TIME).into();
        attr.clockid = libc::CLOCK_MONOTONIC;
        attr.set_use_clockid(1);
        if has_host_pc {
            attr.sample_type |= u64::from(perf::PERF_SAMPLE_REGS_INTR);
            attr.sample_regs_intr = 1 << ARM64_PC;
        }
    }

    pub(super) fn map(event: &File, has_host_pc: bool) -> io::Result<Self> {
        // A sample then has five words, not three.
        let mut ring =
            Self::with_room(event, if has_host_pc { 2 * DATA_BYTES } else { DATA_BYTES })?;
        ring.has_host_pc = has_host_pc;
        Ok(ring)
    }

    pub(super) fn with_room(event: &File, data_bytes: usize) -> io::Result<Self> {
        // SAFETY: sysconf takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        let bytes = usize::try_from(page).map_err(io::Error::other)? + data_bytes;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, event.as_raw_fd());
        // SAFETY: the kernel chooses the place, so nothing of ours is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, fd, 0) } {
            libc::MAP_FAILED => {
                let error = io::Error::last_os_error();
                Err(io::Error::other(format!("no memory for a ring ({error}); raise ulimit -l")))
            }
            start => Ok(Self { start: start.cast(), bytes, data_bytes, has_host_pc: false }),
        }
    }

    pub(super) fn backlog(&self) -> Backlog {
        let head = self.control(offset_of!(Control, data_head)).load(Acquire);
        let (mut backlog, mut stopped_at) = (Backlog { head, ..Backlog::default() }, None);
        for record in self.records(head) {
            match record {
                Record::Sample(_) => backlog.samples += 1,
                Record::Lost(samples) => backlog.lost += samples,
                Record::Throttle(time) => stopped_at = Some(time),
                Record::Unthrottle(time) => {
                    let stopped_ns = stopped_at.take().map_or(0, |it| time.saturating_sub(it));
                    backlog.throttled_ns += stopped_ns.min(LONGEST_TICK_NS);
                }
                Record::Other => {}
            }
        }
        backlog
    }

    pub(super) fn drain(&mut self, backlog: Backlog, mut visit: impl FnMut(HostSample)) {
        for record in self.records(backlog.head) {
            if let Record::Sample(sample) = record {
                visit(sample);
            }
        }
        self.control(offset_of!(Control, data_tail)).store(backlog.head, Release);
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is this long, aligned to a page, and lasts as long as `self`.
        unsafe { slice::from_raw_parts(self.start, self.bytes / WORD) }
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        &self.words()[offset / WORD]
    }

    /// Takes out the records that are there now. `visit` gets the kind and the `misc` of each, and
    /// its other words, which are copied to `buffer`.
    pub(super) fn take_each(
        &mut self,
        buffer: &mut Vec<u64>,
        mut visit: impl FnMut(u32, u16, &[u64]),
    ) {
        let head = self.control(offset_of!(Control, data_head)).load(Acquire);
        for (Header { kind, misc, size }, at) in self.headers(head) {
            buffer.clear();
            buffer.extend((1..usize::from(size) / WORD).map(|index| self.word(at, index)));
            self.control(offset_of!(Control, data_tail)).store(at + u64::from(size), Release);
            visit(kind, misc, buffer);
        }
    }

    /// Word number `index` of the record that is `at` this many bytes.
    fn word(&self, at: u64, index: usize) -> u64 {
        let data = &self.words()[(self.bytes - self.data_bytes) / WORD..];
        let first = usize::try_from(at).unwrap_or_default() / WORD;
        data[(first + index) & (data.len() - 1)].load(Relaxed)
    }

    /// From the tail up to `head`, each with its place.
    fn headers(&self, head: u64) -> impl Iterator<Item = (Header, u64)> {
        let mut next = self.control(offset_of!(Control, data_tail)).load(Relaxed);
        std::iter::from_fn(move || {
            let at = Some(next).filter(|&at| at < head)?;
            let header: Header = zerocopy::transmute!(self.word(at, 0));
            next += u64::from(header.size).max(WORD as u64);
            Some((header, at))
        })
    }

    fn records(&self, head: u64) -> impl Iterator<Item = Record> {
        self.headers(head).map(|(Header { kind, misc, .. }, at)| {
            let word = |index| self.word(at, index);
            match kind {
                perf::PERF_RECORD_SAMPLE => {
                    let mode = u32::from(misc) & perf::PERF_RECORD_MISC_CPUMODE_MASK;
                    let is_user = mode == perf::PERF_RECORD_MISC_GUEST_USER;
                    let guest_ip = is_in_guest(misc).then(|| word(1));
                    // The registers follow a word that names their ABI.
                    let host_pc = self.has_host_pc.then(|| word(4));
                    Record::Sample(HostSample { time_ns: word(2), guest_ip, is_user, host_pc })
                }
                perf::PERF_RECORD_LOST => Record::Lost(word(2)),
                perf::PERF_RECORD_THROTTLE => Record::Throttle(word(1)),
                perf::PERF_RECORD_UNTHROTTLE => Record::Unthrottle(word(1)),
                _ => Record::Other,
            }
        })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives `self`.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.bytes) };
    }
}
