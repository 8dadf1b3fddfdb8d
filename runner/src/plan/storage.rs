//! Finds what the built-in init needs to use the disks: their drivers, and the root file system.

use std::io;

use tprof_guest_images::modules::Tree;
use tprof_guest_images::storage::{self, Root, Storage};
use tprof_introspect::image::Kernel;
use tprof_machine::{Disk, Protocol};

use crate::{Error, Options};

/// A driver, and a function that shows it to be built in.
type Driver = (&'static str, &'static str);
const BLOCK: Driver = ("virtio_blk", "virtblk_probe");
const PCI: Driver = ("virtio_pci", "virtio_pci_probe");
const MMIO: Driver = ("virtio_mmio", "virtio_mmio_probe");

pub(super) fn plan(
    options: &Options,
    kernel: &Kernel,
    protocol: Protocol,
    disks: &[Disk],
) -> Result<Storage, Error> {
    let mut storage = Storage::default();
    let named_tree = options.modules.as_deref().map(|it| Tree::find(it, kernel.version()));
    let named_tree = named_tree.transpose().map_err(modules_error)?;
    let has_command = !options.payload.command.is_empty();
    if options.initrd.is_some() && !has_command {
        return Ok(storage);
    }
    let names: Vec<_> = ('a'..).take(disks.len()).map(|it| format!("/dev/vd{it}")).collect();
    storage.root = root(options, disks, &names)?;
    if disks.is_empty() || !has_command && storage.root.is_none() {
        return Ok(storage);
    }
    storage.disks = names;

    let symbols = kernel.symbols();
    let drivers = [if protocol.is_arm() { MMIO } else { PCI }, BLOCK];
    let missing = drivers.iter().filter(|it| symbols.address_of(it.1).is_none());
    let missing: Vec<_> = missing.map(|it| it.0).collect();
    let beside = || Tree::beside(options.kernel.as_deref()?, kernel.version()?);
    let Some(tree) = named_tree.or_else(beside) else {
        // Without symbols, we cannot tell which drivers are built in.
        if missing.is_empty() || symbols.address_of("start_kernel").is_none() {
            return Ok(storage);
        }
        return Err(Error::Refused(format!(
            "--disk needs {}, which this kernel has neither built in nor beside it; name its \
             modules with --modules",
            missing.join(" and ")
        )));
    };

    let mut types = Vec::new();
    for found in disks.iter().map(|disk| storage::file_systems(&disk.image)) {
        // A blank disk is likely to be formatted by the command.
        types.extend(if found.is_empty() { vec!["ext4"] } else { found });
    }
    types.extend(storage.root.iter().flat_map(|root| &root.types).map(String::as_str));
    let optional: Vec<_> = types.into_iter().flat_map(storage::drivers).collect();
    storage.modules = tree.resolve(&missing, &optional).map_err(modules_error)?;
    Ok(storage)
}

fn root(options: &Options, disks: &[Disk], names: &[String]) -> Result<Option<Root>, Error> {
    let Some(mut root) = options.append.as_deref().and_then(Root::named_in) else {
        return Ok(None);
    };
    let refuse = |why| Err(Error::Refused(format!("root={} {why}", root.device)));
    let whole = root.device.trim_end_matches(|it: char| it.is_ascii_digit());
    let disk = match names.iter().zip(disks).find(|it| it.0 == whole) {
        Some((_, disk)) => disk,
        None if disks.is_empty() && !whole.starts_with("/dev/vd") => return Ok(None),
        None => return refuse("is on no --disk; the first is /dev/vda, with /dev/vda1 and so on"),
    };
    root.keeps_writes = disk.scratch.is_none();
    if root.types.is_empty() {
        root.types = storage::file_systems(&disk.image).into_iter().map(Into::into).collect();
    }
    if root.types.is_empty() {
        return refuse("holds no file system that is known here; name its type with rootfstype=");
    }
    Ok(Some(root))
}

fn modules_error(cause: io::Error) -> Error {
    Error::Refused(format!("cannot use the kernel's modules: {cause}; check --modules"))
}
