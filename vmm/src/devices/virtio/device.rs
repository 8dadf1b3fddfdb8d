//! What all devices and transports share: negotiation, reset, and the set-up of queues (2.1 to 2.6).

use std::sync::Arc;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;
use virtio_queue::{Queue, QueueT, Reader, Writer};

use super::queues::Queues;
use crate::devices::read_bytes;
use crate::ram::Ram;

/// The most descriptors in a queue, and so in a request.
pub(super) const QUEUE_SIZE: u16 = 256;
const COMMON_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;

/// What is particular to a kind of device (chapter 5).
pub(super) trait VirtioDevice: Send + Sync {
    /// Its Device ID.
    fn id(&self) -> u32;

    /// The feature bits of its kind that it offers.
    fn features(&self) -> u64;

    /// The number of its queues.
    fn queues(&self) -> u16;

    /// Its configuration space.
    fn config(&self) -> Vec<u8>;

    /// How many threads serve its one queue. With none, the vCPUs serve all its queues.
    fn workers(&self) -> usize {
        0
    }

    /// Serves a request, and gives the number of bytes written. `None` means that it is malformed.
    fn serve(&self, queue: u16, request: Reader, reply: Writer) -> Option<usize>;
}

/// The registers that every transport has, at addresses of its own.
#[derive(Clone, Copy)]
pub(super) enum Register {
    DeviceFeatureSelect,
    DeviceFeature,
    DriverFeatureSelect,
    DriverFeature,
    Status,
    QueueSelect,
    QueueSize,
    QueueReady,
    /// A word of [`QueueState::addresses`].
    QueueAddress(usize),
}

/// A device, and what its driver has set up.
pub(crate) struct DeviceState {
    pub(crate) queues: Arc<Queues>,
    driver: DriverState,
}

/// All that a reset forgets.
#[derive(Default)]
struct DriverState {
    status: u32,
    device_feature_select: u32,
    driver_feature_select: u32,
    features: [u32; 2],
    queue_select: u32,
    queues: Vec<QueueState>,
}

struct QueueState {
    size: u32,
    /// The low and high words of the descriptor table's, available ring's and used ring's address.
    addresses: [u32; 6],
}

impl DeviceState {
    pub(super) fn new(device: Box<dyn VirtioDevice>, ram: Ram) -> Self {
        Self { driver: DriverState::new(device.queues()), queues: Queues::new(device, ram).into() }
    }

    pub(super) fn id(&self) -> u32 {
        self.queues.device.id()
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn queues(&self) -> u16 {
        self.queues.device.queues()
    }

    /// The queue that the queue registers refer to, unless the driver has selected one that we
    /// lack.
    pub(super) fn selected_queue(&self) -> Option<usize> {
        Some(self.driver.queue_select as usize).filter(|&it| it < self.driver.queues.len())
    }

    pub(super) fn read_config(&self, offset: usize, data: &mut [u8]) {
        read_bytes(&self.queues.device.config(), offset, data);
    }

    pub(super) fn read(&self, register: Register) -> u32 {
        let word = |words: [u32; 2], select: u32| words.get(select as usize).copied().unwrap_or(0);
        let driver = &self.driver;
        let queue = driver.queues.get(driver.queue_select as usize);
        match register {
            Register::DeviceFeatureSelect => driver.device_feature_select,
            Register::DeviceFeature => {
                word(zerocopy::transmute!(self.offered_features()), driver.device_feature_select)
            }
            Register::DriverFeatureSelect => driver.driver_feature_select,
            Register::DriverFeature => word(driver.features, driver.driver_feature_select),
            Register::Status => driver.status,
            Register::QueueSelect => driver.queue_select,
            Register::QueueSize => queue.map_or(0, |it| it.size),
            Register::QueueReady => {
                self.selected_queue().is_some_and(|it| self.queues.is_ready(it)).into()
            }
            Register::QueueAddress(index) => queue.map_or(0, |it| it.addresses[index]),
        }
    }

    pub(super) fn write(&mut self, register: Register, value: u32) {
        let (offered, driver) = (self.offered_features(), &mut self.driver);
        let selected = driver.queue_select as usize;
        match (register, driver.queues.get_mut(selected)) {
            (Register::DeviceFeatureSelect, _) => driver.device_feature_select = value,
            (Register::DriverFeatureSelect, _) => driver.driver_feature_select = value,
            (Register::DriverFeature, _) => {
                if let Some(word) = driver.features.get_mut(driver.driver_feature_select as usize) {
                    *word = value;
                }
            }
            (Register::Status, _) if value == 0 => {
                (0..driver.queues.len()).for_each(|index| self.queues.set(index, None));
                *driver = DriverState::new(self.queues.device.queues());
            }
            (Register::Status, _) => {
                let chosen: u64 = zerocopy::transmute!(driver.features);
                let accepts = chosen & !offered == 0 && chosen & 1 << VIRTIO_F_VERSION_1 != 0;
                driver.status = if accepts { value } else { value & !VIRTIO_CONFIG_S_FEATURES_OK };
            }
            (Register::QueueSelect, _) => driver.queue_select = value,
            (Register::QueueSize, Some(queue)) => queue.size = value,
            (Register::QueueAddress(index), Some(queue)) => queue.addresses[index] = value,
            (Register::QueueReady, Some(_)) if value != 1 => self.queues.set(selected, None),
            (Register::QueueReady, Some(queue)) if !self.queues.is_ready(selected) => {
                self.queues.set(selected, queue.build());
            }
            _ => {}
        }
        self.queues.set_driver_ok(driver.status & VIRTIO_CONFIG_S_DRIVER_OK != 0);
    }

    fn offered_features(&self) -> u64 {
        COMMON_FEATURES | self.queues.device.features()
    }
}

impl DriverState {
    fn new(queues: u16) -> Self {
        let queue = |_| QueueState { size: QUEUE_SIZE.into(), addresses: [0; _] };
        Self { queues: (0..queues).map(queue).collect(), ..Self::default() }
    }
}

impl QueueState {
    fn build(&self) -> Option<Queue> {
        let words = self.addresses.map(Some);
        let mut queue = Queue::new(QUEUE_SIZE).ok()?;
        queue.try_set_size(self.size.try_into().ok()?).ok()?;
        queue.set_desc_table_address(words[0], words[1]);
        queue.set_avail_ring_address(words[2], words[3]);
        queue.set_used_ring_address(words[4], words[5]);
        queue.set_ready(true);
        Some(queue)
    }
}
