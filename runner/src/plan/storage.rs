//! Finds what the built-in init needs to use disks and shares: their drivers, and the root.

use std::io;

use tprof_emulated_host::cache_folder;
use tprof_guest_images::modules::{Loader, Tree};
use tprof_guest_images::storage::{self, Root, Storage};
use tprof_guest_images::target::Target;
use tprof_introspect::image::Kernel;
use tprof_machine::{Disk, Transport};

use super::shares::{self, SharedFiles};
use crate::{Error, Options};

/// A driver, and a function that shows it to be built in.
type Driver = (&'static str, &'static str);
const BLOCK: Driver = ("virtio_blk", "virtblk_probe");
const PCI: Driver = ("virtio_pci", "virtio_pci_probe");
const MMIO: Driver = ("virtio_mmio", "virtio_mmio_probe");

/// The guest's storage, and the host's side of what is shared.
pub(super) fn plan(
    options: &Options,
    kernel: &Kernel,
    target: &Target,
    transport: Transport,
    disks: &[Disk],
) -> Result<(Storage, Option<SharedFiles>), Error> {
    let mut storage = Storage::default();
    let named_tree = options.modules.as_deref().map(|it| Tree::find(it, kernel.version()));
    let named_tree = named_tree.transpose().map_err(modules_error)?;
    let has_command = !options.payload.command.is_empty();
    if options.initrd.is_some() && !has_command {
        return Ok((storage, None));
    }
    let names: Vec<_> = ('a'..).take(disks.len()).map(|it| format!("/dev/vd{it}")).collect();
    storage.root = root(options, disks, &names)?;
    if has_command || storage.root.is_some() {
        storage.disks = names;
    }
    let (exports, sharing) = shares::plan(options, target, storage.root.is_some())?;
    storage.sharing = sharing;
    if storage.disks.is_empty() && exports.is_empty() {
        return Ok((storage, None));
    }

    let tree = named_tree.or_else(|| Tree::beside(options.kernel.as_deref()?, kernel.version()?));
    let transport = if transport == Transport::Pci { PCI } else { MMIO };
    let (mut required, mut optional) = (Vec::new(), Vec::new());
    if !storage.disks.is_empty() {
        let missing =
            [transport, BLOCK].into_iter().filter(|it| kernel.symbols().address_of(it.1).is_none());
        required.extend(missing.map(|it| it.0));
        optional.extend(file_system_drivers(disks, storage.root.as_ref()));
    }
    if !exports.is_empty() {
        optional.extend([transport.0, "virtiofs", "overlay"]);
    }
    match &tree {
        Some(tree) => {
            storage.modules = tree.resolve(&required, &optional).map_err(modules_error)?
        }
        // Without symbols, we cannot tell which drivers are built in.
        None if required.is_empty() || kernel.symbols().address_of("start_kernel").is_none() => {}
        None => {
            return Err(Error::Refused(format!(
                "--disk needs {}, which this kernel has neither built in nor beside it; name its \
                 modules with --modules",
                required.join(" and ")
            )));
        }
    }

    let loader = |tree| {
        let cache = cache_folder().map(|it| it.join("modules"));
        Loader::new(tree, options.append.clone().unwrap_or_default(), cache)
    };
    let modules = if storage.sharing.software.is_some() { tree.map(loader) } else { None };
    storage.sharing.has_modules = modules.is_some();
    Ok((storage, (!exports.is_empty()).then_some(SharedFiles { exports, modules })))
}

/// These are loaded ahead of need, since the guest may have no `modprobe` when it mounts a disk.
fn file_system_drivers<'a>(disks: &[Disk], root: Option<&'a Root>) -> Vec<&'a str> {
    let mut types = Vec::new();
    for found in disks.iter().map(|disk| storage::file_systems(&disk.image)) {
        // A blank disk is likely to be formatted by the command.
        types.extend(if found.is_empty() { vec!["ext4"] } else { found });
    }
    types.extend(root.iter().flat_map(|root| &root.types).map(String::as_str));
    types.into_iter().flat_map(storage::drivers).collect()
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
