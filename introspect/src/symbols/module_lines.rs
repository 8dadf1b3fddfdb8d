//! Source lines for Linux's modules, from their debug files.
//!
//! The kernel lays a module's sections out as it loads it, in a way that changes between versions.
//! So an address is carried over by its function: the guest's symbol table gives the function's
//! name and the offset in it, and the file's gives the place of that function.
//!
//! Another build is told by its build id. Either side may lack that, so each of the guest's
//! functions must also be in the file with the same size, and those of one section must lie at the
//! same distances from each other.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::PathBuf;

use tprof_profile::{Object, ObjectKind, Symbol};

use super::dwarf::DebugInfo;
use super::file::ModuleFile;
use super::{ObjectSymbols, SymbolBudget};
use crate::image::elf::Elf;
use crate::image::elf::relocatable::SECTION_STRIDE;
use crate::image::file::modified;

/// An object's number and an address in it.
type Position = (u32, u64);

/// A module's file that the user named does not fit the module that ran.
#[derive(Debug, thiserror::Error)]
#[error(
    "{}: it is from another build ({what} differs); give the module that ran",
    path.display()
)]
pub struct OtherModuleBuild {
    path: PathBuf,
    what: String,
}

/// Matches the functions of one profile's modules to the user's files.
#[derive(Default)]
pub struct ModuleLines {
    /// By name.
    modules: HashMap<String, Module>,
    /// About how much memory the files have taken, those that did not fit included.
    bytes: usize,
}

struct Module {
    /// The guest's so far, each with its object's build id.
    functions: Vec<(Symbol, Vec<u8>)>,
    /// The first file that fits them all.
    file: Option<LinkedModule>,
    /// The indices of the later files of this name.
    untried: VecDeque<usize>,
}

struct LinkedModule {
    /// Its index among the files.
    index: usize,
    build_id: Vec<u8>,
    symbols: ObjectSymbols,
    /// Static functions may share a name.
    starts_by_name: HashMap<String, Vec<u64>>,
    /// By section, an address in the file less that in the guest's module.
    shifts: HashMap<u64, u64>,
    /// By its start in the guest's module, each function's size and its start in the file.
    placed: BTreeMap<Position, (u64, u64)>,
}

impl ModuleLines {
    /// Takes note of a `function` of `object`. A file that it shows to be of another build gives no
    /// lines from then on. Every call must have the same `files`.
    pub fn add_function(
        &mut self,
        files: &[ModuleFile],
        object: &Object,
        function: &Symbol,
    ) -> Result<(), OtherModuleBuild> {
        if files.is_empty() || object.kind() != ObjectKind::Module {
            return Ok(());
        }
        let module = self.modules.entry(object.name.clone()).or_insert_with(|| {
            let untried = (0..files.len()).filter(|&it| files[it].name == object.name).collect();
            Module { functions: Vec::new(), file: None, untried }
        });
        if module.file.is_none() && module.untried.is_empty() {
            return Ok(());
        }
        module.functions.push((function.clone(), object.build_id.clone()));
        let (mut first_unplaced, mut result) = (module.functions.len() - 1, Ok(()));
        loop {
            if let Some(mut linked) = module.file.take() {
                let unplaced = &module.functions[first_unplaced..];
                let misfit = unplaced.iter().find_map(|(function, build_id)| {
                    if linked.is_other_than(build_id) {
                        return Some("its build id".to_owned());
                    }
                    (!linked.place(function)).then(|| format!("{:?}", function.name))
                });
                let Some(what) = misfit else {
                    module.file = Some(linked);
                    return result;
                };
                let file = &files[linked.index];
                if file.is_named() {
                    result = Err(OtherModuleBuild { path: file.path.clone(), what });
                }
            }
            if self.bytes > ObjectSymbols::MAX_TOTAL_BYTES {
                module.untried.clear();
            }
            let Some(next) = module.untried.pop_front() else { return result };
            (module.file, first_unplaced) = (LinkedModule::new(next, &files[next]), 0);
            self.bytes += module.file.as_ref().map_or(0, LinkedModule::bytes);
        }
    }

    /// The file for a `position` in `object`, and that position with the file's address.
    pub fn find(&self, object: &Object, position: Position) -> Option<(&ObjectSymbols, Position)> {
        let (number, address) = position;
        let file = self.modules.get(&object.name)?.file.as_ref()?;
        let (&(_, start), &(size, in_file)) =
            file.placed.range((number, 0)..=position).next_back()?;
        let offset = Some(address - start).filter(|&it| it < size)?;
        Some((&file.symbols, (number, in_file.checked_add(offset)?)))
    }
}

impl LinkedModule {
    fn new(index: usize, file: &ModuleFile) -> Option<Self> {
        let linked = file.linked()?;
        let elf = Elf::parse(&linked).ok()?;
        let table = elf.symbols(SymbolBudget::for_file(linked.len())).ok()?;
        let mut starts_by_name = HashMap::<_, Vec<_>>::new();
        for (name, start) in table.code_names() {
            starts_by_name.entry(name.to_owned()).or_default().push(start);
        }
        let debug_info = Some((DebugInfo::new(&linked)?, modified(&file.path)));
        let symbols = ObjectSymbols { table: table.into(), debug_info };
        let (shifts, placed) = Default::default();
        Some(Self {
            index,
            build_id: elf.build_id().into(),
            symbols,
            starts_by_name,
            shifts,
            placed,
        })
    }

    /// `starts_by_name` takes about as much as the table does.
    fn bytes(&self) -> usize {
        self.symbols.bytes() + self.symbols.table.bytes()
    }

    fn is_other_than(&self, build_id: &[u8]) -> bool {
        !(build_id.is_empty() || self.build_id.is_empty() || build_id == self.build_id)
    }

    /// Looks for the guest's `function` in the file, and says whether it is there.
    fn place(&mut self, function: &Symbol) -> bool {
        let shift = |start: u64| start.wrapping_sub(function.start);
        let known_shift = |start: u64| self.shifts.get(&(start / SECTION_STRIDE)).copied();
        let fits = |&start: &u64| {
            self.symbols.table.stated_size(start).is_none_or(|size| size == function.size)
                && known_shift(start).is_none_or(|known| known == shift(start))
        };
        let namesakes = self.starts_by_name.get(&function.name).into_iter().flatten();
        let starts: Vec<_> = namesakes.copied().filter(fits).collect();
        let start = match starts[..] {
            [] => return false,
            [only] => Some(only),
            // `.text` usually comes first, so that its offsets are the guest's addresses.
            _ => starts.iter().copied().find(|&start| {
                known_shift(start).is_some() || start % SECTION_STRIDE == function.start
            }),
        };
        if let Some(start) = start {
            self.shifts.insert(start / SECTION_STRIDE, shift(start));
            self.placed.insert((function.object, function.start), (function.size, start));
        }
        true
    }
}
