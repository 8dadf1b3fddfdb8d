//! The boxes of a flame graph: the stacks of one profile, or of two together, merged by name.
//!
//! inferno draws from folded lines, each of which spells out a whole path, so a small profile could
//! ask for gigabytes of them. The widest boxes are taken first until a budget is spent, and the
//! samples of a box that is left out count for its caller.

use std::cmp::Reverse;
use std::io;
use std::iter::successors;

use foldhash::HashMap;
use tprof_profile::Mode;

use crate::calls::{CallTree, Numbering, Recursion};
use crate::count::Count;
use crate::text::folded_frame;
use crate::{Filter, Profile};

/// The most bytes that the paths of the drawn boxes may add up to.
const PATH_BYTES: usize = 64 << 20;
/// Each task's name has a tree of its own, so the boxes can far outnumber a profile's stacks.
const MAX_NODES: usize = 1 << 22;
const TOO_MANY: &str = "the stacks make over 4 million boxes; keep fewer with --comm or --time";
/// A box must hold one in this many samples: a tenth of a pixel before zooming.
const NARROWEST: u64 = 10_000;
/// Stands for the outermost boxes that are left out, which have no caller to count for.
pub const OTHER: Caption = Caption::plain("[other]");

/// What a box says.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Caption<'p> {
    pub name: &'p str,
    /// `None` for what is not code: a task, or `[cut]`.
    pub mode: Option<Mode>,
    /// Whether it is the kernel's part of a stack that waits. The user's part is shared with the
    /// stacks that run.
    pub is_waiting: bool,
}

impl<'p> Caption<'p> {
    const fn plain(name: &'p str) -> Self {
        Self { name, mode: None, is_waiting: false }
    }

    /// Its name in a folded line. inferno hides these four suffixes. With one on every name, no
    /// name can pass for another mode's, or sort between another's own line and its callees.
    pub fn folded_name(self) -> String {
        folded_frame(self.name)
            + match self.mode {
                Some(Mode::Kernel) if !self.is_waiting => "_[k]",
                Some(Mode::User) => "_[j]",
                Some(_) => "_[w]",
                None => "_[i]",
            }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Node {
    caption: usize,
    /// It has a lower number than this node.
    caller: Option<usize>,
}

/// Boxes with the samples of `N` profiles. The last profile's give the widths.
pub struct Flame<'p, const N: usize> {
    captions: Numbering<Caption<'p>>,
    nodes: Numbering<Node>,
    /// By node: the width of the samples that ended in it.
    own: Vec<[u64; N]>,
}

impl<'p, const N: usize> Flame<'p, N> {
    pub fn new() -> Self {
        Self { captions: Numbering::new(), nodes: Numbering::new(), own: Vec::new() }
    }

    pub fn captions(&self) -> impl Iterator<Item = Caption<'p>> {
        self.captions.values.iter().copied()
    }

    /// Adds the samples of `event` that pass `filter`, as those of profile number `side`, and says
    /// how many they are. `width` gives that of a number of periods.
    pub fn add(
        &mut self,
        side: usize,
        (profile, event): (&'p Profile, usize),
        filter: &Filter,
        rename: fn(&str) -> &str,
        width: impl Fn(u64) -> u64,
    ) -> io::Result<Count> {
        let tree = CallTree::new(profile, Recursion::Keep, |it| Caption {
            name: rename(it.label),
            mode: it.mode,
            is_waiting: it.mode == Some(Mode::Kernel) && profile.off_cpu == Some(event),
        });
        let (mut node_of_call, mut added) = (HashMap::default(), Count::default());
        for (bucket, count) in filter.apply(profile).filter(|(it, _)| it.event as usize == event) {
            let comm = profile.comm(bucket);
            let mut node = comm.map(|name| self.enter(None, Caption::plain(name)));
            let mut unseen = Vec::new();
            for call in successors(Some(tree.leaf(bucket.stack)), |&it| tree.calls[it].caller) {
                if let Some(&known) = node_of_call.get(&(comm, call)) {
                    node = Some(known);
                    break;
                }
                unseen.push(call);
            }
            for call in unseen.into_iter().rev() {
                let callee = self.enter(node, tree.function(call));
                node_of_call.insert((comm, call), callee);
                node = Some(callee);
                if self.own.len() > MAX_NODES {
                    return Err(io::Error::other(TOO_MANY));
                }
            }
            if let Some(node) = node {
                self.own[node][side] += width(count.periods);
                added += count;
            }
        }
        Ok(added)
    }

    fn enter(&mut self, caller: Option<usize>, caption: Caption<'p>) -> usize {
        let node = self.nodes.number(Node { caption: self.captions.number(caption), caller });
        self.own.resize(self.nodes.values.len(), [0; N]);
        node
    }

    /// The path and the own samples of each box that is drawn and has some.
    pub fn lines(&self) -> Vec<(String, [u64; N])> {
        let names: Vec<_> = self.captions().map(Caption::folded_name).collect();
        let nodes = &self.nodes.values;
        let is_drawn = self.choose(&names);
        let (mut own, mut other) = (self.own.clone(), [0; N]);
        let mut lines = Vec::new();
        for (number, node) in nodes.iter().enumerate().rev() {
            let samples = own[number];
            if !is_drawn[number] {
                let caller = node.caller.map_or(&mut other, |caller| &mut own[caller]);
                for (sum, part) in caller.iter_mut().zip(samples) {
                    *sum += part;
                }
            } else if samples != [0; N] {
                let outwards = successors(Some(node), |it| Some(&nodes[it.caller?]));
                let mut path: Vec<_> = outwards.map(|it| names[it.caption].as_str()).collect();
                path.reverse();
                lines.push((path.join(";"), samples));
            }
        }
        lines.extend((other != [0; N]).then(|| (OTHER.folded_name(), other)));
        lines
    }

    /// Whether each node is drawn. A caller is at least as wide as its callees and has a lower
    /// number, so it is chosen before them.
    fn choose(&self, names: &[String]) -> Vec<bool> {
        let nodes = &self.nodes.values;
        let mut widths: Vec<_> = self.own.iter().map(|own| own[N - 1]).collect();
        let narrowest = widths.iter().sum::<u64>().div_ceil(NARROWEST).max(1);
        for (number, node) in nodes.iter().enumerate().rev() {
            if let Some(caller) = node.caller {
                widths[caller] += widths[number];
            }
        }
        let mut widest: Vec<_> = (0..nodes.len()).filter(|&it| widths[it] >= narrowest).collect();
        widest.sort_by_key(|&it| Reverse(widths[it]));

        let (mut path_bytes, mut spent) = (vec![0; nodes.len()], 0);
        for number in widest {
            let Node { caption, caller } = nodes[number];
            let bytes = caller.map_or(0, |it| path_bytes[it]) + names[caption].len() + 1;
            spent += bytes;
            if spent > PATH_BYTES {
                break;
            }
            path_bytes[number] = bytes;
        }
        path_bytes.into_iter().map(|bytes| bytes != 0).collect()
    }
}
