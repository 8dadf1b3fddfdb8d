//! Breakpoints that work on every KVM: an `out` in the guest's code.
//!
//! Guest-debug breakpoints would leave the guest's memory alone, but the emulated host delivers
//! neither kind. A trap is the opcode of `out %eax, $PORT` in place of an instruction's first byte,
//! and whatever byte follows is the port. So the next instruction stays whole, even after one of a
//! single byte, for a task that was interrupted there or for a jump to it.
//!
//! Most functions start with an instruction that we can run ourselves. For any other the byte is
//! put back for a single step, with the other vCPUs paused so that none passes unseen.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use iced_x86::{Mnemonic, OpKind};
use parking_lot::Mutex;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr};

use super::instruction::{Instruction, MAX_LENGTH};
use super::layout::PAGE;
use super::{emulate, has_hardware_virtualization};
use crate::pause::{PauseGate, Paused};
use crate::ram::MAX_PATCHES;
use crate::{Cpu, Ram};

/// `out %eax, $PORT`.
const OPCODE: u8 = 0xe7;
const LENGTH: u64 = 2;
/// KVM serves an access itself only if all four bytes lie in one of its devices: the PIT, or the
/// speaker. And it reports port 0x7e with RIP moved on (`KVM_X86_QUIRK_OUT_7E_INC_RIP`).
const KVM_PORTS: [u8; 3] = [0x40, 0x61, 0x7e];
/// It takes their place. As the prefix REX.X it means the same as 0x40 to most instructions.
const OTHER_PORT: u8 = 0x42;
/// A trap's record is never removed, since a vCPU may not have reported its hit yet.
const MAX_TRAPS: usize = MAX_PATCHES / 2;

/// What the machine itself needs a trap for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// To find RDPMC among the guest's #GP faults. It is never removed.
    Rdpmc,
    /// To step into a handler. It is removed when it is hit while no vCPU is stepped.
    Handler,
}

/// Why a place cannot have a trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TrapError {
    Unmapped,
    EndOfPage,
    Encoding,
    TooMany,
}

impl TrapError {
    pub(crate) fn reason(self) -> &'static str {
        match self {
            Self::Unmapped => "it is not mapped",
            Self::EndOfPage => "it starts in the last byte of a page",
            Self::Encoding => "its first two bytes cannot be made into a breakpoint",
            Self::TooMany => "the guest has had too many breakpoints",
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Trap {
    /// Whether its second byte is [`OTHER_PORT`], and not the guest's.
    replaces_port: bool,
    is_for_rdpmc: bool,
    is_for_handler: bool,
    /// The address at which the observers ask for it, while they do.
    breakpoint: Option<VirtAddr>,
}

type List = HashMap<PhysAddr, Trap>;

/// The places where we have changed the guest's code.
#[derive(Default)]
pub(crate) struct Traps {
    list: Mutex<List>,
    /// How many vCPUs are being stepped.
    pub(crate) steppers: AtomicU32,
}

/// A trap that a vCPU has run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hit {
    pub(crate) address: VirtAddr,
    pub(crate) is_for_rdpmc: bool,
    physical: PhysAddr,
}

impl Traps {
    /// Ensures that there is a trap at `address`, also if the guest has written over an earlier
    /// one. The caller must not hold a [`DisarmedTrap`].
    pub(crate) fn set(
        &self,
        cpu: &mut Cpu,
        address: VirtAddr,
        purpose: Purpose,
        gate: &PauseGate,
    ) -> Result<PhysAddr, TrapError> {
        let physical = physical_address(cpu, address)?;
        let add = |trap: &mut Trap| match purpose {
            Purpose::Rdpmc => trap.is_for_rdpmc = true,
            Purpose::Handler => trap.is_for_handler = true,
        };
        if let Some(trap) = self.list.lock().get_mut(&physical)
            && is_trap(&cpu.ram, physical)
        {
            add(trap);
            return Ok(physical);
        }
        let _others = gate.pause();
        add(install(&mut self.list.lock(), physical, cpu)?);
        Ok(physical)
    }

    /// Makes `addresses` the only breakpoints, and gives those that cannot be set.
    pub(crate) fn set_breakpoints(
        &self,
        addresses: &[VirtAddr],
        cpu: &mut Cpu,
        _others: &Paused<'_>,
    ) -> Vec<(VirtAddr, TrapError)> {
        let mut list = self.list.lock();
        for (&physical, trap) in list.iter_mut() {
            let is_dropped = trap.breakpoint.take_if(|it| !addresses.contains(it)).is_some();
            if is_dropped && !self.is_needed(trap) {
                trap.remove(physical, &cpu.ram);
            }
        }
        let mut set = |address| {
            install(&mut list, physical_address(cpu, address)?, cpu)?.breakpoint = Some(address);
            Ok(())
        };
        addresses.iter().filter_map(|&address| Some((address, set(address).err()?))).collect()
    }

