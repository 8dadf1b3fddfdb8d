//! The stacks of a made-up kernel, and how often each is sampled.
//!
//! Each function calls a few others. A new stack shares the outer frames of an earlier one and
//! then takes its own way down the call graph, so that stacks form a bushy tree, as real ones do.
//! They are sampled by Zipf's law: the nth hottest has 1/n of the samples of the hottest.

use std::array;
use std::ops::Range;

use fastrand::Rng;
use tprof_profile::Symbol;

const DEPTH: usize = 20;
const STACKS: u32 = 50_000;
const FUNCTIONS: u32 = 4000;
/// In each function.
const CALLS: usize = 4;
const FUNCTION_BYTES: u64 = 512;
const TASKS: u32 = 64;
const START: u64 = 0xffff_ffff_8100_0000;
pub const TEXT: Range<u64> = START..START + FUNCTIONS as u64 * FUNCTION_BYTES;

pub struct Stack {
    pub pid: u32,
    /// Innermost first.
    pub addresses: [u64; DEPTH],
}

pub struct Workload {
    stacks: Vec<Stack>,
    /// A million draws from `stacks`, made beforehand so that they are no part of any timing.
    draws: Vec<usize>,
}

fn address(function: u32, offset: u64) -> u64 {
    START + u64::from(function) * FUNCTION_BYTES + offset
}

/// The names of all functions, as those of a profile's first object.
pub fn symbols() -> impl Iterator<Item = Symbol> {
    (0..FUNCTIONS).map(|n| Symbol::new(0, address(n, 0), FUNCTION_BYTES, format!("function_{n}")))
}

impl Workload {
    pub fn new() -> Self {
        let mut rng = Rng::with_seed(1);
        let callees = |_| array::from_fn(|_| rng.u32(..FUNCTIONS));
        let graph: Vec<[u32; CALLS]> = (0..FUNCTIONS).map(callees).collect();

        // Which call each function makes, from the root on.
        let mut paths = vec![[0; DEPTH - 1]];
        for _ in 1..STACKS {
            let mut path = paths[rng.usize(..paths.len())];
            path[rng.usize(DEPTH / 2..DEPTH)..].fill_with(|| rng.usize(..CALLS));
            paths.push(path);
        }
        let follow = |path: &[usize; DEPTH - 1]| {
            let (mut function, mut addresses) = (0, [0; DEPTH]);
            for (slot, &call) in addresses.iter_mut().rev().zip(path) {
                *slot = address(function, 100 * (call as u64 + 1));
                function = graph[function as usize][call];
            }
            addresses[0] = address(function, 16 * rng.u64(..FUNCTION_BYTES / 16));
            Stack { pid: rng.u32(1..=TASKS), addresses }
        };
        let stacks = paths.iter().map(follow).collect();

        let mut sum = 0.0;
        let add = |rank| {
            sum += 1.0 / f64::from(rank);
            sum
        };
        let bounds: Vec<f64> = (1..=STACKS).map(add).collect();
        let draw = |_| {
            let point = rng.f64() * sum;
            bounds.partition_point(|&bound| bound < point)
        };
        Self { stacks, draws: (0..1_000_000).map(draw).collect() }
    }

    /// The same million, again and again.
    pub fn samples(&self) -> impl Iterator<Item = &Stack> {
        self.draws.iter().cycle().map(|&draw| &self.stacks[draw])
    }
}
