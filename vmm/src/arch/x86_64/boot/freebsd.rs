//! What FreeBSD's loader leaves for an amd64 kernel (loader(8), and sys/sys/linker.h).
//!
//! After the kernel come its symbols, the memory disk, the environment and the *metadata*: tagged
//! records that say where those are. The kernel takes all the RAM past them.

use tprof_introspect::image::ElfImage;
use tprof_introspect::memory::PhysAddr;
use tprof_introspect::os::freebsd::KERNBASE;
use zerocopy::IntoBytes;

use super::{check_segment, command_line, memory_map, put, refuse};
use crate::arch::x86_64::layout::{self, PAGE, ROM_AREA};
use crate::arch::x86_64::long_mode::{PageTables, Start};
use crate::{Config, Error, Ram};

/// The loader maps this much RAM at `KERNBASE`.
const MAPPED: u64 = 1 << 30;
/// The kernel puts its first stack and page tables right after what was loaded.
const EARLY_ALLOCATIONS: u64 = 32 << 20;
const KERNEL_NAME: &str = "/boot/kernel/kernel";

// The tags. A name begins each file's records.
const END: u32 = 0;
const NAME: u32 = 1;
const TYPE: u32 = 2;
const ADDRESS: u32 = 3;
const SIZE: u32 = 4;
const SYMBOLS_START: u32 = 0x8003;
const SYMBOLS_END: u32 = 0x8004;
const ENVIRONMENT: u32 = 0x8006;
const HOWTO: u32 = 0x8007;
const KERNEL_END: u32 = 0x8008;
const MEMORY_MAP: u32 = 0x9001;

/// The loader's flags, the variable that stands for each, and its bit in `boothowto`.
const FLAGS: [(char, &str, u32); 7] = [
    ('a', "boot_askname", 0x1),
    ('s', "boot_single", 0x2),
    ('r', "boot_dfltroot", 0x20),
    ('d', "boot_ddb", 0x40),
    ('v', "boot_verbose", 0x800),
    ('h', "boot_serial", 0x1000),
    ('m', "boot_mute", 0x1_0000),
];

pub(super) fn load(ram: &Ram, config: &Config, tables: &mut PageTables) -> Result<Start, Error> {
    let elf = ElfImage::parse(&config.kernel).map_err(refuse)?;
    let (mut start, mut end) = (u64::MAX, ROM_AREA.end);
    for segment in &elf.segments {
        let at = segment.span.start.wrapping_sub(KERNBASE);
        let size = segment.span.end - segment.span.start;
        check_segment(config, at, size)?;
        put(ram, PhysAddr(at), segment.bytes)?;
        (start, end) = (start.min(at), end.max(at + size));
    }
    let mut append = |bytes: &[u8]| {
        let at = end.next_multiple_of(PAGE);
        end = at + bytes.len() as u64;
        if end + EARLY_ALLOCATIONS > config.memory.min(MAPPED) {
            return Err(refuse("it and its memory disk do not fit in the memory below 1 GiB"));
        }
        put(ram, PhysAddr(at), bytes).map(|()| at..end)
    };
    let symbols = append(&symbols(&elf))?;
    let disk = append(&config.initrd)?;
    let environment = Environment::new(config)?;
    let environment_at = append(&environment.to_bytes())?;

    // The metadata is far under a page long.
    let kernel_end = environment_at.end.next_multiple_of(PAGE) + PAGE;
    let mut metadata = Metadata::default();
    metadata.add_file(KERNEL_NAME, "elf kernel", start, symbols.end - start);
    metadata.add(SYMBOLS_START, symbols.start.as_bytes());
    metadata.add(SYMBOLS_END, symbols.end.as_bytes());
    metadata.add(ENVIRONMENT, environment_at.start.as_bytes());
    metadata.add(HOWTO, environment.howto().as_bytes());
    metadata.add(KERNEL_END, kernel_end.as_bytes());
    metadata.add(MEMORY_MAP, &e820(config));
    if !disk.is_empty() {
        metadata.add_file("root", "md_image", disk.start, disk.end - disk.start);
    }
    metadata.add(END, &[]);
    let metadata_at = append(&metadata.0)?.start;

    // The entry point takes two 32-bit arguments from above a 32-bit return address.
    let arguments = metadata_at | kernel_end << 32;
    put(ram, PhysAddr(layout::STACK_TOP - 4), arguments.as_bytes())?;
    tables.map(KERNBASE..KERNBASE + MAPPED, 0).expect("1 GiB takes two tables");
    Ok(Start { address: elf.entry, argument: 0, has_fallback_idt: false, five_level_root: None })
}

