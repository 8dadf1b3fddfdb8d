//! Hosts with more than one kind of core.
//!
//! Each kind has a PMU of its own, and an event counts nothing while its thread is on another
//! kind. Cycles of two kinds would not add up anyway, so the vCPUs are kept to one.

use std::path::Path;
use std::{fs, io};

use perf_event_open_sys::bindings::{
    PERF_PMU_TYPE_SHIFT, PERF_TYPE_HARDWARE, PERF_TYPE_HW_CACHE, PERF_TYPE_RAW,
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Counter;

const PMU_FOLDER: &str = "/sys/bus/event_source/devices";

/// One kind of core.
#[derive(Debug)]
pub struct CoreKind {
    name: String,
    /// The cores of this kind that we may run on.
    cpus: CpuSet,
    pmu: u32,
}

impl CoreKind {
    /// The kind to keep to, if the host has several: Intel's big cores, else the most numerous.
    pub fn of_host() -> Option<Self> {
        Self::choose(Path::new(PMU_FOLDER), &sched_getaffinity(None).ok()?)
    }

    /// Makes [`Self::of_host`] choose the kind that the vCPUs are to be pinned to.
    pub fn prefer(cores: &[usize]) -> io::Result<()> {
        if cores.is_empty() || Self::of_host().is_none() {
            return Ok(());
        }
        pin(cores)?;
        match Self::of_host().is_none_or(|kind| cores.iter().all(|&core| kind.cpus.is_set(core))) {
            true => Ok(()),
            false => Err(io::Error::other("the cores of --pin are of several kinds")),
        }
    }

    /// Keeps the calling thread to this kind.
    pub fn confine(&self) -> io::Result<()> {
        Ok(sched_setaffinity(None, &self.cpus)?)
    }

    /// The number by which perf and KVM know its PMU.
    pub fn pmu(&self) -> u32 {
        self.pmu
    }

    /// The notice that tells the user of the choice.
    pub fn notice(&self) -> String {
        format!("this host has several kinds of core; the vCPUs keep to {}", self.name)
    }

    fn choose(pmu_folder: &Path, allowed: &CpuSet) -> Option<Self> {
        let entries = fs::read_dir(pmu_folder).ok()?.flatten();
        let kinds: Vec<_> = entries.filter_map(|it| Self::read(&it.path(), allowed)).collect();
        if kinds.len() < 2 {
            return None;
        }
        let usable = kinds.into_iter().filter(|kind| kind.cpus.count() > 0);
        usable.max_by_key(|kind| (kind.name == "cpu_core", kind.cpus.count(), kind.pmu))
    }

    /// Only the PMUs of cores have a `cpus` file.
    fn read(folder: &Path, allowed: &CpuSet) -> Option<Self> {
        let text = |name: &str| fs::read_to_string(folder.join(name)).ok();
        let mut cpus = CpuSet::new();
        let listed = parse_cpu_list(&text("cpus")?)?;
        for cpu in listed.into_iter().filter(|&cpu| allowed.is_set(cpu)) {
            cpus.set(cpu);
        }
        let name = folder.file_name()?.to_string_lossy().into_owned();
        Some(Self { name, cpus, pmu: text("type")?.trim().parse().ok()? })
    }

    /// Whether `counter` is a code for this kind's PMU.
    pub fn owns(&self, counter: Counter) -> bool {
        counter.kind == self.pmu
    }

    /// `counter` on this kind's PMU.
    pub fn aim(&self, counter: Counter) -> Counter {
        let pmu = u64::from(self.pmu) << PERF_PMU_TYPE_SHIFT;
        match counter.kind {
            PERF_TYPE_HARDWARE | PERF_TYPE_HW_CACHE => {
                Counter { config: counter.config | pmu, ..counter }
            }
            PERF_TYPE_RAW => Counter { kind: self.pmu, ..counter },
            _ => counter,
        }
    }
}

/// Keeps the calling thread, and those that it starts, to these cores.
pub fn pin(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &core in cores.iter().filter(|&&core| core < CpuSet::MAX_CPU) {
        set.set(core);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// Reads a list such as `0-3,8`.
pub fn parse_cpu_list(text: &str) -> Option<Vec<usize>> {
    let number =
        |digits: &str| digits.trim().parse::<usize>().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
    let mut cpus = Vec::new();
    for range in text.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(number(first)?..=number(last)?);
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(pmus: &[(&str, &str, &str)], allowed: std::ops::Range<usize>) -> Option<CoreKind> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("software")).unwrap();
        for (name, kind, cpus) in pmus {
            let pmu = folder.path().join(name);
            fs::create_dir(&pmu).unwrap();
            fs::write(pmu.join("type"), kind).unwrap();
            fs::write(pmu.join("cpus"), cpus).unwrap();
        }
        let mut set = CpuSet::new();
        allowed.for_each(|cpu| set.set(cpu));
        CoreKind::choose(folder.path(), &set)
    }

    const HYBRID: [(&str, &str, &str); 2] =
        [("cpu_core", "4\n", "0-3\n"), ("cpu_atom", "10\n", "4-11\n")];

    #[test]
    fn a_hybrid_host_keeps_to_its_big_cores() {
        let kind = choose(&HYBRID, 0..12).unwrap();
        assert_eq!((kind.name.as_str(), kind.cpus.count()), ("cpu_core", 4));
        assert_eq!(kind.aim(Counter::CYCLES), Counter::new(0, 4 << 32));
    }

    #[test]
    fn a_kind_that_we_may_not_run_on_is_passed_over() {
        let kind = choose(&HYBRID, 6..12).unwrap();
        assert_eq!((kind.name.as_str(), kind.cpus.count()), ("cpu_atom", 6));
        assert_eq!(kind.aim(Counter::raw(0xc4)), Counter::new(10, 0xc4));
        assert!(kind.owns(Counter::new(10, 0xc4)) && !kind.owns(Counter::raw(0xc4)));
    }

    #[test]
    fn one_kind_needs_no_choice() {
        assert!(choose(&[("armv8_pmuv3_0", "8\n", "0-7\n")], 0..8).is_none());
    }
}
