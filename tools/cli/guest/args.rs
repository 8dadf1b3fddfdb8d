//! The arguments that describe a guest.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tprof_guest_images::payload::{CopyIn, CopyOut, Tty};
use tprof_machine::MAX_CPUS;
use tprof_runner::{
    Accel, Boot, BootModule, Confinement, DiskFile, LogTarget, MAX_MEMORY, Options, Pattern,
    Strictness, Transport,
};
use tprof_share::Share;

use crate::{terminal, values};

const SHELLS: [&str; 10] =
    ["sh", "ash", "bash", "dash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"];

/// The arguments that mean nothing for a guest that already runs.
pub const BOOT_FLAGS: [&str; 27] = [
    "kernel",
    "boot",
    "initrd",
    "boot_module",
    "append",
    "cpus",
    "pin",
    "memory",
    "disk",
    "virtio",
    "modules",
    "console",
    "pmu",
    "pmu_trace",
    "pmu_check",
    "pass_on",
    "fail_on",
    "accel",
    "timeout",
    "copy_in",
    "copy_out",
    "share",
    "isolated",
    "env",
    "workdir",
    "tty",
    "command",
];

#[derive(clap::Args)]
#[group(id = "guest")]
#[command(next_help_heading = "Guest")]
pub struct Args {
    /// A bzImage, an arm64 Image, a zImage, a UKI, an ELF, a raw Arm image or a Multiboot kernel [default: the built-in demo guest]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The way into a kernel that offers several: multiboot, elf or pvh
    #[arg(long, value_name = "HOW")]
    boot: Option<Boot>,
    /// An initrd, FreeBSD's root image, or a first boot module. Without a command its own init runs, on this terminal (Ctrl-A x quits)
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// A module for a Multiboot or PVH kernel, with any arguments in the same word
    #[arg(long, value_name = "'FILE [ARGS]'")]
    boot_module: Vec<OsString>,
    /// More for the kernel's command line
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    append: Vec<String>,
    /// The number of vCPUs [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MAX_CPUS.into()))]
    cpus: Option<u8>,
    /// Keep the vCPUs to these host cores, one each, such as 2-5 or 0,2
    #[arg(long, value_name = "CPULIST")]
    pin: Option<String>,
    /// The guest's RAM, such as 512M or 2G [default: 512M, more if needed]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    memory: Option<u64>,
    /// A raw image as a virtio disk, up to 4. Writes are thrown away without ,rw
    #[arg(long, value_name = "FILE[,rw]")]
    disk: Vec<OsString>,
    /// What carries an x86 guest's disks and shared files [default: pci, unless the kernel has none]
    #[arg(long, value_enum, value_name = "TRANSPORT")]
    virtio: Option<TransportArg>,
    /// The kernel's modules, installed or in a build tree [default: those beside the kernel]
    #[arg(long, value_name = "DIR")]
    modules: Option<PathBuf>,
    /// Write the kernel's console to FILE, or with - to standard error
    #[arg(long, value_name = "FILE")]
    console: Option<PathBuf>,
    /// Add names from an ELF, a System.map, nm or kallsyms text, or a folder of them
    #[arg(long, value_name = "PATH")]
    symbols: Vec<PathBuf>,
    /// The guest's PMU: none, host, or a model such as intel, amd, armv8 or intel-v2,counters=2
    ///
    /// A model's options include clock=host|time|exact, skid=N, quirk=NAME (repeatable) and seed=N.
    /// `tprof-vmm list --pmu MODEL` shows its events, quirks and checks.
    #[arg(long, default_value = "none")]
    pmu: String,
    /// Log a model's accesses, overflows and interrupts: as JSON lines to *.json or *.jsonl, else
    /// as text; with - to standard error
    #[arg(long, value_name = "FILE")]
    pmu_trace: Option<PathBuf>,
    /// Report the mistakes of the guest's PMU driver
    #[arg(long, value_enum, value_name = "HOW", num_args = 0..=1, default_missing_value = "warn")]
    pmu_check: Option<CheckArg>,
    /// End with status 0 at a line of the console or the command that matches, and else with 123
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    pass_on: Vec<Pattern>,
    /// End with status 123 at a line that matches, even if --pass-on matches it too
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    fail_on: Vec<Pattern>,
    /// Where KVM comes from
    #[arg(long, value_enum, default_value = "auto")]
    accel: AccelArg,
    /// Stop the guest after this long, keep the profile, and say where each vCPU was
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    timeout: Option<Duration>,
    /// Do not confine our threads with seccomp filters; for debugging
    #[arg(long)]
    no_seccomp: bool,
    #[command(flatten)]
    command: CommandArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Command")]
struct CommandArgs {
    /// Bring a file or folder into the guest; a program brings its libraries
    #[arg(long, value_name = "HOST[:/GUEST]")]
    copy_in: Vec<OsString>,
    /// Fetch a file or folder once the command has ended; \: is a colon in GUEST
    #[arg(long, value_name = "GUEST[:HOST]")]
    copy_out: Vec<OsString>,
    /// Show the command a host folder or file. With ,rw its writes are kept
    #[arg(long, value_name = "HOST[:/GUEST][,rw]")]
    share: Vec<OsString>,
    /// Share nothing: neither the host's installed software nor the files that the arguments name
    #[arg(long, conflicts_with = "share")]
    isolated: bool,
    /// Set a variable for the command, or pass ours on
    #[arg(long, value_name = "NAME[=VALUE]")]
    env: Vec<OsString>,
    /// The command's working directory [default: one with the path of ours]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Give the command a terminal; Ctrl-A x quits [default: for a shell with no arguments, on a terminal]
    #[arg(long)]
    tty: bool,
    /// A program of the guest's architecture, to be run in a Linux guest as root
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
enum TransportArg {
    /// A PCI bus
    Pci,
    /// Fixed addresses, which the kernel's command line and ACPI give
    Mmio,
}

#[derive(Clone, Copy, ValueEnum)]
enum AccelArg {
    /// This machine's KVM if it can run the guest, else the emulated host
    Auto,
    /// This machine's KVM
    Kvm,
    /// The KVM of a small Linux that runs on QEMU
    Emulated,
}

#[derive(Clone, Copy, ValueEnum)]
enum CheckArg {
    /// Only report them, as the flag does by itself
    Warn,
    /// Also exit with 123 if there is one, or if the guest never uses the PMU
    Deny,
}

fn file_or_stderr(path: PathBuf) -> LogTarget {
    if path.as_os_str() == "-" { LogTarget::Stderr } else { LogTarget::File(path) }
}

fn is_bare_shell(command: &[OsString]) -> bool {
    let [program] = command else { return false };
    Path::new(program).file_name().is_some_and(|name| SHELLS.iter().any(|&it| name == it))
}

impl Args {
    pub fn asks_for_tty(&self) -> bool {
        self.command.tty
    }

