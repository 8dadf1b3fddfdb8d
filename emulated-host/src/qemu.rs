//! The emulated machine: QEMU's command line and its kernel's.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::fs::{OFlags, fcntl_getfl};

use crate::board::Board;
use crate::program::Program;
use crate::{Launch, Version, boot_files, sys};

pub(crate) const DISK_DRIVER: &str = "virtio_blk";
/// Port 1 of the first virtio device. Port 0 is reserved for a console.
pub(crate) const PORT: &str = "/dev/vport0p1";
/// Set in init's environment, where the kernel puts every `NAME=VALUE` that it does not know.
pub(crate) const MARKER: &str = "TPROF_EMULATED_HOST";

const MIB: u64 = 1 << 20;
/// With under 512 MiB to manage, Linux turns transparent huge pages off. This keeps it above.
const HOST_MEMORY: u64 = 576 * MIB;

/// The caller locks the files. By default, QEMU would pause when a file system is full.
const DRIVE: &str = "if=none,format=raw,file.locking=off,werror=report,rerror=report";

const KERNEL_ARGUMENTS: &[&str] = &[
    // Whatever goes wrong, init's exit included, becomes a reset, which ends QEMU.
    "quiet printk.time=0 oops=panic panic=-1",
    // A stall shows only how busy this machine is.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // A nested page fault is expensive, so a guest's memory should take few.
    "transparent_hugepage=always",
    // Unlike tmpfs, ramfs has no size limit that a large payload could hit.
    "rootfstype=ramfs",
    // The host holds nothing but the program and its guest, and QEMU is the boundary.
    "mitigations=off nokaslr init_on_alloc=0 randomize_kstack_offset=0 audit=0 lsm=capability",
    // The rest only shortens the boot.
    "cryptomgr.notests rodata=off ipv6.disable=1 thash_entries=64 uhash_entries=256",
];

/// Slow to start, and of no use here. A name that a kernel lacks does no harm.
const SKIPPED_INITCALLS: &[&str] = &[
    "jent_mod_init",
    "crypto_algapi_init",
    "crypto_kdf108_init",
    "init_encrypted",
    "init_ima",
    "init_evm",
    "i8042_init",
    "tracer_init_tracefs",
    "trace_eval_init",
    "init_kprobe_trace",
    "ftrace_check_for_weak_functions",
    "slab_sysfs_init",
];

/// What QEMU is given. It inherits the descriptors, so no path reaches its option parser.
pub(crate) struct Machine {
    pub board: Board,
    pub kernel: File,
    pub initramfs: File,
    pub port: UnixStream,
}

impl Machine {
    /// The command that runs this machine, with its console on standard output.
    pub fn command(self, qemu: &Program, launch: &Launch) -> io::Result<Command> {
        let memory = memory_mib(launch.memory_bytes, self.initramfs.metadata()?.len());
        let cpus = launch.cpus.clamp(1, self.board.max_cpus(qemu.version));
        let path_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());

        let mut command = Command::new(&qemu.path);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-nic", "none", "-display", "none", "-serial", "stdio"])
            // The threads of its CPUs are found by their names.
            .args(["-name", "tprof-vmm,debug-threads=on"])
            .args(self.board.options(qemu.version))
            .args(["-smp", &cpus.to_string()])
            .args(["-machine", "memory-backend=ram"])
            // Unreserved, a guest may be larger than this machine while it touches little.
            .args(["-object", &format!("memory-backend-ram,id=ram,size={memory}M,reserve=off")])
            .args(["-m", &format!("{memory}M")])
            .args(["-chardev", &format!("socket,id=port,fd={}", self.port.as_raw_fd())])
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,chardev=port,nr=1"])
            .args(["-kernel", &path_of(&self.kernel), "-initrd", &path_of(&self.initramfs)])
            .args(["-append", &kernel_command_line(self.board, qemu.version)])
            .args(qemu.sandbox);
        let mut files = vec![self.kernel.into(), self.initramfs.into(), self.port.into()];
        for (index, disk) in launch.disks.iter().enumerate() {
            let disk = disk.try_clone()?;
            let read_only = if fcntl_getfl(&disk)?.contains(OFlags::RDWR) { "off" } else { "on" };
            let drive = format!("id=disk{index},file={},readonly={read_only}", path_of(&disk));
            command.args(["-drive", &format!("{drive},{DRIVE}")]);
            command.args(["-device", &format!("virtio-blk-pci,drive=disk{index}")]);
            files.push(disk.into());
        }
        sys::inherit(&mut command, files);
        Ok(command)
    }
}

fn memory_mib(program: u64, initramfs: u64) -> u64 {
    // Page descriptors take 1/64 of memory, and the two sets of page tables less than that again.
    let bookkeeping = program / 32;
    // The payload exists twice while it is unpacked, and again while it is read.
    program.saturating_add(HOST_MEMORY + bookkeeping + 2 * initramfs).div_ceil(MIB)
}

fn kernel_command_line(board: Board, qemu: Version) -> String {
    format!(
        "{} {} initcall_blacklist={} rdinit={} {MARKER}=1",
        board.kernel_arguments(qemu),
        KERNEL_ARGUMENTS.join(" "),
        SKIPPED_INITCALLS.join(","),
        boot_files::INIT,
    )
}
