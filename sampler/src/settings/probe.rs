//! What `probe:` is followed by: `FUNCTION` or `MODULE:FUNCTION`, either of which may be a glob.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

/// A probe whose functions are looked for in each module, as that is loaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ModuleProbe {
    /// The index of its event.
    pub(crate) event: usize,
    pub(crate) event_name: String,
    /// Whether the kernel itself has some of its functions.
    pub(crate) is_in_kernel: bool,
    module: String,
    function: String,
}

impl ModuleProbe {
    /// If `text` names no module, it is for all of them.
    pub(super) fn new(event: usize, event_name: String, text: &str, is_in_kernel: bool) -> Self {
        let (module, function) = split(text);
        // Linux makes a file's hyphens underscores in the module's name.
        let module = module.unwrap_or("*").replace('-', "_");
        Self { event, event_name, is_in_kernel, module, function: function.to_owned() }
    }

    /// The glob of its functions, if it is for the module of this `name`.
    pub(crate) fn functions_in(&self, name: &str) -> Option<WildMatch> {
        WildMatch::new(&self.module).matches(name).then(|| WildMatch::new(&self.function))
    }
}

/// The module, if there is one, and the function. `::` is part of a name.
pub(super) fn split(text: &str) -> (Option<&str>, &str) {
    match text.split_once(':') {
        Some((module, function)) if !function.starts_with(':') => (Some(module), function),
        _ => (None, text),
    }
}

pub(super) fn is_glob(text: &str) -> bool {
    text.contains(['*', '?'])
}
