//! The ring into which BPF programs write on one thread's behalf.

use std::io;

use perf_event_open_sys::bindings as perf;
use zerocopy::IntoBytes;

use super::ring::{Ring, is_in_guest};
use super::{PerfEvent, attributes};
use crate::Counter;

/// A VM's rings share this much locked memory, as far as their bounds allow. A sample with its
/// stacks takes about 5 KiB, so the largest ring outlasts a reader that stalls for seconds.
const ALL_BYTES: usize = 256 << 20;
const LEAST_BYTES: usize = 2 << 20;
const MOST_BYTES: usize = 32 << 20;

/// The event that `bpf_perf_event_output` takes.
#[derive(Debug)]
pub struct BpfOutput {
    event: PerfEvent,
    ring: Ring,
    has_callers: bool,
    words: Vec<u64>,
}

/// What a program has sent, with what perf knew at that moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct BpfSample<'a> {
    /// When, on [`monotonic_ns`](crate::monotonic_ns).
    pub time_ns: u64,
    /// The guest's instruction pointer, unless the host's own code was running.
    pub guest_ip: Option<u64>,
    /// The stack of the host's kernel, innermost first, if it was asked for.
    pub host_kernel: &'a [u64],
    /// Where the thread was in its own program, if that was asked for.
    pub host_user: Option<u64>,
    /// The program's bytes, with some padding.
    pub bytes: &'a [u8],
    /// How many found the ring full since the last one.
    pub lost: u64,
}

impl BpfOutput {
    /// Opens it for `thread`, which runs one of so many `vcpus`. With `has_callers`, samples have
    /// the host's stack.
    pub fn open(thread: u32, has_callers: bool, vcpus: usize) -> io::Result<Self> {
        let counter = Counter::new(perf::PERF_TYPE_SOFTWARE, perf::PERF_COUNT_SW_BPF_OUTPUT.into());
        let mut attr = attributes(counter, true, true, false);
        attr.__bindgen_anon_1.sample_period = 1;
        // Asking for the address is what makes KVM fetch it from Intel's VMCS.
        Ring::ask_for_fields(&mut attr, false);
        let callers = if has_callers { perf::PERF_SAMPLE_CALLCHAIN } else { 0 };
        attr.sample_type |= u64::from(perf::PERF_SAMPLE_RAW | callers);
        let event = PerfEvent::on_thread(thread, None, attr)?;
        let bytes = (ALL_BYTES / vcpus.next_power_of_two()).clamp(LEAST_BYTES, MOST_BYTES);
        // Without the right to lock memory, only small rings are allowed.
        let open = |bytes| Ring::with_room(&event.file, bytes);
        let ring = open(bytes).or_else(|_| open(LEAST_BYTES))?;
        Ok(Self { event, ring, has_callers, words: Vec::new() })
    }

    /// The event, for a [`Map`](crate::bpf::Map).
    pub fn event(&self) -> &PerfEvent {
        &self.event
    }

    /// Takes the samples that are there now, oldest first.
    pub fn drain(&mut self, mut visit: impl FnMut(BpfSample<'_>)) {
        let mut lost = 0;
        self.ring.take_each(&mut self.words, |kind, misc, words| match (kind, words) {
            (perf::PERF_RECORD_LOST, &[_, samples, ..]) => lost += samples,
            (perf::PERF_RECORD_SAMPLE, &[ip, time_ns, ref rest @ ..]) => {
                let (callers, rest) = match rest {
                    [count, rest @ ..] if self.has_callers => {
                        rest.split_at(rest.len().min((*count).try_into().unwrap_or(0)))
                    }
                    _ => (&[][..], rest),
                };
                let mut parts = callers.splitn(2, |&it| it == perf::PERF_CONTEXT_USER);
                visit(BpfSample {
                    time_ns,
                    guest_ip: is_in_guest(misc).then_some(ip),
                    // A word that says whose they are comes first.
                    host_kernel: parts.next().and_then(|it| it.get(1..)).unwrap_or_default(),
                    host_user: parts.next().and_then(|it| it.first().copied()),
                    bytes: rest.as_bytes().get(size_of::<u32>()..).unwrap_or_default(),
                    lost: std::mem::take(&mut lost),
                });
            }
            _ => {}
        });
    }
}
