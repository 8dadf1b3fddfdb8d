//! The devices that KVM does not provide, and their addresses.
//!
//! An address with no device reads as all ones and ignores writes, as on a real bus.

use std::sync::Arc;

use tprof_introspect::memory::VirtAddr;

use super::Request;
use super::fw_cfg::FwCfg;
use super::layout::{self, irq, port};
use super::rtc::Rtc;
use crate::devices::disk::{Disk, stop_if_failed};
use crate::devices::pci::Bus;
use crate::devices::virtio::{self, Queues, mmio::MmioBus, pci::PciTransport};
use crate::devices::{Effect, Role, Uart};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Client, Config, Error, Stop, Transport};

/// The keyboard controller's command that pulses the reset line.
const KEYBOARD_RESET: u8 = 0xfe;
/// The reset control register's bit that resets the CPU.
pub(super) const RESET_CPU: u8 = 1 << 2;
/// The sleep type that our DSDT gives for S5, soft off.
pub(super) const SLEEP_TYPE_OFF: u8 = 5;
/// SLP_TYP and SLP_EN in the sleep control register (ACPI 6.5, 4.8.3.7).
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

pub(crate) struct Devices {
    pub(crate) console: Uart,
    /// Only ever interrupts the guest, to make it look in the mailbox.
    pub(crate) doorbell: Uart,
    /// Those of each virtio device.
    pub(crate) queues: Vec<Arc<Queues>>,
    pub(crate) disks: Vec<Disk>,
    rtc: Rtc,
    fw_cfg: FwCfg,
    mailbox: Option<u16>,
    /// Only with a virtio device: a bus that is there gets scanned, and that takes time.
    pci: Option<Bus>,
    mmio: MmioBus,
    vm: Arc<Vm>,
}

impl Devices {
    pub(crate) fn new(vm: &Arc<Vm>, config: &Config) -> Result<Self, Error> {
        let devices = virtio::attach(vm.ram(), config).doing("attach a disk")?;
        let queues = devices.iter().map(|it| Arc::clone(&it.queues)).collect();
        let (devices, mmio) = match config.transport {
            Transport::Pci => (devices, MmioBus::default()),
            Transport::Mmio => (Vec::new(), MmioBus::new(layout::virtio_slots(config), devices)),
        };
        let pci = (!devices.is_empty()).then(|| {
            let vm = Arc::clone(vm);
            // Only a message that the guest has addressed to nobody can fail.
            let interrupt = Box::new(move |message| _ = vm.send_msi(message));
            Bus::new(devices.into_iter().map(PciTransport::new), interrupt)
        });
        Ok(Self {
            console: Uart::new(vm, irq::COM1, Role::console_of(config))?,
            doorbell: Uart::new(vm, irq::COM2, Role::Doorbell)?,
            queues,
            disks: config.disks.clone(),
            rtc: Rtc::default(),
            fw_cfg: FwCfg::new(config),
            mailbox: config.mailbox,
            pci,
            mmio,
            vm: Arc::clone(vm),
        })
    }

    /// Tells the driver that a worker of the virtio device with this `index` has served a request.
    pub(crate) fn raise(&self, index: usize) {
        if let Some(pci) = &self.pci {
            pci.raise(index);
        } else if let Some(irq) = self.mmio.raise(index) {
            let _ = self.vm.pulse_irq(irq);
        }
    }

    fn uart_at(&self, port: u16) -> Option<(&Uart, u8)> {
        let register = (port % port::UART_SIZE).to_le_bytes()[0];
        match port - port % port::UART_SIZE {
            port::COM1 => Some((&self.console, register)),
            port::COM2 if self.mailbox.is_some() => Some((&self.doorbell, register)),
            _ => None,
        }
    }

    fn pci_at(&self, port: u16, size: usize) -> Option<&Bus> {
        if Bus::decodes(port, size) { self.pci.as_ref() } else { None }
    }

    pub(super) fn port_read(&self, port: u16, data: &mut [u8], client: &dyn Client) -> Effect {
        if let Some(pci) = self.pci_at(port, data.len()) {
            pci.port_read(port, data);
            return Effect::None;
        }
        data.fill_with(|| match (port, self.uart_at(port)) {
            (_, Some((uart, register))) => uart.read(register, client),
            (port::RTC_DATA, _) => self.rtc.read(),
            (port::FW_CFG_DATA, _) => self.fw_cfg.read(),
            // Ready for a command, with nothing to read; and awake.
            (port::KEYBOARD_COMMAND | port::SLEEP_CONTROL, _) => 0,
            _ => u8::MAX,
        });
        Effect::None
    }

    pub(super) fn port_write(&self, port: u16, data: &[u8], client: &dyn Client) -> Effect {
        if let Some((uart, register)) = self.uart_at(port) {
            for &byte in data {
                uart.write(register, byte, client);
            }
            return Effect::None;
        }
        if let Some(pci) = self.pci_at(port, data.len()) {
            pci.port_write(port, data);
            return Effect::None;
        }
        match (port, data) {
            (port::EXIT, &[status, ..]) => Effect::Stop(Stop::Exit(status)),
            (port::TRAP, _) => Effect::Cpu(Request::Trap(None)),
            (port::SLEEP_CONTROL, [POWER_OFF]) => Effect::Stop(Stop::PowerOff),
            (port::KEYBOARD_COMMAND, [KEYBOARD_RESET]) => Effect::Stop(Stop::Reset),
            (port::RESET_CONTROL, [bits]) if bits & RESET_CPU != 0 => Effect::Stop(Stop::Reset),
            (port::RTC_INDEX, &[index]) => {
                self.rtc.select(index);
                Effect::None
            }
            (port::FW_CFG_SELECTOR, &[low, high]) => {
                self.fw_cfg.select(u16::from_le_bytes([low, high]));
                Effect::None
            }
            (_, &[a, b, c, d]) if Some(port) == self.mailbox => {
                Effect::Call(VirtAddr(u32::from_le_bytes([a, b, c, d]).into()))
            }
            _ => Effect::None,
        }
    }

    pub(super) fn mmio_read(&self, address: u64, data: &mut [u8]) -> Effect {
        data.fill(u8::MAX);
        if let Some(pci) = &self.pci {
            pci.mmio_read(address, data);
        }
        self.mmio.read(address, data);
        Effect::None
    }

    pub(super) fn mmio_write(&self, address: u64, data: &[u8]) -> Effect {
        if let Some(pci) = &self.pci {
            pci.mmio_write(address, data);
        }
        if let Some(irq) = self.mmio.write(address, data) {
            // The line is one that the I/O APIC has.
            let _ = self.vm.pulse_irq(irq);
        }
        stop_if_failed(&self.disks)
    }
}
