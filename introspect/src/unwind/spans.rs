//! A few ranges of code.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::symbols::Symbol;

/// A walk searches these at every frame. Linux has under a hundred thunks, most of them adjacent.
const MAX_SPANS: usize = 128;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Spans(pub Vec<Range<u64>>);

impl Spans {
    pub fn contains(&self, address: u64) -> bool {
        self.0.iter().any(|span| span.contains(&address))
    }
}

/// Joins neighbours.
impl<'a> FromIterator<Symbol<'a>> for Spans {
    fn from_iter<I: IntoIterator<Item = Symbol<'a>>>(symbols: I) -> Self {
        let mut spans: Vec<Range<u64>> = Vec::new();
        for symbol in symbols {
            let end = symbol.start.saturating_add(symbol.size);
            match spans.last_mut() {
                Some(last) if last.end == symbol.start => last.end = end,
                _ => spans.push(symbol.start..end),
            }
        }
        spans.truncate(MAX_SPANS);
        Self(spans)
    }
}
