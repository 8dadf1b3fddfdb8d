//! A profile as the Callgrind format sees it: functions, and the costs of their instructions and of
//! their calls.
//!
//! Readers take a function's inclusive cost to be the sum over the calls to it, if there are any.
//! So a call costs only what [counts for its callee](crate::inclusive), which under recursion is
//! nothing, and a stack that starts in a function that is also called gets a caller of its own.

use std::collections::BTreeSet;
use std::io;

use foldhash::HashMap;
use tprof_profile::{Frame, Stack};

use crate::exact::counts_every_event;
use crate::inclusive::InclusiveCosts;
use crate::{Profile, View, rows};

/// The caller of a stack whose callers could not be found.
const CUT: &str = "[cut]";
/// The caller of a whole stack, where it needs one.
const ROOT: &str = "[root]";
/// Each site has one for every event, so a small file could otherwise ask for many GiB of them.
const MAX_COSTS: usize = 1 << 26;
/// x86's limit. Arm's instructions are shorter.
const LONGEST_INSTRUCTION: u64 = 15;

/// A real function. Code that was inlined into it is its own.
#[derive(Default)]
pub struct Function<'p> {
    pub name: &'p str,
    pub object: Option<&'p str>,
    pub file: Option<&'p str>,
    /// The lowest position that is known in it.
    pub start: Position,
}

/// A link-time address, and a line of its function's file. Either is 0 if unknown.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub address: u64,
    pub line: u32,
}

/// An instruction, or the calls that it makes to one function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub function: usize,
    pub position: Position,
    pub callee: Option<usize>,
}

pub struct Cost {
    /// For each event: an instruction's own, or the calls' inclusive.
    pub periods: Vec<u64>,
    /// 0 unless they were counted.
    pub calls: u64,
}

pub struct Graph<'p> {
    pub functions: Vec<Function<'p>>,
    /// In order.
    pub costs: Vec<(Site, Cost)>,
}

impl<'p> Graph<'p> {
    pub fn new(profile: &'p Profile, view: &View, events: &[usize]) -> io::Result<Self> {
        let sites = Sites::new(profile);
        let mut costs = HashMap::<Site, Cost>::default();
        let mut add = |site: Option<Site>, column: Option<usize>, amount: u64| {
            let Some(site) = site else { return Ok(()) };
            if costs.len() * events.len() >= MAX_COSTS {
                return Err(io::Error::other(
                    "too many costs for a callgrind file; use -e or a filter",
                ));
            }
            let empty = || Cost { periods: vec![0; events.len()], calls: 0 };
            let cost = costs.entry(site).or_insert_with(empty);
            match column {
                Some(column) => cost.periods[column] += amount,
                None => cost.calls += amount,
            }
            Ok(())
        };
        for (callee, calls) in profile.counted_calls(view) {
            add(sites.call(&profile.stacks[callee as usize]), None, calls)?;
        }
        let inclusive = InclusiveCosts::new(profile, &sites.function_of_frame);
        for (column, &event) in events.iter().enumerate() {
            for (bucket, count) in view.filter.apply_to_event(profile, event) {
                add(Some(sites.of_frame(profile.leaf(bucket))), Some(column), count.periods)?;
            }
            for (stack, periods) in inclusive.of(view, event) {
                add(sites.call(stack), Some(column), periods)?;
            }
        }
        let mut costs = Vec::from_iter(costs);
        costs.sort_unstable_by_key(|&(site, _)| site);
        Ok(Self { functions: sites.functions, costs })
    }
}

/// Places frames and stacks in functions.
struct Sites<'p> {
    profile: &'p Profile,
    /// The profile's, then [`CUT`] and [`ROOT`].
    functions: Vec<Function<'p>>,
    function_of_frame: Vec<usize>,
    /// For each frame.
    positions: Vec<Position>,
    /// For each function, whether it has a caller in some stack.
    is_called: Vec<bool>,
}

impl<'p> Sites<'p> {
    fn new(profile: &'p Profile) -> Self {
        let (rows, function_of_frame) = rows::functions(profile);
        let addresses = addresses(profile, &function_of_frame);
        // Of a frame's locations, the last is in the real function.
        let source = |frame| {
            let location = profile.frame_locations(frame).last()?;
            Some((profile.string(location.file)?, location.line.unwrap_or(0)))
        };
        let mut functions: Vec<_> = rows.iter().map(|_| Function::default()).collect();
        let mut positions = vec![Position::default(); addresses.len()];
        let mut frames: Vec<_> = (0..addresses.len()).collect();
        frames.sort_unstable_by_key(|&frame| (addresses[frame], frame));
        for frame in frames {
            let number = function_of_frame[frame];
            let (function, source) = (&mut functions[number], source(frame));
            function.file = function.file.or(source.map(|(file, _)| file));
            // `callgrind_annotate` makes a function of its own of the lines in another file.
            let source = source.filter(|&(file, _)| Some(file) == function.file);
            let line = source.map_or(0, |(_, line)| line);
            positions[frame] = Position { address: addresses[frame], line };
            if function.name.is_empty() {
                (function.name, function.start) = (profile.frame_label(frame), positions[frame]);
                function.object = rows[number].object.map(|object| object.full);
            }
        }
        functions.extend([CUT, ROOT].map(|name| Function { name, ..Function::default() }));

        let mut is_called = vec![false; functions.len()];
        for stack in profile.stacks.iter().filter(|it| it.caller.is_some() || it.is_cut) {
            is_called[function_of_frame[stack.frame as usize]] = true;
        }
        Self { profile, functions, function_of_frame, positions, is_called }
    }

    fn of_frame(&self, frame: usize) -> Site {
        let (function, position) = (self.function_of_frame[frame], self.positions[frame]);
        Site { function, position, callee: None }
    }

    /// The call that `stack` ends in.
    fn call(&self, stack: &Stack) -> Option<Site> {
        let callee = self.function_of_frame[stack.frame as usize];
        let [cut, root] = [2, 1].map(|from_end| self.functions.len() - from_end);
        let made_up = |function| Site { function, position: Position::default(), callee: None };
        let caller = match stack.caller {
            Some(caller) => self.of_frame(self.profile.stacks[caller as usize].frame as usize),
            None if stack.is_cut => made_up(cut),
            None if self.is_called[callee] => made_up(root),
            None => return None,
        };
        Some(Site { callee: Some(callee), ..caller })
    }
}

/// Each frame's link-time address. A caller's is the last byte of its call, or the first if every
/// instruction was counted and so has a frame: KCachegrind matches addresses with a disassembly.
fn addresses(profile: &Profile, functions: &[usize]) -> Vec<u64> {
    let address =
        |frame: &Frame| profile.position(frame).map_or(frame.lookup_address(0), |it| it.1);
    let mut addresses: Vec<_> = profile.frames.iter().map(address).collect();
    let has_every_instruction = (profile.events_named("instructions"))
        .any(|event| counts_every_event(&profile.events[event]));
    if has_every_instruction {
        let (returns, instructions): (Vec<_>, Vec<_>) =
            (0..addresses.len()).partition(|&frame| profile.frames[frame].is_return);
        let starts: BTreeSet<_> =
            instructions.into_iter().map(|frame| (functions[frame], addresses[frame])).collect();
        for frame in returns {
            let (function, last) = (functions[frame], addresses[frame]);
            let lowest = last.saturating_sub(LONGEST_INSTRUCTION - 1);
            let start = starts.range((function, lowest)..=(function, last)).next_back();
            addresses[frame] = start.map_or(last, |&(_, start)| start);
        }
    }
    addresses
}
