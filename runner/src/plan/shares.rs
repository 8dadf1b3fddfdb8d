//! Decides which of the host's files a command sees.

use std::env;
use std::path::Path;

use tprof_guest_images::modules::Loader;
use tprof_guest_images::payload::{CopyIn, CopyOut};
use tprof_guest_images::sharing::{Mount, Sharing, is_reserved};
use tprof_guest_images::target::Target;
use tprof_share::{Access, Export};

use crate::{Error, Options};

/// What the supervisor serves to the guest.
pub(crate) struct SharedFiles {
    pub(crate) exports: Vec<Export>,
    pub(crate) modules: Option<Loader>,
}

/// The exports, and how init is to mount them.
///
/// An initrd or a root on disk has software of its own. And what the command writes in a root on
/// disk must reach the disk, so nothing covers a part of it unless the user asks.
pub(super) fn plan(
    options: &Options,
    target: &Target,
    is_on_disk: bool,
) -> Result<(Vec<Export>, Sharing), Error> {
    let (mut exports, mut sharing) = (Vec::new(), Sharing::default());
    let Some((_, arguments)) = options.payload.command.split_first() else {
        return Ok((exports, sharing));
    };
    if options.is_isolated {
        return Ok((exports, sharing));
    }
    if let (Some(root), None, false) = (target.software_root(), &options.initrd, is_on_disk) {
        let software = tprof_share::software(root);
        (exports, sharing.software) = (software.exports, Some(software.links));
    }
    let here = env::current_dir().map_err(Error::file("read", Path::new(".")))?;
    let workdir = options.payload.workdir_from(&here);
    for share in &options.shares {
        exports.push(share.export(&workdir).map_err(|it| Error::Refused(it.to_string()))?);
        sharing.is_required = true;
    }
    if !is_on_disk {
        // A copy is there already, and what is to be copied out must not start as the last result.
        let payload = &options.payload;
        let copies = payload.copy_in.iter().map(CopyIn::guest);
        let copies = copies.chain(payload.copy_out.iter().map(CopyOut::guest));
        let taken = copies.map(|it| workdir.join(it)).collect::<Vec<_>>();
        let mut named = tprof_share::named_by(arguments, (&here, &workdir), &exports, &taken);
        named.retain(|it| !is_reserved(&it.guest));
        exports.extend(named);
    }
    sharing.mounts = exports.iter().map(mount).collect();
    Ok((exports, sharing))
}

fn mount(export: &Export) -> Mount {
    Mount {
        place: export.guest.clone(),
        host: export.host_path(),
        file: export.file.clone(),
        is_writable: export.access == Access::ReadWrite,
    }
}
