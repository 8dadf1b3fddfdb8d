//! The mailbox: a synchronous call from a guest program to the [`Client`].
//!
//! It needs no driver, so it works on a stock kernel with no modules. The program writes the
//! address of a request to a port, and we reach the request through the program's own page tables
//! while its vCPU is stopped. If a page is missing we leave `result` alone, and it calls again.
//!
//! A page can go missing after the call has had its effect. So a call that is made again under the
//! same serial number gets the same answer, and does not reach the client twice.

use parking_lot::Mutex;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use crate::{Client, Cpu};

// struct { u32 op; u32 length; i32 result; u32 serial; u8 data[CAPACITY]; }
const LENGTH: u64 = 4;
const RESULT: u64 = 8;
const SERIAL: u64 = 12;
const DATA: u64 = 16;
const CAPACITY: usize = 65536;
/// The serial number of a call that is never taken for a repeat.
const UNNUMBERED: u32 = 0;

#[derive(Default)]
pub(crate) struct Mailbox {
    last: Mutex<Option<Answer>>,
}

struct Answer {
    serial: u32,
    reply: Result<Vec<u8>, i32>,
}

impl Mailbox {
    /// `None` if a page is missing or the request is too long.
    pub(crate) fn serve(
        &self,
        cpu: &mut Cpu,
        request: VirtAddr,
        client: &dyn Client,
    ) -> Option<()> {
        let serial = cpu.memory().read_u32(request + SERIAL)?;
        let mut last = self.last.lock();
        if serial == UNNUMBERED || last.as_ref().is_none_or(|it| it.serial != serial) {
            let (op, data) = read_call(cpu, request)?;
            *last = Some(Answer { serial, reply: client.call(op, &data) });
        }
        let result = match &last.as_ref()?.reply {
            Ok(reply) => {
                cpu.write(request + DATA, reply.get(..CAPACITY).unwrap_or(reply))?;
                i32::try_from(reply.len()).ok()?
            }
            Err(code) => *code,
        };
        cpu.write(request + RESULT, &result.to_le_bytes())
    }
}

fn read_call(cpu: &mut Cpu, request: VirtAddr) -> Option<(u32, Vec<u8>)> {
    let memory = cpu.memory();
    let length = usize::try_from(memory.read_u32(request + LENGTH)?).ok()?;
    let mut data = (length <= CAPACITY).then(|| vec![0; length])?;
    memory.read(request + DATA, &mut data)?;
    Some((memory.read_u32(request)?, data))
}
