//! Finds the parts of an emulated host, QEMU and a kernel with KVM, and starts one.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, io};

use tprof_guest_images::modules::{Module, Tree};

use crate::qemu::{self, Machine};
use crate::{Emulator, Error, Launch, boot_files};

/// The folders that `tools/setup` may fill with a kernel to serve as host, best first.
const CACHED_KERNELS: [&str; 2] = ["6.12-cloud", "distribution"];

/// QEMU and a kernel for it to boot.
#[derive(Debug)]
pub struct Host {
    qemu: PathBuf,
    kernel: PathBuf,
    tree: Tree,
    modules: Vec<Module>,
}

/// What this machine lacks for an emulated host.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Lack {
    /// QEMU is not installed.
    #[error("{} is not on PATH", qemu::PROGRAM)]
    Qemu,
    /// Neither the cache nor the machine has a kernel with modules.
    #[error("there is no kernel for the emulated host, in tprof-vmm's cache or in /boot")]
    Kernel,
    /// The best kernel is readable only by root, as on Ubuntu.
    #[error("the emulated host's kernel, {}, is not readable", .0.display())]
    Permission(PathBuf),
    /// The best kernel, or a module that it needs, is missing or damaged.
    #[error("{} cannot serve as the emulated host's kernel: {cause}", kernel.display())]
    Unfit {
        /// The kernel's image.
        kernel: PathBuf,
        /// What is wrong with it.
        cause: io::Error,
    },
}

impl Lack {
    /// The shell command that cures the lack, on Debian.
    pub fn cure(&self) -> String {
        match self {
            Self::Qemu => "sudo apt-get install --no-install-recommends qemu-system-x86".into(),
            Self::Permission(kernel) => format!("sudo chmod a+r {}", kernel.display()),
            Self::Kernel | Self::Unfit { .. } => "sudo apt-get install linux-image-cloud-amd64  \
                 # or, to install no kernel, tools/setup from tprof-vmm's source"
                .into(),
        }
    }
}

impl Host {
    /// Looks for QEMU on `PATH`, and for a kernel in the user's cache and then on the machine.
    pub fn find() -> Result<Self, Lack> {
        let qemu = which::which(qemu::PROGRAM).map_err(|_| Lack::Qemu)?;
        let mut first_lack = None;
        for candidate in cached_kernels().into_iter().chain(installed_kernels(Path::new("/"))) {
            match candidate.load_modules() {
                Ok((tree, modules)) => {
                    return Ok(Self { qemu, kernel: candidate.image, tree, modules });
                }
                Err(lack) => first_lack = first_lack.or(Some(lack)),
            }
        }
        Err(first_lack.unwrap_or(Lack::Kernel))
    }

    /// The emulator's path.
    pub fn qemu(&self) -> &Path {
        &self.qemu
    }

    /// The path of the kernel that it boots.
    pub fn kernel(&self) -> &Path {
        &self.kernel
    }

    /// Starts the running executable inside, and returns without waiting for the boot.
    ///
    /// The stream can be written at once: the bytes wait until the inside reads them. It ends
    /// when QEMU does, which it does when the inner program exits or the kernel panics.
    pub fn start(&self, launch: &Launch) -> Result<(Emulator, UnixStream), Error> {
        let initramfs = if launch.disks.is_empty() {
            boot_files::initramfs(&self.modules, &launch.payload)?
        } else {
            let modules =
                self.tree.resolve(&[&qemu::DRIVERS[..], &[qemu::DISK_DRIVER]].concat(), &[]);
            boot_files::initramfs(
                &modules.map_err(Error::trying_to("find a disk driver"))?,
                &launch.payload,
            )?
        };
        let kernel = File::open(&self.kernel).map_err(Error::trying_to("open the kernel"))?;
        let (stream, port) = UnixStream::pair().map_err(Error::trying_to("make a socket"))?;
        let emulator = Machine { kernel, initramfs, port }
            .command(&self.qemu, launch)
            .and_then(Emulator::spawn)
            .map_err(Error::trying_to("start QEMU"))?;
        Ok((emulator, stream))
    }
}

#[derive(Debug, PartialEq)]
struct Candidate {
    image: PathBuf,
    module_tree: PathBuf,
}

impl Candidate {
    /// The kernel of `module_tree`, if one of `images` exists.
    fn first_of(images: [PathBuf; 2], module_tree: PathBuf) -> Option<Self> {
        let image = images.into_iter().find(|image| image.is_file())?;
        Some(Self { image, module_tree })
    }

    fn load_modules(&self) -> Result<(Tree, Vec<Module>), Lack> {
        let unfit = |cause| Lack::Unfit { kernel: self.image.clone(), cause };
        File::open(&self.image).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => Lack::Permission(self.image.clone()),
            _ => unfit(cause),
        })?;
        let tree = Tree::open(&self.module_tree).map_err(unfit)?;
        let modules = tree.resolve(&qemu::DRIVERS, &[]).map_err(unfit)?;
        Ok((tree, modules))
    }
}

fn cached_kernels() -> Vec<Candidate> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let Some(cache) = cache.or_else(|| Some(env::home_dir()?.join(".cache"))) else {
        return Vec::new();
    };
    let candidate = |name| {
        let folder = cache.join("tprof-vmm/kernels").join(name);
        // An unpacked kernel spares the emulated CPU the decompression.
        let images = [folder.join("vmlinux"), folder.join("vmlinuz")];
        Candidate::first_of(images, folder.join("modules"))
    };
    CACHED_KERNELS.into_iter().filter_map(candidate).collect()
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
