//! The stacks as a tree of calls between functions.
//!
//! A profile's stacks are of addresses. Here each frame becomes its function followed by those
//! inlined into it, a cut stack gains a `[cut]` root, and calls that a report does not tell apart
//! are merged. Every report that shows stacks starts from this tree.
//!
//! A caller has a lower number than its callees, so one pass in either direction visits the tree in
//! order, and nothing needs to recurse.

use std::hash::Hash;
use std::iter::successors;

use foldhash::HashMap;
use tprof_profile::Mode;

use crate::Profile;
use crate::names::ObjectName;

const CUT: Routine = Routine { name: "[cut]", label: "[cut]", object: None, mode: None };
/// Inlining multiplies the size of the tree, so a small file could otherwise ask for a huge one.
const MAX_INLINED_CALLS: usize = 1 << 24;

/// A function, real or inlined.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Routine<'p> {
    pub name: &'p str,
    pub object: Option<ObjectName<'p>>,
    /// `None` for `[cut]`.
    pub mode: Option<Mode>,
    /// Its name in a report that shows no objects.
    pub label: &'p str,
}

/// What becomes of a function that calls itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recursion {
    Keep,
    /// It is one call, however deep it goes.
    Collapse,
}

/// Calls of `F`, which is as much of a [`Routine`] as a report tells apart.
pub struct CallTree<F> {
    pub functions: Vec<F>,
    pub calls: Vec<Call>,
    /// For each of the profile's stacks.
    ends: Vec<End>,
}

/// The calls in which a stack ends. They are one, unless its last frame is in inlined code.
#[derive(Clone, Copy)]
struct End {
    real: usize,
    innermost: usize,
}

/// A function, as reached by one path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: usize,
    pub caller: Option<usize>,
}

impl<F: Copy + Eq + Hash> CallTree<F> {
    pub fn new<'p>(
        profile: &'p Profile,
        recursion: Recursion,
        identify: impl Fn(Routine<'p>) -> F,
    ) -> Self {
        let mut functions = Numbering::new();
        let mut number = |routine| functions.number(identify(routine));
        let max_inlined = if profile.can_show_inlining() { usize::MAX } else { 0 };
        let mut frames = Vec::with_capacity(profile.frames.len());
        for (frame, place) in profile.places().enumerate() {
            let routine =
                |name| Routine { name, label: name, object: place.object, mode: Some(place.mode) };
            let label = profile.frame_label(frame);
            let real = number(Routine { label, ..routine(place.function.name()) });
            let inlined = profile.inlined_names(frame).take(max_inlined);
            frames.push((real, inlined.map(routine).map(&mut number).collect::<Box<_>>()));
        }

        let mut calls = Numbering::<Call>::new();
        let mut enter = |caller: Option<usize>, function| match (caller, recursion) {
            (Some(same), Recursion::Collapse) if calls.values[same].function == function => same,
            _ => calls.number(Call { function, caller }),
        };
        let mut ends = Vec::<End>::with_capacity(profile.stacks.len());
        for stack in &profile.stacks {
            let caller = match stack.caller {
                Some(caller) => Some(ends[caller as usize].innermost),
                None => stack.is_cut.then(|| enter(None, number(CUT))),
            };
            let (real, inlined) = &frames[stack.frame as usize];
            let real = enter(caller, *real);
            let innermost = inlined.iter().fold(real, |call, &next| enter(Some(call), next));
            ends.push(End { real, innermost });
        }
        Self { functions: functions.values, calls: calls.values, ends }
    }

    /// The innermost call of one of the profile's stacks.
    pub fn leaf(&self, stack: u32) -> usize {
        self.ends[stack as usize].innermost
    }

    /// The innermost of a stack's calls that was not inlined.
    pub fn real_leaf(&self, stack: u32) -> usize {
        self.ends[stack as usize].real
    }

    pub fn function(&self, call: usize) -> F {
        self.functions[self.calls[call].function]
    }

    /// The numbers of the functions from `call` out to its root.
    pub fn outwards(&self, call: usize) -> impl Iterator<Item = usize> {
        successors(Some(call), |&call| self.calls[call].caller).map(|it| self.calls[it].function)
    }
}

impl Profile {
    /// Whether the inlined calls are few enough to be part of a [`CallTree`].
    pub(crate) fn can_show_inlining(&self) -> bool {
        let inlined =
            self.stacks.iter().map(|stack| self.inlined_names(stack.frame as usize).len());
        inlined.sum::<usize>() <= MAX_INLINED_CALLS
    }
}

/// Numbers distinct values in order of appearance.
pub struct Numbering<T> {
    pub values: Vec<T>,
    numbers: HashMap<T, usize>,
}

impl<T: Copy + Eq + Hash> Numbering<T> {
    pub fn new() -> Self {
        Self { values: Vec::new(), numbers: HashMap::default() }
    }

    pub fn number(&mut self, value: T) -> usize {
        *self.numbers.entry(value).or_insert_with(|| {
            self.values.push(value);
            self.values.len() - 1
        })
    }
}
