//! Finds how deeply DWARF's entries nest.
//!
//! That takes a pass over every entry, of which a distribution's kernel has millions. So the
//! units are shared among the cores, and entries of a fixed size are passed in one step.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{iter, thread};

use gimli::{
    Abbreviation, Abbreviations, EndianSlice, EntriesRaw, Error, LittleEndian, Reader, Result,
    UnitHeader,
};

use super::{Dwarf, Section};

/// Fewer units than this are not worth another thread.
const UNITS_PER_THREAD: usize = 64;
/// Compilers number their abbreviations from 1. Those past this are looked up each time.
const MAX_CACHED: usize = 4096;

/// The number of levels in the deepest tree of entries, which is 0 if there are none. The calling
/// thread does its other `work` first.
pub(super) fn measure_beside<T>(
    dwarf: &Dwarf<Section>,
    work: impl FnOnce() -> T,
) -> (Result<isize>, T) {
    let mut headers = dwarf.units();
    let units: Vec<_> = iter::from_fn(|| headers.next().transpose()).collect();
    let taken = AtomicUsize::new(0);
    let measure = || -> Result<isize> {
        let mut ours = iter::from_fn(|| units.get(taken.fetch_add(1, Relaxed)));
        ours.try_fold(0, |deepest, unit| {
            let unit = unit.as_ref().map_err(|&error| error)?;
            Ok(deepest.max(of_unit(unit, &*dwarf.abbreviations(unit)?)?))
        })
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, measure).ok();
        let helpers: Vec<_> =
            (1..cores.min(units.len() / UNITS_PER_THREAD)).filter_map(spawn).collect();
        let done = work();
        let mut results = [measure()].into_iter().chain(helpers.into_iter().map(join));
        (results.try_fold(0, |deepest, it| Ok(deepest.max(it?))), done)
    })
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn of_unit(unit: &UnitHeader<Section>, abbreviations: &Abbreviations) -> Result<isize> {
    let entries = unit.range_from(unit.root_offset()..)?;
    // Cloning a `Section` would have the threads contend for its count.
    let mut input = EndianSlice::new(entries.bytes(), LittleEndian);
    let mut known: Vec<Option<(&Abbreviation, Option<usize>)>> =
        vec![None; MAX_CACHED.min(input.len())];
    // Stray terminators take the depth below 0, and entries may nest from there.
    let (mut depth, mut top, mut deepest) = (0, 0, 0);
    while !input.is_empty() {
        let code = input.read_uleb128()?;
        if code == 0 {
            depth -= 1;
            top = top.min(depth);
            continue;
        }
        let mut spare = None;
        let slot =
            usize::try_from(code).ok().and_then(|it| known.get_mut(it)).unwrap_or(&mut spare);
        let (abbreviation, size) = match *slot {
            Some(entry) => entry,
            None => {
                let it = abbreviations.get(code).ok_or(Error::InvalidAbbreviationCode(code))?;
                *slot.insert((it, it.attributes().iter().map(|it| it.size(unit)).sum()))
            }
        };
        let size = match size {
            Some(size) => size,
            None => {
                let start = unit.root_offset();
                let mut entry = EntriesRaw::new(input, unit.encoding(), abbreviations, start);
                entry.skip_attributes(abbreviation.attributes())?;
                entry.next_offset().0 - start.0
            }
        };
        input.skip(size)?;
        deepest = deepest.max(depth - top + 1);
        depth += isize::from(abbreviation.has_children());
    }
    Ok(deepest)
}
