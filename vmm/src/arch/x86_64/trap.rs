//! Breakpoints that work on every KVM: a two-byte `out` in the guest's code.
//!
//! Guest-debug breakpoints would leave the guest's memory alone, but the emulated host delivers
//! neither kind. To get past a trap its bytes are put back for a single step, with the other vCPUs
//! paused so that none slips through. A trap that nobody needs any more goes when it is next hit.
//!
//! On an instruction of one byte, a trap covers the start of the next too, and a vCPU may stand
//! just there as it is set. So after such a trap each vCPU looks where it is before it runs again.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr};

use super::has_hardware_virtualization;
use super::instruction::{Instruction, Kind, LONGEST};
use super::layout::{PAGE, port};
use crate::control::Shared;
use crate::pause::Paused;
use crate::{Cpu, Flow};

/// `out %al, $TRAP`.
pub(super) const INSTRUCTION: [u8; 2] = [0xe6, port::TRAP.to_le_bytes()[0]];
const LENGTH: u64 = INSTRUCTION.len() as u64;
/// A trap is never forgotten, since a vCPU may be on its way out of it.
const MAX_TRAPS: usize = 1 << 16;
/// So much of the code after a trap is searched for a jump into it.
const SEARCHED: usize = 1024;

/// What a trap is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// To find RDPMC among the guest's #GP faults. It is needed for good.
    Rdpmc,
    /// To step into a handler. It is needed while any vCPU is stepped.
    Handler,
    /// It is needed while the observers ask for it.
    Breakpoint,
}

/// Why a place cannot have a trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unfit {
    #[error("it is not mapped")]
    Unmapped,
    #[error("it is the last byte of a page")]
    EndOfPage,
    #[error("it is an instruction of one byte, and other code starts at the next")]
    TooShort,
    #[error("a vCPU has halted or faulted in its first two bytes")]
    Abandoned,
    #[error("the guest has had {MAX_TRAPS} traps already")]
    TooMany,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Set,
    Removed,
    /// A vCPU has halted or faulted there, and will go on in the middle of it.
    Abandoned,
}

#[derive(Clone, Copy)]
struct Trap {
    original: [u8; 2],
    /// Whether its second byte starts another instruction.
    covers_two: bool,
    /// The length of the instruction, if it is a NOP that has room for the whole trap.
    nop: Option<u64>,
    is_for_rdpmc: bool,
    is_for_handler: bool,
    state: State,
}

/// The places where we have changed the guest's code, and what was there.
#[derive(Default)]
pub(crate) struct Traps {
    list: Mutex<HashMap<PhysAddr, Trap>>,
    refused: Mutex<HashSet<VirtAddr>>,
    /// How many vCPUs are being stepped.
    pub(super) steppers: AtomicU32,
    /// How often a trap has been put over two instructions. It changes only during a pause.
    pub(super) double_covers: AtomicU32,
}

/// A trap that a vCPU has run into.
pub(crate) struct Hit {
    pub(crate) address: VirtAddr,
    place: PhysAddr,
    trap: Trap,
}

impl Traps {
    fn list(&self) -> MutexGuard<'_, HashMap<PhysAddr, Trap>> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes sure of a trap at `address`, also if the guest has written over an earlier one. The
    /// caller must not hold a [`Lifted`].
    pub(crate) fn set(
        cpu: &mut Cpu,
        address: VirtAddr,
        purpose: Purpose,
        shared: &Shared,
    ) -> Result<PhysAddr, Unfit> {
        let place = cpu.translate(address).ok_or(Unfit::Unmapped)?;
        if place.0 % PAGE > PAGE - LENGTH {
            return Err(Unfit::EndOfPage);
        }
        if let Some(answer) = shared.traps.share(cpu, place, purpose) {
            return answer;
        }
        let _others = shared.turnstile.pause(&shared.vcpus);
        // Until the pause, another vCPU may have set it, or had it lifted.
        if let Some(answer) = shared.traps.share(cpu, place, purpose) {
            return answer;
        }
        let mut list = shared.traps.list();
        let mut trap = Trap::over(cpu, address)?;
        let is_set = |at: u64| list.get(&PhysAddr(at)).is_some_and(|it| it.state == State::Set);
        if is_set(place.0.wrapping_sub(1)) || is_set(place.0 + 1) {
            return Err(Unfit::TooShort);
        }
        if list.len() >= MAX_TRAPS {
            return Err(Unfit::TooMany);
        }
        trap.add(purpose);
        shared.traps.double_covers.fetch_add(trap.covers_two.into(), SeqCst);
        list.insert(place, trap);
        cpu.ram.write(place, &INSTRUCTION).map(|()| place).ok_or(Unfit::Unmapped)
    }

