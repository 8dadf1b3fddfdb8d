//! Finds the parts of an emulated host, QEMU and a kernel with KVM, and starts one.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use tprof_guest_images::modules::{Module, Tree};

use crate::board::Board;
use crate::program::Program;
use crate::qemu::{self, Machine};
use crate::{Arm64, Emulator, Error, FindError, Launch, Version, boot_files, kernels};

/// QEMU and a kernel for it to boot.
#[derive(Debug)]
pub struct Host {
    board: Board,
    qemu: Program,
    kernel: PathBuf,
    tree: Tree,
    modules: Vec<Module>,
}

impl Host {
    /// Takes the QEMU that `TPROF_QEMU` names, or else the newer of those on `PATH` and in the
    /// user's cache. Looks for a kernel in that cache and then on the machine. The host has this
    /// machine's architecture.
    pub fn find() -> Result<Self, FindError> {
        match cfg!(target_arch = "aarch64") {
            true => Self::find_arm64(Arm64::from_environment()?),
            false => Self::find_for(Board::X86, FindError::NoQemu, FindError::NoKernel),
        }
    }

    /// Likewise for an arm64 host, whatever this machine is.
    pub fn find_arm64(variant: Arm64) -> Result<Self, FindError> {
        Self::find_for(Board::Arm64(variant), FindError::NoArm64Qemu, FindError::NoArm64Kernel)
    }

    fn find_for(board: Board, no_qemu: FindError, no_kernel: FindError) -> Result<Self, FindError> {
        let qemu = Program::find(board)?.ok_or(no_qemu)?;
        let mut first_error = None;
        for candidate in kernels::candidates(board) {
            match candidate.load_modules(board) {
                Ok((tree, modules)) => {
                    return Ok(Self { board, qemu, kernel: candidate.image, tree, modules });
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or(no_kernel))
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
            let modules = modules.map_err(Error::trying_to("find a disk driver"))?;
            boot_files::initramfs(&modules, launch)?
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
