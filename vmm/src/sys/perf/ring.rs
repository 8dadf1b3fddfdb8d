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
use tprof_introspect::memory::VirtAddr;

/// The fields that [`Ring::drain`] expects in a sample.
pub(super) const SAMPLE_TYPE: u64 = (perf::PERF_SAMPLE_IP | perf::PERF_SAMPLE_TIME) as u64;
/// Room for 5,461 samples. It counts against the user's locked memory.
const DATA_BYTES: usize = 128 << 10;
const WORD: usize = size_of::<u64>();

/// What the host's interrupt found a thread doing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HostSample {
    /// When, on [`monotonic_ns`](crate::monotonic_ns).
    pub time_ns: u64,
    /// The guest's instruction pointer, unless the host's own code was running.
    pub guest_ip: Option<VirtAddr>,
    /// Whether the guest was running unprivileged code.
    pub is_user: bool,
}

/// What the kernel says that it has left out of a ring.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Omitted {
    /// Samples that found the ring full.
    pub lost: u64,
    /// The times that it stopped the event until its next tick, for overflowing too often.
    pub throttles: u64,
}

#[derive(Debug)]
pub(super) struct Ring {
    start: *const AtomicU64,
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    pub(super) fn map(event: &File) -> io::Result<Self> {
        // SAFETY: sysconf takes no pointer.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        let bytes = usize::try_from(page).map_err(io::Error::other)? + DATA_BYTES;
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, event.as_raw_fd());
        // SAFETY: the kernel chooses the place, so nothing of ours is replaced.
        match unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, fd, 0) } {
            libc::MAP_FAILED => {
                let error = io::Error::last_os_error();
                Err(io::Error::other(format!("no memory for a ring ({error}); raise ulimit -l")))
            }
            start => Ok(Self { start: start.cast(), bytes }),
        }
    }

    pub(super) fn drain(&mut self, mut visit: impl FnMut(HostSample)) -> Omitted {
        // SAFETY: the mapping is this long, aligned to a page, and lasts as long as `self`.
        let words = unsafe { slice::from_raw_parts(self.start, self.bytes / WORD) };
        let (control, data) = words.split_at((self.bytes - DATA_BYTES) / WORD);
        let head = control[offset_of!(Control, data_head) / WORD].load(Acquire);
        let tail = &control[offset_of!(Control, data_tail) / WORD];
        let (mut at, mut omitted) = (tail.load(Relaxed), Omitted::default());
        while at < head {
            let first = usize::try_from(at % DATA_BYTES as u64).unwrap_or_default() / WORD;
            let word = |index: usize| data[(first + index) % data.len()].load(Relaxed);
            let (kind, misc, size): (u32, u16, u16) = {
                let [a, b, c, d, e, f, g, h] = word(0).to_ne_bytes();
                let short = u16::from_ne_bytes;
                (u32::from_ne_bytes([a, b, c, d]), short([e, f]), short([g, h]))
            };
            match kind {
                perf::PERF_RECORD_SAMPLE => {
                    let mode = u32::from(misc) & perf::PERF_RECORD_MISC_CPUMODE_MASK;
                    let is_user = mode == perf::PERF_RECORD_MISC_GUEST_USER;
                    let in_guest = is_user || mode == perf::PERF_RECORD_MISC_GUEST_KERNEL;
                    let guest_ip = in_guest.then(|| VirtAddr(word(1)));
                    visit(HostSample { time_ns: word(2), guest_ip, is_user });
                }
                perf::PERF_RECORD_LOST => omitted.lost += word(2),
                perf::PERF_RECORD_THROTTLE => omitted.throttles += 1,
                _ => {}
            }
            at += u64::from(size).max(WORD as u64);
        }
        tail.store(head, Release);
        omitted
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives `drain`.
        unsafe { libc::munmap(self.start.cast_mut().cast(), self.bytes) };
    }
}
