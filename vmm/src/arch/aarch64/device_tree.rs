//! The device tree, by the bindings in Linux's `Documentation/devicetree`.

use vm_fdt::{FdtWriter, FdtWriterResult};

use super::boot::Entry;
use super::gic::Gic;
use super::layout::{self, DEVICE_SIZE, ppi, spi};
use super::pmu;
use crate::Config;

const GIC: u32 = 1;
const CLOCK: u32 = 2;

// The cells of an interrupt: its kind, its number and its trigger.
const SHARED: u32 = 0;
const PRIVATE: u32 = 1;
const RISING_EDGE: u32 = 1;
const HIGH_LEVEL: u32 = 4;

/// What the tree describes.
pub(super) struct Description<'a> {
    pub(super) config: &'a Config,
    pub(super) entry: &'a Entry,
    pub(super) gic: &'a Gic,
    /// For KASLR, and for the kernel's random numbers.
    pub(super) entropy: [u8; 40],
}

struct Tree(FdtWriter);

type Outcome = FdtWriterResult<()>;

pub(super) fn build(description: &Description<'_>) -> FdtWriterResult<Vec<u8>> {
    let mut tree = Tree(FdtWriter::new()?);
    tree.node("", "tprof-vmm,virt", |tree| {
        tree.0.property_string("model", "tprof-vmm")?;
        tree.cells(2, 2)?;
        tree.0.property_u32("interrupt-parent", GIC)?;
        tree.chosen(description)?;
        tree.node(&format!("memory@{:x}", layout::RAM), "", |tree| {
            tree.0.property_string("device_type", "memory")?;
            tree.0.property_array_u64("reg", &[layout::RAM, description.config.memory])
        })?;
        tree.cpus(description.config)?;
        tree.interrupts(description)?;
        tree.devices(description.config)
    })?;
    tree.0.finish()
}

impl Tree {
    fn node(
        &mut self,
        name: &str,
        compatible: &str,
        fill: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let node = self.0.begin_node(name)?;
        if !compatible.is_empty() {
            let names = compatible.split(' ').map(String::from).collect();
            self.0.property_string_list("compatible", names)?;
        }
        fill(self)?;
        self.0.end_node(node)
    }

    fn device(
        &mut self,
        (name, address): (&str, u64),
        compatible: &str,
        irq: Option<u32>,
        fill: impl FnOnce(&mut FdtWriter) -> Outcome,
    ) -> Outcome {
        self.node(&format!("{name}@{address:x}"), compatible, |Self(tree)| {
            // A PrimeCell's identity is in the last words of its region.
            let size = if address == layout::RTC { 0x1000 } else { DEVICE_SIZE };
            tree.property_array_u64("reg", &[address, size])?;
            if let Some(irq) = irq {
                tree.property_array_u32("interrupts", &[SHARED, irq, RISING_EDGE])?;
            }
            fill(tree)
        })
    }

    fn cells(&mut self, address: u32, size: u32) -> Outcome {
        self.0.property_u32("#address-cells", address)?;
        self.0.property_u32("#size-cells", size)
    }

    fn chosen(&mut self, Description { config, entry, entropy, .. }: &Description<'_>) -> Outcome {
        let serial = |address: u64| format!("/serial@{address:x}");
        self.node("aliases", "", |Self(tree)| {
            tree.property_string("serial0", &serial(layout::CONSOLE))?;
            if config.mailbox.is_some() {
                tree.property_string("serial1", &serial(layout::DOORBELL))?;
            }
            Ok(())
        })?;
        self.node("chosen", "", |Self(tree)| {
            tree.property_string("bootargs", &config.arguments)?;
            tree.property_string("stdout-path", &serial(layout::CONSOLE))?;
            tree.property("kaslr-seed", &entropy[..8])?;
            tree.property("rng-seed", &entropy[8..])?;
            if !entry.initrd.is_empty() {
                tree.property_u64("linux,initrd-start", entry.initrd.start)?;
                tree.property_u64("linux,initrd-end", entry.initrd.end)?;
            }
            Ok(())
        })
    }

    fn cpus(&mut self, config: &Config) -> Outcome {
        let kind = if config.protocol.is_armv7() { "arm,cortex-a15" } else { "arm,armv8" };
        self.node("cpus", "", |tree| {
            tree.cells(1, 0)?;
            // KVM puts sixteen vCPUs in each cluster.
            for affinity in (0..u32::from(config.cpus)).map(|n| ((n / 16) << 8) | (n % 16)) {
                tree.node(&format!("cpu@{affinity:x}"), kind, |Self(tree)| {
                    tree.property_string("device_type", "cpu")?;
                    tree.property_string("enable-method", "psci")?;
                    tree.property_u32("reg", affinity)
                })?;
            }
            Ok(())
        })?;
        self.node("psci", "arm,psci-0.2", |tree| tree.0.property_string("method", "hvc"))
    }

    fn interrupts(&mut self, Description { config, gic, .. }: &Description<'_>) -> Outcome {
        let kind = if gic.is_v3 { "arm,gic-v3" } else { "arm,cortex-a15-gic" };
        self.node(
            &format!("interrupt-controller@{:x}", layout::GIC_DISTRIBUTOR),
            kind,
            |Self(tree)| {
                tree.property_null("interrupt-controller")?;
                tree.property_u32("#interrupt-cells", 3)?;
                tree.property_array_u64("reg", gic.regions().as_flattened())?;
                tree.property_phandle(GIC)
            },
        )?;
        // For a GICv2, a private interrupt lists the CPUs that have it.
        let cpus = if gic.is_v3 { 0 } else { ((1 << config.cpus) - 1) << 8 };
        let private = |number| [PRIVATE, number, cpus | HIGH_LEVEL];
        self.node("timer", "arm,armv8-timer arm,armv7-timer", |Self(tree)| {
            tree.property_null("always-on")?;
            tree.property_array_u32("interrupts", ppi::TIMERS.map(private).as_flattened())
        })?;
        let Some(kind) = pmu::compatible(config) else { return Ok(()) };
        self.node("pmu", kind, |tree| tree.0.property_array_u32("interrupts", &private(ppi::PMU)))
    }

    fn devices(&mut self, config: &Config) -> Outcome {
        let doorbell = config.mailbox.map(|_| (layout::DOORBELL, spi::DOORBELL));
        for (address, irq) in [(layout::CONSOLE, spi::CONSOLE)].into_iter().chain(doorbell) {
            let clock = |tree: &mut FdtWriter| tree.property_u32("clock-frequency", 1_843_200);
            self.device(("serial", address), "ns16550a", Some(irq), clock)?;
        }
        self.node("clock", "fixed-clock", |Self(tree)| {
            tree.property_u32("#clock-cells", 0)?;
            tree.property_u32("clock-frequency", 24_000_000)?;
            tree.property_phandle(CLOCK)
        })?;
        self.device(("rtc", layout::RTC), "arm,pl031 arm,primecell", None, |tree| {
            tree.property_u32("clocks", CLOCK)?;
            tree.property_string("clock-names", "apb_pclk")
        })?;
        layout::virtio_slots().take(config.virtio_devices()).try_for_each(|slot| {
            let (place, irq) = (("virtio", slot.address), Some(slot.irq));
            self.device(place, "virtio,mmio", irq, |tree| tree.property_null("dma-coherent"))
        })
    }
}