    /// Forgets a breakpoint that the guest has written over, and gives its address.
    pub(crate) fn take_overwritten(&self, ram: &Ram) -> Option<VirtAddr> {
        let mut list = self.list.lock();
        let mut breakpoints = list.iter_mut().filter(|(_, trap)| trap.breakpoint.is_some());
        let (&physical, trap) = breakpoints.find(|&(&physical, _)| ram.has_lost_patch(physical))?;
        trap.remove(physical, ram);
        trap.breakpoint.take()
    }

    fn is_needed(&self, trap: &Trap) -> bool {
        let is_any_stepped = self.steppers.load(SeqCst) > 0;
        trap.breakpoint.is_some() || trap.is_for_rdpmc || trap.is_for_handler && is_any_stepped
    }

    /// The trap that made `cpu` write four bytes to `port`, if any. The vCPU is put back on it.
    pub(crate) fn hit(&self, port: u8, cpu: &mut Cpu) -> Option<Hit> {
        let (here, address) = (cpu.ip(), last_out(cpu));
        let physical = cpu.translate(address)?;
        let trap = *self.list.lock().get(&physical)?;
        let mut next = [0];
        cpu.ram.read_raw(physical + 1, &mut next)?;
        if port != next[0] && !(trap.replaces_port && port == OTHER_PORT) {
            return None;
        }
        // A trap that is gone may have gone since the vCPU ran it, or long before.
        if !is_trap(&cpu.ram, physical) && has_own_out(address, port, cpu) {
            return None;
        }
        let regs = cpu.regs_mut();
        regs.rip = regs.rip.wrapping_sub(here.0.wrapping_sub(address.0));
        Some(Hit { address, is_for_rdpmc: trap.is_for_rdpmc, physical })
    }
}

/// The two-byte `out` that made `cpu` exit. KVM has moved past it only if it interpreted it.
pub(crate) fn last_out(cpu: &mut Cpu) -> VirtAddr {
    if has_hardware_virtualization() { cpu.ip() } else { cpu.ip() + LENGTH.wrapping_neg() }
}

/// Whether the guest's own code explains a write to `port` that [`last_out`] puts at `address`.
fn has_own_out(address: VirtAddr, port: u8, cpu: &mut Cpu) -> bool {
    let dx = cpu.state().regs.rdx & 0xffff;
    let mut is_out = |at| {
        let instruction = Instruction::at(cpu, at);
        let it = instruction.decoded();
        let target = if it.op0_kind() == OpKind::Immediate8 { it.immediate8().into() } else { dx };
        matches!(it.mnemonic(), Mnemonic::Out | Mnemonic::Outsd) && target == u64::from(port)
    };
    // An `out` to DX has one byte, so if KVM has moved past it, it starts a byte later.
    is_out(address) || !has_hardware_virtualization() && is_out(address + 1)
}

pub(crate) fn is_trap(ram: &Ram, physical: PhysAddr) -> bool {
    ram.patch_at(physical) == Some(OPCODE)
}

/// Where the kernel's code at `address` is in RAM, even if `cpu` is in a user's address space.
pub(crate) fn physical_address(cpu: &mut Cpu, address: VirtAddr) -> Result<PhysAddr, TrapError> {
    let physical = cpu.translate(address).or_else(|| {
        let kernels = if cpu.is_user() { cpu.paging().without_isolation() } else { None };
        kernels?.translate(&cpu.ram, address)
    });
    match physical {
        Some(physical) if cpu.ram.read_raw(physical, &mut [0]).is_some() => Ok(physical),
        _ => Err(TrapError::Unmapped),
    }
}

/// The trap at `physical`, which is written unless it is there. The other vCPUs must be paused.
fn install<'a>(
    list: &'a mut List,
    physical: PhysAddr,
    cpu: &mut Cpu,
) -> Result<&'a mut Trap, TrapError> {
    if is_trap(&cpu.ram, physical) {
        return Ok(list.entry(physical).or_default());
    }
    if list.len() >= MAX_TRAPS && !list.contains_key(&physical) {
        return Err(TrapError::TooMany);
    }
    let mut buffer = [0; 1 + MAX_LENGTH];
    let in_page = usize::try_from(PAGE - physical.0 % PAGE).unwrap_or(0).min(buffer.len());
    let code = &mut buffer[..in_page];
    cpu.ram.read(physical, code).ok_or(TrapError::Unmapped)?;
    let bitness = if cpu.in_long_mode() { 64 } else { cpu.bitness() };
    let replaces_port = must_replace_port(bitness, code)?;
    let is_second_byte_of_another = cpu.ram.patch_at(physical).is_some();
    if is_second_byte_of_another || replaces_port && is_trap(&cpu.ram, physical + 1) {
        return Err(TrapError::Encoding);
    }
    let trap = list.entry(physical).or_default();
    trap.replaces_port = replaces_port;
    trap.write(physical, &cpu.ram);
    Ok(trap)
}

