//! Where the functions of a stripped kernel start, as far as its code shows.
//!
//! The code is decoded from end to end. Data among it decodes too, so a call alone proves nothing:
//! its target counts as a function only if the code before that could have ended there.

mod flow;

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use flow::Flow;
pub(crate) use flow::InstructionSet;

/// With more, an outline would not fit in one record of a profile.
const MAX_MARKS: usize = 1 << 20;
/// Code past this is not decoded. It has about as many marks.
const MAX_CODE_BYTES: usize = 16 << 20;
const MARK_BITS: u32 = 2;

/// What is known of an address. Of two marks, the greater holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Mark {
    /// Code ends here.
    End,
    /// An assembler's label could be here: it is jumped to, or follows a call or padding.
    Label,
    /// A function may start here: it is called, or no code falls or conditionally branches into it.
    Possible,
    /// A function starts here.
    Start,
}

/// The marked addresses of some code. Each stretch of it runs from a mark to a [`Mark::End`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Outline(BTreeMap<u64, Mark>);

impl Outline {
    /// Decodes each stretch of `code` in each of `sets`. Functions are known to begin at `starts`.
    pub(crate) fn of(
        sets: &[InstructionSet],
        code: &[(u64, &[u8])],
        starts: impl IntoIterator<Item = u64>,
    ) -> Self {
        let code = code.iter().filter_map(|&(start, bytes)| {
            Some((start..start.checked_add(bytes.len() as u64)?, bytes))
        });
        let mut code: Vec<_> = code.collect();
        if code.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() > MAX_CODE_BYTES {
            return Self::default();
        }
        code.sort_by_key(|(span, _)| span.start);
        let is_in_code = |address: &u64| {
            let before = &code[..code.partition_point(|(span, _)| span.start <= *address)];
            before.last().is_some_and(|(span, _)| span.contains(address))
        };

        let mut outline = Self::default();
        for (span, _) in &code {
            outline.mark(span.start, Mark::Label);
            outline.mark(span.end, Mark::End);
        }
        let decoded: Option<Vec<_>> = sets.iter().map(|&set| Sweep::marks(set, &code)).collect();
        let Some(decoded) = decoded else { return Self::default() };
        let decoded = decoded.into_iter().flatten();
        for (address, mark) in decoded.chain(starts.into_iter().map(|it| (it, Mark::Start))) {
            if is_in_code(&address) {
                outline.mark(address, mark);
            }
        }
        if outline.0.len() > MAX_MARKS { Self::default() } else { outline }
    }

    fn mark(&mut self, address: u64, mark: Mark) {
        let known = self.0.entry(address).or_insert(mark);
        *known = mark.max(*known);
    }

    /// Whether nothing is known.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn at(&self, address: u64) -> Option<Mark> {
        self.0.get(&address).copied()
    }

    pub(crate) fn is_start(&self, address: u64) -> bool {
        self.at(address) == Some(Mark::Start)
    }

    pub(crate) fn has_code_at(&self, address: u64) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(_, &mark)| mark != Mark::End)
    }

    /// The marks in `range`, in order.
    pub(crate) fn within(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Mark)> {
        let marks = self.0.range(range.start..).map(|(&address, &mark)| (address, mark));
        marks.take_while(move |&(address, _)| address < range.end)
    }

    /// For a profile: each mark in the low two bits, below its distance from the one before. The
    /// upper half of the address space counts as negative.
    pub fn to_numbers(&self) -> Vec<u64> {
        let mut last = 0;
        let number = |(&address, &mark): (&u64, &Mark)| {
            address.wrapping_sub(std::mem::replace(&mut last, address)) << MARK_BITS | mark as u64
        };
        self.0.iter().map(number).collect()
    }

    /// The inverse of [`Self::to_numbers`].
    pub fn from_numbers(numbers: &[u64]) -> Self {
        let mut address = 0_u64;
        let entry = |number: &u64| {
            address = address.wrapping_add_signed(number.cast_signed() >> MARK_BITS);
            let mark = match number % (1 << MARK_BITS) {
                0 => Mark::End,
                1 => Mark::Label,
                2 => Mark::Possible,
                _ => Mark::Start,
            };
            (address, mark)
        };
        Self(numbers.iter().take(MAX_MARKS).map(entry).collect())
    }
}

/// One pass over the code, in one instruction set.
#[derive(Default)]
struct Sweep {
    /// Where the code before cannot go on, or need not.
    openings: BTreeMap<u64, Mark>,
    calls: HashSet<u64>,
    jumps: HashSet<u64>,
    branches: HashSet<u64>,
    /// The words that Arm code loads from among its instructions.
    literals: HashSet<u64>,
}

impl Sweep {
    /// `None` if there are too many.
    fn marks(set: InstructionSet, code: &[(Range<u64>, &[u8])]) -> Option<Vec<(u64, Mark)>> {
        let mut sweep = Self::default();
        for (span, bytes) in code {
            sweep.read(set, span.start, bytes)?;
        }
        let Self { openings, calls, jumps, branches, .. } = &sweep;
        let labels = jumps.iter().chain(branches).map(|&at| (at, Mark::Label));
        let targets = labels.chain(calls.iter().map(|&at| (at, Mark::Possible)));
        let openings = openings.iter().map(|(at, &mark)| match mark {
            _ if calls.contains(at) => (*at, Mark::Start),
            _ if branches.contains(at) => (*at, Mark::Label),
            _ => (*at, mark),
        });
        Some(targets.chain(openings).collect())
    }

    fn read(&mut self, set: InstructionSet, mut at: u64, mut bytes: &[u8]) -> Option<()> {
        // What the next instruction that is not padding will be.
        let mut opening = Some(Mark::Possible);
        let mut is_after_padding = false;
        while let Some((length, flow)) = match bytes {
            [_, _, _, _, ..] if self.literals.contains(&at) => Some((4, Flow::Padding)),
            _ => set.decode(at, bytes, opening == Some(Mark::Possible)),
        } {
            if flow == Flow::Padding {
                // A function may begin with no-ops. Of a run of zeros, only the first is marked.
                if opening.is_some() && !(is_after_padding && bytes[0] == 0) {
                    self.openings.insert(at, Mark::Label);
                }
            } else if let Some(mark) = opening.take() {
                self.openings.insert(at, mark);
            } else if is_after_padding {
                self.jumps.insert(at);
            }
            is_after_padding = flow == Flow::Padding;
            (at, bytes) = (at + length as u64, &bytes[length..]);
            match flow {
                // A call of the next instruction only asks for its address.
                Flow::Call(target) => self.calls.extend(target.filter(|&it| it != at)),
                Flow::Jump(target) => self.jumps.extend(target),
                Flow::Branch(target) => _ = self.branches.insert(target),
                Flow::Load(literal) => _ = self.literals.insert(literal),
                Flow::Next | Flow::Padding => {}
            }
            match flow {
                Flow::Jump(_) => opening = Some(Mark::Possible),
                Flow::Call(_) => opening = Some(Mark::Label),
                _ => {}
            }
            if self.openings.len() > MAX_MARKS {
                return None;
            }
        }
        Some(())
    }
}