    /// Gives a trap that is at `place` already one more purpose.
    fn share(
        &self,
        cpu: &Cpu,
        place: PhysAddr,
        purpose: Purpose,
    ) -> Option<Result<PhysAddr, Unfit>> {
        let mut list = self.list();
        let is_there = |it: &&mut Trap| is_trap(cpu, place) || it.state == State::Abandoned;
        let trap = list.get_mut(&place).filter(is_there)?;
        trap.add(purpose);
        Some(match (purpose, trap.state) {
            (Purpose::Breakpoint, State::Abandoned) => Err(Unfit::Abandoned),
            _ => Ok(place),
        })
    }

    /// Lifts a trap that `cpu` is in the middle of, for it to step out.
    pub(super) fn lift_around<'a>(cpu: &mut Cpu, shared: &'a Shared) -> Option<Lifted<'a>> {
        let address = VirtAddr(cpu.ip().0.wrapping_sub(1));
        let place = cpu.translate(address)?;
        let find = || shared.traps.list().get(&place).copied().filter(|trap| trap.covers_two);
        let others = find().map(|_| shared.turnstile.pause(&shared.vcpus))?;
        let trap = find().filter(|_| is_trap(cpu, place))?;
        cpu.ram.write(place, &trap.original);
        let hit = Hit { address, place, trap };
        let lifted = Lifted { hit, traps: &shared.traps, _others: others };
        if cpu.is_idle() {
            lifted.abandon();
            return None;
        }
        Some(lifted)
    }

    /// Whether the user has yet to hear that `address` cannot have a trap.
    pub(crate) fn is_first_refusal(&self, address: VirtAddr) -> bool {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner).insert(address)
    }

    /// The trap that made `cpu` exit, if it was one of ours. The vCPU is put back on it.
    pub(crate) fn hit(&self, cpu: &mut Cpu) -> Option<Hit> {
        let (here, exited_at) = (cpu.ip(), Self::candidates(cpu));
        let hit = exited_at.into_iter().find_map(|address| {
            let place = cpu.translate(address)?;
            Some(Hit { address, place, trap: *self.list().get(&place)? })
        })?;
        let regs = cpu.regs_mut();
        regs.rip = regs.rip.wrapping_sub(here.0.wrapping_sub(hit.address.0));
        Some(hit)
    }

    /// Where the `out` is, the likelier first. KVM has moved past it only if it interpreted it.
    pub(super) fn candidates(cpu: &mut Cpu) -> [VirtAddr; 2] {
        let (here, before) = (cpu.ip(), VirtAddr(cpu.ip().0.wrapping_sub(LENGTH)));
        if has_hardware_virtualization() { [here, before] } else { [before, here] }
    }

    /// The guest's own instruction at `address`, and whether a trap hides it.
    pub(super) fn instruction(&self, cpu: &mut Cpu, address: VirtAddr) -> (Instruction, bool) {
        let mut room = [0; LONGEST];
        let bytes = cpu.fetch(address, &mut room);
        let place = bytes.starts_with(&INSTRUCTION).then(|| cpu.translate(address)).flatten();
        let hidden = place.and_then(|place| Some(self.list().get(&place)?.original));
        hidden.iter().for_each(|original| bytes[..2].copy_from_slice(original));
        (Instruction::decode(cpu.bitness(), bytes, address), hidden.is_some())
    }
}

pub(super) fn is_trap(cpu: &Cpu, place: PhysAddr) -> bool {
    let mut bytes = [0; 2];
    cpu.ram.read(place, &mut bytes).is_some() && bytes == INSTRUCTION
}

impl Trap {
    /// A trap for the code that is at `address` now.
    fn over(cpu: &mut Cpu, address: VirtAddr) -> Result<Self, Unfit> {
        let mut room = [0; SEARCHED];
        let bitness = if cpu.in_long_mode() { 64 } else { cpu.bitness() };
        let bytes = cpu.fetch(address, &mut room);
        let original = *bytes.first_chunk().ok_or(Unfit::Unmapped)?;
        let first = Instruction::decode(bitness, bytes, address);
        let covers_two = first.len() < LENGTH;
        if covers_two && is_second_byte_entered(bitness, bytes, address) {
            return Err(Unfit::TooShort);
        }
        let nop = (first.kind() == Kind::Nop && !covers_two).then_some(first.len());
        let (is_for_rdpmc, is_for_handler) = (false, false);
        Ok(Self { original, covers_two, nop, is_for_rdpmc, is_for_handler, state: State::Set })
    }

