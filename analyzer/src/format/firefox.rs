//! The Firefox Profiler's processed format: JSON with a track for each thread or vCPU.
//!
//! Frames are labels, not addresses in libraries, so the viewer asks no symbol server about them.
//! A track holds one event, because the viewer adds up all the samples of a track.

use std::io::{self, Write};
use std::time::Duration;

use foldhash::HashMap;
use fxprof_processed_profile as fx;
use tprof_profile::{Accel, Mode, Sample};

use super::export::{event_name, is_time, timeline};
use crate::calls::{CallTree, Recursion};
use crate::text::printable;
use crate::{Key, Profile, View};

/// Each track has its own copy of its stacks and names, so a small profile could otherwise ask for
/// a huge document.
const MAX_BYTES: usize = 1 << 30;
const TOO_LARGE: &str = "too many threads and stacks for a timeline; use --by cpu or a filter";
/// Estimates of the memory that a track takes, and a call on one apart from its name.
const TRACK_BYTES: usize = 4096;
const CALL_BYTES: usize = 128;
/// The width at which samples are drawn if their period is not a time.
const NOMINAL_INTERVAL_NS: u64 = 1_000_000;

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let by_cpu = view.keeps(Key::Cpu);
    let mut document = Document::new(profile);
    for sample in timeline(profile, view)? {
        document.add(sample, by_cpu);
        if document.bytes > MAX_BYTES {
            return Err(io::Error::other(TOO_LARGE));
        }
    }
    Ok(serde_json::to_writer(out, &document.out)?)
}

struct Track {
    thread: fx::ThreadHandle,
    /// The task that it is named after.
    task: Option<u32>,
}

struct Document<'p> {
    profile: &'p Profile,
    tree: CallTree<(&'p str, Option<Mode>)>,
    /// For each of the tree's functions.
    frames: Vec<fx::FrameInfo>,
    /// By event and pid. The vCPUs are the threads of a process with no pid.
    processes: HashMap<(u32, Option<u32>), fx::ProcessHandle>,
    /// By event, pid and tid.
    tracks: HashMap<(u32, Option<u32>, u32), Track>,
    /// By track and call.
    stacks: HashMap<(fx::ThreadHandle, usize), fx::StackHandle>,
    bytes: usize,
    out: fx::Profile,
}

impl<'p> Document<'p> {
    fn new(profile: &'p Profile) -> Self {
        let started = Duration::from_nanos(profile.run.as_ref().map_or(0, |run| run.started_ns));
        let timed = profile.events.first().filter(|event| is_time(event) && event.period > 0);
        let mut out = fx::Profile::new(
            &printable(&title(profile)),
            fx::ReferenceTimestamp::from_duration_since_unix_epoch(started),
            fx::SamplingInterval::from_nanos(timed.map_or(NOMINAL_INTERVAL_NS, |it| it.period)),
        );
        out.set_symbolicated(true);
        let kernel = out.add_category("Kernel", fx::CategoryColor::Orange);
        let user = out.add_category("User", fx::CategoryColor::Yellow);
        let vmm = out.add_category("VMM", fx::CategoryColor::Blue);

        let tree = CallTree::new(profile, Recursion::Keep, |it| (it.label, it.mode));
        let frame = |&(name, mode): &(&str, _)| fx::FrameInfo {
            frame: fx::Frame::Label(out.intern_string(&printable(name))),
            category_pair: match mode {
                Some(Mode::Kernel) => kernel.into(),
                Some(Mode::User) => user.into(),
                Some(Mode::Vmm) => vmm.into(),
                _ => fx::CategoryHandle::OTHER.into(),
            },
            flags: fx::FrameFlags::empty(),
        };
        let frames = tree.functions.iter().map(frame).collect();
        let (processes, tracks, stacks) = Default::default();
        Self { profile, tree, frames, processes, tracks, stacks, bytes: 0, out }
    }

