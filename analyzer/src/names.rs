//! Finds the symbol, object and source line of every frame.

use std::ptr;

use foldhash::{HashMap, HashSet};
use tprof_profile::{Frame, Location, Mode, ObjectKind, Symbol};

use crate::Profile;

/// The name of code that has none.
pub const UNKNOWN: &str = "[unknown]";
const VMM: &str = "[vmm]";

/// Where a frame lies.
#[derive(Clone, Copy)]
pub struct Place<'p> {
    pub mode: Mode,
    pub object: Option<ObjectName<'p>>,
    pub function: Function<'p>,
    /// Its distance from the start of its symbol.
    pub offset: Option<u64>,
}

/// What an object goes by. Objects of one name are one to a reader: a module's init and core text,
/// or a module that was loaded twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName<'p> {
    pub full: &'p str,
    is_path: bool,
}

impl<'p> ObjectName<'p> {
    /// The name without a user object's folders.
    pub fn short(self) -> &'p str {
        match self.full.rsplit_once('/') {
            Some((_, file)) if self.is_path && !file.is_empty() => file,
            _ => self.full,
        }
    }

    /// The same for a program in any build folder.
    pub fn without_folders(self) -> Self {
        Self { full: self.short(), ..self }
    }
}

/// What a frame's code goes by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Function<'p> {
    /// `start` keeps two static functions of one name apart. It is `None` if there is only one.
    Symbol {
        name: &'p str,
        start: Option<u64>,
    },
    /// Code that has no symbols and one name for all of it.
    Label(&'p str),
    Unknown,
}

impl<'p> Function<'p> {
    pub fn name(self) -> &'p str {
        match self {
            Self::Symbol { name, .. } | Self::Label(name) if !name.is_empty() => name,
            _ => UNKNOWN,
        }
    }
}

/// An object's number and a link-time address in it.
pub type Position = (u32, u64);

impl Profile {
    /// What the image that was booted goes by.
    pub(crate) fn kernel_name(&self) -> Option<ObjectName<'_>> {
        let kernel = self.objects.iter().find(|object| object.kind() == ObjectKind::Kernel)?;
        Some(ObjectName { full: &kernel.name, is_path: false })
    }

    /// The place of each frame, in the frames' order.
    pub(crate) fn places(&self) -> Vec<Place<'_>> {
        let names = Names::new(self);
        self.frames.iter().map(|frame| names.place(frame)).collect()
    }

    /// The file and line of a frame's innermost function.
    pub(crate) fn line(&self, frame: usize) -> Option<(&str, Option<u32>)> {
        let innermost = self.frame_locations(frame).first()?;
        Some((self.string(innermost.file)?, innermost.line))
    }

    /// The functions that were inlined at a frame, outermost first.
    pub(crate) fn inlined_names(&self, frame: usize) -> impl ExactSizeIterator<Item = &str> {
        let inlined = self.frame_locations(frame).iter().rev().skip(1);
        inlined.map(|location| self.string(location.function).unwrap_or(UNKNOWN))
    }

    pub(crate) fn frame_locations(&self, frame: usize) -> &[Location] {
        self.lines.get(&frame).map_or(&[], Box::as_ref)
    }

    pub(crate) fn string(&self, number: Option<u32>) -> Option<&str> {
        Some(self.strings[number? as usize].as_str()).filter(|string| !string.is_empty())
    }

    /// The names of object and symbol, wherever one object has two symbols of one name. Any other
    /// name is one function, even if each load of its object has it at a different place.
    fn namesakes(&self) -> HashSet<(&str, &str)> {
        let mut starts = HashMap::default();
        (self.symbols.iter())
            .filter(|it| *starts.entry((it.object, &it.name)).or_insert(it.start) != it.start)
            .map(|it| (self.objects[it.object as usize].name.as_str(), it.name.as_str()))
            .collect()
    }

    pub(crate) fn position(&self, frame: &Frame) -> Option<Position> {
        let mapping = self.mappings[frame.mapping? as usize];
        Some((mapping.object, frame.lookup_address(mapping.bias)))
    }

    /// The symbol that holds each frame.
    pub(crate) fn frame_symbols(&self) -> Vec<Option<&Symbol>> {
        let names = Names::new(self);
        self.frames.iter().map(|frame| names.symbol(frame)).collect()
    }
}

/// Each address at which a symbol starts or ends, in order, and the symbol from there on.
type Spans<'p> = Vec<(u64, Option<&'p Symbol>)>;

/// Looks up the frames of a profile.
pub struct Names<'p> {
    profile: &'p Profile,
    /// By object.
    spans: Vec<Spans<'p>>,
    namesakes: HashSet<(&'p str, &'p str)>,
}

