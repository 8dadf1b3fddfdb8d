//! From the start of the process to the first line of the guest's command, with that command
//! profiled. The peers are QEMU's `microvm` on the emulated host's KVM, and plain QEMU with no KVM.
//! Both sides boot the same bzImage with the same memory and the same program, which is QEMU's whole
//! initramfs.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tprof_emulated_host::Host;
use tprof_guest_images::initramfs::Archive;

use crate::row::{Row, Target, alternate};
use crate::system::{self, OURS, WORK};
use crate::work_dir::{self, WorkDir};

const PAIRS: usize = 5;
const GREETING: &str = "the command runs";

/// The smallest firmware, and no device or option ROM that the guest can do without.
const QEMU: &str = "qemu-system-x86_64 -M microvm,x-option-roms=off -accel kvm -cpu host -m 512M \
    -bios qboot.rom -nodefaults -no-user-config -no-reboot -nic none -display none -serial stdio \
    -kernel /boot/vmlinuz-* -initrd initrd";
const PLAIN_QEMU: &str = "-accel tcg -cpu max -m 512M -nodefaults -no-user-config -no-reboot \
    -nic none -display none -serial stdio -initrd initrd";
/// The kernel, how a row describes the start, and whether the host has a snapshot. The first leaves
/// one for the others.
const STARTS: [(&str, &str, bool); 3] = [
    ("6.12-cloud", "for the first time since the machine's boot", false),
    ("6.12-cloud", "for a kernel packed by zstd", true),
    ("6.1-generic", "for a kernel packed by xz", true),
];
/// What `tprof-vmm` gives its guest.
const QEMU_ARGUMENTS: &str = "console=ttyS0 earlyprintk=ttyS0 panic=-1 reboot=k pci=noearly quiet";

pub fn run(dir: &WorkDir) -> Result<Vec<Row>> {
    let flags = ["-O2", "-static", "-nostdlib", &format!("-DGREETING={GREETING:?}")];
    let program = fs::read(dir.compile("startup", "greet", &flags)?)?;
    let mut initrd = Archive::new();
    initrd.file("/init", 0o755, program.clone());

    let initrd = initrd.finish();
    fs::write(dir.path("initrd"), &initrd)?;
    // A cache of our own, whose snapshots we may delete.
    fs::create_dir(dir.path("tprof-vmm"))?;
    symlink(work_dir::cache()?.join("kernels"), dir.path("tprof-vmm/kernels"))?;
    let mut rows: Vec<_> =
        STARTS.into_iter().map(|it| without_kvm(dir, it)).collect::<Result<_>>()?;

    let mut files = Archive::new();
    files.file(format!("{WORK}/greet"), 0o755, program);
    files.file(format!("{WORK}/initrd"), 0o644, initrd);
    rows.extend(system::run(dir, "startup", files)?);
    Ok(rows)
}

fn without_kvm(dir: &WorkDir, (name, case, has_snapshot): (&str, &str, bool)) -> Result<Row> {
    let kernel = work_dir::kernel(name)?;
    let mut ours = dir.vmm("monitor --accel emulated --memory 512M --kernel");
    ours.arg(&kernel).args(["--", "./greet"]);
    let host = Host::find()?;
    ours.env("XDG_CACHE_HOME", dir.path("")).env("TPROF_QEMU", host.qemu());
    let mut theirs = Command::new(host.qemu());
    theirs.current_dir(dir.path("")).args(PLAIN_QEMU.split_whitespace());
    theirs.args(["-append", QEMU_ARGUMENTS, "-kernel"]).arg(&kernel);
    let start_ours = || {
        if !has_snapshot {
            _ = fs::remove_dir_all(dir.path("tprof-vmm/snapshots"));
        }
        seconds(&mut ours)
    };
    let pairs = alternate(PAIRS, start_ours, || seconds(&mut theirs))?;
    let what = format!("Start to a profiled command, without KVM, {case}");
    Ok(Row::new(&what, "plain QEMU with TCG", "s", Target::AtMost(1.0), pairs))
}

pub fn inside(say: &mut dyn FnMut(String)) -> Result<Vec<Row>> {
    system::mount()?;
    let mut ours = system::command(&format!("{} ./greet", OURS.replace(" run ", " monitor ")));
    let mut theirs = system::command(&format!("{QEMU} -append '{QEMU_ARGUMENTS}'"));
    // The first runs bring both tools into the host's page cache.
    seconds(&mut ours)?;
    seconds(&mut theirs)?;
    let pairs = alternate(PAIRS, || seconds(&mut ours), || seconds(&mut theirs))?;
    say(format!("seconds, ours and QEMU's: {pairs:.2?}"));
    let what = "Start to a profiled command, on the same KVM";
    Ok(vec![Row::new(what, "QEMU's `microvm`", "s", Target::AtMost(0.33), pairs)])
}

/// How long `command` takes to print the greeting.
fn seconds(command: &mut Command) -> Result<f64> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let started = Instant::now();
    let mut child = command.spawn().with_context(|| format!("{command:?}"))?;
    let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
    let has_greeted = lines.any(|line| line.is_ok_and(|it| it.contains(GREETING)));
    let taken = started.elapsed();

    child.kill()?;
    let (status, mut errors) = (child.wait()?, String::new());
    child.stderr.context("no pipe")?.read_to_string(&mut errors)?;
    ensure!(has_greeted, "{command:?} ended before its guest's command: {status}\n{errors}");
    Ok(taken.as_secs_f64())
}
