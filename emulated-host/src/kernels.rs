//! Finds the kernels that an emulated host could boot.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tprof_guest_images::modules::Tree;

use crate::board::Board;
use crate::{FindError, cache_folder};

#[derive(Debug, PartialEq)]
pub(crate) struct Candidate {
    pub image: PathBuf,
    module_tree: PathBuf,
}

impl Candidate {
    /// The kernel of `module_tree`, if one of `images` exists.
    fn first_of(images: [PathBuf; 2], module_tree: PathBuf) -> Option<Self> {
        let image = images.into_iter().find(|image| image.is_file())?;
        Some(Self { image, module_tree })
    }

    /// Its modules' tree, if it has the drivers that `board` needs.
    pub fn open_modules(&self, board: Board) -> Result<Tree, FindError> {
        let unusable = |cause| FindError::UnusableKernel { kernel: self.image.clone(), cause };
        File::open(&self.image).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => FindError::UnreadableKernel(self.image.clone()),
            _ => unusable(cause),
        })?;
        let tree = Tree::open(&self.module_tree).map_err(unusable)?;
        tree.files_of(board.drivers()).map_err(unusable)?;
        Ok(tree)
    }
}

/// The kernels for `board`, best first: those in the cache, and then the machine's own.
pub(crate) fn candidates(board: Board) -> Vec<Candidate> {
    let candidate = |name| {
        let folder = cache_folder()?.join("kernels").join(name);
        // An unpacked kernel spares the emulated CPU the decompression.
        let images = [folder.join("vmlinux"), folder.join("vmlinuz")];
        Candidate::first_of(images, folder.join("modules"))
    };
    let installed = if board.is_native() { installed_kernels(Path::new("/")) } else { Vec::new() };
    board.cached_kernels().into_iter().filter_map(candidate).chain(installed).collect()
}

/// The kernels installed under `root`, the one built last coming first.
fn installed_kernels(root: &Path) -> Vec<Candidate> {
    let candidate = |tree: fs::DirEntry| {
        let in_boot = root.join(format!("boot/vmlinuz-{}", tree.file_name().display()));
        Candidate::first_of([in_boot, tree.path().join("vmlinuz")], tree.path())
    };
    let trees = fs::read_dir(root.join("lib/modules")).into_iter().flatten().flatten();
    let mut kernels: Vec<_> = trees.filter_map(candidate).collect();
    kernels.sort_by_cached_key(|kernel| {
        Reverse(kernel.image.metadata().and_then(|file| file.modified()).ok())
    });
    kernels
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn installed_kernels_are_found_in_both_layouts_newest_first() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        for folder in ["boot", "lib/modules/6.1", "lib/modules/6.12", "lib/modules/removed"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        for (image, built) in [("boot/vmlinuz-6.1", 1), ("lib/modules/6.12/vmlinuz", 2)] {
            let built = UNIX_EPOCH + Duration::from_secs(built);
            File::create(at(image)).unwrap().set_modified(built).unwrap();
        }
        let kernel = |image, tree| Candidate { image: at(image), module_tree: at(tree) };
        assert_eq!(
            installed_kernels(root.path()),
            [
                kernel("lib/modules/6.12/vmlinuz", "lib/modules/6.12"),
                kernel("boot/vmlinuz-6.1", "lib/modules/6.1"),
            ]
        );
    }
}
