//! Fills KVM's nested page tables before the guest runs, so that it takes no nested page fault.
//!
//! KVM maps a page when a vCPU first touches it, and has no call to do so earlier before Linux
//! 6.11. So the first vCPU runs a loop of ours over all of RAM, and is then put back.

use std::io;

use kvm_ioctls::{VcpuExit, VcpuFd};
use tprof_introspect::memory::PhysAddr;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::{protected_mode, put};
use crate::arch::x86_64::layout::{STACK_BOTTOM, port};
use crate::error::Doing;
use crate::sys::ioctl::run_until_exit;
use crate::{Error, Ram};

/// 32-bit code that reads each page from EAX up to EBX. KVM maps a page for writing too if the host
/// has, and an emulator need not find memory for a page of zeros that is only read.
#[rustfmt::skip]
const LOOP: [u8; 14] = [
    0x80, 0x38, 0x00,                  // 1: cmpb $0, (%eax)
    0x05, 0x00, 0x10, 0x00, 0x00,      //    add $4096, %eax
    0x39, 0xd8,                        //    cmp %ebx, %eax
    0x72, 0xf4,                        //    jb 1b
    0xe6, port::TRAP.to_le_bytes()[0], //    out %al, $TRAP
];
/// Only the top of the boot stack is in use yet.
const LOOP_ADDRESS: u64 = STACK_BOTTOM;

/// Does nothing for a guest with RAM above 4 GiB, which the loop cannot reach.
pub(crate) fn premap_ram(ram: &Ram, vcpu: &mut VcpuFd) -> Result<(), Error> {
    let end = ram.mmap().iter().map(|bank| bank.last_addr().0 + 1).max().unwrap_or_default();
    let (Ok(address), Ok(end)) = (LOOP_ADDRESS.try_into(), end.try_into()) else { return Ok(()) };
    put(ram, PhysAddr(LOOP_ADDRESS), &LOOP)?;
    let start = protected_mode::Start { address, eax: 0, ebx: end };
    run_and_restore(vcpu, &start).doing("map the guest's RAM")?;
    put(ram, PhysAddr(LOOP_ADDRESS), &[0; LOOP.len()])
}

fn run_and_restore(vcpu: &mut VcpuFd, start: &protected_mode::Start) -> io::Result<()> {
    let (regs, sregs) = (vcpu.get_regs()?, vcpu.get_sregs()?);
    protected_mode::enter(vcpu, start)?;
    run_until_exit(vcpu, |exit| match exit {
        VcpuExit::IoOut(port::TRAP, _) => Ok(()),
        exit => Err(io::Error::other(format!("the vCPU exited with {exit:?}"))),
    })??;
    // KVM drops the pending completion of the `out` once RIP has moved.
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&regs)?)
}
