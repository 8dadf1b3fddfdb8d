//! The rings and totals of one profile, and the loop that turns them into batches.

mod interner;
mod jit;
mod steal;
mod tally;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use tprof_profile::{Batch, Totals};
use tprof_sys::monotonic_ns;

use self::interner::Interner;
use self::steal::{CpuTimes, StealTime};
pub(crate) use self::tally::{EventTally, Tally};
use crate::capture::Guest;
use crate::event_source::EventSource;
use crate::ring;

const DRAIN_PERIOD: Duration = Duration::from_millis(100);

/// What the drain thread produces.
#[derive(Debug)]
pub enum Output {
    /// The next part of the profile.
    Batch(Box<Batch>),
    /// A line for the user.
    Notice(String),
}

/// For how long sampling has been on.
#[derive(Default)]
struct Stopwatch {
    past_ns: u64,
    since: Option<u64>,
}

impl Stopwatch {
    fn read(&self) -> u64 {
        self.past_ns + self.since.map_or(0, |since| monotonic_ns() - since)
    }
}

/// Collects the samples of all vCPUs, whatever their source. It starts switched off.
pub(crate) struct Collector {
    pub(crate) sources: Vec<EventSource>,
    pub(crate) guest: Arc<Guest>,
    epoch_ns: u64,
    on: AtomicBool,
    stopwatch: Mutex<Stopwatch>,
    tallies: Vec<Tally>,
    /// The last report of [`Self::report_cpu_time`], until the drain thread has taken it.
    cpu_times: Mutex<Option<CpuTimes>>,
    drain_thread: OnceLock<thread::Thread>,
    /// One for each vCPU, and then one for `off-cpu` if that is sampled.
    writers: Mutex<Vec<Option<ring::Writer>>>,
    readers: Mutex<Vec<ring::Reader>>,
}

impl Collector {
    /// Sample times count from this call.
    pub(crate) fn new(sources: Vec<EventSource>, guest: Arc<Guest>, cpus: u8) -> Self {
        let off_cpu = sources.iter().filter(|it| it.is_off_cpu()).count();
        let rings = (0..usize::from(cpus) + off_cpu).map(|_| ring::new());
        let (writers, readers) = rings.map(|(writer, reader)| (Some(writer), reader)).unzip();
        Self {
            sources,
            guest,
            epoch_ns: monotonic_ns(),
            on: AtomicBool::new(false),
            stopwatch: Mutex::default(),
            tallies: (0..cpus).map(|_| Tally::default()).collect(),
            cpu_times: Mutex::default(),
            drain_thread: OnceLock::new(),
            writers: Mutex::new(writers),
            readers: Mutex::new(readers),
        }
    }

    /// The ring and the totals of vCPU `index`. Each has one writer, so this succeeds only once.
    pub(crate) fn take_vcpu(&self, index: u8) -> io::Result<(ring::Writer, &Tally)> {
        let ring = self.writers.lock().get_mut(usize::from(index)).and_then(Option::take);
        Ok((ring.ok_or(io::ErrorKind::AlreadyExists)?, &self.tallies[usize::from(index)]))
    }

    /// The number of the event `off-cpu` and its ring, if it is sampled. This succeeds only once.
    pub(crate) fn take_off_cpu(&self) -> Option<(usize, ring::Writer)> {
        let event = self.sources.iter().position(EventSource::is_off_cpu)?;
        Some((event, self.writers.lock().get_mut(self.tallies.len())?.take()?))
    }

    /// The totals of `event` for each vCPU.
    pub(crate) fn tallies_of(&self, event: usize) -> Vec<&EventTally> {
        self.tallies.iter().map(|it| &it.events[event]).collect()
    }

    /// For how long sampling has been on.
    pub(crate) fn time_on_ns(&self) -> u64 {
        self.stopwatch.lock().read()
    }

    /// Converts from [`monotonic_ns`] to the profile's time.
    pub(crate) fn sample_time(&self, now_ns: u64) -> u64 {
        now_ns.saturating_sub(self.epoch_ns)
    }

