//! Names the frames of a vCPU's or a task's backtrace.

use std::fmt;

use tprof_machine::Snapshot;
use tprof_profile::{ObjectKind, WAIT_STATES};
use tprof_sampler::{Backtrace, BacktraceFrame, TaskList, WaitingTask};

use crate::image::Image;
use crate::link::RawBacktrace;

/// Where a vCPU is. Its strings come from the guest: escape them before showing them.
#[derive(Debug)]
#[non_exhaustive]
pub struct VcpuBacktrace {
    /// The vCPU's index.
    pub cpu: u8,
    /// Its state.
    pub snapshot: Snapshot,
    /// Its task's name and thread id, if those are known.
    pub task: Option<(String, u32)>,
    /// Its frames, innermost first, as `symbol+offset (address) object`.
    pub stack: Vec<String>,
    /// Whether the stack has more frames that could not be found.
    pub is_cut: bool,
}

impl VcpuBacktrace {
    pub(crate) fn new(
        RawBacktrace { cpu, snapshot, backtrace }: RawBacktrace,
        image: &Image,
    ) -> Self {
        let stack = Place::stack(&backtrace, image).iter().map(Place::to_string).collect();
        Self { cpu, snapshot, task: backtrace.task, stack, is_cut: backtrace.is_cut }
    }
}

/// The command's tasks that are not running, and every uninterruptible one. Its strings come from
/// the guest: escape them before showing them.
#[derive(Debug)]
#[non_exhaustive]
pub struct WaitingTasks {
    /// The uninterruptible ones come first.
    pub tasks: Vec<TaskBacktrace>,
    /// How many more there are.
    pub left_out: usize,
    /// The last lines of the kernel's log, if the built-in init has passed that on.
    pub log: Vec<String>,
}

/// Where a task waits.
#[derive(Debug)]
#[non_exhaustive]
pub struct TaskBacktrace {
    /// Its name and thread id.
    pub task: Option<(String, u32)>,
    /// `sleeping`, `uninterruptible` or `runnable`.
    pub state: &'static str,
    /// How many more tasks of its name are in the same state and place.
    pub alike: usize,
    /// Its frames, as in a [`VcpuBacktrace`].
    pub stack: Vec<String>,
    /// Whether the stack has more frames that could not be found.
    pub is_cut: bool,
}

impl WaitingTasks {
    pub(crate) fn new(list: TaskList, log: Vec<String>, image: &Image) -> Self {
        let name = |WaitingTask { state, backtrace, alike }| TaskBacktrace {
            state: WAIT_STATES[state as usize].trim_matches(['[', ']']),
            alike,
            stack: Place::stack(&backtrace, image).iter().map(Place::to_string).collect(),
            is_cut: backtrace.is_cut,
            task: backtrace.task,
        };
        Self { tasks: list.tasks.into_iter().map(name).collect(), left_out: list.left_out, log }
    }
}

/// An address of the guest's code, with its names. Those may come from the guest.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) address: u64,
    /// The function, and how far into it the address is.
    pub(crate) symbol: Option<(String, u64)>,
    /// The module or program, unless it is the kernel itself.
    pub(crate) object: Option<String>,
}

impl Place {
    /// Names the frames of `backtrace`.
    pub(crate) fn stack(backtrace: &Backtrace, image: &Image) -> Vec<Self> {
        let (files, mut tables) = (image.object_files(), Vec::new());
        let place = |frame: &BacktraceFrame| {
            let BacktraceFrame { address, bias, lookup_address, .. } = *frame;
            let Some(object) = frame.object() else { return Self { address, ..Self::default() } };
            let index =
                tables.iter().position(|(known, _)| *known == object).unwrap_or_else(|| {
                    tables.push((object.clone(), files.symbol_table(&object)));
                    tables.len() - 1
                });
            let in_file =
                || tables[index].1.lookup(lookup_address).map(|it| (it.name.to_owned(), it.start));
            let symbol = frame.symbol.clone().or_else(in_file);
            Self {
                address,
                symbol: symbol
                    .map(|(name, start)| (name, address.wrapping_sub(bias).wrapping_sub(start))),
                object: (object.kind() != ObjectKind::Kernel)
                    .then(|| image.object_name(&object).to_owned()),
            }
        };
        backtrace.frames.iter().map(place).collect()
    }

    /// `symbol+offset [object]`, with the address only if there is no symbol.
    pub(crate) fn brief(&self) -> String {
        let object = self.object.as_ref().map(|it| format!(" [{it}]")).unwrap_or_default();
        match &self.symbol {
            Some((name, offset)) => format!("{name}+{offset:#x}{object}"),
            None => format!("{:#x}{object}", self.address),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.symbol {
            Some((name, offset)) => write!(f, "{name}+{offset:#x} ({:#x})", self.address)?,
            None => write!(f, "[unknown] ({:#x})", self.address)?,
        }
        if let Some(object) = &self.object {
            write!(f, " {object}")?;
        }
        Ok(())
    }
}
