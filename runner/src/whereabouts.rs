//! Where a vCPU is, in words.

use tprof_machine::Snapshot;
use tprof_profile::{Batch, Frame, ObjectKind};

use crate::image::Image;
use crate::names::Namer;

/// Where a vCPU is. Its strings hold the guest's words: escape them before showing them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Whereabouts {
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

impl Whereabouts {
    /// `batch` holds one sample of the vCPU.
    pub(crate) fn new(cpu: u8, snapshot: Snapshot, mut batch: Batch, image: &Image) -> Self {
        Namer::default().complete(&mut batch, image);
        let task = batch.tasks.first().filter(|task| !task.comm.is_empty());
        // The one stack's frames were added from its root on.
        let frames = batch.stacks.iter().rev().filter_map(|it| batch.frames.get(it.frame as usize));
        Self {
            cpu,
            snapshot,
            task: task.map(|task| (task.comm.clone(), task.tid)),
            stack: frames.map(|frame| describe(frame, &batch)).collect(),
            is_cut: batch.stacks.first().is_some_and(|root| root.is_cut),
        }
    }
}

fn describe(frame: &Frame, batch: &Batch) -> String {
    let address = frame.address;
    let mapping = frame.mapping.and_then(|number| batch.mappings.get(number as usize));
    let object = mapping.and_then(|it| batch.objects.get(it.object as usize));
    let Some((mapping, object)) = mapping.zip(object) else {
        return format!("[unknown] ({address:#x})");
    };
    let linked = frame.lookup_address(mapping.bias);
    let symbols = batch.symbols.iter().filter(|it| it.object == mapping.object);
    let symbol = symbols.into_iter().find(|it| linked.wrapping_sub(it.start) < it.size);
    let name = symbol.map_or("[unknown]".to_owned(), |it| {
        format!("{}+{:#x}", it.name, address.wrapping_sub(mapping.bias).wrapping_sub(it.start))
    });
    match object.kind() {
        ObjectKind::Kernel => format!("{name} ({address:#x})"),
        _ => format!("{name} ({address:#x}) {}", object.name),
    }
}
