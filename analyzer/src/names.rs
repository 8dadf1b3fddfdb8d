//! Finds the symbol, object and source line of every frame.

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
        let namesakes = self.namesakes();
        let place = |(frame, symbol)| self.place(frame, symbol, &namesakes);
        self.frames.iter().zip(self.frame_symbols()).map(place).collect()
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

    /// The symbol that holds each frame; of several, the one that starts last.
    ///
    /// Frames and symbols are swept together in order of address. A symbol goes on a stack at its
    /// start and comes off when a frame lies past its end, so no nesting makes the sweep slow.
    pub(crate) fn frame_symbols(&self) -> Vec<Option<&Symbol>> {
        let locate = |(number, frame)| Some((self.position(frame)?, number));
        let mut frames: Vec<_> = self.frames.iter().enumerate().filter_map(locate).collect();
        frames.sort_unstable();
        let mut symbols: Vec<_> = self.symbols.iter().collect();
        symbols.sort_by_key(|symbol| (symbol.object, symbol.start));

        let mut ahead = symbols.into_iter().peekable();
        let mut begun = Vec::new();
        let mut found = vec![None; self.frames.len()];
        for ((object, address), number) in frames {
            while let Some(symbol) = ahead.next_if(|s| (s.object, s.start) <= (object, address)) {
                begun.push(symbol);
            }
            while begun.pop_if(|s| s.object != object || address - s.start >= s.size).is_some() {}
            found[number] = begun.last().copied();
        }
        found
    }

    fn place<'p>(
        &'p self,
        frame: &Frame,
        symbol: Option<&'p Symbol>,
        namesakes: &HashSet<(&str, &str)>,
    ) -> Place<'p> {
        let mode = frame.mode();
        let mut place = Place { mode, object: None, function: Function::Unknown, offset: None };
        let mapping = frame.mapping.map(|number| self.mappings[number as usize]);
        if mode == Mode::Vmm {
            // A label says what the VMM was asked to do: `[exit: out 0x3f8]`.
            let object = mapping.map(|mapping| &self.objects[mapping.object as usize]);
            let label = object.filter(|object| object.kind() == ObjectKind::Label);
            place.function = Function::Label(label.map_or(VMM, |label| &label.name));
        } else if let Some(mapping) = mapping {
            let object = &self.objects[mapping.object as usize];
            place.object =
                Some(ObjectName { full: &object.name, is_path: object.kind() == ObjectKind::User });
            if object.kind() == ObjectKind::Label {
                place.function = Function::Label(&object.name);
            } else if let Some(Symbol { name, start, .. }) = symbol {
                let has_namesake = namesakes.contains(&(object.name.as_str(), name.as_str()));
                place.function = Function::Symbol { name, start: has_namesake.then_some(*start) };
                place.offset = Some(frame.address.wrapping_sub(mapping.bias).wrapping_sub(*start));
            }
        }
        place
    }
}
