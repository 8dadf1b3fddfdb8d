//! The names that are particular to this CPU's model: `EVENT[:UMASK]...`, or with dots for colons.

use parking_lot::MutexGuard;
use tprof_sys::{CoreKind, Counter};

use super::libpfm::{Item, Libpfm, Model, Refusal};
use super::{EventError, Meaning, Measure, generic};

/// How many owners or unit masks a message names.
const SHOWN: usize = 4;

/// What libpfm4 calls core cycles: on Intel, on Zen, on Arm and on earlier AMD.
const CYCLES: [&str; 4] =
    ["UNHALTED_CORE_CYCLES", "CYCLES_NOT_IN_HALT", "CPU_CYCLES", "CPU_CLK_UNHALTED"];

/// libpfm4 4.13 drops the event select of a few Intel events, such as Sapphire Rapids'
/// `TOPDOWN.BACKEND_BOUND_SLOTS`. What is left would count nothing, or cycles.
const NO_EVENT_SELECT: [Counter; 2] = [Counter::raw(0), Counter::raw(0x200)];

/// Intel's few architectural events, which all its cores have, are a model of their own.
const ARCHITECTURAL: &str = "ix86arch";

pub(super) struct ModelNames {
    library: MutexGuard<'static, Libpfm>,
    model: Model,
}

impl ModelNames {
    /// Fails with the reason and the cure.
    pub fn of_host() -> Result<Self, &'static str> {
        let library =
            Libpfm::get().ok_or("model-specific names need libpfm4: sudo apt install libpfm4")?;
        let cores = CoreKind::of_host();
        // The library finds every kind of core, and on x86 a model's codes name the PMU of its own.
        // Arm's are all plain raw codes.
        let suits_cores = |model: &Model| match &cores {
            Some(kind) if cfg!(target_arch = "x86_64") => {
                cycles(&library, model).is_some_and(|it| kind.owns(it))
            }
            _ => true,
        };
        let model = choose(library.models(), suits_cores)
            .ok_or("this libpfm4 does not know this CPU: use raw codes, or a later one")?;
        Ok(Self { library, model })
    }

    pub fn title(&self) -> &str {
        &self.model.title
    }

    /// Each event, or each of its unit masks if it has any, with the library's description.
    pub fn all(&self) -> Vec<(String, String)> {
        let mut all = Vec::new();
        for event in self.library.events(&self.model) {
            let before = all.len();
            let masks = self.library.unit_masks(&event);
            all.extend(masks.map(|mask| (format!("{}.{}", event.name, mask.name), mask.about)));
            if all.len() == before {
                all.push((event.name, event.about));
            }
        }
        all
    }

    /// `None` if no model has the name. `word` is `name` as the user wrote it.
    pub fn find(&self, word: &str, name: &str) -> Option<Result<Meaning, EventError>> {
        let foreign = |owner| EventError::Foreign { name: word.to_owned(), owner };
        let name = match name.split_once("::") {
            Some((model, name)) if model == self.model.name => name,
            Some((model, _)) => {
                return Some(Err(foreign(
                    self.library.models().find(|it| it.name == model)?.title,
                )));
            }
            None => name,
        };
        let why = match self.library.encode(&self.model, name) {
            Ok(counter) => return Some(self.meaning(word, counter)),
            Err(Refusal::Modes) => return Some(Err(EventError::Modes(word.to_owned()))),
            Err(Refusal::Other(why)) => why,
        };
        let mut parts = name.split([':', '.']).filter(|part| !part.contains('='));
        let (event, mask) = (parts.next()?, parts.next());
        let owners = self.library.models().filter(|model| self.has(model, event, mask));
        let owners: Vec<_> = owners.collect();
        if !owners.is_empty() && !owners.iter().any(|model| self.includes(model)) {
            return Some(Err(foreign(some_of(owners.into_iter().rev().map(|it| it.title)))));
        }
        let event = self.event(&self.model, event)?;
        let masks = self.library.unit_masks(&event).map(|mask| mask.name);
        let why = match some_of(masks) {
            masks if masks.is_empty() => format!("{why}; it has no unit masks"),
            masks => format!("{why}; its unit masks are {masks}"),
        };
        Some(Err(EventError::Attributes { name: word.to_owned(), why }))
    }

    /// Whatever encodes as core cycles do is one more name for them.
    fn meaning(&self, word: &str, counter: Counter) -> Result<Meaning, EventError> {
        if self.model.title.starts_with("Intel") && NO_EVENT_SELECT.contains(&counter) {
            let why = format!("libpfm4 gives it no event select ({counter}); use its raw code");
            return Err(EventError::Attributes { name: word.to_owned(), why });
        }
        let cycles = cycles(&self.library, &self.model);
        Ok(if cycles == Some(counter) { generic::CYCLES } else { (Measure::Occurrences, counter) })
    }

    /// Whether the vCPUs' cores have the events of `model`.
    fn includes(&self, model: &Model) -> bool {
        model.name == self.model.name || model.is_here && model.name == ARCHITECTURAL
    }

    fn event(&self, model: &Model, name: &str) -> Option<Item> {
        self.library.events(model).find(|event| event.name.eq_ignore_ascii_case(name))
    }

    fn has(&self, model: &Model, event: &str, mask: Option<&str>) -> bool {
        self.event(model, event).is_some_and(|event| {
            let mut masks = self.library.unit_masks(&event);
            mask.is_none_or(|mask| masks.any(|it| it.name.eq_ignore_ascii_case(mask)))
        })
    }
}

/// The fullest of this CPU's `models` that is right for the vCPUs' kind of core.
fn choose(models: impl Iterator<Item = Model>, suits: impl Fn(&Model) -> bool) -> Option<Model> {
    let usable = models.filter(|it| it.is_here && (it.name == ARCHITECTURAL || suits(it)));
    usable.max_by_key(|it| it.size)
}

fn cycles(library: &Libpfm, model: &Model) -> Option<Counter> {
    CYCLES.iter().find_map(|name| library.encode(model, name).ok())
}

fn some_of(mut items: impl Iterator<Item = String>) -> String {
    let shown = items.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_cpu_gets_the_table_of_the_vcpus_kind_of_core() {
        let chosen =
            |suitable: &[&str]| {
                let found = [("adl_glc", 3, true), ("adl_grt", 2, true), (ARCHITECTURAL, 1, true)];
                let models =
                    found.into_iter().chain([("skl", 4, false)]).map(|(name, size, is_here)| {
                        Model { name: name.to_owned(), size, is_here, ..Model::default() }
                    });
                choose(models, |it| suitable.contains(&it.name.as_str())).unwrap().name
            };
        assert_eq!(chosen(&["adl_glc", ARCHITECTURAL, "skl"]), "adl_glc");
        assert_eq!(chosen(&["adl_grt"]), "adl_grt");
        assert_eq!(chosen(&[]), ARCHITECTURAL);
    }
}
