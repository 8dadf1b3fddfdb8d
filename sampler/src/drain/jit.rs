//! Names the code of JIT compilers, from the maps that come through the rings.
//!
//! One address may hold many functions in turn, but a profile's symbols never change. So each
//! function that is sampled gets a place of its own in one object, and a mapping that leads there.

use rustc_hash::FxHashMap;
use tprof_introspect::symbols::Symbol;
use tprof_introspect::user::PerfMap;

use crate::ring::MapPiece;

/// Of all maps together. Past it, the one that was used longest ago is dropped.
const MAX_MAP_MEMORY: usize = 256 << 20;
/// Of the names that a profile gets. Each function counts for some more than its name.
const MAX_NAME_BYTES: usize = 64 << 20;
const RECORD_SIZE: usize = 128;

/// A process's map as one vCPU has seen it.
#[derive(Default)]
struct MapCopy {
    map: PerfMap,
    length: u64,
    last_used: u64,
}

#[derive(Default)]
pub(super) struct JitNames {
    /// By vCPU and pid.
    copies: FxHashMap<(u32, u32), MapCopy>,
    map_memory: usize,
    /// Counts the uses of maps.
    clock: u64,
    /// Where each function is in the object, by its name and size.
    places: FxHashMap<Box<str>, FxHashMap<u64, u64>>,
    name_bytes: usize,
    object_size: u64,
}

/// A function of the object.
pub(super) struct JitFunction<'a> {
    pub(super) symbol: Symbol<'a>,
    /// Where it ran, minus where it is in the object.
    pub(super) bias: u64,
}

impl JitNames {
    pub(super) fn add(&mut self, cpu: u32, piece: &MapPiece) {
        let key = (cpu, piece.pid);
        let old = self.copies.remove(&key).inspect(|it| self.map_memory -= it.map.memory());
        let copy = match piece.offset {
            0 => Some(MapCopy::default()),
            offset => old.filter(|it| it.length == offset),
        };
        let Some(mut copy) = copy else { return };
        copy.map.extend(piece.bytes());
        (copy.length, copy.last_used) = (copy.length + piece.bytes().len() as u64, self.clock);
        self.map_memory += copy.map.memory();
        while self.map_memory > MAX_MAP_MEMORY
            && let Some((&oldest, _)) = self.copies.iter().min_by_key(|it| it.1.last_used)
        {
            self.map_memory -= self.copies.remove(&oldest).map_or(0, |it| it.map.memory());
        }
        self.copies.insert(key, copy);
    }

    pub(super) fn has_map(&self, cpu: u32, pid: u32) -> bool {
        self.copies.contains_key(&(cpu, pid))
    }

    /// The function that the process now has at `address`.
    pub(super) fn lookup(&mut self, cpu: u32, pid: u32, address: u64) -> Option<JitFunction<'_>> {
        let copy = self.copies.get_mut(&(cpu, pid))?;
        self.clock += 1;
        copy.last_used = self.clock;
        let Symbol { start: loaded, size, name } = copy.map.lookup(address)?;
        let start = match self.places.get(name).and_then(|by_size| by_size.get(&size)) {
            Some(&start) => start,
            None => {
                let name_bytes = self.name_bytes + RECORD_SIZE + name.len();
                // No real function is that long, and a few such would fill the object.
                (name_bytes <= MAX_NAME_BYTES && size <= u32::MAX.into()).then_some(())?;
                let start = self.object_size;
                (self.name_bytes, self.object_size) = (name_bytes, start + size);
                self.places.entry(name.into()).or_default().insert(size, start);
                start
            }
        };
        Some(JitFunction { symbol: Symbol { start, size, name }, bias: loaded.wrapping_sub(start) })
    }
}