/// Whether a trap on `code` needs its second byte too.
fn must_replace_port(bitness: u32, code: &[u8]) -> Result<bool, TrapError> {
    let &[first, port, ..] = code else { return Err(TrapError::EndOfPage) };
    // In 16-bit code the access is of two bytes, which more of KVM's devices would take.
    if first == OPCODE || bitness == 16 {
        return Err(TrapError::Encoding);
    }
    if !KVM_PORTS.contains(&port) {
        return Ok(false);
    }
    let decode = |bytes: &[u8]| Instruction::decode(bitness, bytes, VirtAddr(0));
    let replaced = [&[OTHER_PORT], &code[2..]].concat();
    let is_harmless = decode(code).len() > 1 || decode(&code[1..]).means(&decode(&replaced));
    if is_harmless { Ok(true) } else { Err(TrapError::Encoding) }
}

impl Trap {
    fn write(&self, physical: PhysAddr, ram: &Ram) {
        ram.patch(physical, OPCODE);
        if self.replaces_port {
            ram.patch(physical + 1, OTHER_PORT);
        }
    }

    fn remove(&self, physical: PhysAddr, ram: &Ram) {
        ram.unpatch(physical);
        if self.replaces_port {
            ram.unpatch(physical + 1);
        }
    }
}

impl Hit {
    /// Gets the vCPU past the trap. If that takes a step, the trap stays disarmed for it.
    pub(crate) fn pass<'a>(
        self,
        cpu: &mut Cpu,
        is_stepping: bool,
        traps: &'a Traps,
        gate: &'a PauseGate,
    ) -> Option<DisarmedTrap<'a>> {
        let is_needed =
            traps.list.lock().get(&self.physical).is_some_and(|trap| traps.is_needed(trap));
        if is_needed && !is_stepping && emulate::run(cpu).is_some() {
            return None;
        }
        let others = gate.pause();
        // The `out` must be over before RIP stays on it, or KVM would skip it once more.
        let rip = cpu.state().regs.rip;
        cpu.complete_exit();
        cpu.regs_mut().rip = rip;

        let list = traps.list.lock();
        let trap = *list.get(&self.physical)?;
        if !is_trap(&cpu.ram, self.physical) {
            return None;
        }
        trap.remove(self.physical, &cpu.ram);
        let (physical, ram) = (self.physical, cpu.ram());
        traps.is_needed(&trap).then(|| DisarmedTrap { physical, ram, traps, _others: others })
    }
}

/// A trap is disarmed, and one vCPU alone runs, until this is dropped.
pub(crate) struct DisarmedTrap<'a> {
    physical: PhysAddr,
    ram: Ram,
    traps: &'a Traps,
    _others: Paused<'a>,
}

impl Drop for DisarmedTrap<'_> {
    fn drop(&mut self) {
        if let Some(trap) = self.traps.list.lock().get(&self.physical) {
            trap.write(self.physical, &self.ram);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_of_kvms_is_replaced_only_where_no_other_instruction_changes() {
        let replaces = |code: &[u8]| must_replace_port(64, code);
        assert_eq!(replaces(&[0x53, 0x41, 0x54]), Ok(false)); // push %rbx; push %r12
        assert_eq!(replaces(&[0x6a, 0x61]), Ok(true)); // push $0x61
        assert_eq!(replaces(&[0x53, 0x40, 0x84, 0xf6]), Ok(true)); // push %rbx; test %sil,%sil
        // push %rbx; mov %sil,(%rax,%rcx), which REX.X would turn into (%rax,%r9).
        assert_eq!(replaces(&[0x53, 0x40, 0x88, 0x34, 0x08]), Err(TrapError::Encoding));
        assert_eq!(replaces(&[0x53, 0x7e, 0x02]), Err(TrapError::Encoding)); // push %rbx; jle
    }
}
