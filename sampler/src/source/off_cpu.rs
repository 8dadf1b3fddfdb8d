//! Samples the threads that are not running, from a thread of ours, while the guest runs on.
//!
//! Each *round* lists the guest's threads. A thread's stack stands still while it waits, so it is
//! walked once for each wait, and kept until the thread has been switched again. If the thread runs
//! during the walk, the stack may be torn, and the sample goes without it.

use std::collections::hash_map::Entry;
use std::thread;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tprof_introspect::memory::{PhysicalMemory, VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{MAX_THREADS, ThreadReader, WaitState, Waiting};
use tprof_introspect::paging::{AddressSpace, Translate};
use tprof_introspect::unwind::Frame;
use tprof_sys::{monotonic_ns, thread_time_ns};

use super::pacer::{GUEST_SHARE, Pacer, Spacing, Weight};
use crate::capture::{Architecture, Capturer, Code, FrameSink};
use crate::drain::{Collector, EventTally};
use crate::ring::{PackedFrame, Writer};
use crate::settings::Settings;

/// The samples of one wait are merged into a record for this long, times the number of waits. That
/// keeps a profile to 5,000 records a second for threads that stay asleep, however many they are.
const MERGED_NS_PER_WAIT: u64 = 200_000;
/// Stacks are kept up to this many frames in all, which take 64 MiB.
const MAX_KEPT_FRAMES: usize = 1 << 22;
/// How often a list is read before it is taken as it is.
const TRIES: usize = 3;
/// How soon the start of sampling is noticed, if nobody unparks the thread.
const POLL: Duration = Duration::from_millis(10);

/// The guest's RAM, as this source needs it.
pub(crate) trait LiveRam: PhysicalMemory + Sized {
    /// Makes later reads see what the guest has written by now.
    fn refresh(&self) {}

    /// Adds the task and the stack of `thread` to the sample that has been begun. False if it is
    /// better to begin again.
    fn capture<A: Architecture<Paging: Translate>>(
        &mut self,
        capturer: &mut Capturer<'_, A>,
        paging: A::Paging,
        thread: &Waiting,
        ring: &mut Writer,
    ) -> bool {
        capturer.capture_waiting((self, paging), thread, ring);
        true
    }
}

/// What is to be recorded.
#[derive(Clone, Copy)]
pub(crate) struct OffCpuSettings {
    idle_threads: bool,
    has_builtin_init: bool,
    walks_stacks: bool,
}

impl OffCpuSettings {
    pub(crate) fn of(settings: &Settings) -> Self {
        let &Settings { idle_threads, is_of_command, counts_only, .. } = settings;
        Self { idle_threads, has_builtin_init: is_of_command, walks_stacks: !counts_only }
    }

    fn wants(self, thread: &Waiting) -> bool {
        let is_idle = thread.is_kernel_thread && thread.state == WaitState::Sleeping;
        self.idle_threads || !(is_idle || self.has_builtin_init && thread.is_init())
    }
}

/// A thread's present wait.
struct Wait {
    thread: Waiting,
    /// Leaf first, beginning with the state.
    frames: Box<[PackedFrame]>,
    is_cut: bool,
    /// Whether the stack was walked while it stood still, and may be used again.
    is_lasting: bool,
    /// The last round that found it.
    round: u64,
    /// What has not been sent yet: its first sample's time, its samples and their periods.
    since_ns: u64,
    samples: u64,
    periods: u64,
}

/// The source of the event `off-cpu`.
pub(crate) struct OffCpu<'a, A: Architecture, R> {
    settings: OffCpuSettings,
    ram: R,
    capturer: Capturer<'a, A>,
    output: Output<'a>,
    addresses: Vec<VirtAddr>,
    waits: FxHashMap<VirtAddr, Wait>,
    round: u64,
}

/// The ring and the totals.
struct Output<'a> {
    collector: &'a Collector,
    event: usize,
    ring: Writer,
    /// For each vCPU.
    tallies: Vec<&'a EventTally>,
}

impl<'a, A: Architecture<Paging: Translate>, R: LiveRam> OffCpu<'a, A, R> {
    /// `None` unless the event is sampled.
    pub(crate) fn new(collector: &'a Collector, settings: OffCpuSettings, ram: R) -> Option<Self> {
        let (event, ring) = collector.take_off_cpu()?;
        let output = Output { collector, event, ring, tallies: collector.tallies_of(event) };
        let (capturer, (addresses, waits, round)) =
            (Capturer::new(&collector.guest, true), Default::default());
        Some(Self { settings, ram, capturer, output, addresses, waits, round })
    }

    /// Samples until `is_over`. `tables` gives some that map the kernel, once they are known.
    ///
    /// Rounds are paced by the time for which sampling has been on, and take at most a quarter of it.
    pub(crate) fn run(
        mut self,
        tables: impl Fn() -> Option<A::Paging>,
        is_over: impl Fn() -> bool,
    ) {
        let collector = self.output.collector;
        let period = collector.sources[self.output.event].own_period.unwrap_or(1);
        let (mut pacer, mut cost_ns) = (Pacer::new(period, fastrand::Rng::new()), 0);
        pacer.restart(0, Spacing::of(0));
        while !is_over() {
            let now = collector.time_on_ns();
            let wait = Duration::from_nanos(pacer.due().saturating_sub(now));
            if !collector.is_on() {
                self.end_waits(|_| true);
                thread::park_timeout(POLL);
            } else if !wait.is_zero() {
                thread::park_timeout(wait);
            } else {
                let weight = pacer.advance(now, Spacing::of((1 + GUEST_SHARE) * cost_ns));
                let start_ns = thread_time_ns();
                if let Some((paging, threads)) = tables().zip(collector.guest.threads()) {
                    self.take_round(paging, threads, weight, &is_over);
                }
                cost_ns = (3 * cost_ns + thread_time_ns() - start_ns) / 4;
            }
        }
        self.end_waits(|_| true);
    }

