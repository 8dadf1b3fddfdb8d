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

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let tree =
        CallTree::new(profile, Recursion::Keep, |it| (it.name, it.mode == Some(Mode::Kernel)));
    let spell = |&(name, kernel)| folded_frame(name) + if kernel { "_[k]" } else { "" };
    let names: Vec<_> = tree.functions.iter().map(spell).collect();

    let mut events = vec![HashMap::default(); profile.events.len()];
    for (bucket, count) in &profile.counts {
        if view.filter.keeps(profile, bucket) {
            let line = (profile.comm(bucket), tree.leaf(bucket.stack));
            *events[bucket.event as usize].entry(line).or_default() += count;
        }
    }
    let is_mixed = view.filter.shown_events(profile).len() > 1;
    for (event, lines) in profile.events.iter().zip(events) {
        // Counts of different events must not add up in one frame.
        let event = is_mixed.then_some(event.name.as_str());
        for ((comm, leaf), count) in hottest(lines, view.limit) {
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
