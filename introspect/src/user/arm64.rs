//! Steps to a caller on AArch64 where there is no call frame information: by the link register or
//! by a frame record, as [`unwind::arm64`](crate::unwind::arm64) explains.

use super::state::{CachedExit, Isa, State, Value};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::unwind::arm64::{self, Aarch32, Registers, Thread};

/// DWARF's numbers.
const FP: usize = 29;
const LR: usize = 30;
/// `mov x8, #139; svc #0`: the `rt_sigreturn` of the vDSO and of C libraries.
const SIGRETURN: u64 = 0xd400_0001_d280_1168;
/// Where a signal's frame has X0 to X30, SP and PC: past `siginfo_t`, the head of `struct ucontext`
/// and the fault's address (Linux, arm64's asm/ucontext.h and asm/sigcontext.h).
const SIGNAL_REGISTERS: u64 = 128 + 176 + 8;

impl Isa for Thread {
    type General = [Value; 32];
    type Narrow = Aarch32;
    const SP: usize = 31;
    const IP: usize = 32;

    fn narrow(&self) -> Option<Aarch32> {
        self.aarch32
    }

    fn leaf(&self) -> State<Self> {
        let Registers { ip, sp, fp, lr } = self.registers;
        state(Frame { address: VirtAddr(ip), is_return: false }, [fp, lr, sp].map(Value::Is))
    }

    fn code_address(&self, saved: u64) -> VirtAddr {
        VirtAddr(self.strip(saved))
    }

    fn guess(
        &self,
        memory: &impl VirtualMemory,
        callee: &State<Self>,
        _: Option<&mut CachedExit>,
    ) -> Option<State<Self>> {
        let (ip, fp, sp) = (callee.frame.address, callee.register(FP), callee.register(Self::SP));
        let returning = |address, fp, sp| {
            let is_called = Self::follows_call(memory, address) != Some(false);
            (is_called || Self::is_sigreturn(memory, address))
                .then(|| state(Frame { address, is_return: true }, [fp, Value::Lost, sp]))
        };
        if !callee.frame.is_return {
            let starts = [0, 4, 8].map(|past| VirtAddr(ip.0.wrapping_sub(past)));
            if starts.into_iter().any(|start| Self::is_sigreturn(memory, start)) {
                return interrupted_by_signal(memory, sp, fp);
            }
            let lr = self.code_address(callee.register(LR).get(memory)?);
            if arm64::is_caller_in_link_register(memory, ip.0, lr.0) {
                return returning(lr, fp, Value::AtLeast(sp.least(memory)?));
            }
        }
        let least = sp.least(memory)?;
        let record = fp.get(memory).filter(|&at| at >= least && at.is_multiple_of(8))?;
        let address = self.code_address(memory.read_u64(VirtAddr(record) + 8)?);
        returning(address, Value::SavedAt(record), Value::AtLeast(record.checked_add(16)?))
    }

    fn is_sigreturn(memory: &impl VirtualMemory, at: VirtAddr) -> bool {
        memory.read_u64(at) == Some(SIGRETURN)
    }

    fn follows_call(memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool> {
        arm64::follows_call(memory, address.0)
    }
}

fn state(frame: Frame, fp_lr_and_sp: [Value; 3]) -> State<Thread> {
    let mut general = [Value::Lost; 32];
    general[FP..].copy_from_slice(&fp_lr_and_sp);
    State { frame, general }
}

/// The signal's frame is at the stack pointer. Where only a bound of that is known, the frame is
/// told by the record that Linux puts above it, which repeats the saved X29 and X30.
fn interrupted_by_signal(
    memory: &impl VirtualMemory,
    sp: Value,
    fp: Value,
) -> Option<State<Thread>> {
    /// The largest frame of a handler that is searched.
    const MAX_FRAME: u64 = 4096;
    let slot = |frame: u64, number: usize| frame.wrapping_add(SIGNAL_REGISTERS + 8 * number as u64);
    let pair = |at| Some([memory.read_u64(VirtAddr(at))?, memory.read_u64(VirtAddr(at) + 8)?]);
    let frame = sp.get(memory).or_else(|| {
        let (least, record) = (sp.least(memory)?, pair(fp.get(memory)?)?);
        let mut frames = (least..least.saturating_add(MAX_FRAME)).step_by(16);
        frames.find(|&frame| pair(slot(frame, FP)) == Some(record))
    })?;
    let address = VirtAddr(memory.read_u64(VirtAddr(slot(frame, Thread::IP)))?);
    let general = std::array::from_fn(|number| Value::SavedAt(slot(frame, number)));
    Some(State { frame: Frame { address, is_return: false }, general })
}
