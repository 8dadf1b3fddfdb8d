//! Finds the parts of an emulated host, QEMU and a kernel with KVM, and starts one.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{env, io};

use tprof_guest_images::modules::{Module, Tree};

use crate::board::{self, Board};
use crate::program::{self, Program};
use crate::qemu::{self, Machine};
use crate::{Arm64, Emulator, Error, Launch, Version, boot_files};

/// QEMU and a kernel for it to boot.
#[derive(Debug)]
pub struct Host {
    board: Board,
    qemu: Program,
    kernel: PathBuf,
    tree: Tree,
    modules: Vec<Module>,
}

/// What this machine lacks for an emulated host.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FindError {
    /// QEMU is not installed.
    #[error("{} is not on PATH, nor in tprof-vmm's cache", Board::X86.program())]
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
    /// QEMU for arm64 is not installed.
    #[error("{} is not on PATH, nor in tprof-vmm's cache", Board::Arm64(Arm64::default()).program())]
    Arm64Qemu,
    /// There is no arm64 kernel with modules.
    #[error("there is no arm64 kernel in tprof-vmm's cache")]
    Arm64Kernel,
    /// This word describes no arm64 machine.
    #[error("{} has the unknown word {:?}", board::VARIABLE, .0)]
    Variant(String),
    /// The program that the environment names does not run, or is no QEMU.
    #[error("{} names {}, which does not answer -version as QEMU does", program::VARIABLE, .0.display())]
    NamedQemu(PathBuf),
}

impl FindError {
    /// The shell command that cures the lack, on Debian.
    pub fn cure(&self) -> String {
        match self {
            Self::Qemu => get_qemu("qemu-system-x86", ""),
            Self::Permission(kernel) => format!("sudo chmod a+r {}", kernel.display()),
            Self::Kernel | Self::Unfit { .. } => format!(
                "sudo apt-get install linux-image-{}  \
                 # or, to install no kernel, tprof-vmm-setup (tools/setup in the source)",
                if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
            ),
            Self::Arm64Qemu => get_qemu("qemu-system-arm", " --arm"),
            Self::Arm64Kernel => "tprof-vmm-setup --arm (tools/setup --arm in the source), or put \
                an arm64 kernel's vmlinuz and modules/ in \
                ~/.cache/tprof-vmm/kernels/distribution-arm64"
                .into(),
            Self::Variant(_) => format!("export {}=no-pmu,nvhe,gicv2  # or fewer", board::VARIABLE),
            Self::NamedQemu(_) => format!("unset {}", program::VARIABLE),
        }
    }
}

fn get_qemu(package: &str, option: &str) -> String {
    format!(
        "tprof-vmm-setup{option}  # tools/setup{option} in the source; \
         or sudo apt-get install --no-install-recommends --no-remove {package}"
    )
}

impl Host {
    /// Takes the QEMU that `TPROF_QEMU` names, or else the newer of those on `PATH` and in the
    /// user's cache. Looks for a kernel in that cache and then on the machine. The host has this
    /// machine's architecture.
    pub fn find() -> Result<Self, FindError> {
        match cfg!(target_arch = "aarch64") {
            true => Self::find_arm64(Arm64::from_environment()?),
            false => Self::find_for(Board::X86, FindError::Qemu, FindError::Kernel),
        }
    }

    /// Likewise for an arm64 host, whatever this machine is.
    pub fn find_arm64(variant: Arm64) -> Result<Self, FindError> {
        Self::find_for(Board::Arm64(variant), FindError::Arm64Qemu, FindError::Arm64Kernel)
    }

    fn find_for(board: Board, no_qemu: FindError, no_kernel: FindError) -> Result<Self, FindError> {
        let qemu = Program::find(board)?.ok_or(no_qemu)?;
        let mut candidates = cached_kernels(board);
        if board.is_native() {
            candidates.extend(installed_kernels(Path::new("/")));
        }
        let mut first_lack = None;
        for candidate in candidates {
            match candidate.load_modules(board) {
                Ok((tree, modules)) => {
                    return Ok(Self { board, qemu, kernel: candidate.image, tree, modules });
                }
                Err(lack) => first_lack = first_lack.or(Some(lack)),
            }
        }
        Err(first_lack.unwrap_or(no_kernel))
    }

    /// The emulator's path.
    pub fn qemu(&self) -> &Path {
        &self.qemu.path
    }

    /// The emulator's version.
    pub fn version(&self) -> Version {
        self.qemu.version
    }

    /// The path of the kernel that it boots.
    pub fn kernel(&self) -> &Path {
        &self.kernel
    }

    /// Starts the program inside, and returns without waiting for the boot.
    ///
    /// The stream can be written at once: the bytes wait until the inside reads them. It ends
    /// when QEMU does, which it does when the inner program exits or the kernel panics.
    pub fn start(&self, launch: &Launch) -> Result<(Emulator, UnixStream), Error> {
        let initramfs = if launch.disks.is_empty() {
            boot_files::initramfs(&self.modules, launch)?
        } else {
            let drivers = [self.board.drivers(), &[qemu::DISK_DRIVER]].concat();
            let modules = self.tree.resolve(&drivers, &[]);
            boot_files::initramfs(
                &modules.map_err(Error::trying_to("find a disk driver"))?,
                launch,
            )?
        };
        let kernel = File::open(&self.kernel).map_err(Error::trying_to("open the kernel"))?;
        let (stream, port) = UnixStream::pair().map_err(Error::trying_to("make a socket"))?;
        let emulator = Machine { board: self.board, kernel, initramfs, port }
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

    fn load_modules(&self, board: Board) -> Result<(Tree, Vec<Module>), FindError> {
        let unfit = |cause| FindError::Unfit { kernel: self.image.clone(), cause };
        File::open(&self.image).map_err(|cause| match cause.kind() {
            io::ErrorKind::PermissionDenied => FindError::Permission(self.image.clone()),
            _ => unfit(cause),
        })?;
        let tree = Tree::open(&self.module_tree).map_err(unfit)?;
        let modules = tree.resolve(board.drivers(), &[]).map_err(unfit)?;
        Ok((tree, modules))
    }
}

/// Where `tools/setup` keeps what it fetches and builds.
pub fn cache_folder() -> Option<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(cache.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("tprof-vmm"))
}

fn cached_kernels(board: Board) -> Vec<Candidate> {
    let candidate = |name| {
        let folder = cache_folder()?.join("kernels").join(name);
        // An unpacked kernel spares the emulated CPU the decompression.
        let images = [folder.join("vmlinux"), folder.join("vmlinuz")];
        Candidate::first_of(images, folder.join("modules"))
    };
    board.cached_kernels().into_iter().filter_map(candidate).collect()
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