    fn add(&mut self, purpose: Purpose) {
        match purpose {
            Purpose::Rdpmc => self.is_for_rdpmc = true,
            Purpose::Handler => self.is_for_handler = true,
            // The observers are asked at each hit.
            Purpose::Breakpoint => {}
        }
    }
}

/// Whether anything but the one-byte instruction that `bytes` start with leads to the next one.
fn is_second_byte_entered(bitness: u32, bytes: &[u8], address: VirtAddr) -> bool {
    let at =
        |offset: usize| Instruction::decode(bitness, &bytes[offset..], address + offset as u64);
    let (first, second) = (at(0), at(1));
    if first.kind() == Kind::Halt || second.kind() == Kind::Halt {
        return false;
    }
    if first.flow(0, false) != Flow::Straight {
        return !matches!(second.kind(), Kind::Nop | Kind::Interrupt(3));
    }
    let next = |&offset: &usize| {
        let length = usize::try_from(at(offset).len()).ok()?;
        Some(offset + length.max(1)).filter(|&next| next < bytes.len())
    };
    std::iter::successors(Some(1), next).any(|offset| at(offset).target() == Some(address + 1))
}

impl Hit {
    pub(crate) fn is_for_rdpmc(&self) -> bool {
        self.trap.is_for_rdpmc
    }

    /// Gets the vCPU past the trap. If that takes a step, the trap stays lifted for it.
    pub(crate) fn pass<'a>(
        self,
        cpu: &mut Cpu,
        is_asked_for: bool,
        is_stepping: bool,
        shared: &'a Shared,
    ) -> Option<Lifted<'a>> {
        let is_needed = |trap: &Trap| {
            let is_any_stepped = shared.traps.steppers.load(SeqCst) > 0;
            is_asked_for || trap.is_for_rdpmc || trap.is_for_handler && is_any_stepped
        };
        if let Some(length) = self.trap.nop.filter(|_| !is_stepping && is_needed(&self.trap)) {
            cpu.skip(length);
            return None;
        }
        let others = shared.turnstile.pause(&shared.vcpus);
        // The `out` must be over before RIP stays on it, or KVM would skip it once more.
        let rip = cpu.state().regs.rip;
        cpu.settle();
        cpu.regs_mut().rip = rip;

        let mut list = shared.traps.list();
        let trap = list.get_mut(&self.place).filter(|_| is_trap(cpu, self.place))?;
        cpu.ram.write(self.place, &trap.original);
        if !is_needed(trap) {
            trap.state = State::Removed;
            return None;
        }
        Some(Lifted { hit: self, traps: &shared.traps, _others: others })
    }
}

/// A trap is lifted, and one vCPU alone runs.
pub(crate) struct Lifted<'a> {
    hit: Hit,
    traps: &'a Traps,
    _others: Paused<'a>,
}

impl Lifted<'_> {
    /// After the vCPU has moved on `from` an instruction: puts the trap back, unless the vCPU is in
    /// the middle of it, or `comes_back` there from a handler.
    pub(super) fn put_back(self, from: VirtAddr, comes_back: bool, cpu: &mut Cpu) -> Option<Self> {
        let middle = self.hit.address + 1;
        if from == middle && (comes_back || cpu.ip() == middle) {
            self.abandon();
            return None;
        }
        if cpu.ip() == middle {
            return Some(self);
        }
        cpu.ram.write(self.hit.place, &INSTRUCTION);
        None
    }

    /// Leaves the guest's own bytes there for good, and lets the other vCPUs run on.
    pub(super) fn abandon(self) {
        self.traps.list().entry(self.hit.place).and_modify(|trap| trap.state = State::Abandoned);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_entered(bytes: &[u8]) -> bool {
        is_second_byte_entered(64, bytes, VirtAddr(0x1000))
    }

    #[test]
    fn a_trap_does_not_cover_the_head_of_a_loop() {
        // push %rbx; 1: dec %edi; jnz 1b; and then the same with a jump to the push.
        assert!(is_entered(&[0x53, 0xff, 0xcf, 0x75, 0xfc]));
        assert!(!is_entered(&[0x53, 0xff, 0xcf, 0x75, 0xfb]));
    }

    #[test]
    fn a_trap_on_a_lone_ret_covers_only_padding() {
        assert!(!is_entered(&[0xc3, 0xcc]));
        assert!(!is_entered(&[0xc3, 0x0f, 0x1f, 0x00]));
        assert!(is_entered(&[0xc3, 0x55]));
    }
}
