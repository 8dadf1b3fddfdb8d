//! pprof's format: one gzipped Protocol Buffers message.
//!
//! Encoded messages that follow one another read as one, with their lists joined. So each sample,
//! whose stack must be spelled out in full, is written by itself, and the tables come last.

mod messages;

use std::io::{self, Write};

use foldhash::HashMap;
use prost::Message;
use tprof_profile::Apart;

use self::messages::{Function, Label, Line, Location, Mapping, Sample, Text, ValueType};
use super::export::{check_frames, event_name, gzip, is_time, outwards};
use super::{heading, mode_name};
use crate::buckets::Bucket;
use crate::names::UNKNOWN;
use crate::text::printable;
use crate::{Profile, View};

/// Four million distinct stacks of 32 frames.
const MAX_FRAMES: u64 = 1 << 27;

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let mut counts: Vec<_> = view.filter.apply(profile).collect();
    check_frames(profile, counts.iter().map(|(bucket, _)| bucket.stack), MAX_FRAMES)?;
    counts.sort_unstable_by_key(|(it, _)| (it.event, it.stack, it.task, it.cpu, it.data_address));
    let shown_first = counts.first().map_or(0, |(bucket, _)| bucket.event as usize);

    let mut tables = Tables::new(profile, view);
    gzip(out, |out| {
        for (bucket, count) in counts {
            let samples = vec![tables.sample(bucket, count.periods)];
            out.write_all(&messages::Profile { samples, ..Default::default() }.encode_to_vec())?;
        }
        out.write_all(&tables.finish(shown_first).encode_to_vec())
    })
}

/// All that the samples so far refer to.
struct Tables<'p> {
    profile: &'p Profile,
    /// The event of each sample type.
    events: Vec<usize>,
    message: messages::Profile,
    texts: HashMap<String, Text>,
    /// By name and file.
    functions: HashMap<(Text, Text), u64>,
    /// By frame; `None` is `[cut]`.
    locations: HashMap<Option<usize>, u64>,
    /// The index in `message` of each of the profile's mappings.
    mappings: HashMap<u32, usize>,
}

impl<'p> Tables<'p> {
    fn new(profile: &'p Profile, view: &View) -> Self {
        let shown = view.filter.shown_events(profile);
        let has_type = |&event: &usize| {
            Apart::of(&profile.events[event].name).is_none() || shown.contains(&event)
        };
        let events = (0..profile.events.len()).filter(has_type).collect();
        let (message, texts, functions, locations, mappings) = Default::default();
        let mut tables = Self { profile, events, message, texts, functions, locations, mappings };
        // The format requires string 0 to be empty.
        tables.text("");
        tables
    }

    fn sample(&mut self, bucket: Bucket, count: u64) -> Sample {
        let profile = self.profile;
        let mut location_ids = Vec::new();
        for stack in outwards(profile, bucket.stack) {
            location_ids.push(self.location(Some(stack.frame as usize)));
            if stack.caller.is_none() && stack.is_cut {
                location_ids.push(self.location(None));
            }
        }
        let value = |&event: &usize| if event == bucket.event as usize { count } else { 0 };
        let values = self.events.iter().map(value).collect();

        // Numbers go as text, because pprof drops a numeric label that is 0.
        let task = profile.task(bucket);
        let labels = [
            ("cpu", Some(bucket.cpu.to_string())),
            ("mode", Some(mode_name(profile.place(profile.leaf(bucket)).mode).to_owned())),
            ("pid", task.map(|task| task.pid.to_string())),
            ("tid", task.map(|task| task.tid.to_string())),
            ("comm", profile.comm(bucket).map(str::to_owned)),
            ("data", bucket.data_address.map(|address| format!("{address:#x}"))),
        ];
        let label = |(key, value): (_, Option<String>)| {
            Some(Label { value: self.text(&value?), key: self.text(key) })
        };
        Sample { location_ids, values, labels: labels.into_iter().filter_map(label).collect() }
    }

