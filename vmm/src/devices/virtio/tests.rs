//! A made-up driver. Its numbers are those of the PCI and Virtio specifications.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use fastrand::Rng;
use virtio_queue::{Reader, Writer};
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::mmio::MmioTransport;
use super::pci::PciTransport;
use super::*;
use crate::devices::disk::Disk;
use crate::devices::pci::{Bus, MEMORY_WINDOW};

const SECTORS: usize = 1024;
const RAM: u64 = 4 << 20;
const BAR: u64 = MEMORY_WINDOW.start as u64;
const TABLE: u64 = 0x1000;
const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
const HEADER: u64 = 0x4000;
const STATUS: u64 = 0x4100;
const DATA: u64 = 0x10_0000;
const READ: u64 = 0;
const WRITE: u64 = 1;
const VECTOR_CONTROL: u64 = BAR + 0x100c;

struct Driver {
    bus: Bus,
    ram: Ram,
    queues: Arc<Queues>,
    image: File,
    original: Vec<u8>,
    interrupts: Arc<AtomicU32>,
    sent: u16,
}

impl Driver {
    fn new(keeps_writes: bool) -> Self {
        Self::with(keeps_writes, |disk| Box::new(Block::new(disk, 0, false).unwrap()))
    }

    fn with(keeps_writes: bool, device: impl FnOnce(&Disk) -> Box<dyn VirtioDevice>) -> Self {
        let mut original = vec![0; SECTORS * 512];
        Rng::with_seed(1).fill(&mut original);
        let image = tempfile::tempfile().unwrap();
        image.write_all_at(&original, 0).unwrap();
        let scratch = (!keeps_writes).then(|| tempfile::tempfile().unwrap());
        let disk = Disk::new(image.try_clone().unwrap(), scratch);
        let (ram, interrupts) = (Ram::new(RAM).unwrap(), Arc::new(AtomicU32::new(0)));
        let count = Arc::clone(&interrupts);
        let interrupt = move |_| _ = count.fetch_add(1, SeqCst);
        let devices = [DeviceState::new(device(&disk), ram.clone())];
        let queues = Arc::clone(&devices[0].queues);
        let bus = Bus::new(devices.into_iter().map(PciTransport::new), Box::new(interrupt));
        let mut driver = Self { bus, ram, queues, image, original, interrupts, sent: 0 };
        driver.start();
        driver
    }

    fn start(&mut self) {
        self.configure(0x04, 6);
        self.configure(0x10, MEMORY_WINDOW.start);
        self.configure(0x40, 1 << 31);
        self.bus.mmio_write(VECTOR_CONTROL, &[0; 4]);
        // Reset; VERSION_1; the queue's vector, rings and switch; DRIVER_OK.
        let rings = [(32, TABLE, 8), (40, AVAILABLE, 8), (48, USED, 8)];
        let before = [(20, 0, 1), (8, 1, 4), (12, 1, 4), (20, 11, 1), (26, 0, 2)];
        for (offset, value, size) in [&before[..], &rings, &[(28, 1, 2), (20, 15, 1)]].concat() {
            self.bus.mmio_write(BAR + offset, &value.to_le_bytes()[..size]);
        }
        self.sent = 0;
    }

