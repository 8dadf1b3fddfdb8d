//! The ACPI tables. Distributions' cloud kernels learn of vCPUs and devices in no other way.
//!
//! The platform is hardware-reduced (ACPI 6.5, 4.1), which spares us the power management block
//! and spares the guest its probes for devices that we lack.

use acpi_tables::aml::{self, EISAName, Name, Package, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::{Aml, rsdp::Rsdp, sdt::Sdt, xsdt::XSDT};

use super::board::{RESET_CPU, SLEEP_TYPE_OFF};
use super::layout::{self, irq, port};
use super::rtc;
use crate::devices::pci;
use crate::devices::virtio::mmio::Slot;
use crate::{Config, Transport};

const OEM: [u8; 6] = *b"TPROF ";
const TABLE: [u8; 8] = *b"TPROFVMM";
const HEADER_SIZE: u32 = 36;
/// IAPC_BOOT_ARCH: no VGA. The bit for a keyboard controller stays clear.
const BOOT_ARCH: u16 = 1 << 2;

/// The tables, to be put at [`layout::ACPI_TABLES`].
pub(super) fn tables(config: &Config) -> Vec<u8> {
    let mut image = vec![0; Rsdp::len()];
    let mut add = |table: &dyn Aml| {
        image.resize(image.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES.0 + image.len() as u64;
        table.to_aml_bytes(&mut image);
        address
    };
    let dsdt = add(&dsdt(config));
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(add(&fadt(dsdt).finalize()));
    xsdt.add_entry(add(&madt(config.cpus)));
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, add(&xsdt)).to_aml_bytes(&mut rsdp);
    image[..rsdp.len()].copy_from_slice(&rsdp);
    image
}

fn fadt(dsdt: u64) -> FADTBuilder {
    let register =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = BOOT_ARCH.into();
    fadt.century = rtc::CENTURY;
    fadt.reset_reg = register(port::RESET_CONTROL);
    fadt.reset_value = RESET_CPU;
    fadt.sleep_control_reg = register(port::SLEEP_CONTROL);
    fadt.sleep_status_reg = register(port::SLEEP_CONTROL);
    fadt
}

fn madt(cpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(layout::IO_APIC_ID, layout::IO_APIC, 0));
    madt
}

fn dsdt(config: &Config) -> Sdt {
    let mut code = Vec::new();
    uart("\\_SB_.COM1", 0, port::COM1, irq::COM1, &mut code);
    if config.mailbox.is_some() {
        uart("\\_SB_.COM2", 1, port::COM2, irq::COM2, &mut code);
    }
    if config.virtio_devices() > 0 && config.transport == Transport::Pci {
        pci_root(&mut code);
    }
    for (id, slot) in (0..).zip(layout::virtio_slots(config)) {
        virtio_mmio(id, slot, &mut code);
    }
    let rtc_ports = aml::IO::new(port::RTC_INDEX, port::RTC_INDEX, 1, 2);
    device("\\_SB_.RTC_", &EISAName::new("PNP0B00"), 0, vec![&rtc_ports], &mut code);
    // Without it, FreeBSD 12 has no clock that it trusts on several vCPUs.
    let pit_ports = aml::IO::new(port::PIT, port::PIT, 1, 4);
    device("\\_SB_.TMR_", &EISAName::new("PNP0100"), 0, vec![&pit_ports], &mut code);
    Name::new("_S5_".into(), &Package::new(vec![&SLEEP_TYPE_OFF])).to_aml_bytes(&mut code);
    let mut dsdt = Sdt::new(*b"DSDT", HEADER_SIZE, 6, OEM, TABLE, 1);
    dsdt.append_slice(&code);
    dsdt
}

fn uart(path: &str, id: u8, base: u16, irq: u32, code: &mut Vec<u8>) {
    let ports = aml::IO::new(base, base, 1, port::UART_SIZE.to_le_bytes()[0]);
    let edge = aml::Interrupt::new(true, true, false, false, irq);
    device(path, &EISAName::new("PNP0501"), id, vec![&ports, &edge], code);
}

fn pci_root(code: &mut Vec<u8>) {
    let buses = aml::AddressSpace::new_bus_number(0_u16, 0);
    let ports = aml::IO::new(pci::CONFIG_ADDRESS, pci::CONFIG_ADDRESS, 1, 8);
    let (first, last) = (pci::MEMORY_WINDOW.start, pci::MEMORY_WINDOW.end - 1);
    let uncached = aml::AddressSpaceCacheable::NotCacheable;
    let window = aml::AddressSpace::new_memory(uncached, true, first, last, None);
    device("\\_SB_.PCI0", &EISAName::new("PNP0A03"), 0, vec![&buses, &ports, &window], code);
}

fn virtio_mmio(id: u8, Slot { address, irq }: Slot, code: &mut Vec<u8>) {
    let address = address.try_into().expect("the devices lie below 4 GiB");
    let registers = aml::Memory32Fixed::new(true, address, Slot::SIZE.into());
    let edge = aml::Interrupt::new(true, true, false, false, irq);
    device(&format!("\\_SB_.VIO{id}"), &"LNRO0005", id, vec![&registers, &edge], code);
}

fn device(path: &str, kind: &dyn Aml, id: u8, resources: Vec<&dyn Aml>, code: &mut Vec<u8>) {
    let hid = Name::new("_HID".into(), kind);
    let uid = Name::new("_UID".into(), &id);
    let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
    aml::Device::new(path.into(), vec![&hid, &uid, &resources]).to_aml_bytes(code);
}