    fn location(&mut self, frame: Option<usize>) -> u64 {
        if let Some(&id) = self.locations.get(&frame) {
            return id;
        }
        let id = self.message.locations.len() as u64 + 1;
        let mut location = Location { id, ..Location::default() };
        if let Some(number) = frame {
            let frame = self.profile.frames[number];
            location.address = frame.lookup_address(0);
            location.mapping_id = frame.mapping.map_or(0, |it| self.mapping(it, location.address));
            location.lines = self.lines(number);
        } else {
            location.lines = vec![Line { function_id: self.function("[cut]", ""), line: 0 }];
        }
        self.message.locations.push(location);
        self.locations.insert(frame, id);
        id
    }

    fn lines(&mut self, frame: usize) -> Vec<Line> {
        let profile = self.profile;
        let real = profile.frame_label(frame);
        let (outermost, inlined) = profile.frame_locations(frame).split_last().unzip();
        let inlined = (inlined.into_iter().flatten())
            .map(|source| (profile.string(source.function).unwrap_or(UNKNOWN), Some(source)));
        let line = |(name, source): (_, Option<&tprof_profile::Location>)| {
            let file = source.and_then(|it| profile.string(it.file)).unwrap_or_default();
            let line = source.and_then(|it| it.line).unwrap_or_default();
            Line { function_id: self.function(name, file), line }
        };
        inlined.chain([(real, outermost)]).map(line).collect()
    }

    fn function(&mut self, name: &str, file: &str) -> u64 {
        let (name, filename) = (self.text(name), self.text(file));
        *self.functions.entry((name, filename)).or_insert_with(|| {
            let id = self.message.functions.len() as u64 + 1;
            self.message.functions.push(Function { id, name, filename });
            id
        })
    }

    /// A profile does not hold a mapping's extent, so it grows to cover each `address`.
    fn mapping(&mut self, number: u32, address: u64) -> u64 {
        let source = self.profile.mappings[number as usize];
        let next = self.message.mappings.len();
        let index = *self.mappings.entry(number).or_insert(next);
        if index == next {
            let object = &self.profile.objects[source.object as usize];
            // An id is a hash; the bound keeps a made-up one from being spelled out many times.
            let build_id: String =
                object.build_id.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
            let mapping = Mapping {
                id: index as u64 + 1,
                memory_start: address,
                filename: self.text(&object.name),
                build_id: self.text(&build_id),
                // Or else pprof would look for names in the reader's file of the same path.
                has_functions: true,
                ..Mapping::default()
            };
            self.message.mappings.push(mapping);
        }
        let mapping = &mut self.message.mappings[index];
        mapping.memory_start = mapping.memory_start.min(address);
        mapping.memory_limit = mapping.memory_limit.max(address.saturating_add(1));
        mapping.file_offset = mapping.memory_start.wrapping_sub(source.bias);
        mapping.id
    }

    /// pprof prints its strings to terminals as they are, so they are escaped here.
    fn text(&mut self, text: &str) -> Text {
        if let Some(&index) = self.texts.get(text) {
            return index;
        }
        let index = self.message.string_table.len() as Text;
        self.message.string_table.push(printable(text).into_owned());
        self.texts.insert(text.to_owned(), index);
        index
    }

    fn comment(&mut self, text: &str) {
        let text = self.text(text);
        self.message.comments.push(text);
    }

    fn finish(mut self, shown_first: usize) -> messages::Profile {
        let profile = self.profile;
        for number in std::mem::take(&mut self.events) {
            let event = &profile.events[number];
            let title = event_name(event);
            let (name, count) = (self.text(&title), self.text("count"));
            self.message.sample_types.push(ValueType { name, unit: count });
            if number == shown_first {
                let unit = if is_time(event) { self.text("nanoseconds") } else { count };
                self.message.period_type = Some(ValueType { name, unit });
                self.message.period = event.period;
                self.message.default_sample_type = name;
            }
            let missed = profile.event_totals(number).map(|it| {
                format!("; {} idle, {} lost, {} throttled", it.idle, it.lost, it.throttled)
            });
            let period = heading::period(event);
            self.comment(&format!("{title}: {period}{}", missed.unwrap_or_default()));
        }
        if profile.has_emulated_times() {
            self.comment(heading::EMULATED_HOST);
        }
        self.message.time_nanos = profile.run.as_ref().map_or(0, |run| run.started_ns);
        self.message.duration_nanos = profile.totals.as_ref().map_or(0, |it| it.duration_ns);
        self.message
    }
}
