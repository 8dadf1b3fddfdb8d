//! A small machine for the tests.

mod against_cpu;
mod generator;
mod oracle;
mod protection;
mod runs;

use vm_memory::{Bytes, VolatileSlice};

use super::state::{CR0_WP, CR4_OSFXSR, CR4_OSXSAVE, CR4_TSD, EFER_NXE};
use super::{Bank, Control, Extended, Interpreter, Limits, Outcome};

const PAGE: usize = 4096;
/// Two pages of code, and after them two of data. Nothing else is mapped.
const CODE: u64 = 0x1000_0000;
const DATA: u64 = CODE + SIZE as u64;
const SIZE: usize = 2 * PAGE;
const GS_BASE: u64 = 0x100;
/// Physical addresses: four levels of tables from 0, and then the pages.
const LEAVES: usize = 3 * PAGE;
const CODE_FRAME: usize = 4 * PAGE;
const DATA_FRAME: usize = CODE_FRAME + SIZE;
const RAM: usize = DATA_FRAME + SIZE;

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const NO_EXECUTE: u64 = 1 << 63;
const ANY_ACCESS: u64 = PRESENT | WRITABLE | USER | ACCESSED | DIRTY;

struct Machine {
    ram: VolatileSlice<'static>,
    cpu: Interpreter<'static>,
}

impl Machine {
    /// It is in ring 3, as a process of Linux is.
    fn new() -> Self {
        let words = Vec::leak(vec![0u128; RAM / 16]);
        let ram = VolatileSlice::from(zerocopy::IntoBytes::as_mut_bytes(words));
        let mut this =
            Self { ram, cpu: Interpreter::new(vec![Bank { start: 0, bytes: ram }], true) };
        for (level, index) in [0, 0, CODE as usize >> 21].into_iter().enumerate() {
            let entry = ((level + 1) * PAGE) as u64 | ANY_ACCESS;
            ram.write_obj(entry, level * PAGE + 8 * index).unwrap();
        }
        this.map(CODE, ANY_ACCESS & !WRITABLE);
        this.map(DATA, ANY_ACCESS | NO_EXECUTE);
        let state = this.cpu.state();
        let cr4 = CR4_OSFXSR | CR4_OSXSAVE | CR4_TSD;
        state.control =
            Control { cr0: CR0_WP, cr4, efer: EFER_NXE | 1 << 10, ..Control::default() };
        state.selectors = [0, 0x33, 0x2b, 0, 0, 0];
        state.set_bases([0, GS_BASE]);
        state.extended = Some(Extended { xcr0: 7, ..Extended::default() });
        this
    }

    /// Sets the flags of the two pages at `address`.
    fn map(&mut self, address: u64, flags: u64) {
        let first = (address - CODE) as usize / PAGE;
        for page in [first, first + 1] {
            let entry = (CODE_FRAME + page * PAGE) as u64 | flags;
            self.ram.write_obj(entry, LEAVES + 8 * page).unwrap();
        }
        self.cpu.flush();
    }

    /// Puts `code` at `address`, and goes there.
    fn load(&mut self, address: u64, code: &[u8]) {
        self.ram.write_slice(code, CODE_FRAME + (address - CODE) as usize).unwrap();
        self.cpu.flush();
        self.cpu.state().ip = address;
    }

    fn data(&self) -> [u8; SIZE] {
        let mut data = [0; SIZE];
        self.ram.read_slice(&mut data, DATA_FRAME).unwrap();
        data
    }

    fn run(&mut self, instructions: u64) -> Outcome {
        self.cpu.run(
            Limits { instructions, stops_for_interrupts: false, counts_operations: false },
            None,
        )
    }
}
