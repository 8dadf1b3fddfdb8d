//! Defers reading the kernel and the initrd until the engine asks for the guest's description.
//!
//! Unpacking a kernel and recovering its names, types and unwind rules can take longer than booting
//! it. A command that is not profiled needs none of them unless it crashes or is stopped, so for
//! such a run the work is deferred.

use std::path::PathBuf;

use tprof_introspect::image::Kernel;

use crate::Error;
use crate::image::Image;

/// The files that an [`Image`] has not read yet.
pub(crate) struct DeferredFiles {
    /// The kernel's path and file, if only its header has been read.
    pub(super) kernel: Option<(PathBuf, Vec<u8>)>,
    pub(super) initrd: Vec<u8>,
}

impl DeferredFiles {
    pub(crate) fn load_into(self, image: &mut Image) -> Result<(), Error> {
        if let Some((path, file)) = self.kernel {
            let kernel = Kernel::parse(&file).map_err(|it| Error::Image(path.clone(), it))?;
            let unread = std::mem::replace(image, Image::new(&path, kernel, &[])?);
            image.debug_files = unread.debug_files;
        }
        // The guest is running by now, so it is too late to refuse its initrd.
        _ = image.add_initrd(&self.initrd);
        Ok(())
    }
}
