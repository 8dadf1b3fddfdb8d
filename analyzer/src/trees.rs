//! The callers or the callees of one function, as a tree.
//!
//! A sample counts once, at the outermost call of the function on its stack, so recursion adds
//! nothing. From those calls the tree grows a step at a time, outwards or inwards, and always at
//! its hottest branch. What is too small, too deep or past the limit is never followed, which keeps
//! both the work and the report short.
//!
//! In a [call profile](crate::exact) the tree of instructions also says how often each call was
//! made, and has every direct caller or callee, however small.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use tprof_profile::Event;

use crate::buckets::Buckets;
use crate::calls::{CallTree, Recursion, Routine};
use crate::count::Count;
use crate::{Direction, Focus, Profile, View};

/// A branch is tiny if it has less than one in this many of the root's samples.
const TINY: u64 = 200;
/// The most levels below the root.
const MAX_DEPTH: usize = 128;

/// The tree of one event.
pub struct Tree<'p> {
    pub event: &'p Event,
    /// All of the event's samples, whatever the filter.
    pub all: Count,
    /// Whether the weights have counts of calls.
    pub has_calls: bool,
    /// Each is followed by its branches, hottest first. Empty if the function has no samples.
    pub lines: Vec<Line<'p>>,
}

pub struct Line<'p> {
    pub depth: usize,
    pub label: Label<'p>,
    pub weight: Weight,
}

#[derive(Clone, Copy)]
pub enum Label<'p> {
    Routine(Routine<'p>),
    /// This many branches, which are not shown.
    Folded(u64),
}

/// Samples that have a branch on their stack.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub total: Count,
    /// Those that interrupted the branch's innermost function: among callers, that is the root.
    pub own: Count,
    /// How often that function was called by this path, other than by itself.
    pub calls: u64,
    /// How often it then called itself.
    pub recursive_calls: u64,
}

impl Weight {
    fn plus(self, other: Self) -> Self {
        Self {
            total: self.total + other.total,
            own: self.own + other.own,
            calls: self.calls + other.calls,
            recursive_calls: self.recursive_calls + other.recursive_calls,
        }
    }
}

/// The calls that a branch stands for, each with its part of the branch's samples.
type Members = Vec<(usize, Weight)>;

/// A tree for each event, in the events' order.
pub fn build<'p>(profile: &'p Profile, view: &View, focus: &Focus) -> Vec<Tree<'p>> {
    build_from(profile, &profile.counts, view, focus)
}

/// The same of other `counts` than the profile's own.
pub fn build_from<'p>(
    profile: &'p Profile,
    counts: &Buckets,
    view: &View,
    focus: &Focus,
) -> Vec<Tree<'p>> {
    let graph = Graph::new(profile, focus);
    let tree = |(number, event): (u32, _)| {
        let mut weights = vec![Weight::default(); graph.tree.calls.len()];
        let mut all = Count::default();
        for (bucket, count) in counts.iter().filter(|(it, _)| it.event == number) {
            all += count;
            if view.filter.keeps(profile, bucket) {
                weights[graph.tree.leaf(bucket.stack)].own += count;
            }
        }
        graph.add_up(&mut weights);
        let has_calls =
            profile.call_events(view).is_some_and(|it| it.instructions == number as usize);
        if has_calls {
            graph.add_calls(profile, view, &mut weights);
        }
        let limit = view.limit.unwrap_or(usize::MAX);
        Tree { event, all, has_calls, lines: graph.lines(&weights, limit, has_calls) }
    };
    (0..).zip(&profile.events).map(tree).collect()
}

struct Graph<'p> {
    tree: CallTree<Routine<'p>>,
    direction: Direction,
    /// Every call of the function in focus, with the outermost such call on its path.
    hits: Vec<(usize, usize)>,
    /// Pairs of caller and callee, sorted.
    edges: Vec<(usize, usize)>,
}

/// A line of the tree while it grows.
struct Branch<'p> {
    routine: Routine<'p>,
    depth: usize,
    weight: Weight,
    /// Taken when the branch is followed.
    members: Members,
    is_shown: bool,
    children: Vec<usize>,
}

impl<'p> Branch<'p> {
    fn new(routine: Routine<'p>, depth: usize, members: Members) -> Self {
        let weight = members.iter().map(|member| member.1).fold(Weight::default(), Weight::plus);
        Self { routine, depth, weight, members, is_shown: false, children: Vec::new() }
    }
}

impl<'p> Graph<'p> {
    fn new(profile: &'p Profile, focus: &Focus) -> Self {
        let tree = CallTree::new(profile, Recursion::Collapse, |routine| routine);
        let (mut outermost, mut hits, mut edges) = (Vec::new(), Vec::new(), Vec::new());
        for (number, call) in tree.calls.iter().enumerate() {
            let mut first: Option<usize> = call.caller.and_then(|caller| outermost[caller]);
            if tree.function(number).name == focus.symbol {
                hits.push((number, *first.get_or_insert(number)));
            }
            outermost.push(first);
            edges.extend(call.caller.map(|caller| (caller, number)));
        }
        edges.sort_unstable();
        Self { tree, direction: focus.direction, hits, edges }
    }