    /// Writes a register of slot 1, and reads it back.
    fn configure(&self, register: u32, mut value: u32) -> u32 {
        self.bus.port_write(0xcf8, (1 << 31 | 1 << 11 | register).as_bytes());
        self.bus.port_write(0xcfc, value.as_bytes());
        self.bus.port_read(0xcfc, value.as_mut_bytes());
        value
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        self.ram.mmap().write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn get(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.ram.mmap().read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    fn describe(&self, index: u64, address: u64, length: u64, flags: u64, next: u64) {
        self.put(TABLE + 16 * index, [address, length | flags << 32 | next << 48].as_bytes());
    }

    fn notify(&mut self, head: u16) {
        self.put(AVAILABLE + 4 + 2 * u64::from(self.sent % 256), head.as_bytes());
        self.sent += 1;
        self.put(AVAILABLE + 2, self.sent.as_bytes());
        self.bus.mmio_write(BAR + 0x100, &[0; 2]);
    }

    /// Gives the request's status.
    fn request(&mut self, kind: u64, sector: u64, length: usize) -> u8 {
        self.put(HEADER, [kind, sector].as_bytes());
        self.put(STATUS, &[0xff]);
        self.describe(0, HEADER, 16, 1, 1);
        self.describe(1, DATA, length as u64, if kind == WRITE { 1 } else { 3 }, 2);
        self.describe(2, STATUS, 1, 2, 0);
        self.notify(0);
        self.get(STATUS, 1)[0]
    }

    fn image(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.image.metadata().unwrap().len().try_into().unwrap()];
        self.image.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }
}

#[test]
fn a_disk_is_identified_and_its_bar_sized() {
    let driver = Driver::new(true);
    assert_eq!(driver.configure(0x00, 0), 0x1042_1af4);
    assert_eq!(driver.configure(0x10, u32::MAX), 0xffff_e000);
    assert!(!Bus::decodes(0xcf9, 1));
}

#[test]
fn reads_see_earlier_writes_which_reach_the_image_only_if_kept() {
    for keeps_writes in [true, false] {
        let (mut driver, mut rng) = (Driver::new(keeps_writes), Rng::with_seed(2));
        let mut model = driver.original.clone();
        for _ in 0..300 {
            let first = rng.usize(..SECTORS);
            let (kind, most) = if rng.bool() { (READ, SECTORS) } else { (WRITE, 9) };
            let part = &mut model[first * 512..][..512 * rng.usize(1..=most.min(SECTORS - first))];
            if kind == WRITE {
                rng.fill(part);
                driver.put(DATA, part);
            }
            assert_eq!(driver.request(kind, first as u64, part.len()), 0);
            assert!(driver.get(DATA, part.len()) == part);
        }
        assert_eq!(driver.interrupts.load(SeqCst), 300);
        assert!(driver.image() == if keeps_writes { model } else { driver.original.clone() });
    }
}

#[test]
fn each_request_gets_the_status_that_the_specification_gives() {
    let mut driver = Driver::new(true);
    for (sector, length) in [(1024, 512), (1023, 1024), (u64::MAX, 512), (0, 511)] {
        assert_eq!(driver.request(WRITE, sector, length), 1);
    }
    assert!(driver.image() == driver.original);
    assert_eq!([4, 8, 99].map(|kind| driver.request(kind, 0, 20)), [0, 0, 2]);
    assert_eq!(driver.get(DATA, 20), b"tprof-disk0\0\0\0\0\0\0\0\0\0");
}

#[test]
fn a_masked_interrupt_waits() {
    let mut driver = Driver::new(true);
    driver.bus.mmio_write(VECTOR_CONTROL, &[1, 0, 0, 0]);
    driver.request(READ, 0, 512);
    assert_eq!(driver.interrupts.load(SeqCst), 0);
    driver.bus.mmio_write(VECTOR_CONTROL, &[0; 4]);
    assert_eq!(driver.interrupts.load(SeqCst), 1);
}

#[test]
fn a_chain_with_no_end_is_returned_unserved() {
    let mut driver = Driver::new(true);
    driver.put(HEADER, [WRITE, 0].as_bytes());
    driver.describe(0, HEADER, 16, 1, 1);
    driver.describe(1, DATA, 512, 1, 2);
    // The status leads back to itself, and then out of the table.
    for next in [2, 256] {
        driver.describe(2, STATUS, 1, 3, next);
        driver.notify(0);
    }
    // An indirect table of 257 descriptors.
    driver.describe(0, DATA + 512, 257 * 16, 4, 0);
    for index in 0..257 {
        let (length, flags) = [(16, 1), (512, 1)].get(index).copied().unwrap_or((0, 1));
        let (length, flags) = if index == 256 { (1, 2) } else { (length, flags) };
        let index = index as u64;
        let descriptor = [HEADER, length | flags << 32 | (index + 1) << 48];
        driver.put(DATA + 512 + 16 * index, descriptor.as_bytes());
    }
    driver.notify(0);
    assert_eq!(driver.get(USED + 2, 2 + 3 * 8), [&[3][..], &[0; 25]].concat());
    assert!(driver.image() == driver.original);
}

#[test]
fn a_stopped_machine_takes_no_more_requests() {
    let mut driver = Driver::new(true);
    driver.queues.stop();
    assert_eq!(driver.request(WRITE, 0, 512), 0xff);
}

#[test]
fn after_any_nonsense_the_image_is_whole_and_a_reset_device_works() {
    let (mut driver, mut rng) = (Driver::new(false), Rng::with_seed(3));
    let odd = |rng: &mut Rng| match rng.u8(..6) {
        0 => u64::MAX - rng.u64(..600),
        1 => rng.u64(..) >> rng.u32(..64),
        2 => RAM - rng.u64(..600),
        3 => [TABLE, AVAILABLE, USED, HEADER][rng.usize(..4)],
        _ => 512 * rng.u64(..8),
    };
    for _ in 0..2000 {
        for _ in 0..8 {
            driver.put(HEADER, [rng.u64(..9), odd(&mut rng)].as_bytes());
            for index in 0..4 {
                let (address, length) = (odd(&mut rng), odd(&mut rng) & 0xffff_ffff);
                let address = if index == 0 && rng.bool() { HEADER } else { address };
                driver.describe(index, address, length, rng.u64(..8), rng.u64(..5));
            }
            let head = if rng.bool() { 0 } else { rng.u16(..300) };
            driver.notify(head);

            let mut bytes = odd(&mut rng).to_le_bytes();
            let bytes = &mut bytes[..1 << rng.u8(..4)];
            let register = BAR + if rng.bool() { rng.u64(..60) } else { rng.u64(..0x2010) };
            match rng.u8(..6) {
                0 => driver.bus.mmio_read(register, bytes),
                1 => driver.bus.port_write(rng.u16(0xcfc..0xd00), bytes),
                2 => _ = driver.configure(rng.u32(..256), rng.u32(..)),
                3 => driver.put(AVAILABLE + rng.u64(..8), bytes),
                _ => driver.bus.mmio_write(register, bytes),
            }
        }
        driver.start();
        assert_eq!(driver.request(READ, 0, 512), 0);
    }
    assert!(driver.image() == driver.original);
}

/// Has three queues, and answers a request with the index of its queue.
struct QueueEcho;

impl VirtioDevice for QueueEcho {
    fn id(&self) -> u32 {
        26
    }

