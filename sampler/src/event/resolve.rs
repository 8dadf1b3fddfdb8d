//! From a name to what it stands for.
//!
//! Names are looked up in this order: the generic names, `kvm:`, `probe:`, raw codes, tprof's
//! names, perf's cache events, libpfm4. So `llc-misses` is Intel's event, as in tprof, and not
//! perf's short form of `LLC-load-misses`. A code means different things to different CPUs, so a
//! name is only ever turned into one for a CPU that has that name.

use tprof_sys::Counter;

use super::cpu::Cpu;
use super::model::ModelNames;
use super::{EventError, Meaning, Measure, PROBE, Trace, arm, cache, generic, tprof, tracepoint};

/// Only this much of a name is compared with the known ones.
const COMPARED: usize = 100;
/// A name is near another if at most one in this many of its characters is mistyped, or if it has
/// this many and starts the other.
const NEAR: usize = 4;

/// `name` is `word` in lower case and without its modes.
pub(super) fn resolve(word: &str, name: &str, cpu: Cpu) -> Result<Meaning, EventError> {
    if name.ends_with(':') {
        return Err(EventError::Modes(word.to_owned()));
    }
    if let Some(found) = built_in(name, cpu) {
        let foreign = |owner: &str| EventError::Foreign { name: word.into(), owner: owner.into() };
        return found.map_err(foreign);
    }
    let model = ModelNames::of_host();
    if let Some(found) = model.as_ref().ok().and_then(|model| model.find(word, name)) {
        return found;
    }
    if let Some(replacement) = tracepoint::replacement(name) {
        return Err(EventError::Tracepoint { name: word.to_owned(), replacement });
    }
    if name.split_once(':').is_some_and(|(head, _)| built_in(head, cpu).is_some()) {
        return Err(EventError::Modes(word.to_owned()));
    }
    let (name, nearest) = (word.to_owned(), nearest(name, cpu, model.as_ref().ok()));
    Err(match model {
        Ok(_) => EventError::Unknown { name, nearest },
        Err(why) => EventError::NoModelNames { name, nearest, why: why.to_owned() },
    })
}

/// The same for an Arm CPU that is not this machine's, whose libpfm4 knows only x86's names.
pub(super) fn on_arm(word: &str, name: &str) -> Result<Meaning, EventError> {
    let found = if name.ends_with(':') { None } else { built_in(name, Cpu::Arm) };
    found
        .unwrap_or(Err("x86"))
        .map_err(|owner| EventError::Foreign { name: word.into(), owner: owner.into() })
}

/// The error is the name's owner.
fn built_in(name: &str, cpu: Cpu) -> Option<Result<Meaning, &'static str>> {
    // KVM's tracepoints all start with `kvm_`, and none of its statistics does.
    if name.starts_with("kvm:") && !name.starts_with("kvm:kvm_") {
        return Some(Ok((Measure::Statistic, Counter::CPU_CLOCK)));
    }
    if name.starts_with(PROBE) {
        return Some(Ok((Measure::Probe(Trace::Function), Counter::CPU_CLOCK)));
    }
    let dotted = name.replace(':', ".");
    generic::find(&dotted).map(Ok).or_else(|| {
        let found = tprof::find(&dotted, cpu)
            .or_else(|| raw(name).or_else(|| cache::find(name)).map(Ok))?;
        Some(found.map(|counter| (Measure::Occurrences, counter)))
    })
}

/// `r01c4` or `r0x1c4`.
fn raw(name: &str) -> Option<Counter> {
    let digits = name.strip_prefix("r0x").or_else(|| name.strip_prefix('r'))?;
    let code = u64::from_str_radix(digits, 16).ok()?;
    (!digits.starts_with('+')).then(|| Counter::raw(code))
}

fn nearest(name: &str, cpu: Cpu, model: Option<&ModelNames>) -> Option<String> {
    let name: String = name.chars().take(COMPARED).collect();
    let known = (generic::names()
        .chain(tprof::rows(cpu).chain(arm::EVENTS).map(|row| row.0))
        .map(String::from))
    .chain(cache::names())
    .chain(model.into_iter().flat_map(ModelNames::all).map(|(name, _)| name));
    let score = |known: String| {
        let lower = known.to_ascii_lowercase();
        let distance = strsim::osa_distance(&lower, &name);
        let is_near =
            distance * NEAR <= name.len() || name.len() >= NEAR && lower.starts_with(&name);
        is_near.then_some((distance, known))
    };
    known.filter_map(score).min_by_key(|(distance, _)| *distance).map(|(_, known)| known)
}
