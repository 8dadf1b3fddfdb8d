//! The floors: a minimal VMM that runs `guests/exits.c`, and does nothing with any exit.
//!
//! It shares no code with ours. It answers an MSR exit with 0, single-steps between the writes
//! that start and stop a counter, and is interrupted at [`RATE`] once the guest asks for that.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, bail};
use kvm_bindings::{
    KVM_CAP_X86_USER_SPACE_MSR, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP,
    KVM_MAX_CPUID_ENTRIES, KVM_MSR_EXIT_REASON_FILTER, kvm_enable_cap, kvm_guest_debug, kvm_regs,
    kvm_segment,
};
use kvm_ioctls::{
    Kvm, MsrFilterDefaultAction, MsrFilterRange, MsrFilterRangeFlags, VcpuExit, VcpuFd, VmFd,
};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::sys;

/// The first argument that makes this program a floor.
pub const COMMAND: &str = "--floor";
/// Samples a second, on both sides.
pub const RATE: i64 = 1000;

// What the guest uses, by the names that it has there.
const CTL0: u32 = 0xc001_0200;
const ENABLE: u64 = 1 << 22;
const INSTRUCTIONS: u64 = 0xc0;
const WANT_SAMPLES: u16 = 0x80;
const EXIT_PORT: u16 = 0xf4;
const UART_DATA: u16 = 0x3f8;

pub fn run(guest: &Path) -> Result<()> {
    let kvm = Kvm::new()?;
    let memory = Box::leak(Box::new(GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 2 << 20)])?));
    let vm = kvm.create_vm()?;
    sys::register_memory(&vm, memory)?;
    vm.create_irq_chip()?;
    trap_msrs(&vm)?;
    let mut vcpu = vm.create_vcpu(0)?;
    vcpu.set_cpuid2(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?)?;
    let entry = Elf::load(&*memory, None, &mut File::open(guest)?, None)?.kernel_load;
    enter_long_mode(&vcpu, memory, entry.0)?;

    loop {
        match vcpu.run() {
            Err(error) if error.errno() == libc::EINTR => {}
            Ok(VcpuExit::Debug(_) | VcpuExit::X86Rdmsr(_)) => {}
            Ok(VcpuExit::X86Wrmsr(access)) if access.index == CTL0 => {
                let steps = access.data & (ENABLE | 0xff) == ENABLE | INSTRUCTIONS;
                let control = if steps { KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP } else { 0 };
                vcpu.set_guest_debug(&kvm_guest_debug { control, ..Default::default() })?;
            }
            Ok(VcpuExit::X86Wrmsr(_)) => {}
            Ok(VcpuExit::IoIn(_, data)) => data.fill(u8::MAX),
            Ok(VcpuExit::IoOut(UART_DATA, data)) => io::stdout().write_all(data)?,
            Ok(VcpuExit::IoOut(WANT_SAMPLES, _)) => sys::tick_every(1_000_000 / RATE)?,
            Ok(VcpuExit::IoOut(EXIT_PORT, _)) => return Ok(()),
            other => bail!("the floor's guest has stopped: {other:?}"),
        }
    }
}

fn trap_msrs(vm: &VmFd) -> Result<()> {
    let args = [KVM_MSR_EXIT_REASON_FILTER.into(), 0, 0, 0];
    vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_X86_USER_SPACE_MSR, args, ..Default::default() })?;
    let flags = MsrFilterRangeFlags::READ | MsrFilterRangeFlags::WRITE;
    let range = MsrFilterRange { flags, base: CTL0, msr_count: 2, bitmap: &[0; 8] };
    Ok(vm.set_msr_filter(MsrFilterDefaultAction::ALLOW, &[range])?)
}

/// With the first 2 MiB mapped to themselves, by one large page.
fn enter_long_mode(vcpu: &VcpuFd, memory: &GuestMemoryMmap, rip: u64) -> Result<()> {
    for (table, entry) in [(0x1000, 0x2003_u64), (0x2000, 0x3003), (0x3000, 0x83)] {
        memory.write_obj(entry, GuestAddress(table))?;
    }
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let mut sregs = vcpu.get_sregs()?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xb, l: 1, ..flat };
    [sregs.ds, sregs.es, sregs.ss] = [kvm_segment { selector: 0x18, type_: 3, db: 1, ..flat }; 3];
    // PE, MP, ET, NE and PG; PAE; LME and LMA.
    (sregs.cr0, sregs.cr3, sregs.cr4, sregs.efer) = (0x8000_0033, 0x1000, 0x20, 0x500);
    vcpu.set_sregs(&sregs)?;
    Ok(vcpu.set_regs(&kvm_regs { rip, rsp: 0xf_eff8, rflags: 2, ..Default::default() })?)
}