    fn features(&self) -> u64 {
        0
    }

    fn queues(&self) -> u16 {
        3
    }

    fn config(&self) -> Vec<u8> {
        b"tag".to_vec()
    }

    fn serve(&self, queue: u16, _: Reader, mut reply: Writer) -> Option<usize> {
        reply.write_obj(queue).ok().map(|()| 2)
    }
}

/// The device, and its RAM with one request waiting.
fn queue_echo() -> (DeviceState, Ram) {
    let ram = Ram::new(RAM).unwrap();
    ram.mmap().write_obj([DATA, 2 | 2 << 32], GuestAddress(TABLE)).unwrap();
    ram.mmap().write_obj([0_u16, 1, 0], GuestAddress(AVAILABLE)).unwrap();
    (DeviceState::new(Box::new(QueueEcho), ram.clone()), ram)
}

#[test]
fn each_queue_has_its_own_rings_and_vector_on_pci() {
    let ((device, ram), sent) = (queue_echo(), Arc::new(AtomicU32::new(0)));
    let data = Arc::clone(&sent);
    let bus =
        Bus::new([PciTransport::new(device)], Box::new(move |it| data.store(it.data, SeqCst)));
    bus.port_write(0xcf8, (1_u32 << 31 | 1 << 11 | 0x40).as_bytes());
    bus.port_write(0xcfc, (1_u32 << 31).as_bytes());
    bus.mmio_write(BAR + 0x1000 + 3 * 16 + 8, [0x77_u32, 0].as_bytes());
    let before = [(8, 1, 4), (12, 1, 4), (20, 11, 1), (22, 2, 2), (26, 3, 2)];
    let rings = [(32, TABLE, 8), (40, AVAILABLE, 8), (48, USED, 8), (28, 1, 2), (20, 15, 1)];
    for (offset, value, size) in [before, rings].concat() {
        bus.mmio_write(BAR + offset, &value.to_le_bytes()[..size]);
    }
    for (queue, vector, answer) in [(0_u16, 0, 0_u16), (3, 0, 0), (2, 0x77, 2)] {
        bus.mmio_write(BAR + 0x100, queue.as_bytes());
        assert_eq!(sent.load(SeqCst), vector);
        assert_eq!(ram.mmap().read_obj::<u16>(GuestAddress(DATA)).unwrap(), answer);
    }
}

#[test]
fn mmio_negotiates_serves_a_queue_and_resets() {
    let (device, ram) = queue_echo();
    let mut device = MmioTransport::new(device);
    let read = |device: &MmioTransport, offset| {
        let mut value = 0_u32;
        device.read(offset, value.as_mut_bytes());
        value
    };
    assert_eq!([0, 4, 8, 0x100].map(|it| read(&device, it)), [0x7472_6976, 2, 26, 0x67_6174]);
    // FEATURES_OK does not stay without VERSION_1.
    device.write(0x70, 11);
    assert_eq!(read(&device, 0x70), 3);
    let rings = [(0x80, 0x1000), (0x90, 0x2000), (0xa0, 0x3000), (0x44, 1), (0x70, 15)];
    for (offset, value) in
        [[(0x24, 1), (0x20, 1), (0x70, 11), (0x30, 2), (0x38, 8)], rings].concat()
    {
        device.write(offset, value);
    }
    assert_eq!([0, 3, 2].map(|queue| device.write(0x50, queue)), [false, false, true]);
    assert_eq!(ram.mmap().read_obj::<u16>(GuestAddress(DATA)).unwrap(), 2);
    assert_eq!([0x60, 0x70].map(|it| read(&device, it)), [1, 15]);
    device.write(0x70, 0);
    device.write(0x30, 2);
    assert_eq!([0x44, 0x60, 0x70].map(|it| read(&device, it)), [0; 3]);
}

/// Each request waits for all the others, and then for the test.
struct Meeting(Arc<[std::sync::Barrier; 2]>);

impl VirtioDevice for Meeting {
    fn id(&self) -> u32 {
        2
    }