    pub fn into_options(self) -> Result<Options> {
        let most = MAX_MEMORY >> 30;
        ensure!(self.memory.unwrap_or(0) <= MAX_MEMORY, "--memory can be at most {most}G");
        let mut options = Options::default();
        options.kernel = self.kernel;
        options.boot = self.boot;
        options.initrd = self.initrd;
        options.boot_modules = self.boot_module.iter().map(|it| BootModule::parse(it)).collect();
        options.append = (!self.append.is_empty()).then(|| self.append.join(" "));
        options.cpus = self.cpus;
        if let Some(list) = self.pin {
            let cores = tprof_sys::parse_cpu_list(&list).filter(|it| !it.is_empty());
            options.pin = cores.context("--pin takes a list of cores, such as 2-5 or 0,2")?;
        }
        options.memory = self.memory;
        options.disks = self.disk.iter().map(|it| DiskFile::parse(it)).collect();
        options.virtio = self.virtio.map(|it| match it {
            TransportArg::Pci => Transport::Pci,
            TransportArg::Mmio => Transport::Mmio,
        });
        options.modules = self.modules;
        options.console = self.console.map(file_or_stderr);
        options.symbols = self.symbols;
        options.accel = match self.accel {
            AccelArg::Auto => None,
            AccelArg::Kvm => Some(Accel::Kvm),
            AccelArg::Emulated => Some(Accel::Emulated),
        };
        options.pmu = self.pmu.parse().context("--pmu")?;
        options.pmu_trace = self.pmu_trace.map(file_or_stderr);
        options.pmu_check = self.pmu_check.map(|how| match how {
            CheckArg::Warn => Strictness::Warn,
            CheckArg::Deny => Strictness::Deny,
        });
        (options.pass_on, options.fail_on) = (self.pass_on, self.fail_on);
        options.timeout = self.timeout;
        options.confinement = if self.no_seccomp { Confinement::Off } else { Confinement::Process };
        if let Some(notice) = options.confinement.adapt_to_host() {
            terminal::say(&notice);
        }
        let (payload, args) = (&mut options.payload, self.command);
        payload.copy_in =
            args.copy_in.iter().map(|it| CopyIn::parse(it)).collect::<Result<_, _>>()?;
        payload.copy_out =
            args.copy_out.iter().map(|it| CopyOut::parse(it)).collect::<Result<_, _>>()?;
        payload.env = args.env;
        payload.workdir = args.workdir;
        let shares = args.share.iter().map(|it| Share::parse(it).map_err(anyhow::Error::msg));
        options.shares = shares.collect::<Result<_>>().context("--share")?;
        options.is_isolated = args.isolated;
        let is_typed = terminal::has_keyboard();
        if args.tty || is_bare_shell(&args.command) && is_typed && io::stdout().is_terminal() {
            payload.tty = Some(Tty { echoes: is_typed });
        }
        payload.command = args.command;
        Ok(options)
    }
}
