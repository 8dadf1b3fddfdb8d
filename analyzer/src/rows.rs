//! Groups each event's samples into rows by the frame that they interrupted, hottest first.

use std::cmp::Reverse;
use std::mem::take;

use foldhash::HashMap;
use tprof_profile::{Apart, Event, Mode};

use crate::buckets::Bucket;
use crate::calls::Numbering;
use crate::count::Count;
use crate::names::{Function, ObjectName, ResolvedFrame};
use crate::{Key, Profile, View};

/// The rows of one event.
pub struct Ranking<'p> {
    pub event: &'p Event,
    /// The event's number in the profile.
    pub number: usize,
    /// All of the event's samples, whatever the filter.
    pub all: Count,
    /// Those that the filter kept.
    pub kept: Count,
    /// The rows within the limit, with their samples.
    pub rows: Vec<(Row<'p>, Count)>,
}

/// What a row's samples have in common: `None` where unknown or merged away. Rows with equal
/// counts go in the order of these fields.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Row<'p> {
    pub function: Option<Function<'p>>,
    pub file: Option<&'p str>,
    pub line: Option<u32>,
    pub object: Option<ObjectName<'p>>,
    pub mode: Option<Mode>,
    pub address: Option<u64>,
    pub offset: Option<u64>,
    pub cpu: Option<u32>,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub comm: Option<&'p str>,
    pub data: Option<u64>,
}

impl<'p> Row<'p> {
    fn new(profile: &'p Profile, view: &View, bucket: Bucket) -> Self {
        let (frame, task) = (profile.leaf(bucket), profile.task(bucket));
        let (place, mut row) = (profile.place(frame), Self::default());
        if view.keeps(Key::Symbol) {
            row.function = Some(place.function);
        }
        if view.keeps(Key::Line)
            && let Some((file, line)) = profile.line(frame)
        {
            (row.file, row.line) = (Some(file), line);
        }
        if view.keeps(Key::Object) {
            (row.object, row.mode) = (place.object, Some(place.mode));
        }
        if view.keeps(Key::Address) && (place.mode != Mode::Vmm || place.object.is_some()) {
            (row.address, row.offset) = (Some(profile.frames[frame].address), place.offset);
        }
        row.cpu = view.keeps(Key::Cpu).then_some(bucket.cpu);
        row.pid = if view.keeps(Key::Pid) { task.map(|task| task.pid) } else { None };
        row.tid = if view.keeps(Key::Tid) { task.map(|task| task.tid) } else { None };
        row.comm = if view.keeps(Key::Comm) { profile.comm(bucket) } else { None };
        row.data = if view.keeps(Key::Data) { bucket.data_address } else { None };
        row
    }

    /// The row that the default view has for `place`.
    fn of_function(ResolvedFrame { function, object, mode, .. }: ResolvedFrame<'p>) -> Self {
        Self { function: Some(function), object, mode: Some(mode), ..Self::default() }
    }
}

/// The default view's row for each function, and for each frame the number of its function.
pub fn functions(profile: &Profile) -> (Vec<Row<'_>>, Vec<usize>) {
    let mut rows = Numbering::new();
    let of_frame = profile.places().map(|place| rows.number(Row::of_function(place))).collect();
    (rows.values, of_frame)
}

/// A ranking for each event that the view shows.
pub fn rank<'p>(profile: &'p Profile, view: &View) -> Vec<Ranking<'p>> {
    let mut tallies = vec![(Count::default(), HashMap::default()); profile.events.len()];
    // Hashing a row's names is slow, so buckets that must share one are first merged by number.
    let mut merged = HashMap::default();
    let by_frame = view.keeps(Key::Address) || view.keeps(Key::Line);
    let frames = if by_frame {
        (0..profile.frames.len()).collect()
    } else {
        profile.first_equivalent_frames()
    };
    let by_cpu = view.keeps(Key::Cpu);
    let by_task = [Key::Pid, Key::Tid, Key::Comm].into_iter().any(|key| view.keeps(key));
    let by_data = view.keeps(Key::Data);
    for (bucket, count) in profile.counts.iter() {
        tallies[bucket.event as usize].0 += count;
        if view.filter.keeps(profile, bucket) {
            let (cpu, task) = (by_cpu.then_some(bucket.cpu), by_task.then_some(bucket.task));
            let data = by_data.then_some(bucket.data_address);
            let numbers = (bucket.event, frames[profile.leaf(bucket)], cpu, task, data);
            merged.entry(numbers).or_insert((bucket, Count::default())).1 += count;
        }
    }
    for (bucket, count) in merged.into_values() {
        let row = Row::new(profile, view, bucket);
        *tallies[bucket.event as usize].1.entry(row).or_default() += count;
    }
    let ranking = |number: usize| {
        let (all, rows) = take(&mut tallies[number]);
        let kept = rows.values().copied().sum();
        let rows = hottest(rows, view.limit);
        let event = &profile.events[number];
        Ranking { event, number, all, kept, rows }
    };
    view.filter.shown_events(profile).into_iter().map(ranking).collect()
}

/// A ranking with no rows for each event that is counted [`Apart`], unless the view names its events.
pub fn totals_apart<'p>(profile: &'p Profile, view: &View) -> Vec<Ranking<'p>> {
    let is_listed = |(_, event): &(_, &Event)| {
        view.filter.events.is_empty() && Apart::of(&event.name).is_some()
    };
    let total = |(number, event)| {
        let all = profile.count_of(number);
        Ranking { event, number, all, kept: Count::default(), rows: Vec::new() }
    };
    profile.events.iter().enumerate().filter(is_listed).map(total).collect()
}

/// Up to `limit` entries, by falling count and then by key.
pub fn hottest<K: Ord + Copy, C: Ord + Copy>(
    counts: HashMap<K, C>,
    limit: Option<usize>,
) -> Vec<(K, C)> {
    let mut entries = Vec::from_iter(counts);
    entries.sort_unstable_by_key(|&(key, count)| (Reverse(count), key));
    entries.truncate(limit.unwrap_or(usize::MAX));
    entries
}
