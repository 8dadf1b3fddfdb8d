//! What the probes of one machine share, and the drain thread's loop.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{io, thread};

use serde::{Deserialize, Serialize};
use tprof_machine::Cpu;
use tprof_profile::{Batch, Totals};
use tprof_sys::{CoreKind, monotonic_ns};

use crate::breakpoints::Hooks;
use crate::drain::Interner;
use crate::event::{Measure, Retired};
use crate::exact::{Functions, Sleepers};
use crate::hook::Hook;
use crate::source::Source;
use crate::steal::{CpuTimes, StealTime};
use crate::tally::Tally;
use crate::{Event, EventError, Guest, Probe, ring};

/// A prime, so as not to be a multiple of any timer's rate.
pub const DEFAULT_RATE: u32 = 997;
/// The highest rate that a default period may aim at.
pub const MAX_RATE: u32 = 1_000_000;
/// The most events in one run.
pub const MAX_EVENTS: usize = 16;

const DRAIN_PERIOD: Duration = Duration::from_millis(100);

/// What to sample.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// Whether samples have their callers. They do by default.
    pub call_graph: bool,
    /// Whether, without `call_graph`, samples come from the host's perf ring where they can. That
    /// does not stop the guest, and tells neither tasks nor the names of user code.
    #[serde(default)]
    pub flat: bool,
    pub(crate) events: Vec<Event>,
    pub(crate) rate: u32,
    /// Whether only totals are wanted, and no samples.
    pub counts_only: bool,
    /// Whether, with `counts_only`, one-frame samples are to tell each task's part of the totals.
    #[serde(default)]
    pub by_task: bool,
    /// Whether instructions, cycles and branches are counted by stepping the guest.
    #[serde(default)]
    pub exact: bool,
    /// The function outside of which nothing is stepped. It needs `exact`.
    pub within: Option<String>,
    /// The function whose first entry is [`Moment::Start`](crate::Moment::Start).
    pub start_on: Option<String>,
    /// The function whose first entry is [`Moment::Stop`](crate::Moment::Stop).
    pub stop_on: Option<String>,
    #[serde(default)]
    pub(crate) hooks: Vec<Hook>,
    /// Empty unless calls are sampled.
    #[serde(default)]
    pub(crate) functions: Functions,
}

impl Settings {
    /// Samples `events`, by default `rate` times a second.
    pub fn new(events: Vec<Event>, rate: u32) -> Result<Self, Error> {
        if !(1..=MAX_EVENTS).contains(&events.len()) {
            return Err(Error::EventCount(events.len()));
        }
        Ok(Self {
            call_graph: true,
            flat: false,
            events,
            rate: rate.clamp(1, MAX_RATE),
            counts_only: false,
            by_task: false,
            exact: false,
            within: None,
            start_on: None,
            stop_on: None,
            hooks: Vec::new(),
            functions: Functions::default(),
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let needs_steps = |event: &&Event| matches!(event.measure, Measure::Stepped(_));
        match (self.exact, self.events.iter().find(needs_steps)) {
            (false, Some(event)) => Err(Error::NeedsExact(event.name.clone())),
            (false, None) if self.within.is_some() => Err(Error::NeedsExact("--within".into())),
            (true, _) if self.events.iter().all(|it| it.retired().is_none()) => {
                Err(Error::NothingExact)
            }
            _ => Ok(()),
        }
    }

    /// The event that makes this a profile of calls.
    pub(crate) fn sampled_calls(&self) -> Option<&Event> {
        self.events.iter().find(|it| !self.counts_only && it.retired() == Some(Retired::Call))
    }

    /// The events, and the instructions that a profile of calls needs for its costs.
    fn recorded_events(&self) -> Result<Vec<Event>, Error> {
        let implied = self.sampled_calls().map(Event::as_instructions);
        let implied = implied.filter(|new| self.events.iter().all(|it| it.counter != new.counter));
        let events: Vec<_> = self.events.iter().cloned().chain(implied).collect();
        if events.len() > MAX_EVENTS { Err(Error::EventCount(events.len())) } else { Ok(events) }
    }
}

/// Why sampling cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing here can count an event.
    #[error("cannot {verb} {event}: {why}")]
    Uncountable {
        /// What was to be done with it.
        verb: &'static str,
        /// The event's name.
        event: String,
        /// The host's reason.
        why: String,
    },
    /// An event is not one of the guest's architecture.
    #[error(transparent)]
    Event(#[from] EventError),
    /// There are no events, or too many.
    #[error("{0} events were asked for; a run takes from 1 to {MAX_EVENTS}")]
    EventCount(usize),
    /// An event or option has no meaning unless the guest is stepped.
    #[error("{0} needs the guest to be stepped; add --exact")]
    NeedsExact(String),
    /// Stepping was asked for, and would count nothing.
    #[error("--exact counts none of these events; add instructions, branches or calls")]
    NothingExact,
    /// No function has this name.
    #[error("the kernel has no function {name:?}; did you mean {nearest:?}?")]
    NoFunction {
        /// As it was written.
        name: String,
        /// The function whose name is most like it.
        nearest: String,
    },
    /// No function has any name.
    #[error("cannot find {0:?}: the kernel has no symbols; give them with --symbols")]
    NoSymbols(String),
    /// The function is in Linux's start-up code.
    #[error(
        "cannot watch {0:?}: Linux frees its code after booting; name a function that it calls"
    )]
    Freed(String),
    /// The names stand for too many functions.
    #[error("these names stand for {asked} functions; a run watches at most {most}")]
    ProbeCount {
        /// How many they stand for.
        asked: usize,
        /// The limit.
        most: usize,
    },
    /// The settings name functions, and have not been through [`Settings::resolve`].
    #[error("the functions to watch have not been looked up; call Settings::resolve")]
    Unresolved,
}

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