/// The symbol table and its strings, each after its length. The kernel's debugger and its linker of
/// modules read them.
fn symbols(elf: &ElfImage<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for table in elf.symbol_table {
        bytes.extend((table.len() as u64).as_bytes().iter().chain(table));
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    bytes
}

fn e820(config: &Config) -> Vec<u8> {
    let entries = memory_map(config).map(|(range, usage)| {
        [[range.start, range.end - range.start].as_bytes(), (usage as u32).as_bytes()].concat()
    });
    entries.flatten().collect()
}

#[derive(Default)]
struct Metadata(Vec<u8>);

impl Metadata {
    fn add(&mut self, tag: u32, value: &[u8]) {
        let length = u32::try_from(value.len()).expect("the longest is the memory map");
        self.0.extend([tag, length].as_bytes().iter().chain(value));
        self.0.resize(self.0.len().next_multiple_of(8), 0);
    }

    fn add_file(&mut self, name: &str, kind: &str, address: u64, size: u64) {
        self.add(NAME, format!("{name}\0").as_bytes());
        self.add(TYPE, format!("{kind}\0").as_bytes());
        self.add(ADDRESS, address.as_bytes());
        self.add(SIZE, size.as_bytes());
    }
}

/// The kernel's variables, each once.
#[derive(Default)]
struct Environment(Vec<(String, String)>);

impl Environment {
    fn new(config: &Config) -> Result<Self, Error> {
        let mut environment = Self::default();
        environment.set("kernelname", KERNEL_NAME);
        environment.set("acpi.rsdp", &format!("{:#x}", layout::ACPI_TABLES.0));
        if !config.initrd.is_empty() {
            environment.set("vfs.root.mountfrom", "ufs:/dev/md0");
        }
        let words = shlex::split(&command_line(config));
        for word in words.ok_or_else(|| refuse("its environment has a quote that is not closed"))? {
            environment.add_word(&word)?;
        }
        Ok(environment)
    }

    fn add_word(&mut self, word: &str) -> Result<(), Error> {
        let unknown = || refuse(format!("{word:?} is neither NAME=VALUE nor a flag of -adhmrsv"));
        match (word.strip_prefix('-'), word.split_once('=')) {
            (Some(letters), _) => {
                for letter in letters.chars() {
                    self.set(FLAGS.iter().find(|it| it.0 == letter).ok_or_else(unknown)?.1, "YES");
                }
            }
            // FreeBSD reads further devices from `virtio_mmio.device_1` and so on.
            (_, Some((name @ "virtio_mmio.device", value))) => {
                match self.0.iter().filter(|it| it.0.starts_with(name)).count() {
                    0 => self.set(name, value),
                    earlier => self.set(&format!("{name}_{earlier}"), value),
                }
            }
            (_, Some((name, value))) if !name.is_empty() => self.set(name, value),
            _ => return Err(unknown()),
        }
        Ok(())
    }

    fn set(&mut self, name: &str, value: &str) {
        self.0.retain(|it| it.0 != name);
        self.0.push((name.into(), value.into()));
    }

    fn howto(&self) -> u32 {
        let is_on = |name| self.0.iter().any(|it| it.0 == name && !it.1.eq_ignore_ascii_case("no"));
        FLAGS.iter().filter(|it| is_on(it.1)).map(|it| it.2).sum()
    }

    /// C strings, and an empty one.
    fn to_bytes(&self) -> Vec<u8> {
        let strings = self.0.iter().map(|(name, value)| format!("{name}={value}\0"));
        strings.chain(["\0".to_owned()]).collect::<String>().into_bytes()
    }
}
