//! Samples the vCPUs of our own VMM, each on its own thread.
//!
//! ```text
//! timer or counter -> kick -+
//! exit, breakpoint or step -+-> VcpuSampler -> capture -> ring
//! ```

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;
mod breakpoints;
mod clock;
mod cpu;
mod event_state;
mod exact;
mod host_counter;
mod host_support;
mod module_probes;
mod perf_ring;
mod vcpu_sampler;

use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use tprof_machine::{Cpu, Ram};
use tprof_profile::{Apart, Totals};
use tprof_sys::CoreKind;

use self::breakpoints::Hooks;
use self::exact::{SuspendedScopes, SwitchedOutTasks};
use self::module_probes::ModuleProbes;
pub use self::vcpu_sampler::VcpuSampler;
use super::off_cpu::{LiveRam, OffCpu, OffCpuSettings};
use crate::capture::{self, Architecture, Guest};
use crate::drain::{Collector, Output};
use crate::error::Error;
use crate::event_source::EventSource;
use crate::settings::{Functions, Settings};

type Capturer<'a> = capture::Capturer<'a, arch::Host>;
type Paging = <arch::Host as Architecture>::Paging;
type Position = capture::Position<arch::Registers>;

const NO_TASKS: &str = "this kernel's tasks cannot be read, so exact counts include interrupts and \
    other tasks, and vary from run to run; build it with CONFIG_KALLSYMS_ALL, or give --symbols";

/// What the [`VcpuSampler`]s of one machine share. It starts switched off.
pub struct Sampler {
    pub(super) collector: Collector,
    call_graph: bool,
    vcpus_per_core: u64,
    hooks: Hooks,
    module_probes: ModuleProbes,
    functions: Functions,
    suspended: SuspendedScopes,
    /// What exact events count apart.
    apart: Vec<Apart>,
    switched_out: SwitchedOutTasks,
    cores: Option<CoreKind>,
    notices: Vec<String>,
    off_cpu: OffCpuSettings,
    /// The first vCPU that finds them leaves them here, for `off-cpu`.
    kernel_tables: OnceLock<Paging>,
}

impl Sampler {
    /// Chooses each event's source. The `settings` must have been adapted to the guest. Sample
    /// times count from this call.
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
        let cores = CoreKind::of_host();
        let (mut sources, mut notices) = (Vec::new(), Vec::new());
        for mut event in settings.recorded_events()? {
            event.check_cpu()?;
            if let Some(kind) = &cores
                && !(settings.exact && event.retired().is_some())
            {
                event.aim(kind)?;
            }
            let exact = event.retired().map_or("", |_| ", and so does this with --exact");
            let remedy = format!("cycles, cpu-clock, wall-clock and exits work on any host{exact}");
            let (mut source, mut notice) =
                EventSource::choose(event, &settings, clock_hz, &remedy)?;
            source.check_statistic()?;
            if settings.flat && !settings.call_graph && !settings.counts_only {
                notice = source.try_ring(cpus, &guest);
            }
            sources.push(source);
            notices.extend(notice);
        }
        let mut apart = settings.counted_apart();
        if !apart.is_empty() && !guest.os.reader().is_some_and(|it| it.knows_tasks()) {
            apart.clear();
            notices.push(NO_TASKS.to_owned());
        }
        let exact = sources.iter().filter(|it| it.retired.is_some());
        let parts: Vec<_> = exact.flat_map(|it| apart.iter().map(|&kind| it.part(kind))).collect();
        // A handler runs no user code.
        let can_occur = |it: &EventSource| it.event.kernel || it.apart != Some(Apart::Interrupts);
        sources.extend(parts.into_iter().filter(can_occur));
        let on_pmu =
            |it: &EventSource| it.counter_period.is_some() && !it.event.counter.is_software();
        let cores = if sources.iter().any(on_pmu) { cores } else { None };
        notices.extend(cores.iter().map(CoreKind::notice));
        Ok(Self {
            collector: Collector::new(sources, guest, cpus),
            call_graph: settings.call_graph && !settings.counts_only,
            vcpus_per_core: (usize::from(cpus)
                / thread::available_parallelism().map_or(1, usize::from))
                as u64,
            off_cpu: OffCpuSettings::of(&settings),
            kernel_tables: OnceLock::new(),
            hooks: Hooks::new(&settings.hooks),
            module_probes: ModuleProbes::new(settings.module_probes),
            functions: settings.functions,
            suspended: SuspendedScopes::new(),
            switched_out: SwitchedOutTasks::new(!apart.is_empty()),
            apart,
            cores,
            notices,
        })
    }

    /// The observer of vCPU `index`. Call it once, on that vCPU's thread.
    pub fn for_vcpu(&self, index: u8, cpu: &Cpu) -> io::Result<VcpuSampler<'_>> {
        if let Some(kind) = &self.cores {
            kind.confine()?;
        }
        VcpuSampler::new(self, index, cpu)
    }

    /// Whether [`Self::sample_off_cpu`] has work to do.
    pub fn has_off_cpu(&self) -> bool {
        self.collector.sources.iter().any(EventSource::is_off_cpu)
    }

    /// Samples the threads that wait until `done` hangs up. Unpark the thread after hanging up, and
    /// let it return before [`Self::drain`] does.
    pub fn sample_off_cpu(&self, ram: Ram, done: &Receiver<()>) {
        if let Some(source) = OffCpu::<arch::Host, _>::new(&self.collector, self.off_cpu, ram) {
            let is_over = || done.try_recv() != Err(TryRecvError::Empty);
            source.run(|| self.kernel_tables.get().copied(), is_over);
        }
    }

    /// Starts or stops sampling. Each vCPU follows before it next enters the guest.
    pub fn switch(&self, on: bool) {
        self.collector.switch(on, || {
            self.suspended.clear();
            self.switched_out.forget_interrupts();
        });
    }

    /// On an emulated host, says for how long its CPUs have really run. Call it more than ten
    /// times a second, and the time that was stolen from them is left out of the profile.
    pub fn report_cpu_time(&self, real_ns: u64) {
        self.collector.report_cpu_time(real_ns);
    }

    /// Empties the rings into `emit` at short intervals, and once more when `done` hangs up.
    /// Unpark the thread after hanging up, or it may take one more interval to notice.
    pub fn drain(&self, done: &Receiver<()>, mut emit: impl FnMut(Output)) {
        self.notices.iter().cloned().map(Output::Notice).for_each(&mut emit);
        let note_missed_entries = |totals: &mut Totals| {
            let events = totals.events.iter_mut().zip(&self.collector.sources);
            for (index, (event, source)) in events.enumerate() {
                event.partial = self.hooks.is_partial(index, source.retired.is_some())
                    || self.module_probes.is_partial(index);
            }
            self.hooks.notices().collect()
        };
        self.collector.drain(done, note_missed_entries, &mut emit);
        self.module_probes.notices().map(Output::Notice).for_each(emit);
    }
}

impl LiveRam for Ram {}