/// Samples the vCPUs of one machine. It starts switched off.
pub struct Sampler {
    pub(crate) sources: Vec<Source>,
    pub(crate) epoch_ns: u64,
    pub(crate) guest: Arc<Guest>,
    pub(crate) call_graph: bool,
    pub(crate) hooks: Hooks,
    pub(crate) functions: Functions,
    pub(crate) sleepers: Sleepers,
    cores: Option<CoreKind>,
    notices: Vec<String>,
    on: AtomicBool,
    stopwatch: Mutex<Stopwatch>,
    tallies: Vec<Tally>,
    /// The last report of [`Self::report_cpu_time`], until the drain thread has taken it.
    cpu_times: Mutex<Option<CpuTimes>>,
    drain_thread: OnceLock<thread::Thread>,
    producers: Mutex<Vec<Option<ring::Writer>>>,
    consumers: Mutex<Vec<ring::Reader>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Sampler {
    /// Chooses each event's source. Sample times count from this call.
    pub fn new(
        settings: Settings,
        guest: Arc<Guest>,
        cpus: u8,
        clock_hz: u64,
    ) -> Result<Self, Error> {
        settings.check()?;
        if settings.names_functions() && settings.hooks.is_empty() {
            return Err(Error::Unresolved);
        }
        let mut cores = CoreKind::of_host();
        let (mut sources, mut notices) = (Vec::new(), Vec::new());
        for mut event in settings.recorded_events()? {
            event.check_fit()?;
            if let Some(kind) = &cores
                && !(settings.exact && event.retired().is_some())
            {
                event.aim(kind)?;
            }
            let (mut source, mut notice) = Source::choose(event, &settings, clock_hz)?;
            if settings.flat && !settings.call_graph && !settings.counts_only {
                notice = source.try_ring(cpus, &guest);
            }
            sources.push(source);
            notices.extend(notice);
        }
        let on_pmu = |it: &Source| it.counter_period.is_some() && !it.event.counter.is_software();
        cores = cores.filter(|_| sources.iter().any(on_pmu));
        notices.extend(cores.iter().map(CoreKind::notice));
        let rings = (0..cpus).map(|_| ring::new());
        let (producers, consumers) = rings.map(|(input, output)| (Some(input), output)).unzip();
        Ok(Self {
            sources,
            epoch_ns: monotonic_ns(),
            call_graph: settings.call_graph && !settings.counts_only,
            guest,
            hooks: Hooks::new(&settings.hooks),
            functions: settings.functions,
            sleepers: Sleepers::new(),
            cores,
            notices,
            on: AtomicBool::new(false),
            stopwatch: Mutex::default(),
            tallies: (0..cpus).map(|_| Tally::default()).collect(),
            cpu_times: Mutex::default(),
            drain_thread: OnceLock::new(),
            producers: Mutex::new(producers),
            consumers: Mutex::new(consumers),
        })
    }

    /// The observer of vCPU `index`. Call it once, on that vCPU's thread.
    pub fn probe(&self, index: u8, cpu: &Cpu) -> io::Result<Probe<'_>> {
        if let Some(kind) = &self.cores {
            kind.confine()?;
        }
        let ring = self.take_ring(index)?;
        Probe::new(self, index, &self.tallies[usize::from(index)], ring, cpu)
    }

