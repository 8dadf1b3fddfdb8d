//! Puts a kernel in RAM (Linux's `Documentation/arch/arm64/booting.rst` and `arm/booting.rst`).
//!
//! The kernel lies at the bottom. The device tree is at the top of what a kernel can surely reach,
//! with the initrd below it, or else a plain ELF's stack.

use std::io::Cursor;
use std::ops::Range;

use kvm_ioctls::VcpuFd;
use linux_loader::loader::{KernelLoader, PE};
use tprof_introspect::image::ElfImage;
use tprof_introspect::memory::PhysAddr;
use vm_memory::GuestAddress;

use super::layout::RAM;
use super::register::Register;
use crate::arch::{put, refuse};
use crate::{Config, Error, Protocol, Ram};

const MIB: u64 = 1 << 20;
pub(super) const DEVICE_TREE_SIZE: u64 = 2 * MIB;
/// What Linux takes at most.
const COMMAND_LINE_SIZE: [usize; 2] = [2048, 1024];
/// Where an Image's header has the size that it needs, bss included.
const IMAGE_SIZE: Range<usize> = 16..24;
/// A zImage unpacks itself to the start of RAM, and need not move first if it lies above that.
const ZIMAGE: u64 = RAM + 48 * MIB;
/// CPACR_EL1.FPEN: compilers assume that SIMD is enabled.
const FP_ENABLED: u64 = 3 << 20;

/// Where the first vCPU starts, and the addresses that it is passed.
pub(crate) struct Entry {
    address: u64,
    pub(super) device_tree: PhysAddr,
    pub(super) initrd: Range<u64>,
    protocol: Protocol,
}

pub(crate) fn load(ram: &Ram, config: &Config) -> Result<Entry, Error> {
    let (protocol, file) = (config.protocol, config.kernel.as_slice());
    let (address, end) = match protocol {
        Protocol::Arm64Image | Protocol::Arm64Flat => load_image(ram, file)?,
        Protocol::ArmZImage => {
            put(ram, PhysAddr(ZIMAGE), file).map(|()| (ZIMAGE, ZIMAGE + file.len() as u64))?
        }
        Protocol::Arm64Raw | Protocol::ArmRaw => {
            let start = protocol.arch().raw_load_address();
            put(ram, PhysAddr(start), file).map(|()| (start, start + file.len() as u64))?
        }
        Protocol::Arm64Elf | Protocol::ArmElf => load_elf(ram, config)?,
        _ => return Err(refuse("it is not for Arm")),
    };
    let (length, size) =
        (config.arguments.len(), COMMAND_LINE_SIZE[usize::from(protocol.is_armv7())]);
    if !protocol.os().is_bare() && length >= size {
        return Err(refuse(format!(
            "its command line has {length} bytes, and it takes {}",
            size - 1
        )));
    }

    let reach = if protocol.is_armv7() { 512 * MIB } else { 16 << 30 };
    let top = RAM + config.memory.min(reach) / DEVICE_TREE_SIZE * DEVICE_TREE_SIZE;
    let device_tree = PhysAddr(top - DEVICE_TREE_SIZE);
    let start = device_tree.0.saturating_sub(config.initrd.len() as u64) / MIB * MIB;
    if start < end {
        return Err(refuse("it, its initrd and its device tree do not fit; raise --memory"));
    }
    put(ram, PhysAddr(start), &config.initrd)?;
    Ok(Entry { address, device_tree, initrd: start..start + config.initrd.len() as u64, protocol })
}

/// Each loader gives the entry point, and the end of the RAM that the kernel needs.
fn load_image(ram: &Ram, file: &[u8]) -> Result<(u64, u64), Error> {
    let loaded = PE::load(ram.mmap(), Some(GuestAddress(RAM)), &mut Cursor::new(file), None);
    let (start, end) = loaded.map(|it| (it.kernel_load.0, it.kernel_end)).map_err(refuse)?;
    let size = file.get(IMAGE_SIZE).and_then(|it| it.try_into().ok()).map_or(0, u64::from_le_bytes);
    Ok((start, end.max(start.saturating_add(size))))
}

/// With the MMU off, an entry point that is linked elsewhere is entered where it is loaded.
fn load_elf(ram: &Ram, config: &Config) -> Result<(u64, u64), Error> {
    let (elf, mut end) = (ElfImage::parse(&config.kernel).map_err(refuse)?, 0);
    for segment in &elf.segments {
        let at = segment.physical.start;
        if at < RAM || segment.physical.end > RAM + config.memory {
            return Err(refuse(format!(
                "its segment at physical address {at:#x} is not in RAM, which starts at {RAM:#x}"
            )));
        }
        put(ram, PhysAddr(at), segment.bytes)?;
        end = end.max(segment.physical.end);
    }
    Ok((elf.physical_entry, end))
}

impl Entry {
    pub(super) fn enter(&self, vcpu: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
        const NO_MACHINE_NUMBER: u64 = 0xffff_ffff;
        const SP_SVC: Register = Register::x(19);
        let (tree, stack) = (self.device_tree.0, self.initrd.start);
        let registers: &[_] = match self.protocol {
            Protocol::Arm64Image | Protocol::Arm64Flat => &[(Register::x(0), tree)],
            Protocol::Arm64Raw | Protocol::Arm64Elf => &[
                (Register::x(0), tree),
                (Register::SP_EL1, stack),
                (Register::CPACR_EL1, FP_ENABLED),
            ],
            _ => &[(Register::x(1), NO_MACHINE_NUMBER), (Register::x(2), tree), (SP_SVC, stack)],
        };
        registers.iter().try_for_each(|&(register, value)| register.set(vcpu, value))?;
        Register::PC.set(vcpu, self.address)
    }
}
