//! A virtio block device on the modern PCI transport, with one queue (Virtio 1.2, 4.1).

use std::mem::offset_of;

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};
use virtio_queue::{Queue, QueueT};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{BAR_SIZE, ConfigSpace, Identity, Msix};
use crate::Ram;
use crate::devices::{Block, read_bytes};

const IDENTITY: Identity = Identity { vendor: 0x1af4, device: 0x1042, class: 0x01_80_00 };
const NO_VECTOR: u16 = 0xffff;

// The parts of the BAR. The ISR must be there, but means nothing under MSI-X.
const COMMON: u16 = 0x000;
const NOTIFY: u16 = 0x100;
const ISR: u16 = 0x200;
const DEVICE: u16 = 0x300;
const PART_SIZE: u16 = 0x100;
const MSIX: u16 = BAR_SIZE / 2;

/// `virtio_pci_common_cfg` (4.1.4.3). The queue's fields are those of queue 0.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Common {
    device_feature_select: u32,
    device_feature: u32,
    driver_feature_select: u32,
    driver_feature: u32,
    config_msix_vector: u16,
    num_queues: u16,
    device_status: u8,
    config_generation: u8,
    queue_select: u16,
    queue_size: u16,
    queue_msix_vector: u16,
    queue_enable: u16,
    queue_notify_off: u16,
    queue_desc: [u32; 2],
    queue_driver: [u32; 2],
    queue_device: [u32; 2],
}

const DRIVER_FEATURE: usize = offset_of!(Common, driver_feature);
const DEVICE_STATUS: usize = offset_of!(Common, device_status);
const QUEUE_FIELDS: usize = offset_of!(Common, queue_size);
const QUEUE_ENABLE: usize = offset_of!(Common, queue_enable);

pub(super) struct Transport {
    pub(super) msix: Msix,
    ram: Ram,
    block: Block,
    setup: Setup,
}

/// All that a reset forgets.
struct Setup {
    /// As the driver last wrote it.
    common: Common,
    features: [u32; 2],
    /// Once the driver has enabled it.
    queue: Option<Queue>,
}

impl Transport {
    pub(super) fn new(ram: Ram, block: Block) -> Self {
        Self { msix: Msix::new(), ram, block, setup: Setup::new() }
    }

    pub(super) fn config_space(bar: u32) -> ConfigSpace {
        const VENDOR_SPECIFIC: u8 = 0x09;
        let mut config = ConfigSpace::new(IDENTITY);
        config.add_bar(bar);
        Msix::announce(&mut config, MSIX);
        // `virtio_pci_cap`, from `cap_len` on. The last word is the notify multiplier, or padding.
        for (kind, part) in [(1, COMMON), (2, NOTIFY), (3, ISR), (4, DEVICE)] {
            let place = [part.into(), PART_SIZE.into(), 0_u32];
            let body = [&[20, kind, 0, 0, 0, 0], place.as_bytes()].concat();
            config.add_capability(VENDOR_SPECIFIC, &body, &[]);
        }
        config
    }

    pub(super) fn read(&self, offset: u16, data: &mut [u8]) {
        match offset {
            COMMON..NOTIFY => read_bytes(self.setup.view().as_bytes(), offset.into(), data),
            NOTIFY..DEVICE => data.fill(0),
            DEVICE..MSIX => read_bytes(&self.block.config(), (offset - DEVICE).into(), data),
            MSIX.. => self.msix.read(offset - MSIX, data),
        }
    }

    pub(super) fn write(&mut self, offset: u16, data: &[u8]) {
        match offset {
            COMMON..NOTIFY => self.setup.write(offset.into(), data),
            NOTIFY => self.serve_queue(),
            MSIX.. => self.msix.write(offset - MSIX, data),
            _ => {}
        }
    }

    fn serve_queue(&mut self) {
        let common = self.setup.common;
        let is_driven = u32::from(common.device_status) & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        let queue = self.setup.queue.as_mut().filter(|_| is_driven);
        if queue.is_some_and(|queue| self.block.serve_queue(&self.ram, queue)) {
            self.msix.raise(common.queue_msix_vector);
        }
    }
}

impl Setup {
    fn new() -> Self {
        let common = Common {
            config_msix_vector: NO_VECTOR,
            queue_msix_vector: NO_VECTOR,
            queue_size: Block::QUEUE_SIZE,
            ..Common::default()
        };
        Self { common, features: [0; 2], queue: None }
    }

    /// What the driver reads.
    fn view(&self) -> Common {
        let word = |words: [u32; 2], select| words.get(select as usize).copied().unwrap_or(0);
        let vector = |it| if it < Msix::VECTORS { it } else { NO_VECTOR };
        let common = self.common;
        Common {
            device_feature: Block::offered(common.device_feature_select),
            driver_feature: word(self.features, common.driver_feature_select),
            config_msix_vector: vector(common.config_msix_vector),
            num_queues: 1,
            config_generation: 0,
            queue_size: if common.queue_select == 0 { common.queue_size } else { 0 },
            queue_msix_vector: vector(common.queue_msix_vector),
            queue_enable: (common.queue_select == 0 && self.queue.is_some()).into(),
            queue_notify_off: 0,
            ..common
        }
    }

    fn write(&mut self, offset: usize, data: &[u8]) {
        if offset >= QUEUE_FIELDS && self.common.queue_select != 0 {
            return;
        }
        let bytes = self.common.as_mut_bytes().iter_mut().skip(offset);
        bytes.zip(data).for_each(|(byte, new)| *byte = *new);
        let common = self.common;
        match offset {
            DRIVER_FEATURE => {
                if let Some(word) = self.features.get_mut(common.driver_feature_select as usize) {
                    *word = common.driver_feature;
                }
            }
            DEVICE_STATUS if common.device_status == 0 => *self = Self::new(),
            DEVICE_STATUS if !Block::accepts(self.features) => {
                self.common.device_status &= !VIRTIO_CONFIG_S_FEATURES_OK.to_le_bytes()[0];
            }
            QUEUE_ENABLE if common.queue_enable == 1 && self.queue.is_none() => {
                self.queue = common.queue();
            }
            _ => {}
        }
    }
}

impl Common {
    fn queue(&self) -> Option<Queue> {
        let mut queue = Queue::new(Block::QUEUE_SIZE).ok()?;
        queue.try_set_size(self.queue_size).ok()?;
        queue.set_desc_table_address(Some(self.queue_desc[0]), Some(self.queue_desc[1]));
        queue.set_avail_ring_address(Some(self.queue_driver[0]), Some(self.queue_driver[1]));
        queue.set_used_ring_address(Some(self.queue_device[0]), Some(self.queue_device[1]));
        queue.set_ready(true);
        Some(queue)
    }
}
