//! From an address to the function that holds it.
//!
//! A source of names gives *definitions*: functions, variables, labels and the linker's section
//! bounds, often several at one address and mostly without a size. A table keeps them all for
//! look-up by name, and derives from them functions that do not overlap. A function ends where its
//! size says, or else at the next definition of any kind. What lies in no function has no name: a
//! profile that says "unknown" misleads less than one that names a neighbour.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::definition::{Binding, Definition, Definitions, Kind};

const LANDMARKS: usize = 16;

/// A function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol<'a> {
    /// The address of its first byte.
    pub start: u64,
    /// Its length in bytes, with the padding after it if the source gave no size.
    pub size: u64,
    /// Its demangled name. This comes from a file, and may hold any character.
    pub name: &'a str,
}

#[derive(Clone, Debug)]
struct Function {
    start: u64,
    end: u64,
    is_sized: bool,
    name: Arc<str>,
}

impl Function {
    fn symbol(&self) -> Symbol<'_> {
        Symbol { start: self.start, size: self.end - self.start, name: &self.name }
    }
}

/// The names of one program, at link-time addresses.
#[derive(Clone, Debug, Default)]
pub struct SymbolTable {
    /// Ascending and disjoint.
    functions: Vec<Function>,
    definitions: Vec<Definition>,
}

impl SymbolTable {
    /// Derives the functions. None without a size reaches past one of `section_ends`.
    pub(crate) fn new(definitions: Definitions, section_ends: Vec<u64>) -> Self {
        let mut definitions = definitions.all;
        definitions.sort_by_key(|definition| definition.address);
        let placed: Vec<_> = definitions.iter().filter(|it| it.kind != Kind::Absolute).collect();

        let mut bounds = section_ends;
        bounds.extend(placed.iter().map(|definition| definition.address));
        bounds.sort_unstable();

        let mut functions: Vec<Function> = Vec::new();
        for aliases in placed.chunk_by(|a, b| a.address == b.address) {
            let code = aliases.iter().filter(|alias| alias.names_code());
            let Some(best) = code.min_by(|a, b| a.rank().cmp(&b.rank())) else { continue };
            let start = best.address;
            // A label inside a function of known size does not split it.
            if functions.last().is_some_and(|outer| start < outer.end) {
                continue;
            }
            let next = bounds.get(bounds.partition_point(|&bound| bound <= start));
            let end = match (best.size, next) {
                (0, Some(&next)) => next,
                (size, _) => start.saturating_add(size.max(1)),
            };
            if start < end {
                let (is_sized, name) = (best.size != 0, best.name.clone());
                functions.push(Function { start, end, is_sized, name });
            }
        }
        Self { functions, definitions }
    }

    /// Builds the table of a source that has type letters and no sections.
    pub(crate) fn from_listing(mut definitions: Definitions) -> Self {
        definitions.confine_linux_code();
        Self::new(definitions, Vec::new())
    }

    /// A table with one function, which cannot be looked up by name.
    pub(crate) fn of_one(name: &str, Range { start, end }: Range<u64>) -> Self {
        let function = Function { start, end, is_sized: true, name: name.into() };
        Self { functions: vec![function], definitions: Vec::new() }
    }

