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
        let data_bytes = if has_host_pc { 2 * DATA_BYTES } else { DATA_BYTES };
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
            start => Ok(Self { start: start.cast(), bytes, data_bytes, has_host_pc }),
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

    /// From the tail up to `head`.
    fn records(&self, head: u64) -> impl Iterator<Item = Record> {
        let data = &self.words()[(self.bytes - self.data_bytes) / WORD..];
        let mut at = self.control(offset_of!(Control, data_tail)).load(Relaxed);
        std::iter::from_fn(move || {
            let first = usize::try_from((at < head).then_some(at)?).ok()? / WORD;
            let word = |index: usize| data[(first + index) % data.len()].load(Relaxed);
            let (kind, misc, size): (u32, u16, u16) = {
                let [a, b, c, d, e, f, g, h] = word(0).to_ne_bytes();
                let short = u16::from_ne_bytes;
                (u32::from_ne_bytes([a, b, c, d]), short([e, f]), short([g, h]))
            };
            at += u64::from(size).max(WORD as u64);
            Some(match kind {
                perf::PERF_RECORD_SAMPLE => {
                    let mode = u32::from(misc) & perf::PERF_RECORD_MISC_CPUMODE_MASK;
                    let is_user = mode == perf::PERF_RECORD_MISC_GUEST_USER;
                    let in_guest = is_user || mode == perf::PERF_RECORD_MISC_GUEST_KERNEL;
                    let guest_ip = in_guest.then(|| word(1));
                    // The registers follow a word that names their ABI.
                    let host_pc = self.has_host_pc.then(|| word(4));
                    Record::Sample(HostSample { time_ns: word(2), guest_ip, is_user, host_pc })
                }
                perf::PERF_RECORD_LOST => Record::Lost(word(2)),
                perf::PERF_RECORD_THROTTLE => Record::Throttle(word(1)),
                perf::PERF_RECORD_UNTHROTTLE => Record::Unthrottle(word(1)),
                _ => Record::Other,
            })
        })
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives `self`.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.bytes) };
    }
}
