//! Finds the symbol, object and source line of every frame.

use foldhash::{HashMap, HashSet};
use tprof_profile::{Frame, Location, Mode, Object, ObjectKind, Symbol};

use crate::Profile;
use crate::symbol_index::{FrameSymbols, Position, SymbolIndex};

/// The name of code that has none.
pub const UNKNOWN: &str = "[unknown]";
const VMM: &str = "[vmm]";
/// Reports use these in brackets for things that are no object.
const RESERVED: [&str; 4] = ["cut", "other", "unknown", "vmm"];

/// A frame's mode, object and function.
#[derive(Clone, Copy)]
pub struct ResolvedFrame<'p> {
    pub mode: Mode,
    pub object: Option<ObjectName<'p>>,
    pub function: Function<'p>,
    /// Its distance from the start of its symbol.
    pub offset: Option<u64>,
}

/// An object's name. Reports merge the objects of one name: a module's init and core text,
/// or a module that was loaded twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName<'p> {
    pub full: &'p str,
    is_path: bool,
}

impl<'p> ObjectName<'p> {
    fn of(object: &'p Object) -> Self {
        Self {
            full: &object.name,
            is_path: matches!(object.kind(), ObjectKind::User | ObjectKind::Host),
        }
    }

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

/// What stands for the unnamed code of `object` in a stack, such as `[libc.so.6]`.
pub fn object_label(object: &Object) -> String {
    let name = ObjectName::of(object);
    match name.short() {
        "" => UNKNOWN.to_owned(),
        short if RESERVED.contains(&short) => format!("[{}]", name.full),
        short if short.starts_with('[') => short.to_owned(),
        short => format!("[{short}]"),
    }
}

/// The name of a frame's code.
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

impl Profile {
    /// The name of the image that was booted.
    pub(crate) fn kernel_name(&self) -> Option<ObjectName<'_>> {
        let kernel = self.objects.iter().find(|object| object.kind() == ObjectKind::Kernel)?;
        Some(ObjectName { full: &kernel.name, is_path: false })
    }

    /// The mode, object and function of the frame with this `number`.
    pub(crate) fn place(&self, number: usize) -> ResolvedFrame<'_> {
        let (frame, symbols) = (&self.frames[number], self.frame_symbols());
        let mode = frame.mode();
        let mut place =
            ResolvedFrame { mode, object: None, function: Function::Unknown, offset: None };
        let mapping = frame.mapping.map(|number| self.mappings[number as usize]);
        let object = mapping.map(|mapping| &self.objects[mapping.object as usize]);
        if mode == Mode::Vmm && object.is_none_or(|it| it.kind() != ObjectKind::Host) {
            // A label says what the VMM was asked to do: `[exit: out 0x3f8]`.
            let label = object.filter(|object| object.kind() == ObjectKind::Label);
            place.function = Function::Label(label.map_or(VMM, |label| &label.name));
        } else if let Some((mapping, object)) = mapping.zip(object) {
            place.object = Some(ObjectName::of(object));
            if object.kind() == ObjectKind::Label {
                place.function = Function::Label(&object.name);
            } else if let Some(symbol) = symbols.by_frame[number] {
                let Symbol { name, start, .. } = &self.symbols[symbol];
                let is_ambiguous = symbols.is_ambiguous[symbol];
                place.function = Function::Symbol { name, start: is_ambiguous.then_some(*start) };
                place.offset = Some(frame.address.wrapping_sub(mapping.bias).wrapping_sub(*start));
            }
        }
        place
    }

    /// A frame's name where its object is not shown beside it: its function's, or else its
    /// [object's](object_label).
    pub(crate) fn frame_label(&self, frame: usize) -> &str {
        match (self.place(frame).function, self.position(&self.frames[frame])) {
            (Function::Unknown, Some((object, _))) => &self.object_labels[object as usize],
            (function, _) => function.name(),
        }
    }

    /// The place of each frame, in the frames' order.
    pub(crate) fn places(&self) -> impl Iterator<Item = ResolvedFrame<'_>> {
        (0..self.frames.len()).map(|frame| self.place(frame))
    }

    /// The file and line of a frame's innermost function.
    pub(crate) fn line(&self, frame: usize) -> Option<(&str, Option<u32>)> {
        let innermost = self.frame_locations(frame).first()?;
        Some((self.string(innermost.file)?, innermost.line))
    }

    /// The same of the function that any inlined ones are in.
    pub(crate) fn outer_line(&self, frame: usize) -> Option<(&str, Option<u32>)> {
        let outermost = self.frame_locations(frame).last()?;
        Some((self.string(outermost.file)?, outermost.line))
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

    pub(crate) fn position(&self, frame: &Frame) -> Option<Position> {
        let mapping = self.mappings[frame.mapping? as usize];
        Some((mapping.object, frame.lookup_address(mapping.bias)))
    }

    /// The symbol that holds a frame.
    pub(crate) fn symbol(&self, frame: usize) -> Option<&Symbol> {
        Some(&self.symbols[self.frame_symbols().by_frame[frame]?])
    }

    /// For each frame, the first one with the same mode, mapping and symbol. Their places differ
    /// only in their offsets.
    pub(crate) fn first_equivalent_frames(&self) -> Vec<usize> {
        let mut firsts = HashMap::default();
        let first = |(number, (frame, symbol)): (usize, (&Frame, _))| {
            *firsts.entry((frame.mode, frame.mapping, symbol)).or_insert(number)
        };
        self.frames.iter().zip(&self.frame_symbols().by_frame).enumerate().map(first).collect()
    }

    fn frame_symbols(&self) -> &FrameSymbols {
        self.frame_symbols.get_or_init(|| {
            let index = SymbolIndex::new(&self.symbols);
            let by_frame = self.frames.iter().map(|frame| index.lookup(self.position(frame)?));
            FrameSymbols { by_frame: by_frame.collect(), is_ambiguous: self.ambiguous_symbols() }
        })
    }

    /// For each symbol, whether some load of its object has two symbols of its name. Any other
    /// name is one function, even if each load has it at a different place.
    fn ambiguous_symbols(&self) -> Vec<bool> {
        let object_name = |symbol: &Symbol| &self.objects[symbol.object as usize].name;
        let mut starts = HashMap::default();
        let ambiguous: HashSet<_> = (self.symbols.iter())
            .filter(|it| *starts.entry((it.object, &it.name)).or_insert(it.start) != it.start)
            .map(|it| (object_name(it), &it.name))
            .collect();
        self.symbols.iter().map(|it| ambiguous.contains(&(object_name(it), &it.name))).collect()
    }
}

#[cfg(test)]
mod tests {
    use tprof_profile::{Batch, Mapping};

    use super::*;

    #[test]
    fn an_objects_label_is_its_file_unless_that_would_mean_something_else() {
        for (path, label) in [
            ("/usr/lib/libc.so.6", "[libc.so.6]"),
            ("[vdso]", "[vdso]"),
            ("/usr/bin/cut", "[/usr/bin/cut]"),
            ("", "[unknown]"),
        ] {
            assert_eq!(object_label(&Object::new(path, ObjectKind::User)), label);
        }
    }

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
            for (number, frame) in profile.frames.iter().enumerate() {
                let found = profile.symbol(number);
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
