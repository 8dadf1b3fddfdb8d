//! The emulated machine: QEMU's command line and its kernel's.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::fs::{OFlags, fcntl_getfl};

use crate::board::Board;
use crate::program::Program;
use crate::{Launch, boot_files, payload, sys};

/// The stream's and the handover's, on the first virtio device. Port 0 is reserved for a console.
pub(crate) const PORTS: [&str; 2] = ["/dev/vport0p1", "/dev/vport0p2"];
/// Set in init's environment, where the kernel puts every `NAME=VALUE` that it does not know. Its
/// value is [`Launch::guest_ram`].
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
    // Unlike tmpfs, ramfs has no size limit that large files could hit.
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

/// All that a snapshot depends on, besides the contents of files.
#[derive(Hash)]
pub(crate) struct Machine<'a> {
    board: Board,
    qemu: &'a Program,
    cpus: u32,
    pub memory_mib: u64,
    pub payload_bytes: u64,
    guest_ram: u64,
}

/// What QEMU is given. It inherits the descriptors, so no path reaches its option parser.
pub(crate) struct Connections<'a> {
    pub kernel: File,
    /// The far ends of [`PORTS`].
    pub ports: [UnixStream; 2],
    pub payload: &'a File,
    pub disks: &'a [File],
}

impl<'a> Machine<'a> {
    pub fn new(board: Board, qemu: &'a Program, launch: &Launch) -> Self {
        let payload_bytes = payload::disk_bytes(&launch.payload);
        // Page descriptors take 1/64 of memory, and the two sets of page tables less than that again.
        let program = launch.memory_bytes.saturating_add(launch.memory_bytes / 32);
        // The files exist twice while they are unpacked, and the payload while it is decoded.
        let copies = 2 * (launch.files.len() as u64 + payload_bytes);
        let memory = program.saturating_add(HOST_MEMORY + copies);
        let used = launch.cpus.clamp(1, board.max_cpus(qemu.version));
        // Of several, the first is left idle: see `inside::leave_first_cpu`.
        let cpus = used + u32::from(used > 1);
        Self {
            board,
            qemu,
            cpus,
            memory_mib: memory.div_ceil(MIB),
            payload_bytes,
            guest_ram: launch.guest_ram,
        }
    }

    /// The command that runs this machine, with its console on standard output. It still needs
    /// [`Self::boot`] or [`restore`].
    pub fn command(&self, connections: Connections<'_>) -> io::Result<Command> {
        let (Connections { kernel, ports, payload, disks }, memory) =
            (connections, self.memory_mib);
        let mut command = Command::new(&self.qemu.path);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-nic", "none", "-display", "none", "-serial", "stdio"])
            // The threads of its CPUs are found by their names.
            .args(["-name", "tprof-vmm,debug-threads=on"])
            .args(self.board.options(self.qemu.version))
            .args(["-smp", &self.cpus.to_string()])
            .args(["-machine", "memory-backend=ram"])
            // Unreserved, a guest may be larger than this machine while it touches little.
            .args(["-object", &format!("memory-backend-ram,id=ram,size={memory}M,reserve=off")])
            .args(["-m", &format!("{memory}M")])
            .args(["-device", "virtio-serial-pci,max_ports=3"])
            .args(self.qemu.sandbox);
        // A restored machine must have the ROM that has started this kernel.
        let kernel = inherit(&mut command, kernel);
        command.args(["-kernel", &kernel]);
        for (number, port) in (1..).zip(ports) {
            add_socket(&mut command, &format!("port{number}"), port);
            command.args(["-device", &format!("virtserialport,chardev=port{number},nr={number}")]);
        }
        for (index, disk) in [payload].into_iter().chain(disks).enumerate() {
            let read_only = if fcntl_getfl(disk)?.contains(OFlags::RDWR) { "off" } else { "on" };
            let path = inherit(&mut command, disk.try_clone()?);
            let drive = format!("id=disk{index},file={path},readonly={read_only},{DRIVE}");
            command.args(["-drive", &drive]);
            command.args(["-device", &format!("virtio-blk-pci,drive=disk{index}")]);
        }
        Ok(command)
    }

    pub fn boot(&self, command: &mut Command, initramfs: File) {
        let line = format!(
            "{} {} initcall_blacklist={} rdinit={} {MARKER}={}",
            self.board.kernel_arguments(self.qemu.version),
            KERNEL_ARGUMENTS.join(" "),
            SKIPPED_INITCALLS.join(","),
            boot_files::INIT,
            self.guest_ram,
        );
        let initramfs = inherit(command, initramfs);
        command.args(["-append", &line, "-initrd", &initramfs]);
    }
}

pub(crate) fn restore(command: &mut Command, snapshot: File) {
    let path = inherit(command, snapshot);
    command.args(["-incoming", &format!("file:{path}")]);
}

pub(crate) fn add_monitor(command: &mut Command, monitor: UnixStream) {
    add_socket(command, "monitor", monitor);
    command.args(["-mon", "chardev=monitor,mode=control"]);
}

fn add_socket(command: &mut Command, id: &str, socket: UnixStream) {
    command.args(["-chardev", &format!("socket,id={id},fd={}", socket.as_raw_fd())]);
    sys::inherit(command, socket.into());
}

/// Gives the path at which QEMU will find `file`.
pub(crate) fn inherit(command: &mut Command, file: File) -> String {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    sys::inherit(command, file.into());
    path
}
