//! Folded stacks, `root;...;leaf COUNT`, as flame graph tools read them.
//!
//! Stacks that differ only in their addresses are one line. They are merged in a tree of names, and
//! each line is spelled out only as it is written.

use std::hash::Hash;
use std::io::{self, Write};
use std::iter::successors;

use foldhash::HashMap;
use tprof_profile::Mode;

use crate::rows::hottest;
use crate::text::folded_frame;
use crate::{Profile, View};

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let tree = NameTree::new(profile);
    let mut events = vec![HashMap::default(); profile.events.len()];
    for (bucket, count) in &profile.counts {
        if view.filter.keeps(profile, bucket) {
            let comm = profile.task(bucket).map(|task| task.comm.as_str());
            let line = (comm, tree.node_of_stack[bucket.stack as usize]);
            *events[bucket.event as usize].entry(line).or_default() += count;
        }
    }
    for (event, lines) in profile.events.iter().zip(events) {
        // Counts of different events must not add up in one frame.
        let event = (profile.events.len() > 1).then_some(event.name.as_str());
        for ((comm, node), count) in hottest(lines, view.limit) {
            for root in event.into_iter().chain(comm) {
                write!(out, "{};", folded_frame(root))?;
            }
            writeln!(out, "{} {count}", tree.path(node))?;
        }
    }
    Ok(())
}

/// The profile's tree of stacks, with the siblings of one name merged.
struct NameTree {
    names: Vec<String>,
    nodes: Vec<Node>,
    node_of_stack: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    name: usize,
    caller: Option<usize>,
}

impl NameTree {
    fn new(profile: &Profile) -> Self {
        let mut names = Numbering::new();
        let name_of_frame: Vec<_> = (profile.places().iter())
            .map(|place| names.number((place.function.name(), place.mode == Mode::Kernel)))
            .collect();

        let mut nodes = Numbering::new();
        let mut node_of_stack = Vec::with_capacity(profile.stacks.len());
        for stack in &profile.stacks {
            let caller = stack.caller.map(|caller| node_of_stack[caller as usize]);
            let name = name_of_frame[stack.frame as usize];
            node_of_stack.push(nodes.number(Node { name, caller }));
        }

        let spell = |(name, kernel)| folded_frame(name) + if kernel { "_[k]" } else { "" };
        let names = names.values.into_iter().map(spell).collect();
        Self { names, nodes: nodes.values, node_of_stack }
    }

    /// The names from the outermost caller down to `leaf`.
    fn path(&self, leaf: usize) -> String {
        let nodes = successors(Some(leaf), |&node| self.nodes[node].caller);
        let mut names: Vec<_> = nodes.map(|node| &*self.names[self.nodes[node].name]).collect();
        names.reverse();
        names.join(";")
    }
}

/// Numbers distinct values in order of appearance.
struct Numbering<T> {
    values: Vec<T>,
    numbers: HashMap<T, usize>,
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    fn new() -> Self {
        Self { values: Vec::new(), numbers: HashMap::default() }
    }

    fn number(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}