    fn features(&self) -> u64 {
        0
    }

    fn queues(&self) -> u16 {
        1
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn workers(&self) -> usize {
        3
    }

    fn serve(&self, _: u16, _: Reader, _: Writer) -> Option<usize> {
        self.0.iter().for_each(|barrier| _ = barrier.wait());
        Some(0)
    }
}

#[test]
fn workers_serve_several_requests_at_once_and_a_reset_waits_for_them() {
    let barriers = Arc::new([4, 4].map(std::sync::Barrier::new));
    let mut driver = Driver::with(true, |_| Box::new(Meeting(Arc::clone(&barriers))));
    let queues = Arc::clone(&driver.queues);
    std::thread::scope(|scope| {
        (0..3).for_each(|_| _ = scope.spawn(|| queues.work(|| ())));
        for head in 0..3 {
            driver.describe(head.into(), HEADER, 16, 0, 0);
            driver.notify(head);
        }
        barriers[0].wait();
        let before = driver.get(USED + 2, 2);
        scope.spawn(|| {
            // Time for a reset that does not wait to return.
            std::thread::sleep(std::time::Duration::from_millis(50));
            barriers[1].wait()
        });
        driver.bus.mmio_write(BAR + 20, &[0]);
        let after = driver.get(USED + 2, 2);
        queues.stop();
        assert_eq!((before, after), (vec![0, 0], vec![3, 0]));
    });
}