    pub(crate) fn take_ring(&self, index: u8) -> io::Result<ring::Writer> {
        let ring = lock(&self.producers).get_mut(usize::from(index)).and_then(Option::take);
        Ok(ring.ok_or(io::ErrorKind::AlreadyExists)?)
    }

    /// Starts or stops sampling. Each probe follows before its vCPU next enters the guest.
    pub fn switch(&self, on: bool) {
        let mut stopwatch = lock(&self.stopwatch);
        *stopwatch = Stopwatch { past_ns: stopwatch.read(), since: on.then(monotonic_ns) };
        if self.on.swap(on, SeqCst) != on {
            self.sleepers.clear();
        }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.on.load(SeqCst)
    }

    /// On an emulated host, says for how long its CPUs have really run. Call it more than ten
    /// times a second, and the time that was stolen from them is left out of the profile.
    pub fn report_cpu_time(&self, real_ns: u64) {
        *lock(&self.cpu_times) = Some(CpuTimes::new(real_ns));
        if let Some(thread) = self.drain_thread.get() {
            thread.unpark();
        }
    }

    /// Empties the rings into `emit` at short intervals, and once more when `done` hangs up.
    /// Unpark the thread after hanging up, or it may take one more interval to notice.
    pub fn drain(&self, done: &Receiver<()>, mut emit: impl FnMut(Output)) {
        self.notices.iter().cloned().map(Output::Notice).for_each(&mut emit);
        let mut rings = lock(&self.consumers);
        let mut interner = Interner::new(&self.guest);
        let (mut events, mut totals) = (Vec::new(), None);
        rings.iter().for_each(ring::Reader::wake_this_thread);
        self.drain_thread.get_or_init(thread::current);
        let (mut steal, mut is_lowered, mut running) = (StealTime::new(), false, true);
        let mut gaps = Vec::new();
        while running {
            thread::park_timeout(DRAIN_PERIOD);
            running = done.try_recv() == Err(TryRecvError::Empty);
            for (cpu, ring) in (0..).zip(rings.iter_mut()) {
                ring.drain(cpu, &mut interner);
            }
            let mut batch = interner.take();
            let now: Vec<_> = self.sources.iter().map(Source::record).collect();
            if now != events {
                batch.events.clone_from(&now);
                self.newly_silent(&events).map(Output::Notice).for_each(&mut emit);
                events = now;
            }
            let sum = Tally::sum(&self.tallies, events.len());
            if let Some(times) = lock(&self.cpu_times).take() {
                let slow_ns = self.tallies.iter().map(|it| it.slow_sampling_ns.get()).sum();
                steal.learn(times, sum.sampling_ns, slow_ns);
                self.tallies.iter().for_each(|tally| tally.slowdown.set(steal.slowdown()));
            }
            let is_cpu_time = |event: usize| self.sources[event].is_cpu_time();
            for event in (0..events.len()).filter(|&event| is_cpu_time(event)) {
                steal.weigh(event, &mut batch.samples, |sample| interner.is_vmm(sample));
            }
            let mut sum = steal.correct(sum, is_cpu_time);
            if !is_lowered && let Some(notice) = self.lowered_rate(&sum) {
                is_lowered = true;
                emit(Output::Notice(notice));
            }
            sum.events.iter_mut().zip(interner.lost).for_each(|(sum, lost)| sum.lost += lost);
            for (index, (event, source)) in sum.events.iter_mut().zip(&self.sources).enumerate() {
                event.partial = self.hooks.is_partial(index, source.retired.is_some());
            }
            for notice in self.hooks.notices() {
                if !gaps.contains(&notice) {
                    gaps.push(notice.clone());
                    emit(Output::Notice(notice));
                }
            }
            sum.duration_ns = lock(&self.stopwatch).read();
            if totals.as_ref() != Some(&sum) {
                batch.totals = Some(totals.insert(sum).clone());
            }
            if batch != Batch::default() {
                emit(Output::Batch(Box::new(batch)));
            }
        }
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