    /// Works out each call's total from the calls' own samples.
    fn add_up(&self, weights: &mut [Weight]) {
        for (number, call) in self.tree.calls.iter().enumerate().rev() {
            let total = weights[number].total + weights[number].own;
            weights[number].total = total;
            if let Some(caller) = call.caller {
                weights[caller].total += total;
            }
        }
    }

    fn add_calls(&self, profile: &Profile, view: &View, weights: &mut [Weight]) {
        for (stack, calls) in profile.counted_calls(view) {
            let callee = self.tree.real_leaf(stack);
            let caller = profile.stacks[stack as usize].caller;
            match caller.is_some_and(|caller| self.tree.leaf(caller) == callee) {
                true => weights[callee].recursive_calls += calls,
                false => weights[callee].calls += calls,
            }
        }
    }

    fn root(&self, weights: &[Weight]) -> Option<Branch<'p>> {
        let mut members = Members::new();
        for &(call, outermost) in
            self.hits.iter().filter(|(call, _)| !weights[*call].total.is_empty())
        {
            let weight = weights[call];
            match self.direction {
                _ if call == outermost => members.push((call, weight)),
                // An inner call's samples go to the outermost, but the call is its own caller's.
                Direction::Callers => {
                    members.push((outermost, Weight { own: weight.own, ..Weight::default() }));
                    let calls = Weight { total: Count::default(), own: Count::default(), ..weight };
                    let was_called = weight.calls + weight.recursive_calls != 0;
                    members.extend(was_called.then_some((call, calls)));
                }
                // An inner call has a line of its own, further down.
                Direction::Callees => {}
            }
        }
        let mut routines = members.iter().map(|(call, _)| self.tree.function(*call));
        let first = routines.next()?;
        // Several objects may have a function of this name.
        let common = routines.fold(first, |common, other| Routine {
            object: if common.object == other.object { common.object } else { None },
            mode: if common.mode == other.mode { common.mode } else { None },
            ..common
        });
        Some(Branch::new(common, 0, members))
    }

    /// The calls one step on from `members`, by function.
    fn step(&self, members: Members, weights: &[Weight]) -> BTreeMap<usize, Members> {
        let mut next = BTreeMap::<_, Members>::new();
        let mut add = |call: usize, weight| {
            next.entry(self.tree.calls[call].function).or_default().push((call, weight));
        };
        for (call, weight) in members {
            match self.direction {
                Direction::Callers => {
                    if let Some(caller) = self.tree.calls[call].caller {
                        add(caller, Weight { recursive_calls: 0, ..weight });
                    }
                }
                Direction::Callees => {
                    let later = &self.edges[self.edges.partition_point(|edge| edge.0 < call)..];
                    let callees = later.iter().take_while(|edge| edge.0 == call).map(|edge| edge.1);
                    for callee in callees.filter(|&it| !weights[it].total.is_empty()) {
                        add(callee, weights[callee]);
                    }
                }
            }
        }
        next
    }

    /// The root, and up to `limit` branches.
    fn lines(&self, weights: &[Weight], limit: usize, has_calls: bool) -> Vec<Line<'p>> {
        let Some(root) = self.root(weights) else { return Vec::new() };
        let least = root.weight.total.periods.div_ceil(TINY);
        let rank = |it: &Branch<'p>| (it.weight.total, Reverse((it.depth, it.routine)));
        let mut waiting = BinaryHeap::from([(rank(&root), 0)]);
        let mut branches = vec![root];
        for _ in 0..=limit {
            let Some((_, number)) = waiting.pop() else { break };
            branches[number].is_shown = true;
            let members = std::mem::take(&mut branches[number].members);
            let depth = branches[number].depth + 1;
            for (function, members) in self.step(members, weights) {
                let (child, branch) =
                    (branches.len(), Branch::new(self.tree.functions[function], depth, members));
                let is_arc = has_calls && depth == 1;
                if is_arc || (branch.weight.total.periods >= least && depth <= MAX_DEPTH) {
                    waiting.push((rank(&branch), child));
                }
                branches[number].children.push(child);
                branches.push(branch);
            }
        }
        let mut lines = Vec::new();
        list(&branches, &branches[0], &mut lines);
        lines
    }
}

/// Recurses no deeper than [`MAX_DEPTH`].
fn list<'p>(branches: &[Branch<'p>], branch: &Branch<'p>, lines: &mut Vec<Line<'p>>) {
    let Branch { routine, depth, weight, .. } = *branch;
    lines.push(Line { depth, label: Label::Routine(routine), weight });
    let children = branch.children.iter().map(|&child| &branches[child]);
    let (mut shown, folded): (Vec<_>, Vec<_>) = children.partition(|child| child.is_shown);
    shown.sort_unstable_by_key(|child| (Reverse(child.weight.total), child.routine));
    for child in shown {
        list(branches, child, lines);
    }
    if let Some(weight) = folded.iter().map(|child| child.weight).reduce(Weight::plus) {
        lines.push(Line { depth: depth + 1, label: Label::Folded(folded.len() as u64), weight });
    }
}
