//! Names as the Callgrind format spells them.

use foldhash::HashMap;

use super::graph::Function;
use crate::printable;

/// The format's word for a name that is not known.
const UNKNOWN: &str = "???";

/// The objects, the files or the functions of one export.
///
/// Each is written `(ID) NAME` the first time and `(ID)` from then on. A name is thus never the
/// start of a value, where one like `(7)` would be read as an id.
#[derive(Default)]
pub struct Ids<'a>(HashMap<(usize, &'a str), usize>);

impl<'a> Ids<'a> {
    pub fn spell(&mut self, name: Option<&'a str>) -> String {
        self.spell_apart(0, name)
    }

    /// Equal names get different ids if their `owner`s differ. KCachegrind ties a function's id to
    /// its file and object.
    pub fn spell_apart(&mut self, owner: usize, name: Option<&'a str>) -> String {
        let (name, next) = (name.unwrap_or(UNKNOWN), self.0.len() + 1);
        match *self.0.entry((owner, name)).or_insert(next) {
            id if id == next => format!("({id}) {}", text(name)),
            id => format!("({id})"),
        }
    }
}

/// Readers drop the spaces after an id, and an id with no name refers to an earlier one.
fn text(name: &str) -> String {
    match printable(name).trim() {
        "" => UNKNOWN.to_owned(),
        name => name.to_owned(),
    }
}

/// A name for each function. `callgrind_annotate` adds up those of one file and name, whatever their
/// objects, so the second of them is `NAME #2`.
pub fn function_names(functions: &[Function]) -> Vec<String> {
    let mut names = Distinct::default();
    let name = |it: &Function| names.take(text(it.file.unwrap_or(UNKNOWN)), text(it.name), " #");
    functions.iter().map(name).collect()
}

/// For each name that is taken in a scope, the last number that it got.
#[derive(Default)]
struct Distinct(HashMap<(String, String), usize>);

impl Distinct {
    /// `name`, followed by `mark` and a number if it is taken.
    fn take(&mut self, scope: String, name: String, mark: &str) -> String {
        let mut key = (scope, name);
        // A numbered name may be taken too.
        while let Some(last) = self.0.get_mut(&key) {
            *last += 1;
            key.1 += &format!("{mark}{last}");
        }
        self.0.insert(key.clone(), 1);
        key.1
    }
}

/// Distinct short names for these events. The grammar allows only letters and digits, and a letter
/// first, so `cycles:k` becomes `cyclesK`.
pub fn short_event_names(names: &[String]) -> Vec<String> {
    let mut taken = Distinct::default();
    let shorten = |name: &String| {
        let mut short = String::new();
        for word in name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty()) {
            let (initial, rest) = word.split_at(usize::from(!short.is_empty()));
            short += &(initial.to_ascii_uppercase() + rest);
        }
        if !short.starts_with(|c: char| c.is_ascii_alphabetic()) {
            short.insert_str(0, "event");
        }
        taken.take(String::new(), short, "")
    };
    names.iter().map(shorten).collect()
}
