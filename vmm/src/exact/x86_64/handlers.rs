//! Stepping into the guest's handlers.
//!
//! The CPU clears the trap flag as it takes a fault or an interrupt, so a handler would run
//! unseen. While a vCPU is stepped, each handler that its IDT names has a trap on its first byte.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use zerocopy::IntoBytes;

use crate::arch::x86_64::cpu::RFLAGS_IF;
use crate::arch::x86_64::idt::{Idt, NMI};
use crate::arch::x86_64::trap::{Purpose, TrapError};
use crate::control::Shared;
use crate::{Cpu, Diversion, Error};

/// Whether this CPU can raise `vector`. Linux leaves the other gates pointing into memory that it
/// has freed, where a trap would do harm.
fn can_occur(vector: u8) -> bool {
    matches!(vector, 0..=8 | 10..=14 | 16 | 17 | 19 | 32..)
}

/// The handlers that one vCPU may go to.
pub(super) struct Handlers {
    /// The table that they were read from, and what it held. `None` if they must be read anew.
    idt: Option<Idt>,
    gates: Vec<u8>,
    /// Whether the kernel may have changed them unseen.
    is_stale: bool,
    buffer: Box<[u8; Idt::LARGEST]>,
    by_vector: [Option<VirtAddr>; 256],
}

impl Handlers {
    pub(super) fn new() -> Self {
        let buffer = Box::new([0; Idt::LARGEST]);
        Self { idt: None, gates: Vec::new(), is_stale: false, buffer, by_vector: [None; 256] }
    }

    /// Their traps may be removed from now on.
    pub(super) fn forget(&mut self) {
        (self.idt, self.by_vector) = (None, [None; 256]);
    }

    pub(super) fn are_known(&self) -> bool {
        self.idt.is_some()
    }

    pub(super) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Follows any change to the table.
    pub(super) fn watch(&mut self, cpu: &mut Cpu, shared: &Shared) -> Result<(), Error> {
        let idt = Idt::of(cpu);
        if !std::mem::take(&mut self.is_stale) && self.idt == Some(idt) && cpu.is_user() {
            return Ok(());
        }
        let gates = idt.read(cpu, &mut self.buffer);
        if self.idt.replace(idt) == Some(idt) && self.gates == gates {
            return Ok(());
        }
        gates.clone_into(&mut self.gates);
        for (vector, known) in (0..=u8::MAX).zip(&mut self.by_vector) {
            *known = if can_occur(vector) { idt.handler(cpu, vector) } else { None };
            let set = |at| shared.traps.set(cpu, at, Purpose::Handler, &shared.pause_gate);
            match known.map(set) {
                None | Some(Ok(_) | Err(TrapError::Unmapped)) => {}
                Some(Err(why)) => {
                    let why = why.reason();
                    let why = format!("the handler of vector {vector} cannot have a trap: {why}");
                    return Err(Error::Step(cpu.ip(), why));
                }
            }
        }
        Ok(())
    }

    pub(super) fn of(&self, vector: u8) -> Option<VirtAddr> {
        self.by_vector[usize::from(vector)]
    }

    /// What has led to the handler at `address`.
    pub(super) fn diversion(&self, address: VirtAddr) -> Diversion {
        let serves_interrupt = (32..=u8::MAX).chain([NMI]).any(|it| self.of(it) == Some(address));
        if serves_interrupt { Diversion::Interrupt } else { Diversion::Fault }
    }

    /// QEMU delivers an injected interrupt again if its CPU's thread is woken before the next exit.
    /// The second frame then says that the handler was interrupted at its start with interrupts
    /// masked, which no CPU does. It is dropped.
    pub(super) fn undo_second_delivery(&self, cpu: &mut Cpu) {
        let (ip, sp, mut frame) = (cpu.ip(), cpu.sp(), [0u64; 4]);
        if cpu.in_long_mode()
            && cpu.memory().read(sp, frame.as_mut_bytes()).is_some()
            && let [rip, _, rflags, rsp] = frame
            && rip == ip.0
            && rflags & RFLAGS_IF == 0
            && self.diversion(ip) == Diversion::Interrupt
            && self.of(NMI) != Some(ip)
        {
            cpu.regs_mut().rsp = rsp;
        }
    }

    pub(super) fn contains(&self, address: VirtAddr) -> bool {
        self.by_vector.contains(&Some(address))
    }
}
