//! The symbols' addresses, in each of the ways that Linux has stored them.
//!
//! | encoding | until | an entry is |
//! |---|---|---|
//! | absolute | 6.10 | the address |
//! | base-relative | 6.19 | a 32-bit distance above `relative_base`, which follows the array |
//! | with absolute per-CPU | 6.14 | if negative, that distance inverted; else the address itself |
//! | place-relative | | a signed 32-bit distance from the entry's own address |

use std::ops::Range;

use super::start_before;
use crate::bytes::{u32_at, u64_at};

/// Finds `count` addresses next to `arrays`, the span from `num_syms` to the token index. A
/// pointer has `width` bytes.
pub(super) fn find(
    image: &[u8],
    base: u64,
    width: usize,
    arrays: Range<usize>,
    count: usize,
) -> Option<Vec<u64>> {
    let inside = base..base.saturating_add(image.len() as u64);
    let credible = |addresses: &Vec<u64>| {
        addresses.is_sorted()
            && addresses.first() != addresses.last()
            && addresses.iter().any(|address| inside.contains(address))
    };
    let before = |length| start_before(arrays.start, length, width);
    let after = arrays.end;
    let layouts: [&dyn Fn() -> Option<Vec<u64>>; 5] = [
        &|| base_relative(image, before(4 * count + width)?, count, width),
        &|| base_relative(image, after, count, width),
        &|| absolute(image, before(width * count)?, count, width),
        &|| absolute(image, after, count, width),
        &|| place_relative(image, base, after, count),
    ];
    layouts.iter().find_map(|read| read().filter(credible))
}

fn pointer(image: &[u8], at: usize, width: usize) -> Option<u64> {
    if width == 4 { u32_at(image, at).map(u64::from) } else { u64_at(image, at) }
}

fn absolute(image: &[u8], at: usize, count: usize, width: usize) -> Option<Vec<u64>> {
    (0..count).map(|number| pointer(image, at + width * number, width)).collect()
}

fn base_relative(image: &[u8], at: usize, count: usize, width: usize) -> Option<Vec<u64>> {
    let offsets = offsets(image, at, count)?;
    let base = pointer(image, (at + 4 * count).next_multiple_of(width), width)?;
    // No 64-bit kernel spans 2 GiB, so only the per-CPU encoding ends on a negative entry.
    let absolute_percpu = width == 8 && *offsets.last()? < 0;
    let decode = |offset: i32| match offset {
        ..0 if absolute_percpu => base.checked_add((!offset).cast_unsigned().into()),
        _ if absolute_percpu => Some(offset.cast_unsigned().into()),
        _ => base.checked_add(offset.cast_unsigned().into()),
    };
    let addresses: Vec<u64> = offsets.into_iter().map(decode).collect::<Option<_>>()?;
    // The base is the address of the lowest symbol that is relative to it.
    addresses.contains(&base).then_some(addresses)
}

fn place_relative(image: &[u8], base: u64, at: usize, count: usize) -> Option<Vec<u64>> {
    // Code comes before read-only data. Without this rule a run of zeros would pass.
    let offsets = offsets(image, at, count).filter(|all| all.first().is_some_and(|&o| o < 0))?;
    let decode = |(offset, place): (i32, usize)| {
        base.checked_add(place as u64)?.checked_add_signed(offset.into())
    };
    offsets.into_iter().zip((at..).step_by(4)).map(decode).collect()
}

fn offsets(image: &[u8], at: usize, count: usize) -> Option<Vec<i32>> {
    let (words, _) = image.get(at..at + 4 * count)?.as_chunks();
    Some(words.iter().copied().map(i32::from_le_bytes).collect())
}