    /// Starts or stops sampling, and calls `on_change` before any other switch can return.
    pub(crate) fn switch(&self, on: bool, on_change: impl FnOnce()) {
        let mut stopwatch = self.stopwatch.lock();
        *stopwatch = Stopwatch { past_ns: stopwatch.read(), since: on.then(monotonic_ns) };
        if self.on.swap(on, SeqCst) != on {
            on_change();
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.on.load(SeqCst)
    }

    pub(crate) fn report_cpu_time(&self, real_ns: u64) {
        *self.cpu_times.lock() = Some(CpuTimes::new(real_ns));
        if let Some(thread) = self.drain_thread.get() {
            thread.unpark();
        }
    }

    /// Empties the rings into `emit` at short intervals, and once more when `done` hangs up. Each
    /// time, the source may `amend` the totals and return notices. A notice is emitted only once.
    pub(crate) fn drain(
        &self,
        done: &Receiver<()>,
        mut amend: impl FnMut(&mut Totals) -> Vec<String>,
        mut emit: impl FnMut(Output),
    ) {
        let mut rings = self.readers.lock();
        for ring in rings.iter() {
            ring.wake_this_thread();
        }
        self.drain_thread.get_or_init(thread::current);
        let (mut interner, mut steal) = (Interner::new(&self.guest), StealTime::new());
        let (mut events, mut totals, mut emitted) = (Vec::new(), None, Vec::new());
        let (mut is_lowered, mut running) = (false, true);
        while running {
            thread::park_timeout(DRAIN_PERIOD);
            running = done.try_recv() == Err(TryRecvError::Empty);
            for (cpu, ring) in (0..).zip(rings.iter_mut()) {
                ring.drain(cpu, &mut interner);
            }
            let mut batch = interner.take();
            let now: Vec<_> = self.sources.iter().map(EventSource::record).collect();
            if now != events {
                batch.events.clone_from(&now);
                self.newly_silent(&events).map(Output::Notice).for_each(&mut emit);
                events = now;
            }
            let mut sum = self.remove_stolen_time(&mut steal, &mut batch, &interner);
            if !is_lowered && let Some(notice) = self.lowered_rate(&sum) {
                is_lowered = true;
                emit(Output::Notice(notice));
            }
            for (event, lost) in sum.events.iter_mut().zip(interner.lost) {
                event.lost += lost;
            }
            for notice in amend(&mut sum) {
                if !emitted.contains(&notice) {
                    emitted.push(notice.clone());
                    emit(Output::Notice(notice));
                }
            }
            sum.duration_ns = self.time_on_ns();
            if totals.as_ref() != Some(&sum) {
                batch.totals = Some(totals.insert(sum).clone());
            }
            if batch != Batch::default() {
                emit(Output::Batch(Box::new(batch)));
            }
        }
    }

    /// Corrects the samples of `batch`, and returns the corrected totals.
    fn remove_stolen_time(
        &self,
        steal: &mut StealTime,
        batch: &mut Batch,
        interner: &Interner<'_>,
    ) -> Totals {
        let sum = Tally::sum(&self.tallies, self.sources.len());
        if let Some(times) = self.cpu_times.lock().take() {
            let slow_ns = self.tallies.iter().map(|it| it.slow_sampling_ns.get()).sum();
            steal.learn(times, sum.sampling_ns, slow_ns);
            for tally in &self.tallies {
                tally.slowdown.set(steal.slowdown());
            }
        }
        let is_cpu_time = |event: usize| self.sources[event].is_cpu_time();
        for event in (0..self.sources.len()).filter(|&event| is_cpu_time(event)) {
            steal.weigh(event, &mut batch.samples, |sample| interner.is_vmm(sample));
        }
        steal.correct(sum, is_cpu_time)
    }

    /// A notice, if samples have been unable to keep up for more than a moment.
    fn lowered_rate(&self, totals: &Totals) -> Option<String> {
        let mut events = self.sources.iter().zip(&totals.events);
        let (source, _) = events.find(|(source, it)| {
            let periods = it.count / source.record().period.max(1);
            !source.counts_only && it.throttled > (periods / 10).max(100)
        })?;
        Some(format!(
            "samples of {} cannot keep up; lowering the rate, and weighting each by its interval",
            source.event
        ))
    }

    /// Notices for the counters that were given up since `before` was recorded.
    fn newly_silent(&self, before: &[tprof_profile::Event]) -> impl Iterator<Item = String> {
        let changed = self.sources.iter().zip(before).filter(|(now, old)| now.record() != **old);
        changed.map(|(source, _)| {
            format!("the host's counter for {} opens but never fires; using a timer", source.event)
        })
    }
}