    fn add(&mut self, sample: &Sample, by_cpu: bool) {
        let time = fx::Timestamp::from_nanos_since_reference(sample.time_ns);
        // A task with no name is only an address space, which several vCPUs can be in at once.
        let is_thread = |&task: &u32| !self.profile.tasks[task as usize].comm.is_empty();
        let task = sample.task.filter(|task| !by_cpu && is_thread(task));
        let thread = self.thread(sample, task, time);
        let stack = self.stack(thread, self.tree.leaf(sample.stack));
        let event = &self.profile.events[sample.event as usize];
        let period_ns = if is_time(event) && !event.is_off_cpu() { event.period } else { 0 };
        // The format's weights have 31 bits. The limit on a profile's keeps the parts to 2^22.
        for written in (0..sample.span()).step_by(i32::MAX as usize) {
            let part = i32::try_from(sample.span() - written).unwrap_or(i32::MAX);
            let busy = period_ns.saturating_mul(part.unsigned_abs().into());
            self.out.add_sample(thread, time, stack, fx::CpuDelta::from_nanos(busy), part);
        }
    }

    /// The track of `task`, or else of the sample's vCPU. It gets the last name that it had:
    /// the first is often that of the shell that forked it.
    fn thread(
        &mut self,
        sample: &Sample,
        task: Option<u32>,
        now: fx::Timestamp,
    ) -> fx::ThreadHandle {
        let known = task.map(|task| &self.profile.tasks[task as usize]);
        let (pid, tid) = known.map_or((None, sample.cpu), |it| (Some(it.pid), it.tid));
        let track = self.tracks.get(&(sample.event, pid, tid));
        if let Some(track) = track.filter(|track| track.task == task) {
            return track.thread;
        }

        let titled = |name: &str| match self.profile.events.as_slice() {
            [_] => printable(name).into_owned(),
            all => {
                printable(&format!("{name} ({})", event_name(&all[sample.event as usize]))).into()
            }
        };
        let name = known.map_or_else(|| format!("vCPU {tid}"), |it| it.comm.clone());
        let is_main = pid == Some(tid);
        let process = *self.processes.entry((sample.event, pid)).or_insert_with(|| {
            let name = titled(if pid.is_some() { &name } else { "vCPUs" });
            self.out.add_process(&name, pid.unwrap_or(0), now)
        });
        let thread = track.map(|track| track.thread).unwrap_or_else(|| {
            self.bytes += TRACK_BYTES;
            self.out.add_thread(process, tid, now, is_main)
        });
        self.out.set_thread_name(thread, &titled(&name));
        if is_main {
            self.out.set_process_name(process, &titled(&name));
        }
        self.tracks.insert((sample.event, pid, tid), Track { thread, task });
        thread
    }

    /// Copies to `thread` as much of the path to `leaf` as it lacks.
    fn stack(&mut self, thread: fx::ThreadHandle, leaf: usize) -> Option<fx::StackHandle> {
        let mut missing = Vec::new();
        let mut next = Some(leaf);
        while let Some(call) = next.filter(|&call| !self.stacks.contains_key(&(thread, call))) {
            missing.push(call);
            next = self.tree.calls[call].caller;
        }
        let known = next.map(|call| self.stacks[&(thread, call)]);
        missing.into_iter().rev().fold(known, |caller, call| {
            let frame = self.frames[self.tree.calls[call].function].clone();
            let frame = self.out.intern_frame(thread, frame);
            let stack = self.out.intern_stack(thread, caller, frame);
            self.stacks.insert((thread, call), stack);
            self.bytes += CALL_BYTES + self.tree.function(call).0.len();
            Some(stack)
        })
    }
}

/// What was measured, for the viewer's heading.
fn title(profile: &Profile) -> String {
    let events = profile.events.iter().map(event_name).collect::<Vec<_>>().join(", ");
    let Some(run) = &profile.run else { return events };
    let host = if run.accel() == Accel::Emulated { ", on an emulated host" } else { "" };
    format!("{}: {events}{host}", run.kernel)
}
