//! The emulated machine: QEMU's command line and its kernel's.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::fs::{OFlags, fcntl_getfl};

use crate::board::Board;
use crate::{Launch, boot_files, sys};

pub(crate) const DISK_DRIVER: &str = "virtio_blk";
/// Port 1 of the first virtio device. Port 0 is reserved for a console.
pub(crate) const PORT: &str = "/dev/vport0p1";
/// Set in init's environment, where the kernel puts every `NAME=VALUE` that it does not know.
pub(crate) const MARKER: &str = "TPROF_EMULATED_HOST";

const MIB: u64 = 1 << 20;
/// With under 512 MiB to manage, Linux turns transparent huge pages off. This keeps it above.
const HOST_MEMORY: u64 = 576 * MIB;
/// Linux patches its running code by way of a temporary `int3`. With a thread for each CPU, QEMU
/// 7.2 can still execute that `int3` after it is gone, and the kernel dies. With one thread for
/// several CPUs, a nested SMP guest does not get through its boot. So vCPUs share one CPU.
const MOST_CPUS: u32 = 1;

/// Locking is the caller's affair. Left to itself, QEMU would pause when a file system is full.
const DRIVE: &str = "if=none,format=raw,file.locking=off,werror=report,rerror=report";

/// QEMU's own seccomp filter: it may neither start a program nor change its user.
const SANDBOX: [&str; 2] = ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"];

const KERNEL_ARGUMENTS: &[&str] = &[
    // Whatever goes wrong, init's exit included, becomes a reset, which ends QEMU.
    "quiet printk.time=0 oops=panic panic=-1",
    // A stall shows only how busy this machine is.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
    // A nested page fault is dear, so a guest's memory should take few.
    "transparent_hugepage=always",
    // Unlike tmpfs, ramfs has no size limit for a large payload to meet.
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
    pub fn command(self, qemu: &Path, launch: &Launch) -> io::Result<Command> {
        let memory = memory_mib(launch.memory_bytes, self.initramfs.metadata()?.len());
        let cpus = launch.cpus.clamp(1, MOST_CPUS);
        let path_of = |file: &File| format!("/proc/self/fd/{}", file.as_raw_fd());

        let mut command = Command::new(qemu);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-nic", "none", "-display", "none", "-serial", "stdio"])
            // The threads of its CPUs are found by their names.
            .args(["-name", "tprof-vmm,debug-threads=on"])
            .args(self.board.options())
            .args(["-smp", &cpus.to_string()])
            .args(["-machine", "memory-backend=ram"])
            // Unreserved, a guest may be larger than this machine while it touches little.
            .args(["-object", &format!("memory-backend-ram,id=ram,size={memory}M,reserve=off")])
            .args(["-m", &format!("{memory}M")])
            .args(["-chardev", &format!("socket,id=port,fd={}", self.port.as_raw_fd())])
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,chardev=port,nr=1"])
            .args(["-kernel", &path_of(&self.kernel), "-initrd", &path_of(&self.initramfs)])
            .args(["-append", &kernel_command_line(self.board)]);
        if has_sandbox(qemu) {
            command.args(SANDBOX);
        }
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

/// Without seccomp, in its build or in the kernel, QEMU refuses the option before it comes to the next.
fn has_sandbox(qemu: &Path) -> bool {
    let mut probe = Command::new(qemu);
    probe.args(SANDBOX).arg("-version").stdin(Stdio::null()).process_group(0);
    sys::die_with_spawning_thread(&mut probe);
    probe.output().is_ok_and(|it| it.status.success())
}

fn memory_mib(program: u64, initramfs: u64) -> u64 {
    // Page descriptors take 1/64 of memory, and the two sets of page tables less than that again.
    let bookkeeping = program / 32;
    // The payload exists twice while it is unpacked, and again while it is read.
    program.saturating_add(HOST_MEMORY + bookkeeping + 2 * initramfs).div_ceil(MIB)
}

fn kernel_command_line(board: Board) -> String {
    format!(
        "{} {} initcall_blacklist={} rdinit={} {MARKER}=1",
        board.kernel_arguments(),
        KERNEL_ARGUMENTS.join(" "),
        SKIPPED_INITCALLS.join(","),
        boot_files::INIT,
    )
}
