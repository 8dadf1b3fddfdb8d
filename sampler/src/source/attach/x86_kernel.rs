//! Chooses the page tables through which an x86 guest's kernel is read.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr};
use tprof_introspect::os::linux::root_table::{image_start, search};

use super::ram::{Ram, Slot};
use super::wait::wait_for;
use super::{AttachError, Paging};

/// The start of the image's data has the first CPU's stack and the tick count.
const BUSY_DATA: usize = 256 << 10;

/// Linux's own tables, and the start of its image. `seen` are tables that a vCPU has had.
pub(super) fn find(
    ram: &Ram<'_>,
    slots: &[Slot],
    seen: &[Paging],
) -> Result<Option<(Paging, VirtAddr)>, AttachError> {
    let Some(&mode) = seen.iter().find(|it| it.format().is_some()) else { return Ok(None) };
    let kernels = search(ram, slots.iter().map(|it| it.guest.clone()), mode);
    let whole = seen.iter().flat_map(|&it| it.without_isolation().into_iter().chain([it]));
    let starts: Vec<_> = whole.map(|it| image_start(ram, it)).collect();
    let mut tables =
        kernels.iter().map(|it| it.0).find(|&it| starts.contains(&image_start(ram, it)));
    if tables.is_none() && !kernels.is_empty() {
        // KVM may have only an old CR3. A kernel that an earlier boot has left no longer changes.
        let digest = |data: PhysAddr| {
            let mut bytes = vec![0; BUSY_DATA];
            ram.read(data, &mut bytes);
            FxBuildHasher.hash_one(bytes)
        };
        let before: Vec<_> = kernels.iter().map(|it| digest(it.1)).collect();
        let changed = || kernels.iter().zip(&before).find(|(it, old)| digest(it.1) != **old);
        tables = wait_for(|| Ok(changed().map(|(it, _)| it.0)))?;
    }
    Ok(tables.and_then(|it| Some((it, image_start(ram, it)?.0))))
}
