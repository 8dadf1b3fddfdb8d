//! Turns raw samples into profile records, each frame and stack stored once.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use tprof_profile::{Batch, Frame, Mapping, Object, ObjectKind, Sample, Stack};

use crate::probe::{Place, RawSample};

/// Numbers distinct values in order of appearance.
struct Numbering<T>(FxHashMap<T, u32>);

impl<T> Default for Numbering<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T: Hash + Eq> Numbering<T> {
    /// `on_new` is called for a value that had no number yet.
    fn number(&mut self, value: T, on_new: impl FnOnce(&T)) -> u32 {
        let next = self.0.len().try_into().unwrap_or(u32::MAX);
        match self.0.entry(value) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                on_new(new.key());
                *new.insert(next)
            }
        }
    }
}

/// Builds batches, and remembers what the earlier ones held.
#[derive(Default)]
pub(crate) struct Interner {
    batch: Batch,
    objects: Numbering<(&'static str, i32)>,
    mappings: Numbering<Mapping>,
    frames: Numbering<Frame>,
    stacks: Numbering<Stack>,
}

impl Interner {
    pub(crate) fn add(&mut self, cpu: u32, sample: &RawSample) {
        let frame = Frame::new(sample.ip, self.mapping(sample.place), sample.mode);
        let frame = self.frames.number(frame, |&new| self.batch.frames.push(new));
        let stack = self.stacks.number(Stack::new(frame, None), |&new| self.batch.stacks.push(new));
        self.batch.samples.push(Sample::new(sample.time_ns, cpu, sample.event, stack, None));
    }

    /// What was added since the last call.
    pub(crate) fn take(&mut self) -> Batch {
        std::mem::take(&mut self.batch)
    }

    fn mapping(&mut self, place: Place) -> Option<u32> {
        let (name, kind, bias) = match place {
            Place::Image(bias) => ("vmlinux", ObjectKind::Kernel, bias),
            Place::Decompressor => ("[decompressor]", ObjectKind::Label, 0),
            Place::Trampoline => ("[trampoline]", ObjectKind::Label, 0),
            Place::Unknown => return None,
        };
        let add = |_: &_| self.batch.objects.push(Object::new(name, kind));
        let object = self.objects.number((name, kind.into()), add);
        Some(self.mappings.number(Mapping::new(object, bias), |&new| self.batch.mappings.push(new)))
    }
}