impl<'p> Names<'p> {
    pub fn new(profile: &'p Profile) -> Self {
        let mut symbols = vec![Vec::new(); profile.objects.len()];
        profile.symbols.iter().for_each(|symbol| symbols[symbol.object as usize].push(symbol));
        let spans = symbols.into_iter().map(spans).collect();
        Self { profile, spans, namesakes: profile.namesakes() }
    }

    /// For each frame, the first one with the same mode, mapping and symbol. Their places differ
    /// only in their offsets.
    pub fn first_peers(&self) -> Vec<usize> {
        let mut firsts = HashMap::default();
        let first = |(number, frame): (usize, &Frame)| {
            let symbol = self.symbol(frame).map(ptr::from_ref);
            *firsts.entry((frame.mode, frame.mapping, symbol)).or_insert(number)
        };
        self.profile.frames.iter().enumerate().map(first).collect()
    }

    pub fn place(&self, frame: &Frame) -> Place<'p> {
        let Profile { mappings, objects, .. } = self.profile;
        let mode = frame.mode();
        let mut place = Place { mode, object: None, function: Function::Unknown, offset: None };
        let mapping = frame.mapping.map(|number| mappings[number as usize]);
        if mode == Mode::Vmm {
            // A label says what the VMM was asked to do: `[exit: out 0x3f8]`.
            let object = mapping.map(|mapping| &objects[mapping.object as usize]);
            let label = object.filter(|object| object.kind() == ObjectKind::Label);
            place.function = Function::Label(label.map_or(VMM, |label| &label.name));
        } else if let Some(mapping) = mapping {
            let object = &objects[mapping.object as usize];
            place.object =
                Some(ObjectName { full: &object.name, is_path: object.kind() == ObjectKind::User });
            if object.kind() == ObjectKind::Label {
                place.function = Function::Label(&object.name);
            } else if let Some(Symbol { name, start, .. }) = self.symbol(frame) {
                let has_namesake = self.namesakes.contains(&(object.name.as_str(), name.as_str()));
                place.function = Function::Symbol { name, start: has_namesake.then_some(*start) };
                place.offset = Some(frame.address.wrapping_sub(mapping.bias).wrapping_sub(*start));
            }
        }
        place
    }

    pub fn symbol(&self, frame: &Frame) -> Option<&'p Symbol> {
        let (object, address) = self.profile.position(frame)?;
        let spans = &self.spans[object as usize];
        spans[..spans.partition_point(|&(start, _)| start <= address)].last()?.1
    }
}

/// Where symbols overlap, the one that starts last wins.
///
/// The points are swept in order. A symbol goes on a stack at its start and comes off when a point
/// lies past its end, so no nesting makes the sweep slow.
fn spans(mut symbols: Vec<&Symbol>) -> Spans<'_> {
    symbols.sort_by_key(|symbol| symbol.start);
    let ends = symbols.iter().filter_map(|symbol| symbol.start.checked_add(symbol.size));
    let mut points: Vec<_> = symbols.iter().map(|symbol| symbol.start).chain(ends).collect();
    points.sort();
    points.dedup();

    let mut ahead = symbols.into_iter().peekable();
    let mut begun = Vec::new();
    let span = |address| {
        while let Some(symbol) = ahead.next_if(|symbol| symbol.start <= address) {
            begun.push(symbol);
        }
        while begun.pop_if(|symbol| address - symbol.start >= symbol.size).is_some() {}
        (address, begun.last().copied())
    };
    points.into_iter().map(span).collect()
}

#[cfg(test)]
mod tests {
    use tprof_profile::{Batch, Mapping, Object};

    use super::*;

    #[test]
    fn of_the_symbols_that_hold_a_frame_the_last_to_start_names_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        // Some symbols are empty, and some reach past the end of the address space.
        let addresses = u64::MAX - 31..=u64::MAX;
        for _ in 0..500 {
            let mut batch = Batch::default();
            for object in 0..2 {
                batch.objects.push(Object::new("module", ObjectKind::Module));
                batch.mappings.push(Mapping::new(object, 0));
                let frame = |address| Frame::new(address, Some(object), Mode::Kernel);
                batch.frames.extend(addresses.clone().map(frame));
            }
            for name in 0..10 {
                let (start, size) = (rng.u64(addresses.clone()), rng.u64(..12));
                batch.symbols.push(Symbol::new(rng.u32(..2), start, size, name.to_string()));
            }
            let mut profile = Profile::default();
            profile.add(batch).unwrap();
            for (frame, found) in profile.frames.iter().zip(profile.frame_symbols()) {
                let holders = profile.symbols.iter().filter(|symbol| {
                    let offset = frame.address.checked_sub(symbol.start);
                    frame.mapping == Some(symbol.object)
                        && offset.is_some_and(|it| it < symbol.size)
                });
                assert_eq!(found, holders.max_by_key(|symbol| symbol.start));
            }
        }
    }
}
