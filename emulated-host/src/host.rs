//! Finds the parts of an emulated host, QEMU and a kernel with KVM, and starts one.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;

use tprof_guest_images::modules::Tree;

use crate::board::Board;
use crate::handover::{self, Start};
use crate::program::Program;
use crate::qemu::{Connections, Machine};
use crate::snapshot::SnapshotPath;
use crate::{Arm64, Emulator, Error, FindError, Launch, Version, boot_files, kernels, payload};

/// Restoring reads through all of a host's memory, so a larger one gains less from it.
const MAX_SAVED_MIB: u64 = 16 << 10;

/// QEMU and a kernel for it to boot.
#[derive(Debug)]
pub struct Host {
    board: Board,
    qemu: Program,
    kernel: PathBuf,
    tree: Tree,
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
            match candidate.open_modules(board) {
                Ok(tree) => return Ok(Self { board, qemu, kernel: candidate.image, tree }),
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
    pub fn start(&self, launch: Launch) -> Result<(Emulator, UnixStream), Error> {
        let payload_bytes = launch.payload.iter().map(Vec::len).sum();
        if payload_bytes > payload::MAX_BYTES {
            return Err(Error::PayloadTooLarge(payload_bytes));
        }
        let socket_pair = || UnixStream::pair().map_err(Error::trying_to("make a socket"));
        let ((stream, port), (control, control_port)) = (socket_pair()?, socket_pair()?);
        let kernel = File::open(&self.kernel).map_err(Error::trying_to("open the kernel"))?;
        let machine = Machine::new(self.board, &self.qemu, &launch);
        let disk = payload::blank_disk(machine.payload_bytes);
        let disk = disk.map_err(Error::trying_to("store the payload"))?;
        let path = self.snapshot_path(&machine, &launch);

        let failed = Error::trying_to("start QEMU");
        let connections = Connections {
            kernel,
            ports: [port, control_port],
            payload: &disk,
            disks: &launch.disks,
        };
        let mut command = machine.command(connections).map_err(&failed)?;
        let start = if let Some(snapshot) = path.as_ref().and_then(|it| it.restore(&mut command)) {
            Start::Restore(snapshot)
        } else {
            let modules = self.tree.resolve(self.board.drivers(), &[]);
            let modules = modules.map_err(Error::trying_to("read the modules"))?;
            machine.boot(&mut command, boot_files::initramfs(&modules, &launch)?);
            Start::Boot(path.and_then(|it| it.prepare_to_save(&mut command)))
        };
        let mut emulator = Emulator::spawn(command).map_err(&failed)?;

        let ours = stream.try_clone().map_err(&failed)?;
        let hand_over = move || {
            let given = handover::give(control, start, &disk, launch.payload);
            given.inspect_err(|_| _ = ours.shutdown(Shutdown::Both))
        };
        let thread = thread::Builder::new().name("handover".into());
        emulator.handover = Some(thread.spawn(hand_over).map_err(&failed)?);
        Ok((emulator, stream))
    }

    /// `None` for a host that is not worth keeping, or that has read its launch's files or disks.
    fn snapshot_path(&self, machine: &Machine<'_>, launch: &Launch) -> Option<SnapshotPath> {
        // A restored arm64 host with Linux 7.2 hangs while its guest boots.
        let is_kept = matches!(self.board, Board::X86)
            && self.qemu.version.has_file_migration()
            && machine.memory_mib <= MAX_SAVED_MIB
            && launch.files.is_empty()
            && launch.disks.is_empty();
        let mut files = self.tree.files_of(self.board.drivers()).ok().filter(|_| is_kept)?;
        files.extend(
            [self.qemu(), self.kernel(), Path::new(boot_files::THIS_PROGRAM)].map(Into::into),
        );
        SnapshotPath::of((machine, &launch.program), &files)
    }
}
