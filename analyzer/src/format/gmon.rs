//! gmon.out, for GNU gprof: a histogram of the kernel's addresses, and a call profile's arcs.
//!
//! The records are those of glibc's `<sys/gmon_out.h>`. gprof takes the names, and the size of an
//! address, from the kernel's ELF file, so addresses are link-time ones and other objects are left
//! out. It adds up records of one range or one arc, which is how a count outgrows its field.

use std::collections::BTreeMap;
use std::io::{self, Write};

use tprof_profile::{Arch, Event, ObjectKind, Symbol};

use super::export::is_time;
use crate::{Profile, View};

const HEADER: &[u8; 20] = b"gmon\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
const TAG_HISTOGRAM: u8 = 0;
const TAG_ARC: u8 = 1;
const DIMENSION_BYTES: usize = 15;

/// The code that one bin covers. gprof resolves no finer.
const BIN_BYTES: u64 = 2;
/// The bins in a record. Only ranges with samples get one.
const BINS: usize = 256;
const RANGE_BYTES: u64 = BINS as u64 * BIN_BYTES;
/// With records of about half a KiB, this keeps a file under 300 MB.
const MAX_RECORDS: u64 = 1 << 19;
/// 32 MiB of code, which is more than a kernel has.
const MAX_RANGES: u64 = 1 << 16;
/// gprof sums a bin's records in a C `int`.
const MAX_BIN: u64 = i32::MAX as u64;
const NS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Default)]
struct Histogram {
    /// By the first address of their range.
    ranges: BTreeMap<u64, [u64; BINS]>,
    /// By an address in the caller and one in the callee.
    arcs: BTreeMap<(u64, u64), u64>,
    /// The periods that one count in a bin stands for: those of the mean sample.
    stride: u64,
}

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let no_events = || io::Error::other("the profile has no events, and a gmon.out needs one");
    let event = profile.main_event(view).ok_or_else(no_events)?;
    let histogram = Histogram::new(profile, view, event)?;
    let is_elf32 = profile.run.as_ref().is_some_and(|run| run.kernel_is_elf32);
    let is_elf32 = is_elf32 || profile.arch() == Arch::Arm;
    let address = |address: u64| address.to_le_bytes()[..if is_elf32 { 4 } else { 8 }].to_vec();

    out.write_all(HEADER)?;
    let scale = scale(&profile.events[event], histogram.stride);
    for (&start, bins) in &histogram.ranges {
        let bounds = [start, start.wrapping_add(RANGE_BYTES)].map(address).concat();
        let head = [&[TAG_HISTOGRAM], &*bounds, &(BINS as u64).to_le_bytes()[..4], &scale].concat();
        for layer in 0..layers(bins) {
            let rest = |count: u64| count.saturating_sub(layer * u64::from(u16::MAX));
            let bins = bins.map(|count| u16::try_from(rest(count)).unwrap_or(u16::MAX));
            out.write_all(&head)?;
            out.write_all(bins.map(u16::to_le_bytes).as_flattened())?;
        }
    }
    for (&(caller, callee), &count) in &histogram.arcs {
        let ends = [caller, callee].map(address).concat();
        for written in (0..count).step_by(u32::MAX as usize) {
            let part = u32::try_from(count - written).unwrap_or(u32::MAX);
            out.write_all(&[&[TAG_ARC], &*ends, &part.to_le_bytes()].concat())?;
        }
    }
    Ok(())
}

impl Histogram {
    fn new(profile: &Profile, view: &View, event: usize) -> io::Result<Self> {
        let too_large =
            || io::Error::other("too many samples for gmon.out; use --time or a filter");
        let in_kernel = |frame: usize| {
            let (object, address) = profile.position(&profile.frames[frame])?;
            (profile.objects[object as usize].kind() == ObjectKind::Kernel).then_some(address)
        };
        let all = profile.count_of(event);
        let mut histogram =
            Self { stride: (all.periods / all.samples.max(1)).max(1), ..Self::default() };
        for (bucket, count) in view.filter.apply_to_event(profile, event) {
            let frame = profile.own_frame(bucket);
            let Some(address) = in_kernel(frame) else { continue };
            let address = binned(address, profile.symbol(frame));
            let offset = address % RANGE_BYTES;
            let bins = histogram.ranges.entry(address - offset).or_insert([0; BINS]);
            bins[(offset / BIN_BYTES) as usize] += count.periods;
            if histogram.ranges.len() as u64 > MAX_RANGES {
                return Err(too_large());
            }
        }
        for (callee, calls) in profile.counted_calls(view) {
            let caller = profile.stacks[callee as usize].caller;
            let of_stack = |stack: u32| in_kernel(profile.stacks[stack as usize].frame as usize);
            if let Some(arc) = caller.and_then(of_stack).zip(of_stack(callee)) {
                *histogram.arcs.entry(arc).or_default() += calls;
            }
        }
        let mut remainder = histogram.stride / 2;
        for bin in histogram.ranges.values_mut().flatten() {
            let periods = *bin + remainder;
            (*bin, remainder) = (periods / histogram.stride, periods % histogram.stride);
        }
        if histogram.ranges.is_empty() {
            return Err(io::Error::other(
                "gmon.out holds only the kernel's samples, and it has none",
            ));
        }
        let arcs = histogram.arcs.values().map(|count| count.div_ceil(u32::MAX.into()));
        let records: u64 = histogram.ranges.values().map(layers).chain(arcs).sum();
        let fits = histogram.ranges.values().flatten().all(|&count| count <= MAX_BIN);
        if fits && records <= MAX_RECORDS { Ok(histogram) } else { Err(too_large()) }
    }
}

/// The number of records that these bins take.
fn layers(bins: &[u64; BINS]) -> u64 {
    bins.iter().max().map_or(0, |most| most.div_ceil(u16::MAX.into()))
}

/// gprof gives a bin that two functions share to the later, so the samples of a function's last
/// byte move down out of such a bin.
fn binned(address: u64, symbol: Option<&Symbol>) -> u64 {
    let is_last = |it: &Symbol| it.size > 1 && address - it.start == it.size - 1;
    address - u64::from(address.is_multiple_of(BIN_BYTES) && symbol.is_some_and(is_last))
}

/// The end of a histogram's header: the samples in one unit, that unit's name, and its initial.
fn scale(event: &Event, stride: u64) -> Vec<u8> {
    let period = event.period.saturating_mul(stride);
    // A rate is a whole number, which from 100 Hz on is at most 0.5% off.
    let rate = (NS_PER_SECOND + period / 2).checked_div(period);
    let rate = rate.and_then(|it| u32::try_from(it).ok()).filter(|&it| it >= 100 && is_time(event));
    let is_plain = !event.name.is_empty() && event.name.bytes().all(|it| it.is_ascii_graphic());
    let (rate, unit) = match rate {
        Some(rate) => (rate, "seconds"),
        None if period == 1 && is_plain => (1, event.name.as_str()),
        None => (1, "samples"),
    };
    let mut name = unit.as_bytes().to_vec();
    name.resize(DIMENSION_BYTES, 0);
    [&rate.to_le_bytes(), &*name, &name[..1]].concat()
}
