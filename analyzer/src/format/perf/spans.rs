//! The ranges of addresses that perf is told about.
//!
//! perf wants ranges that don't overlap. A profile's symbols may nest, and its mappings have no
//! extent at all. So the ranges are cut to fit the frames: a span is a run of neighbouring frames
//! of one mapping that share a symbol, or share the lack of one.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashSet;
use tprof_profile::Mode;

use super::records::CONTEXT_MAX;
use crate::Profile;
use crate::names::Function;

/// No span crosses a multiple of this, so that its length fits a record's 32 bits.
const BLOCK: u64 = 1 << 31;

pub struct Span<'p> {
    pub range: Range<u64>,
    pub mapping: Option<u32>,
    pub name: Option<&'p str>,
}

/// A frame as perf gets it.
#[derive(Clone, Copy)]
pub struct PerfFrame {
    pub mode: Mode,
    /// Of a caller, the last byte of its call: perf looks addresses up as they are, and the one
    /// after a function's last call lies in the next function.
    pub address: u64,
    pub span: usize,
}

/// Each frame as perf gets it, and the spans that they refer to.
pub fn build(profile: &Profile) -> (Vec<PerfFrame>, Vec<Span<'_>>) {
    let mut sorted: Vec<_> = (profile.frames.iter().enumerate())
        .map(|(number, frame)| match frame.lookup_address(0) {
            CONTEXT_MAX.. => (frame.mode(), None, 0, number),
            address => (frame.mode(), frame.mapping, address, number),
        })
        .collect();
    sorted.sort_unstable();

    let mut frames = vec![PerfFrame { mode: Mode::Vmm, address: 0, span: 0 }; sorted.len()];
    let mut spans = Vec::<Span>::new();
    let mut previous = None;
    for (mode, mapping, address, number) in sorted {
        let place = profile.place(number);
        let (mut name, mut entry) = (None, None);
        if mapping.is_some() && place.function != Function::Unknown {
            name = Some(place.function.name());
            entry = place.offset.map(|it| profile.frames[number].address.wrapping_sub(it));
        }
        // Other code may lie between two frames of no known mapping.
        let region = (mode, mapping, if mapping.is_some() { address / BLOCK } else { address });
        match (previous.replace((region, (name, entry))), spans.last_mut()) {
            (Some(same), Some(last)) if same == (region, (name, entry)) => {
                last.range.end = address + 1;
            }
            (before, last) => {
                let floor = match (before, last) {
                    (Some(before), Some(last)) if before.0 == region => last.range.end,
                    _ => address - address % BLOCK,
                };
                let start = entry.unwrap_or(address).max(floor).min(address);
                spans.push(Span { range: start..address + 1, mapping, name });
            }
        }
        frames[number] = PerfFrame { mode, address, span: spans.len() - 1 };
    }
    (frames, spans)
}

/// The spans that perf now has in one address space, by their start.
#[derive(Default)]
pub struct AddressSpace {
    by_start: BTreeMap<u64, usize>,
    /// The same spans. Nearly every frame's is there already, and this is the quick way to tell.
    present: HashSet<usize>,
}

impl AddressSpace {
    /// Puts a span in. Unless it was there already, returns those that it displaced.
    #[inline]
    pub fn insert(&mut self, spans: &[Span], span: usize) -> Option<Vec<usize>> {
        (!self.present.contains(&span)).then(|| self.displace(spans, span))
    }

    fn displace(&mut self, spans: &[Span], span: usize) -> Vec<usize> {
        let Range { start, end } = spans[span].range;
        let below = self.by_start.range(..end).rev().map(|(_, &other)| other);
        let displaced: Vec<_> = below.take_while(|&other| spans[other].range.end > start).collect();
        for &other in &displaced {
            self.by_start.remove(&spans[other].range.start);
            self.present.remove(&other);
        }
        if let Some(empty) = self.by_start.insert(start, span) {
            self.present.remove(&empty);
        }
        self.present.insert(span);
        displaced
    }
}
