//! Chooses what carries the guest's virtio devices.

use tprof_introspect::Arch;
use tprof_introspect::image::Kernel;
use tprof_machine::Transport;

use crate::{Error, Options};

/// Functions of FreeBSD's and NetBSD's drivers.
const PCI_DRIVERS: [&str; 3] = ["vtpci_attach", "vtpci_modern_attach", "virtio_pci_attach"];
const MMIO_DRIVERS: [&str; 2] = ["vtmmio_attach", "virtio_mmio_common_attach"];

/// On x86 that is PCI, unless the kernel's symbols or its command line show that it has none.
pub(super) fn choose(options: &Options, kernel: &Kernel) -> Result<Transport, Error> {
    match (options.virtio, kernel.arch()) {
        (Some(asked), Arch::X86) => Ok(asked),
        (None, Arch::X86) if !lacks_pci(options, kernel) => Ok(Transport::Pci),
        (Some(Transport::Pci), _) => {
            Err(Error::Refused("an Arm guest has no PCI bus; leave --virtio out".to_owned()))
        }
        _ => Ok(Transport::Mmio),
    }
}

fn lacks_pci(options: &Options, kernel: &Kernel) -> bool {
    let has = |name| kernel.symbols().address_of(name).is_some();
    if !kernel.is_linux() {
        return MMIO_DRIVERS.into_iter().any(has) && !PCI_DRIVERS.into_iter().any(has);
    }
    let words = options.append.iter().flat_map(|it| it.split_whitespace());
    words.take_while(|&it| it != "--").any(|it| it == "pci=off")
        || has("start_kernel") && !has("__pci_register_driver")
}
