//! Names the frames of a vCPU's backtrace.

use std::fmt;

use tprof_machine::Snapshot;
use tprof_profile::ObjectKind;
use tprof_sampler::{Backtrace, BacktraceFrame};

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
