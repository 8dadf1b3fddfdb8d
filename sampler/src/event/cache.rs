//! perf's generic cache events: `CACHE[-OPERATION][-RESULT]`, such as `L1-dcache-load-misses`.
//!
//! Each part's number is its place in the lists here, and has a byte of `config` to itself. See
//! `PERF_TYPE_HW_CACHE` in perf_event_open(2).

use perf_event_open_sys::bindings::PERF_TYPE_HW_CACHE;
use tprof_sys::Counter;

type Spellings = &'static [&'static str];

const CACHES: [Spellings; 7] = [
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC", "L2"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "branches", "bpu", "btb", "bpc"],
    &["node"],
];
const OPERATIONS: [Spellings; 3] = [
    &["load", "loads", "read"],
    &["store", "stores", "write"],
    &["prefetch", "prefetches", "speculative-read", "speculative-load"],
];
const RESULTS: [Spellings; 2] = [&["refs", "reference", "ops", "access"], &["misses", "miss"]];

/// Nothing stores to the instruction cache, and the iTLB and the predictor are only read.
fn exists(cache: usize, operation: usize) -> bool {
    !matches!((cache, operation), (1, 1) | (4 | 5, 1 | 2))
}

/// Takes one of `parts` off the front of `text`, with the dash that follows it.
fn take(text: &mut &str, parts: &[Spellings]) -> Option<usize> {
    let after = |word: &&str| {
        let (head, rest) = text.split_at_checked(word.len())?;
        let rest = if rest.is_empty() {
            rest
        } else {
            rest.strip_prefix('-').filter(|it| !it.is_empty())?
        };
        head.eq_ignore_ascii_case(word).then_some(rest)
    };
    let mut numbered = parts.iter().enumerate();
    let (number, rest) =
        numbered.find_map(|(n, words)| Some((n, words.iter().find_map(after)?)))?;
    *text = rest;
    Some(number)
}

/// As in perf, the defaults are loads and all accesses, and the result may come first.
pub(super) fn find(mut name: &str) -> Option<Counter> {
    let cache = take(&mut name, &CACHES)?;
    let early_result = take(&mut name, &RESULTS);
    let operation = take(&mut name, &OPERATIONS).unwrap_or(0);
    let result = early_result.or_else(|| take(&mut name, &RESULTS)).unwrap_or(0);
    let config = (cache | operation << 8 | result << 16) as u64;
    (name.is_empty() && exists(cache, operation)).then(|| Counter::new(PERF_TYPE_HW_CACHE, config))
}

/// One name for each event.
pub(super) fn names() -> Vec<String> {
    let mut names = Vec::new();
    for (n, cache) in CACHES.iter().enumerate() {
        for (_, operation) in OPERATIONS.iter().enumerate().filter(|it| exists(n, it.0)) {
            names.push(format!("{}-{}", cache[0], operation[1]));
            names.push(format!("{}-{}-misses", cache[0], operation[0]));
        }
    }
    names
}
