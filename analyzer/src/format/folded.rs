//! Folded stacks, `root;...;leaf COUNT`, as flame graph tools read them.
//!
//! Stacks that differ only in their addresses are one line, which is spelled out only as it is
//! written.

use std::io::{self, Write};

use foldhash::HashMap;
use tprof_profile::Mode;

use crate::calls::{CallTree, Recursion};
use crate::rows::hottest;
use crate::text::folded_frame;
use crate::{Profile, View};

/// Each line spells out a whole path, so a file of a few KiB could otherwise ask for terabytes.
const MAX_BYTES: usize = 2 << 30;
const TOO_LONG: &str =
    "the folded stacks would take over 2 GiB; keep fewer with --limit or a filter";

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let tree =
        CallTree::new(profile, Recursion::Keep, |it| (it.label, it.mode == Some(Mode::Kernel)));
    let spell = |&(name, kernel)| folded_frame(name) + if kernel { "_[k]" } else { "" };
    let names: Vec<_> = tree.functions.iter().map(spell).collect();

    let mut events = vec![HashMap::<_, u64>::default(); profile.events.len()];
    for (bucket, count) in view.filter.apply(profile) {
        let line = (profile.comm(bucket), tree.leaf(bucket.stack));
        *events[bucket.event as usize].entry(line).or_default() += count.periods;
    }
    let events: Vec<_> = events.into_iter().map(|lines| hottest(lines, view.limit)).collect();
    let mut path_bytes = Vec::with_capacity(tree.calls.len());
    for call in &tree.calls {
        path_bytes
            .push(call.caller.map_or(0, |it| path_bytes[it]) + names[call.function].len() + 1);
    }
    let leaves = events.iter().flatten().map(|&((_, leaf), _)| leaf);
    if leaves.map(|leaf| path_bytes[leaf]).fold(0, usize::saturating_add) > MAX_BYTES {
        return Err(io::Error::other(TOO_LONG));
    }

    let is_mixed = view.filter.shown_events(profile).len() > 1;
    for (event, lines) in profile.events.iter().zip(events) {
        // Counts of different events must not add up in one frame.
        let event = is_mixed.then_some(event.name.as_str());
        for ((comm, leaf), count) in lines {
            for root in event.into_iter().chain(comm) {
                write!(out, "{};", folded_frame(root))?;
            }
            let mut path: Vec<_> = tree.outwards(leaf).map(|function| &*names[function]).collect();
            path.reverse();
            writeln!(out, "{} {count}", path.join(";"))?;
        }
    }
    Ok(())
}