    fn take_round(
        &mut self,
        paging: A::Paging,
        threads: ThreadReader<'_>,
        weight: Weight,
        is_over: &impl Fn() -> bool,
    ) {
        let time_ns = self.output.collector.sample_time(monotonic_ns());
        let merged_ns = MERGED_NS_PER_WAIT * self.waits.len() as u64;
        let mut addresses = std::mem::take(&mut self.addresses);
        for _ in 0..TRIES {
            self.ram.refresh();
            if threads.list(&AddressSpace::new(&self.ram, paging), &mut addresses) {
                break;
            }
        }
        self.round += 1;
        let mut kept_frames = 0;
        for &address in addresses.iter().take_while(|_| !is_over()) {
            let Some(mut wait) = self.find_wait(paging, threads, address, time_ns) else {
                continue;
            };
            // A corrupt list may have a thread twice.
            if std::mem::replace(&mut wait.round, self.round) != self.round {
                self.output.count(&mut wait, time_ns, weight);
            }
            kept_frames += wait.frames.len();
            let has_room = kept_frames <= MAX_KEPT_FRAMES && self.waits.len() < 2 * MAX_THREADS;
            let is_kept = wait.is_lasting && has_room;
            if !is_kept || time_ns - wait.since_ns >= merged_ns {
                self.output.send(&mut wait);
            }
            if is_kept {
                self.waits.insert(address, wait);
            }
        }
        self.addresses = addresses;
        let round = self.round;
        self.end_waits(|wait| wait.round != round);
    }

    /// The wait of the thread at `address`, if it is waiting and is wanted.
    fn find_wait(
        &mut self,
        paging: A::Paging,
        threads: ThreadReader<'_>,
        address: VirtAddr,
        time_ns: u64,
    ) -> Option<Wait> {
        let settings = self.settings;
        let read = |ram: &R| {
            threads
                .waiting(&AddressSpace::new(ram, paging), address)
                .filter(|it| settings.wants(it))
        };
        let thread = read(&self.ram)?;
        if let Entry::Occupied(known) = self.waits.entry(address) {
            let mut wait = known.remove();
            if wait.thread == thread {
                return Some(wait);
            }
            self.output.send(&mut wait);
        }
        // Nothing that was read before the thread's count of switches may go into its stack.
        self.ram.refresh();
        let ring = &mut self.output.ring;
        for _ in 0..TRIES {
            ring.begin(time_ns, 0);
            push_state(ring, &thread, &AddressSpace::new(&self.ram, paging));
            if !settings.walks_stacks || self.ram.capture(&mut self.capturer, paging, &thread, ring)
            {
                break;
            }
        }
        self.ram.refresh();
        let is_lasting = !ring.lacks_code()
            && threads.has_stood_still(&AddressSpace::new(&self.ram, paging), &thread);
        let frames =
            ring.sample.frames[..if is_lasting { ring.sample.frames.len() } else { 1 }].into();
        let is_cut = settings.walks_stacks && (ring.sample.is_cut || !is_lasting);
        Some(Wait {
            thread,
            frames,
            is_cut,
            is_lasting,
            round: 0,
            since_ns: 0,
            samples: 0,
            periods: 0,
        })
    }

    fn end_waits(&mut self, has_ended: impl Fn(&Wait) -> bool) {
        for (_, mut wait) in self.waits.extract_if(|_, wait| has_ended(wait)) {
            self.output.send(&mut wait);
        }
    }
}

fn push_state(ring: &mut Writer, thread: &Waiting, memory: &impl VirtualMemory) {
    let frame = Frame { address: VirtAddr(0), is_return: false };
    ring.push(frame, false, Some(Code::Wait(thread.state)), memory);
}

impl<'a> Output<'a> {
    /// The vCPU of `wait`, and its totals.
    fn cpu_of(&self, wait: &Wait) -> (u32, &'a EventTally) {
        let cpu = wait.thread.cpu;
        self.tallies.get(cpu as usize).map_or((0, self.tallies[0]), |&tally| (cpu, tally))
    }

    fn count(&self, wait: &mut Wait, time_ns: u64, weight: Weight) {
        if wait.samples == 0 {
            wait.since_ns = time_ns;
        }
        wait.samples += 1;
        wait.periods += weight.periods;
        let period = self.collector.sources[self.event].own_period.unwrap_or_default();
        let (_, tally) = self.cpu_of(wait);
        tally.count.add(weight.periods.saturating_mul(period));
        tally.throttled.add(weight.throttled);
    }

    /// Sends the samples that `wait` has gathered, as one record.
    fn send(&mut self, wait: &mut Wait) {
        let (samples, periods) =
            (std::mem::take(&mut wait.samples), std::mem::take(&mut wait.periods));
        if samples == 0 || self.collector.sources[self.event].counts_only {
            return;
        }
        let (cpu, tally) = self.cpu_of(wait);
        self.ring.begin(wait.since_ns, self.event);
        let sample = &mut self.ring.sample;
        (sample.weight, sample.periods, sample.cpu) = (Some(samples), Some(periods), Some(cpu));
        (sample.task, sample.is_cut) = (Some(wait.thread.task.into()), wait.is_cut);
        sample.frames.extend_from_slice(&wait.frames);
        if !self.ring.send_or_wait() {
            tally.lost.add(samples);
        }
    }
}
