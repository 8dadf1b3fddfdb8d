//! Finds the stored symbol that holds an address. Where symbols overlap, the last to start wins.

use tprof_profile::Symbol;

/// An object's number and a link-time address in it.
pub type Position = (u32, u64);

/// The result of looking up all of a profile's frames.
#[derive(Debug)]
pub struct FrameSymbols {
    /// The index of each frame's symbol.
    pub by_frame: Vec<Option<usize>>,
    /// By symbol, whether its object has another of the same name.
    pub is_ambiguous: Vec<bool>,
}

/// Each position at which a symbol starts or ends, in order, and the symbol from there on.
pub struct SymbolIndex(Vec<(Position, Option<usize>)>);

impl SymbolIndex {
    /// The positions are swept in order. A symbol goes on a stack at its start and comes off when a
    /// position lies past its end, so no nesting makes the sweep slow.
    pub fn new<'p>(symbols: impl IntoIterator<Item = &'p Symbol>) -> Self {
        let start = |symbol: &Symbol| (symbol.object, symbol.start);
        let end = |symbol: &Symbol| Some((symbol.object, symbol.start.checked_add(symbol.size)?));
        let mut symbols: Vec<_> = symbols.into_iter().enumerate().collect();
        symbols.sort_by_key(|(_, symbol)| start(symbol));
        let ends = symbols.iter().filter_map(|(_, symbol)| end(symbol));
        let mut points: Vec<_> = symbols.iter().map(|(_, it)| start(it)).chain(ends).collect();
        points.sort();
        points.dedup();

        let mut ahead = symbols.into_iter().peekable();
        let mut open = Vec::new();
        let span = |point @ (object, address): Position| {
            while let Some(symbol) = ahead.next_if(|(_, symbol)| start(symbol) <= point) {
                open.push(symbol);
            }
            let has_ended = |it: &Symbol| it.object != object || address - it.start >= it.size;
            while open.pop_if(|(_, symbol)| has_ended(symbol)).is_some() {}
            (point, open.last().map(|&(number, _)| number))
        };
        Self(points.into_iter().map(span).collect())
    }

    /// The symbol's index among those that [`Self::new`] was given.
    pub fn lookup(&self, position: Position) -> Option<usize> {
        let before = &self.0[..self.0.partition_point(|&(start, _)| start <= position)];
        before.last().filter(|((object, _), _)| *object == position.0)?.1
    }
}
