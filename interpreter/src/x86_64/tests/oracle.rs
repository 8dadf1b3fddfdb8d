//! Asks the real CPU, through `oracle.c`, what instructions do.

use std::fs::{self, File};
use std::process::Command;

use vm_memory::Bytes;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{CODE_FRAME, Machine, SIZE};

const MEMORY_FOLLOWS: u64 = 1;
const PUSHES_FLAGS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Snapshot {
    pub(super) general: [u64; 16],
    pub(super) ip: u64,
    pub(super) rflags: u64,
    data_hash: u64,
    /// In an answer: the signal of the instruction's fault, or 0.
    note: u64,
    vectors: [[u128; 2]; 16],
}

impl Snapshot {
    pub(super) fn of(machine: &mut Machine) -> Self {
        let data_hash = machine.data().as_chunks().0.iter().fold(0u64, |hash, word| {
            let mixed = hash.rotate_left(7).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed.wrapping_add(u64::from_le_bytes(*word))
        });
        let state = machine.cpu.state();
        let (general, vectors) = (state.general(), state.extended.unwrap().vectors);
        Self { general, ip: state.ip, rflags: state.rflags(), data_hash, note: 0, vectors }
    }

    /// The lines in which the two differ when they are printed.
    pub(super) fn difference(&self, real: &Self) -> String {
        let [ours, real] = [self, real].map(|it| format!("{it:#x?}"));
        let pairs = ours.lines().zip(real.lines()).filter(|(ours, real)| ours != real);
        pairs.map(|(ours, real)| format!("{} not {} ", ours.trim(), real.trim())).collect()
    }
}

/// Questions, each of one instruction. Memory carries over from one to the next.
#[derive(Default)]
pub(super) struct Oracle(Vec<u8>);

/// The code and the data.
pub(super) fn memory(machine: &Machine) -> Vec<u8> {
    let mut memory = vec![0; 2 * SIZE];
    machine.ram.read_slice(&mut memory, CODE_FRAME).unwrap();
    memory
}

impl Oracle {
    pub(super) fn ask(&mut self, before: Snapshot, pushes_flags: bool, memory: Option<Vec<u8>>) {
        let note =
            MEMORY_FOLLOWS * u64::from(memory.is_some()) + PUSHES_FLAGS * u64::from(pushes_flags);
        self.0.extend(Snapshot { note, ..before }.as_bytes());
        self.0.extend(memory.unwrap_or_default());
    }

    pub(super) fn answers(self) -> Vec<Snapshot> {
        let folder = tempfile::tempdir().unwrap();
        let [source, program, questions] =
            ["oracle.c", "oracle", "questions"].map(|name| folder.path().join(name));
        fs::write(&source, include_str!("oracle.c")).unwrap();
        fs::write(&questions, self.0).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-O2", "-Wall", "-Werror", "-fPIE", "-pie", "-o"]).args([&program, &source]);
        assert!(compiler.status().unwrap().success());
        let output = Command::new(program).stdin(File::open(questions).unwrap()).output().unwrap();
        assert!(output.status.success(), "{}", output.status);
        let records = output.stdout.chunks(size_of::<Snapshot>());
        records.map(|it| Snapshot::read_from_bytes(it).unwrap()).collect()
    }
}
