//! Runs a part of a suite on the emulated host, where a peer and `tprof-vmm --accel kvm` can boot
//! Linux on the same KVM. This program is the host's init there, and brings the files along.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tprof_emulated_host::{Host, Launch, inside};
use tprof_guest_images::initramfs::Archive;

use crate::row::Row;
use crate::work_dir::{WorkDir, output};

/// Where the part finds `tprof-vmm`, and a static BusyBox.
pub const VMM: &str = "/bench/tprof-vmm";
pub const BUSYBOX: &str = "/bench/busybox";
const MEMORY: u64 = 3 << 30;

/// It works in `/bench`, and may report its progress.
pub type Part = fn(say: &mut dyn FnMut(String)) -> Result<Vec<Row>>;

#[derive(Serialize, Deserialize)]
enum Report {
    Progress(String),
    Done(Result<Vec<Row>, String>),
}

/// Runs the part called `name` on `cpus`, with `files` unpacked and `disks` attached.
pub fn run(
    dir: &WorkDir,
    name: &str,
    cpus: u32,
    mut files: Archive,
    disks: Vec<File>,
) -> Result<Vec<Row>> {
    files.program(&dir.vmm)?;
    files.symlink(VMM, &dir.vmm);
    let busybox = output(Command::new("sh").args(["-c", "command -v busybox"]))?;
    let busybox = fs::read(busybox.trim())?;
    let mut launch = Launch::new(cpus, MEMORY);
    launch.disks = disks;
    launch.payload = vec![name.into(), busybox, files.finish()];

    let (mut emulator, link) = Host::find()?.start(launch)?;
    for line in BufReader::new(link).lines().map_while(Result::ok) {
        match serde_json::from_str(&line)? {
            Report::Progress(text) => eprintln!("bench:   {text}"),
            Report::Done(rows) => return rows.map_err(|why| anyhow!(why)),
        }
    }
    bail!("the emulated host died: {}", emulator.diagnose())
}

/// The other end of [`run`].
pub fn serve(parts: &[(&str, Part)]) -> Result<()> {
    let (port, payload) = inside::enter()?;
    let send = |report: &Report| {
        let line = serde_json::to_string(report).unwrap_or_default() + "\n";
        let _ = (&port).write_all(line.as_bytes());
    };
    let rows = unpack(payload).and_then(|name| {
        let (_, part) = parts.iter().find(|it| it.0 == name).context("no such part")?;
        part(&mut |text| send(&Report::Progress(text)))
    });
    send(&Report::Done(rows.map_err(|why| format!("{why:#}"))));
    loop {
        std::thread::park();
    }
}

/// Returns the part's name.
fn unpack(payload: Vec<Vec<u8>>) -> Result<String> {
    let [name, busybox, archive] = payload.try_into().ok().context("the payload lacks a part")?;
    ["/bench", "/tmp"].into_iter().try_for_each(fs::create_dir_all)?;
    fs::write(BUSYBOX, busybox)?;
    fs::set_permissions(BUSYBOX, PermissionsExt::from_mode(0o755))?;
    fs::write("/files", archive)?;
    let mut cpio = Command::new(BUSYBOX);
    let status =
        cpio.args(["cpio", "-idu"]).current_dir("/").stdin(File::open("/files")?).status()?;
    ensure!(status.success(), "cannot unpack the files");
    fs::remove_file("/files")?;
    std::env::set_current_dir("/bench")?;
    Ok(String::from_utf8(name)?)
}
