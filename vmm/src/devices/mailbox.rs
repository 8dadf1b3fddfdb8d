//! The mailbox: a synchronous call from a guest program to the [`Client`].
//!
//! It needs no driver, so it works on a stock kernel with no modules. The program writes the
//! address of a request to a port, and we reach the request through the program's own page tables
//! while its vCPU is stopped. If a page is missing we leave `result` alone, and it calls again.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use crate::{Client, Cpu};

// struct { u32 op; u32 length; i32 result; u32 reserved; u8 data[CAPACITY]; }
const LENGTH: u64 = 4;
const RESULT: u64 = 8;
const DATA: u64 = 16;
const CAPACITY: usize = 65536;

pub(crate) fn serve(cpu: &mut Cpu, request: VirtAddr, client: &dyn Client) {
    let _ = try_serve(cpu, request, client);
}

fn try_serve(cpu: &mut Cpu, request: VirtAddr, client: &dyn Client) -> Option<()> {
    let memory = cpu.memory();
    let op = memory.read_u32(request)?;
    let length = usize::try_from(memory.read_u32(request + LENGTH)?).ok()?;
    let mut data = (length <= CAPACITY).then(|| vec![0; length])?;
    memory.read(request + DATA, &mut data)?;
    let result = match client.call(op, &data) {
        Ok(reply) => {
            cpu.write(request + DATA, reply.get(..CAPACITY).unwrap_or(&reply))?;
            i32::try_from(reply.len()).ok()?
        }
        Err(code) => code,
    };
    cpu.write(request + RESULT, &result.to_le_bytes())
}
