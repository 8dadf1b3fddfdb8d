//! A virtio block device on the memory-mapped transport, with one queue (Virtio 1.2, 4.2.2).

use std::sync::Arc;

use virtio_bindings::virtio_config::{VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueT};

use crate::devices::{Block, read_bytes};
use crate::sys::ioctl::Vm;

pub(super) struct Transport {
    vm: Arc<Vm>,
    line: u32,
    block: Block,
    setup: Setup,
}

/// All that a reset forgets.
struct Setup {
    status: u32,
    interrupts: u32,
    device_feature_select: u32,
    driver_feature_select: u32,
    features: [u32; 2],
    queue_select: u32,
    queue: Queue,
}

impl Setup {
    fn new() -> Self {
        Self {
            status: 0,
            interrupts: 0,
            device_feature_select: 0,
            driver_feature_select: 0,
            features: [0; 2],
            queue_select: 0,
            queue: Queue::new(Block::QUEUE_SIZE).expect("the size is a power of two"),
        }
    }

    fn write_queue(&mut self, register: u32, value: u32) {
        let (queue, word) = (&mut self.queue, Some(value));
        match register {
            VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
            _ if queue.ready() => {}
            VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(word, None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, word),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(word, None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, word),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(word, None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, word),
            _ => {}
        }
    }
}

impl Transport {
    pub(super) fn new(vm: Arc<Vm>, line: u32, block: Block) -> Self {
        Self { vm, line, block, setup: Setup::new() }
    }

    pub(super) fn read(&self, offset: u16, data: &mut [u8]) {
        let (setup, has_queue) = (&self.setup, self.setup.queue_select == 0);
        let value = match u32::from(offset) {
            offset @ VIRTIO_MMIO_CONFIG.. => {
                return read_bytes(
                    &self.block.config(),
                    (offset - VIRTIO_MMIO_CONFIG) as usize,
                    data,
                );
            }
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => VIRTIO_ID_BLOCK,
            VIRTIO_MMIO_DEVICE_FEATURES => Block::offered(setup.device_feature_select),
            VIRTIO_MMIO_QUEUE_NUM_MAX if has_queue => Block::QUEUE_SIZE.into(),
            VIRTIO_MMIO_QUEUE_READY => (has_queue && setup.queue.ready()).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => setup.interrupts,
            VIRTIO_MMIO_STATUS => setup.status,
            _ => 0,
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    pub(super) fn write(&mut self, offset: u16, value: u32) {
        let setup = &mut self.setup;
        match u32::from(offset) {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => setup.device_feature_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => setup.driver_feature_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                let word = setup.features.get_mut(setup.driver_feature_select as usize);
                word.into_iter().for_each(|word| *word = value);
            }
            VIRTIO_MMIO_QUEUE_SEL => setup.queue_select = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => self.serve_queue(),
            VIRTIO_MMIO_INTERRUPT_ACK => setup.interrupts &= !value,
            VIRTIO_MMIO_STATUS if value == 0 => *setup = Setup::new(),
            VIRTIO_MMIO_STATUS if Block::accepts(setup.features) => setup.status = value,
            VIRTIO_MMIO_STATUS => setup.status = value & !VIRTIO_CONFIG_S_FEATURES_OK,
            register if setup.queue_select == 0 => setup.write_queue(register, value),
            _ => {}
        }
    }

    fn serve_queue(&mut self) {
        let is_driven = self.setup.status & VIRTIO_CONFIG_S_DRIVER_OK != 0;
        if is_driven && self.block.serve_queue(self.vm.ram(), &mut self.setup.queue) {
            self.setup.interrupts |= VIRTIO_MMIO_INT_VRING;
            // The line is one that the GIC has.
            let _ = self.vm.pulse_irq(self.line);
        }
    }
}
