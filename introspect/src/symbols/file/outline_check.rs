//! Checks a listing against the code of a stripped kernel.
//!
//! In another build some function has grown or shrunk, and those behind it have moved. Then the
//! code has functions that the listing lacks, and the listing has functions where the code has
//! none. A true listing can show a little of either, for a subroutine with no symbol or for data
//! among the code. That costs only the names around it.

use std::collections::HashSet;

use super::SymbolFileError;
use crate::image::outline::{Mark, Outline};
use crate::symbols::SymbolTable;

/// Of this many functions in the code, one may be unlisted whatever else is wrong.
const STARTS_PER_UNLISTED: usize = 100;
/// This many unlisted functions in a row mean another build.
const RUN: usize = 3;

/// What `outline` leaves of the functions in `symbols`, unless it shows that they are not its own.
pub(super) fn confine(
    mut symbols: SymbolTable,
    outline: &Outline,
) -> Result<SymbolTable, SymbolFileError> {
    let listed: HashSet<u64> = symbols.addresses().collect();
    let marks = || outline.within(0..u64::MAX);
    let starts: Vec<_> = marks().filter(|it| it.1 == Mark::Start).map(|it| it.0).collect();
    // In a flat image, what follows the last function is data.
    let end = symbols.iter().last().map_or(0, |it| it.start + it.size);
    let is_unlisted = |start: &u64| *start < end && !listed.contains(start);
    let unlisted: Vec<_> = starts.iter().copied().filter(is_unlisted).collect();
    let misplaced = misplaced(&symbols, outline, &unlisted);
    if misplaced.len() == symbols.len() {
        return Err(SymbolFileError::NoFunctionFits);
    }

    if symbols.may_lack_statics() {
        // A static function that only a pointer leads to shows only as a possible start.
        let mut others =
            marks().filter(|&(at, mark)| mark >= Mark::Possible && !listed.contains(&at));
        let mut guessed = symbols.clone();
        guessed.trim(|it, is_sized| (!is_sized).then_some(it.start + it.size));
        let is_own = guessed
            .iter()
            .all(|it| outline.at(it.start).is_some() || !outline.has_code_at(it.start));
        if is_own && others.any(|(at, _)| guessed.lookup(at).is_some()) {
            return Err(SymbolFileError::OnlyGlobals);
        }
    }
    // A listing with sizes may leave functions out, but has none inside another.
    let is_covered = |at: &u64| !listed.contains(at) && symbols.lookup(*at).is_some();
    let run = starts.windows(RUN).find(|run| run.iter().all(is_covered)).map(|run| run[0]);
    let is_common = unlisted.len() * STARTS_PER_UNLISTED > starts.len();
    if let Some(address) = run {
        return Err(SymbolFileError::UnlistedFunction(address));
    } else if is_common && let Some(&moved) = misplaced.iter().min() {
        let nearest = unlisted.iter().copied().min_by_key(|it| it.abs_diff(moved));
        return Err(SymbolFileError::UnlistedFunction(nearest.unwrap_or(moved)));
    }

    symbols.trim(|function, is_sized| {
        let end = function.start + function.size;
        if misplaced.contains(&function.start) {
            return None;
        }
        // If the next function has moved, any possible start in this one may be its real one.
        let least = if misplaced.contains(&end) { Mark::Possible } else { Mark::Start };
        let mut inside = outline.within(function.start + 1..end);
        let other = inside.find(|&(_, mark)| mark == Mark::End || mark >= least && !is_sized);
        Some(other.map_or(end, |(address, _)| address))
    });
    Ok(symbols)
}

/// The starts of the listed functions that are where the code can have none.
fn misplaced(symbols: &SymbolTable, outline: &Outline, unlisted: &[u64]) -> HashSet<u64> {
    let (mut misplaced, mut previous) = (HashSet::new(), 0);
    for function in symbols.iter() {
        let after = unlisted.get(unlisted.partition_point(|&it| it <= previous));
        let is_beside_unlisted = after.is_some_and(|&it| it < function.start + function.size);
        match outline.at(function.start) {
            Some(Mark::Start | Mark::Possible) => {}
            Some(Mark::Label) if !is_beside_unlisted => {}
            _ => _ = misplaced.insert(function.start),
        }
        previous = function.start;
    }
    misplaced
}
