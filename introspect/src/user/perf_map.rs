//! The names that a JIT compiler gives its code, in the file `/tmp/perf-PID.map`.
//!
//! Each line is `START SIZE NAME`, with the numbers in hexadecimal (Linux,
//! tools/perf/Documentation/jit-interface.txt). No line says that code was freed: a later one just
//! takes its addresses.

use std::collections::BTreeMap;

use crate::symbols::{MAX_NAME_LENGTH, Symbol};

/// The most memory that one map takes. Past it, a line ends older functions but adds none.
const MAX_MEMORY: usize = 64 << 20;
/// About what is kept of a function, beside its name.
const RECORD_SIZE: usize = 96;

struct Function {
    end: u64,
    name: Box<str>,
}

/// The functions of one process, as of the lines read so far.
#[derive(Default)]
pub struct PerfMap {
    /// Disjoint, by their starts.
    functions: BTreeMap<u64, Function>,
    memory: usize,
    /// The start of a line whose end has yet to come.
    partial: Vec<u8>,
}

impl PerfMap {
    /// The name of the object that holds the code which maps have named during a run.
    pub const NAMED_CODE: &str = "[jit]";
    /// That of the object which holds all other code without a file.
    pub const OTHER_CODE: &str = "[anon]";

    /// Reads a finished map, unless a line of it is something else. Nothing tells when each line
    /// was true, so addresses that have had two names get none.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut map = Self::default();
        for line in text.split(|&byte| byte == b'\n').filter(|it| !it.trim_ascii().is_empty()) {
            let (mut start, mut new) = parse_line(line)?;
            let claimed = start..new.end;
            while let Some((old_start, old)) = map.remove_within(claimed.start, claimed.end) {
                if old.name != new.name {
                    new.name = Box::default();
                }
                (start, new.end) = (start.min(old_start), new.end.max(old.end));
            }
            map.insert(start, new);
        }
        Some(map)
    }

    /// Reads the next bytes of a map that is being written. What is no line of a map is skipped.
    pub fn extend(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = MAX_NAME_LENGTH - self.partial.len();
            self.partial.extend(part.iter().take(room));
            if part.ends_with(b"\n") {
                if let Some((start, new)) = parse_line(&self.partial) {
                    while self.remove_within(start, new.end).is_some() {}
                    self.insert(start, new);
                }
                self.partial.clear();
            }
        }
    }

    /// The function that holds `address`.
    pub fn lookup(&self, address: u64) -> Option<Symbol<'_>> {
        let (&start, it) = self.functions.range(..=address).next_back()?;
        (address < it.end && !it.name.is_empty()).then(|| Symbol {
            start,
            size: it.end - start,
            name: &it.name,
        })
    }

    /// About how many bytes it takes.
    pub fn memory(&self) -> usize {
        self.memory + MAX_NAME_LENGTH
    }

    /// Takes out one function that has any of these addresses.
    fn remove_within(&mut self, start: u64, end: u64) -> Option<(u64, Function)> {
        let (&last, _) = self.functions.range(..end).next_back().filter(|it| it.1.end > start)?;
        let function = self.functions.remove(&last)?;
        self.memory -= RECORD_SIZE + function.name.len();
        Some((last, function))
    }

    fn insert(&mut self, start: u64, function: Function) {
        let memory = self.memory + RECORD_SIZE + function.name.len();
        if start < function.end && memory <= MAX_MEMORY {
            self.memory = memory;
            self.functions.insert(start, function);
        }
    }
}

fn parse_line(line: &[u8]) -> Option<(u64, Function)> {
    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let line = String::from_utf8_lossy(line.get(..MAX_NAME_LENGTH).unwrap_or(line));
    let (start, rest) = line.trim().split_once(' ')?;
    let (size, name) = rest.trim_start().split_once(' ')?;
    let start = number(start)?;
    Some((start, Function { end: start.checked_add(number(size)?)?, name: name.trim().into() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(map: &PerfMap, addresses: &[u64]) -> String {
        let name = |&address: &u64| map.lookup(address).map_or("?", |it| it.name);
        addresses.iter().map(name).collect::<Vec<_>>().join(",")
    }

    #[test]
    fn a_line_counts_once_it_is_whole_and_ends_what_had_its_addresses() {
        let mut map = PerfMap::default();
        map.extend(b"1000 20 JS:*f a.js:1\r\nno line\n0x1020 0x10 g\n1010 8 ");
        assert_eq!(names(&map, &[0xfff, 0x1010, 0x102f, 0x1030]), "?,JS:*f a.js:1,g,?");
        map.extend(b"h\nffffffffffffffff 2 wraps\n");
        assert_eq!(names(&map, &[0x1000, 0x1010, 0x1020, u64::MAX]), "?,h,g,?");
    }

    #[test]
    fn a_finished_map_names_only_what_has_had_one_name() {
        let map = PerfMap::parse(b"10 8 a\n10 8 a\n20 8 b\n24 8 c\n20 2 d\n").unwrap();
        assert_eq!(names(&map, &[0x10, 0x20, 0x24, 0x2b]), "a,?,?,?");
        assert!(PerfMap::parse(b"10 8 a\n20 T listed_by_nm\n").is_none());
    }

    #[test]
    fn an_endless_map_takes_bounded_memory_and_still_ends_old_functions() {
        let (mut map, name) = (PerfMap::default(), "x".repeat(2 * MAX_NAME_LENGTH));
        map.extend(b"0 1 old\n");
        for start in 1..20_000 {
            map.extend(format!("{start:x} 1 {name}\n").as_bytes());
        }
        map.extend(format!("0 1 {name}\n").as_bytes());
        assert!(map.memory <= MAX_MEMORY && map.lookup(19_999).is_none());
        assert_ne!(names(&map, &[0]), "old");
    }
}
