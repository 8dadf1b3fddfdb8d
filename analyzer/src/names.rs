//! Finds the symbol and object of every frame.

use tprof_profile::{Frame, Mode, ObjectKind, Symbol};

use crate::Profile;

/// The name of code that has none.
pub const UNKNOWN: &str = "[unknown]";
const VMM: &str = "[vmm]";

/// Where a frame lies.
#[derive(Clone, Copy)]
pub struct Place<'p> {
    pub mode: Mode,
    /// The name of its object.
    pub object: Option<&'p str>,
    pub function: Function<'p>,
    /// Its distance from the start of its symbol.
    pub offset: Option<u64>,
}

/// What a frame's code goes by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Function<'p> {
    /// `start` keeps two static functions of one name apart.
    Symbol {
        name: &'p str,
        start: u64,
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
pub type Location = (u32, u64);

impl Profile {
    /// The place of each frame, in the frames' order.
    pub(crate) fn places(&self) -> Vec<Place<'_>> {
        let symbols = self.frame_symbols();
        self.frames.iter().zip(symbols).map(|(frame, symbol)| self.place(frame, symbol)).collect()
    }

    pub(crate) fn location(&self, frame: &Frame) -> Option<Location> {
        let mapping = self.mappings[frame.mapping? as usize];
        Some((mapping.object, frame.lookup_address(mapping.bias)))
    }

    /// The symbol that holds each frame; of several, the one that starts last.
    ///
    /// Frames and symbols are swept together in order of address. A symbol goes on a stack at its
    /// start and comes off when a frame lies past its end, so no nesting makes the sweep slow.
    pub(crate) fn frame_symbols(&self) -> Vec<Option<&Symbol>> {
        let locate = |(number, frame)| Some((self.location(frame)?, number));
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

    fn place<'p>(&'p self, frame: &Frame, symbol: Option<&'p Symbol>) -> Place<'p> {
        let mode = frame.mode();
        let mut place = Place { mode, object: None, function: Function::Unknown, offset: None };
        if mode == Mode::Vmm {
            place.function = Function::Label(VMM);
        } else if let Some(mapping) = frame.mapping.map(|number| self.mappings[number as usize]) {
            let object = &self.objects[mapping.object as usize];
            place.object = Some(&object.name);
            if object.kind() == ObjectKind::Label {
                place.function = Function::Label(&object.name);
            } else if let Some(Symbol { name, start, .. }) = symbol {
                place.function = Function::Symbol { name, start: *start };
                place.offset = Some(frame.address.wrapping_sub(mapping.bias).wrapping_sub(*start));
            }
        }
        place
    }
}
