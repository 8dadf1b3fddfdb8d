//! What the formats of other profilers share.

use std::io::{self, BufWriter, Write};
use std::iter::successors;

use flate2::{Compression, write::GzEncoder};
use tprof_profile::{Event, Sample, Source, Stack};

use super::numbers::grouped;
use crate::buckets::Bucket;
use crate::{Profile, View};

/// With the usual 6, compressing takes most of an export's time.
const GZIP_LEVEL: u32 = 2;

/// Other profilers have no place for an event's source, so a timer that stood in for a counter
/// says so in the name.
pub fn event_name(event: &Event) -> String {
    match event.source() {
        Source::Timer => format!("timer:{}", event.name),
        _ => event.name.clone(),
    }
}

/// Whether an event's period is in nanoseconds.
pub fn is_time(event: &Event) -> bool {
    event.unit == "ns"
}

/// The samples that `view` keeps, in order of time.
pub fn timeline<'p>(profile: &'p Profile, view: &View) -> io::Result<Vec<&'p Sample>> {
    let absent = || io::Error::other("the profile was read without its timeline");
    let all = profile.samples.as_ref().ok_or_else(absent)?;
    let mut kept: Vec<_> =
        all.iter().filter(|it| view.filter.keeps(profile, Bucket::of(it))).collect();
    kept.sort_by_key(|sample| sample.time_ns);
    Ok(kept)
}

/// Compresses what `write` writes.
pub fn gzip<W: Write>(
    out: W,
    write: impl FnOnce(&mut BufWriter<GzEncoder<W>>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::new(GzEncoder::new(out, Compression::new(GZIP_LEVEL)));
    write(&mut out)?;
    out.into_inner()?.finish().map(drop)
}

/// One of the profile's stacks, and then each of its callers.
pub fn outwards(profile: &Profile, stack: u32) -> impl Iterator<Item = &Stack> {
    let get = |number: u32| &profile.stacks[number as usize];
    successors(Some(get(stack)), move |stack| stack.caller.map(get))
}

/// Refuses to spell out `stacks` if they have over `most` frames in all. A profile names a stack in
/// two bytes, however deep it is.
pub fn check_frames(
    profile: &Profile,
    stacks: impl Iterator<Item = u32>,
    most: u64,
) -> io::Result<()> {
    let mut depths = Vec::<u16>::with_capacity(profile.stacks.len());
    for stack in &profile.stacks {
        depths.push(1 + stack.caller.map_or(0, |caller| depths[caller as usize]));
    }
    if stacks.map(|stack| u64::from(depths[stack as usize])).sum::<u64>() <= most {
        return Ok(());
    }
    let most = grouped(most);
    Err(io::Error::other(format!(
        "the stacks have over {most} frames in all; use --time or a filter"
    )))
}
