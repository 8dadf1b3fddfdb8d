//! Where a vCPU is, in words.

use std::fmt;

use tprof_introspect::symbols::Symbolizer;
use tprof_machine::Snapshot;
use tprof_profile::{Batch, Frame, ObjectKind};

use crate::image::Image;

/// Where a vCPU is. Its strings hold the guest's words: escape them before showing them.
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
    /// `batch` holds one sample of the vCPU.
    pub(crate) fn new(cpu: u8, snapshot: Snapshot, mut batch: Batch, image: &Image) -> Self {
        let stack = Place::stack(&mut batch, image).iter().map(Place::to_string).collect();
        let task = batch.tasks.first().filter(|task| !task.comm.is_empty());
        Self {
            cpu,
            snapshot,
            task: task.map(|task| (task.comm.clone(), task.tid)),
            stack,
            is_cut: batch.stacks.first().is_some_and(|root| root.is_cut),
        }
    }
}

/// An address of the guest's code, with its names. Those are the guest's words.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) address: u64,
    /// The function, and how far into it the address is.
    pub(crate) symbol: Option<(String, u64)>,
    /// The module or program, unless it is the kernel itself.
    pub(crate) object: Option<String>,
}

impl Place {
    /// The frames of the one sample in `batch`, innermost first.
    pub(crate) fn stack(batch: &mut Batch, image: &Image) -> Vec<Self> {
        let files = image.object_files();
        let tables: Vec<_> = batch.objects.iter().map(|it| files.symbol_table(it)).collect();
        let mut symbolizer = Symbolizer::default();
        for frame in batch.frames.clone() {
            if let Some(&mapping) = frame.mapping.and_then(|it| batch.mappings.get(it as usize))
                && let Some(table) = tables.get(mapping.object as usize)
            {
                let position = (mapping.object, frame.lookup_address(mapping.bias));
                symbolizer.add_symbol(batch, table, position);
            }
        }
        // The one stack's frames were added from its root on.
        let frames = batch.stacks.iter().rev().filter_map(|it| batch.frames.get(it.frame as usize));
        frames.map(|frame| Self::of(frame, batch, image)).collect()
    }

    fn of(frame: &Frame, batch: &Batch, image: &Image) -> Self {
        let address = frame.address;
        let mapping = frame.mapping.and_then(|number| batch.mappings.get(number as usize));
        let object = mapping.and_then(|it| batch.objects.get(it.object as usize));
        let Some((mapping, object)) = mapping.zip(object) else {
            return Self { address, ..Self::default() };
        };
        let linked = frame.lookup_address(mapping.bias);
        let mut symbols = batch.symbols.iter().filter(|it| it.object == mapping.object);
        let symbol = symbols.find(|it| linked.wrapping_sub(it.start) < it.size);
        let offset = |start| address.wrapping_sub(mapping.bias).wrapping_sub(start);
        Self {
            address,
            symbol: symbol.map(|it| (it.name.clone(), offset(it.start))),
            object: (object.kind() != ObjectKind::Kernel)
                .then(|| image.object_name(object).to_owned()),
        }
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
        self.object.iter().try_for_each(|object| write!(f, " {object}"))
    }
}
