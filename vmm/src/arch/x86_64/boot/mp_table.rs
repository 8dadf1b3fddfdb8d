//! The MP table (Intel MultiProcessor Specification 1.4, chapter 4), from which a kernel with no
//! ACPI code learns of vCPUs and the I/O APIC. It says what the MADT does, and a kernel that reads
//! both prefers the MADT.

use crate::arch::x86_64::layout;

const REVISION: u8 = 4;
const HEADER_SIZE: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1 << 0;
const BOOTSTRAP: u8 = 1 << 1;
/// Family 6, with an FPU and an APIC. CPUID tells the rest.
const SIGNATURE_AND_FEATURES: [u32; 2] = [0x600, 1 | 1 << 9];
/// What the version registers of KVM's APICs hold.
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;

const ISA_BUS: u8 = 0;
const ISA_IRQS: u8 = 16;
const CASCADE_IRQ: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const FROM_PIC: u8 = 3;
const EVERY_APIC: u8 = 0xff;

/// The floating pointer, to be put at [`layout::MP_POINTER`]. Its feature bytes are zero: there is
/// a table, and the PIC is wired through the local APIC.
pub(super) fn pointer() -> Vec<u8> {
    let (table, paragraphs) = (layout::MP_TABLE.0.to_le_bytes(), 1);
    with_checksum([b"_MP_", &table[..4], &[paragraphs, REVISION], &[0; 6]].concat(), 10)
}

/// The configuration table, to be put at [`layout::MP_TABLE`].
pub(super) fn table(cpus: u8) -> Vec<u8> {
    let entries = entries(cpus);
    let body = entries.concat();
    let word = |number: usize| u16::try_from(number).expect("255 vCPUs take 5 KiB").to_le_bytes();
    let (checksum, no_oem_table, no_extension) = (0, [0; 6], [0; 4]);
    let parts: [&[u8]; _] = [
        b"PCMP",
        &word(HEADER_SIZE + body.len()),
        &[REVISION, checksum],
        b"TPROF   ",
        b"TPROFVMM    ",
        &no_oem_table,
        &word(entries.len()),
        &layout::LOCAL_APIC.to_le_bytes(),
        &no_extension,
        &body,
    ];
    with_checksum(parts.concat(), 7)
}

/// In order of type, as the specification asks.
fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let io_apic = layout::IO_APIC_ID;
    let [signature, features] = SIGNATURE_AND_FEATURES.map(u32::to_le_bytes);
    let processor = |id| {
        let flags = if id == 0 { ENABLED | BOOTSTRAP } else { ENABLED };
        [[PROCESSOR, id, LOCAL_APIC_VERSION, flags], signature, features, [0; 4], [0; 4]].concat()
    };
    // Flags of zero give an interrupt the polarity and trigger of its bus.
    let wire = |entry, kind, irq, apic, pin| vec![entry, kind, 0, 0, ISA_BUS, irq, apic, pin];

    let mut entries: Vec<_> = (0..cpus).map(processor).collect();
    entries.push([&[BUS, ISA_BUS][..], b"ISA   "].concat());
    let address = layout::IO_APIC.to_le_bytes();
    entries.push([[IO_APIC, io_apic, IO_APIC_VERSION, ENABLED], address].concat());
    // KVM wires each IRQ to the pin of its own number, even the PIT's.
    let irqs = (0..ISA_IRQS).filter(|&irq| irq != CASCADE_IRQ);
    entries.extend(irqs.map(|irq| wire(IO_INTERRUPT, VECTORED, irq, io_apic, irq)));
    entries.push(wire(LOCAL_INTERRUPT, FROM_PIC, 0, 0, 0));
    entries.push(wire(LOCAL_INTERRUPT, NMI, 0, EVERY_APIC, 1));
    entries
}

/// Sets the byte `at`, which is zero, so that all the bytes sum to zero.
fn with_checksum(mut bytes: Vec<u8>, at: usize) -> Vec<u8> {
    bytes[at] = bytes.iter().fold(0, |rest: u8, &byte| rest.wrapping_sub(byte));
    bytes
}
