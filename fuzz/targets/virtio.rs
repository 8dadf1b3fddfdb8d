//! A driver that sets a disk up properly, and then does anything at all to its queue, its
//! registers and its PCI function. The image must stay as it was, the scratch file must not outgrow
//! it, and after a reset the disk must work. Numbers are those of PCI 3.0 and Virtio 1.2.

#![no_main]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::{env, process};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory};
use tprof_machine::Disk;
use tprof_machine::fuzzing::DiskBus;

const IMAGE: [u8; 64 * 512] = [0x5a; _];
const RAM: u64 = 1 << 20;
const BAR: u64 = DiskBus::BAR as u64;
const TABLE: u64 = 0x1000;
const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
const HEADER: u64 = 0x4000;
const STATUS: u64 = 0x4100;
const DATA: u64 = 0x1_0000;
const NEXT: u16 = 1;
const WRITABLE: u16 = 2;

static DISK: LazyLock<Disk> = LazyLock::new(|| {
    let [image, scratch] = [(); 2].map(|()| {
        let path = env::temp_dir().join(format!("tprof-fuzz-{}", process::id()));
        let file = File::create_new(&path).unwrap();
        fs::remove_file(path).unwrap();
        file
    });
    image.write_all_at(&IMAGE, 0).unwrap();
    Disk::new(image, Some(scratch))
});

/// Few numbers out of 2^64 mean anything to the device.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Number {
    Small(u8),
    Sectors(u8),
    InTable(u8),
    Available,
    Used,
    Header,
    BelowEndOfRam(u16),
    BelowZero(u16),
    Any(u64),
}

impl Number {
    fn get(self) -> u64 {
        match self {
            Self::Small(it) => it.into(),
            Self::Sectors(count) => 512 * u64::from(count),
            Self::InTable(index) => TABLE + 16 * u64::from(index),
            Self::Available => AVAILABLE,
            Self::Used => USED,
            Self::Header => HEADER,
            Self::BelowEndOfRam(by) => RAM - u64::from(by),
            Self::BelowZero(by) => u64::from(by).wrapping_neg(),
            Self::Any(it) => it,
        }
    }
}

#[derive(Arbitrary, Debug)]
enum Action {
    /// Lays out a well-formed request from descriptor 0 on, for later actions to spoil.
    Request {
        kind: u8,
        sector: Number,
        length: Number,
    },
    Describe {
        index: u8,
        address: Number,
        length: Number,
        flags: u8,
        next: u8,
    },
    Offer {
        head: u16,
        times: u8,
    },
    Restart {
        size: u16,
        rings: [Number; 3],
    },
    Poke {
        address: Number,
        offset: u8,
        value: Number,
        size: u8,
    },
    Store {
        offset: u16,
        value: Number,
        size: u8,
    },
    Load {
        offset: u16,
        size: u8,
    },
    Configure {
        register: u8,
        value: u32,
    },
    Output {
        port: u8,
        data: Vec<u8>,
    },
    Input {
        port: u8,
        size: u8,
    },
}

struct Driver {
    bus: DiskBus,
    offered: u16,
}

impl Driver {
    fn store(&self, address: u64, value: u64, size: u8) {
        self.bus.store(address, &value.to_le_bytes()[..usize::from(size % 9)]);
    }

    fn configure(&self, register: u8, value: u32) {
        self.bus.output(0xcf8, &[register, 1 << 3, 0, 0x80]);
        self.bus.output(0xcfc, &value.to_le_bytes());
    }

    fn start(&mut self, size: u16, [table, available, used]: [u64; 3]) {
        // Memory on, the BAR, MSI-X on.
        for (register, value) in [(0x04, 6), (0x10, DiskBus::BAR), (0x40, 1 << 31)] {
            self.configure(register, value);
        }
        // Reset; VERSION_1; the queue's size, vector, rings and switch; DRIVER_OK; unmask.
        let features = [(20, 0, 1), (8, 1, 4), (12, 1, 4), (20, 11, 1), (24, size.into(), 2)];
        let queue = [(26, 0, 2), (32, table, 8), (40, available, 8), (48, used, 8), (28, 1, 2)];
        let go = [(20, 15, 1), (0x100c, 0, 4)];
        for (offset, value, size) in features.into_iter().chain(queue).chain(go) {
            self.store(BAR + offset, value, size);
        }
        self.offered = 0;
    }

    fn describe(&self, index: u8, address: u64, length: u64, flags: u16, next: u8) {
        let rest = length & 0xffff_ffff | u64::from(flags) << 32 | u64::from(next) << 48;
        self.store(TABLE + 16 * u64::from(index), address, 8);
        self.store(TABLE + 16 * u64::from(index) + 8, rest, 8);
    }

    fn request(&self, kind: u8, sector: u64, length: u64) {
        self.store(HEADER, kind.into(), 8);
        self.store(HEADER + 8, sector, 8);
        self.store(STATUS, 0xff, 1);
        self.describe(0, HEADER, 16, NEXT, 1);
        self.describe(1, DATA, length, if kind == 1 { NEXT } else { NEXT | WRITABLE }, 2);
        self.describe(2, STATUS, 1, WRITABLE, 0);
    }

    fn offer(&mut self, head: u16, times: u8) {
        for _ in 0..times {
            self.store(AVAILABLE + 4 + 2 * u64::from(self.offered % 256), head.into(), 2);
            self.offered = self.offered.wrapping_add(1);
        }
        self.store(AVAILABLE + 2, self.offered.into(), 2);
        self.store(BAR + 0x100, 0, 2);
    }

    fn act(&mut self, action: Action) {
        let register = |offset: u16| BAR + u64::from(offset % 0x2010);
        let port = |port: u8| 0xcf8 + u16::from(port % 8);
        match action {
            Action::Request { kind, sector, length } => {
                self.request(kind, sector.get(), length.get());
            }
            Action::Describe { index, address, length, flags, next } => {
                self.describe(index, address.get(), length.get(), flags.into(), next);
            }
            Action::Offer { head, times } => self.offer(head, times),
            Action::Restart { size, rings } => self.start(size, rings.map(Number::get)),
            Action::Poke { address, offset, value, size } => {
                self.store(address.get().wrapping_add(offset.into()), value.get(), size);
            }
            Action::Store { offset, value, size } => {
                self.store(register(offset), value.get(), size)
            }
            Action::Load { offset, size } => {
                self.bus.load(register(offset), &mut [0; 8][..usize::from(size % 9)]);
            }
            Action::Configure { register, value } => self.configure(register, value),
            Action::Output { port: it, data } => self.bus.output(port(it), &data),
            Action::Input { port: it, size } => self.bus.input(port(it), &mut vec![0; size.into()]),
        }
    }
}

fuzz_target!(|actions: Vec<Action>| {
    let mut driver = Driver { bus: DiskBus::new(DISK.clone(), RAM), offered: 0 };
    driver.start(256, [TABLE, AVAILABLE, USED]);
    driver.request(0, 0, 512);
    actions.into_iter().for_each(|action| driver.act(action));

    driver.start(256, [TABLE, AVAILABLE, USED]);
    driver.request(0, 0, 512);
    driver.offer(0, 1);
    let mut status = [0xff];
    driver.bus.ram().read(PhysAddr(STATUS), &mut status).unwrap();
    assert_eq!(status, [0]);

    let mut image = [0; IMAGE.len()];
    DISK.image.read_exact_at(&mut image, 0).unwrap();
    assert!(image == IMAGE);
    let scratch = DISK.scratch.as_ref().unwrap();
    assert!(scratch.metadata().unwrap().len() <= IMAGE.len() as u64);
});
