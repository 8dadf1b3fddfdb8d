//! The devices that KVM does not provide, and their addresses.
//!
//! An address with no device reads as all ones and ignores writes.

use std::sync::Arc;

use parking_lot::Mutex;
use tprof_introspect::memory::VirtAddr;
use vm_superio::Rtc;
use vm_superio::rtc_pl031::NoEvents;

use super::gic;
use super::layout::{self, DEVICE_SIZE, spi};
use crate::devices::disk::{Disk, stop_if_failed};
use crate::devices::virtio::{self, Queues, mmio::MmioBus};
use crate::devices::{Effect, Role, Uart};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Client, Config, Error, Stop};

const UART_REGISTERS: u16 = 8;

pub(crate) struct Devices {
    pub(crate) console: Uart,
    /// Only ever interrupts the guest, to make it look in the mailbox.
    pub(crate) doorbell: Uart,
    /// Those of each virtio device.
    pub(crate) queues: Vec<Arc<Queues>>,
    rtc: Mutex<Rtc<NoEvents>>,
    has_mailbox: bool,
    pub(crate) disks: Vec<Disk>,
    virtio: MmioBus,
    vm: Arc<Vm>,
}

/// The device's address, and the offset from it.
fn split(address: u64) -> (u64, u16) {
    (address / DEVICE_SIZE * DEVICE_SIZE, (address % DEVICE_SIZE).try_into().unwrap_or(u16::MAX))
}

impl Devices {
    pub(crate) fn new(vm: &Arc<Vm>, config: &Config) -> Result<Self, Error> {
        let devices = virtio::attach(vm.ram(), config).doing("attach a disk")?;
        let queues = devices.iter().map(|it| Arc::clone(&it.queues)).collect();
        Ok(Self {
            console: Uart::new(vm, gic::line(spi::CONSOLE), Role::console_of(config))?,
            doorbell: Uart::new(vm, gic::line(spi::DOORBELL), Role::Doorbell)?,
            queues,
            rtc: Mutex::new(Rtc::new()),
            has_mailbox: config.mailbox.is_some(),
            disks: config.disks.clone(),
            virtio: MmioBus::new(layout::virtio_slots(), devices),
            vm: Arc::clone(vm),
        })
    }

    /// Tells the driver that a worker of the virtio device with this `index` has served a request.
    pub(crate) fn raise(&self, index: usize) {
        if let Some(irq) = self.virtio.raise(index) {
            let _ = self.vm.pulse_irq(gic::line(irq));
        }
    }

    fn uart_at(&self, base: u64) -> Option<&Uart> {
        match base {
            layout::CONSOLE => Some(&self.console),
            layout::DOORBELL if self.has_mailbox => Some(&self.doorbell),
            _ => None,
        }
    }

    pub(super) fn read(&self, address: u64, data: &mut [u8], client: &dyn Client) -> Effect {
        let (base, offset) = split(address);
        if let Some(uart) = self.uart_at(base) {
            // Where a PL011 has its flags this reads as "ready", so code for one can print.
            data.fill(0);
            if let (..UART_REGISTERS, [first, ..]) = (offset, data) {
                *first = uart.read(offset.to_le_bytes()[0], client);
            }
        } else if let (layout::RTC, Ok(word)) = (base, <&mut [u8; 4]>::try_from(&mut *data)) {
            self.rtc.lock().read(offset, word);
        } else if self.virtio.read(address, data).is_none() {
            data.fill(u8::MAX);
        }
        Effect::None
    }

    pub(super) fn write(&self, address: u64, data: &[u8], client: &dyn Client) -> Effect {
        let ((base, offset), word) = (split(address), <[u8; 4]>::try_from(data).ok());
        match (address, data, word) {
            (layout::EXIT, &[status, ..], _) => return Effect::Stop(Stop::Exit(status)),
            (layout::MAILBOX, _, Some(word)) if self.has_mailbox => {
                return Effect::Call(VirtAddr(u32::from_le_bytes(word).into()));
            }
            _ => {}
        }
        if let Some((uart, &byte)) = self.uart_at(base).zip(data.first()) {
            if offset < UART_REGISTERS {
                uart.write(offset.to_le_bytes()[0], byte, client);
            }
        } else if let (layout::RTC, Some(word)) = (base, word) {
            self.rtc.lock().write(offset, &word);
        } else if let Some(irq) = self.virtio.write(address, data) {
            // The line is one that the GIC has.
            let _ = self.vm.pulse_irq(gic::line(irq));
        }
        stop_if_failed(&self.disks)
    }
}
