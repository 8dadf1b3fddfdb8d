//! Groups each event's samples into rows by the frame that they interrupted, hottest first.

use std::cmp::Reverse;
use std::mem::take;

use foldhash::HashMap;
use tprof_profile::{Apart, Event, Mode};

use crate::buckets::Bucket;
use crate::calls::Numbering;
use crate::count::Count;
use crate::names::{Function, ObjectName, ResolvedFrame};
use crate::waits::RUNNING;
use crate::{Key, Profile, View, children};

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
    /// With [`View::children`], each row's samples together with those of its callees.
    pub totals: Option<HashMap<Row<'p>, Count>>,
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
    pub state: Option<&'static str>,
    pub wait: Option<&'static str>,
}

impl<'p> Row<'p> {
    /// The row of `frame`, which is on the stack of `bucket`.
    pub fn new(profile: &'p Profile, view: &View, bucket: Bucket, frame: usize) -> Self {
        let task = profile.task(bucket);
        let (place, mut row) = (profile.place(frame), Self::default());
        if view.keeps(Key::Symbol) {
            row.function = Some(place.function);
        }
        if view.keeps(Key::Line)
            && let Some((file, line)) =
                if view.no_inline { profile.outer_line(frame) } else { profile.line(frame) }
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
        if view.keeps(Key::State) {
            row.state = Some(profile.wait(bucket).map_or(RUNNING, |wait| wait.state));
        }
        row.wait =
            if view.keeps(Key::Wait) { profile.wait(bucket).map(|it| it.kind) } else { None };
        row
    }

    /// The row that the default view has for `place`.
    fn of_function(ResolvedFrame { function, object, mode, .. }: ResolvedFrame<'p>) -> Self {
        Self { function: Some(function), object, mode: Some(mode), ..Self::default() }
    }
}

/// All that a row takes from a bucket, except from its frames.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Group {
    event: u32,
    cpu: u32,
    task: Option<u32>,
    data_address: Option<u64>,
    /// An innermost stack, where that tells the state or the kind of wait.
    waiting: Option<u32>,
}

impl Group {
    pub fn finder(profile: &Profile, view: &View) -> impl Fn(Bucket) -> Self + use<> {
        let keeps_any = |keys: &[Key]| keys.iter().any(|&key| view.keeps(key));
        let (by_cpu, by_data) = (view.keeps(Key::Cpu), view.keeps(Key::Data));
        let by_task = keeps_any(&[Key::Pid, Key::Tid, Key::Comm]);
        let off_cpu = profile.off_cpu.filter(|_| keeps_any(&[Key::State, Key::Wait]));
        move |bucket| Self {
            event: bucket.event,
            cpu: if by_cpu { bucket.cpu } else { 0 },
            task: bucket.task.filter(|_| by_task),
            data_address: bucket.data_address.filter(|_| by_data),
            waiting: (off_cpu == Some(bucket.event as usize)).then_some(bucket.stack),
        }
    }
}

impl Ranking<'_> {
    /// The total of `row`, if the view has totals.
    pub fn total(&self, row: &Row) -> Option<Count> {
        Some(self.totals.as_ref()?.get(row).copied().unwrap_or_default())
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
    let frames: Vec<_> = if by_frame {
        (0..profile.frames.len()).collect()
    } else {
        profile.first_equivalent_frames()
    };
    let group = Group::finder(profile, view);
    for (bucket, count) in profile.counts.iter() {
        tallies[bucket.event as usize].0 += count;
        if view.filter.keeps(profile, bucket) {
            let numbers = (group(bucket), frames[profile.own_frame(bucket)]);
            merged.entry(numbers).or_insert((bucket, Count::default())).1 += count;
        }
    }
    for ((_, frame), (bucket, count)) in merged {
        let row = Row::new(profile, view, bucket, frame);
        *tallies[bucket.event as usize].1.entry(row).or_default() += count;
    }
    let ranking = |number: usize| {
        let (all, rows) = take(&mut tallies[number]);
        let kept = rows.values().copied().sum();
        let totals = view.children.then(|| children::totals(profile, view, number, &frames));
        let rows = match &totals {
            Some(totals) => {
                let with_own = |(row, _)| (row, rows.get(&row).copied().unwrap_or_default());
                hottest(totals.clone(), view.limit).into_iter().map(with_own).collect()
            }
            None => hottest(rows, view.limit),
        };
        Ranking { event: &profile.events[number], number, all, kept, rows, totals }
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
        Ranking { event, number, all, kept: Count::default(), rows: Vec::new(), totals: None }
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
