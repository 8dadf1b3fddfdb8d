//! Chooses what counts each event, for vCPUs whose threads are not ours.

use std::fs;

use tprof_sys::CoreKind;

use super::{ARCH, AttachError, Method};
use crate::error::Error;
use crate::event::Measure;
use crate::event_source::EventSource;
use crate::settings::Settings;

/// For a host that does not say how fast it is.
const NOMINAL_HZ: u64 = 2_000_000_000;
const OWN_GUEST: &str = "a guest that tprof-vmm boots itself, without --method";

/// The events' sources, and notices for the user.
pub(super) fn choose(
    settings: &Settings,
    method: Method,
) -> Result<(Vec<EventSource>, Vec<String>), AttachError> {
    let (mut sources, mut notices, cores) = (Vec::new(), Vec::new(), CoreKind::of_host());
    let needs = |what: &str, need| Err(AttachError::Needs(what.to_owned(), need));
    if settings.exact || settings.within.is_some() {
        return needs("--exact", OWN_GUEST);
    }
    for mut event in settings.events.iter().cloned() {
        event.adapt_to(ARCH).map_err(Error::from)?;
        match (event.measure, method, &cores) {
            (Measure::Occurrences, Method::Ptrace, _) => return needs(&event.name, "--method bpf"),
            (Measure::Occurrences, Method::Bpf, Some(kind)) => {
                event.aim(kind).map_err(Error::from)?;
                notices.push(format!(
                    "{event} counts only while a vCPU is on one kind of this machine's cores"
                ));
            }
            (Measure::Occurrences | Measure::Cycles | Measure::Time | Measure::OffCpu, ..) => {}
            _ => return needs(&event.name, OWN_GUEST),
        }
        let remedy = "cycles and cpu-clock work on any host";
        let (mut source, notice) = EventSource::choose(event, settings, clock_hz(), remedy)?;
        // The threads cannot be kept to the cores of one PMU.
        if method == Method::Ptrace || cores.is_some() && source.event.measure == Measure::Cycles {
            source.counter_period = None;
        } else {
            notices.extend(notice);
        }
        sources.push(source);
    }
    Ok((sources, notices))
}

fn clock_hz() -> u64 {
    let khz = fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq");
    khz.ok().and_then(|it| it.trim().parse::<u64>().ok()).map_or(NOMINAL_HZ, |it| it * 1000)
}

impl EventSource {
    /// Whether only samples can tell what is wanted of it.
    pub(super) fn needs_samples(&self) -> bool {
        !self.counts_only && !self.is_off_cpu()
            || self.is_cpu_time() && self.event.user != self.event.kernel
    }
}