    /// The function that holds `address`.
    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        let function = self.functions.get(self.first_ending_after(address))?;
        (function.start <= address).then(|| function.symbol())
    }

    /// The address of any symbol, be it data or an alias. A global one hides local ones of its
    /// name. This searches the whole table, so keep the answer.
    pub fn address_of(&self, name: &str) -> Option<u64> {
        let matching = self.definitions.iter().filter(|definition| &*definition.name == name);
        matching.min_by_key(|it| it.binding == Binding::Local).map(|it| it.address)
    }

    /// Whether there is no function.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    /// The number of functions.
    pub fn len(&self) -> usize {
        self.functions.len()
    }

    /// About how much memory it takes.
    pub(super) fn bytes(&self) -> usize {
        let names: usize = self.definitions.iter().map(|it| it.name.len()).sum();
        names + size_of_val(&self.definitions[..]) + size_of_val(&self.functions[..])
    }

    /// The functions, by ascending address.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Symbol<'_>> {
        self.functions.iter().map(Function::symbol)
    }

    /// Takes the functions of `other` that start where this table has no name.
    pub fn add(&mut self, other: &SymbolTable) {
        let fit = |new: &Function| match self.functions.get(self.first_ending_after(new.start)) {
            Some(own) if own.start <= new.start => None,
            Some(own) => Some(Function { end: new.end.min(own.start), ..new.clone() }),
            None => Some(new.clone()),
        };
        let added: Vec<_> = other.functions.iter().filter_map(fit).collect();
        self.functions.extend(added);
        self.functions.sort_by_key(|function| function.start);

        if other.definitions.is_empty() {
            return;
        }
        let known = self.name_counts();
        let unknown = other.definitions.iter().filter(|it| !known.contains_key(&*it.name));
        let added: Vec<_> = unknown.cloned().collect();
        self.definitions.extend(added);
    }

    /// Up to 16 uniquely named functions, evenly spread from the first to the last. Another build
    /// is most unlikely to have them all at the same distances.
    pub fn landmarks(&self) -> Vec<Symbol<'_>> {
        let counts = self.name_counts();
        let unique: Vec<_> = self.iter().filter(|it| counts.get(it.name) == Some(&1)).collect();
        if unique.len() <= LANDMARKS {
            return unique;
        }
        (0..LANDMARKS).map(|step| unique[step * (unique.len() - 1) / (LANDMARKS - 1)]).collect()
    }

    /// Whether some function has no size of its own, and there is no local symbol of any kind. A
    /// function may then span the static ones that follow it.
    pub(crate) fn may_lack_statics(&self) -> bool {
        self.definitions.iter().all(|it| it.binding != Binding::Local)
            && self.functions.iter().any(|it| !it.is_sized)
    }

    /// Gives each function the end that `end_of` says, or drops it. `end_of` is also told whether
    /// the function has a size of its own.
    pub(crate) fn trim(&mut self, mut end_of: impl FnMut(Symbol<'_>, bool) -> Option<u64>) {
        self.functions.retain_mut(|function| {
            let end = end_of(function.symbol(), function.is_sized);
            function.end = end.unwrap_or(0).min(function.end);
            function.start < function.end
        });
    }

    /// The addresses of all symbols that are places, in no order.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = u64> {
        self.definitions.iter().filter(|it| it.kind != Kind::Absolute).map(|it| it.address)
    }

    /// Every name of code, aliases too, with its address.
    pub(crate) fn code_names(&self) -> impl Iterator<Item = (&str, u64)> {
        self.definitions.iter().filter(|it| it.kind == Kind::Code).map(|it| (&*it.name, it.address))
    }

    /// The size of the function that starts at `start`, if its source gave one.
    pub(crate) fn stated_size(&self, start: u64) -> Option<u64> {
        let function = self.functions.get(self.first_ending_after(start))?;
        (function.start == start && function.is_sized).then(|| function.end - start)
    }

    /// The table of the same program, had it been `slide` bytes lower.
    pub(crate) fn without_slide(&self, slide: u64) -> Self {
        let mut table = self.clone();
        table.functions.retain_mut(|function| {
            function.start = function.start.wrapping_sub(slide);
            function.end = function.end.wrapping_sub(slide);
            function.start < function.end
        });
        table.functions.sort_by_key(|function| function.start);
        for definition in table.definitions.iter_mut().filter(|it| it.kind != Kind::Absolute) {
            definition.address = definition.address.wrapping_sub(slide);
        }
        table
    }

    fn first_ending_after(&self, address: u64) -> usize {
        self.functions.partition_point(|function| function.end <= address)
    }

    fn name_counts(&self) -> HashMap<&str, usize> {
        let mut counts = HashMap::with_capacity(self.definitions.len());
        for definition in &self.definitions {
            *counts.entry(&*definition.name).or_default() += 1;
        }
        counts
    }
}
