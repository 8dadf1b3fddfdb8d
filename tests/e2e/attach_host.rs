//! Runs a script as root on the emulated host, where it can start a VM and attach to it.

use std::fs;
use std::path::Path;

use tprof_emulated_host::{Arm64, Host, Launch, command};
use tprof_guest_images::initramfs::Archive;
use tprof_guest_images::modules::Tree;

use crate::support::{Arm, ROOT, Scratch, kernel, kernel_folder};

const MEMORY: u64 = 4 << 30;
const FIRMWARE: [&str; 3] = ["bios-256k.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

fn add_source(archive: &mut Archive, path: &str, name: &str) {
    archive.file(path, 0o755, fs::read(format!("{ROOT}/tests/guests/attach/{name}")).unwrap());
}

/// The guest's files: a shell, `dd`, `shares`, the driver of its disk, and `more`.
fn initrd(dir: &Scratch, name: &str, more: &[&str]) -> Vec<u8> {
    let mut archive = Archive::new();
    add_source(&mut archive, "/init", "init");
    for program in ["/bin/busybox", "/usr/bin/dd"].iter().chain(more) {
        archive.program(program).unwrap();
    }
    dir.program("shares", "");
    archive.file("/bin/shares", 0o755, fs::read(dir.path("shares")).unwrap());
    let tree = Tree::open(&kernel_folder(name).join("modules")).unwrap();
    for (index, module) in
        tree.resolve(&["virtio_pci", "virtio_blk"], &[]).unwrap().into_iter().enumerate()
    {
        archive.file(format!("/modules/{index}"), 0o644, module.elf);
    }
    archive.dir("/dev", 0o755);
    archive.char_device("/dev/console", 5, 1);
    archive.finish()
}

/// Adds the emulated host's own QEMU as `qemu`, be that installed or unpacked by `tools/setup`.
fn add_qemu(archive: &mut Archive, dir: &Scratch, launcher: &Path) {
    let unpacked = launcher.with_file_name("root");
    let root = if unpacked.is_dir() { unpacked.to_str().unwrap() } else { "" };
    let libraries =
        format!("LD_LIBRARY_PATH='{root}/usr/lib/x86_64-linux-gnu:{root}/lib/x86_64-linux-gnu'");
    let program = format!("{root}/usr/bin/qemu-system-x86_64");
    let needed =
        dir.sh(&format!("{libraries} ldd '{program}' | awk '$2 == \"=>\" {{ print $3 }}'"));
    for path in needed.lines().chain([program.as_str()]).map(Path::new) {
        archive.file(
            Path::new("/qemu").join(path.file_name().unwrap()),
            0o755,
            fs::read(path).unwrap(),
        );
    }
    for name in FIRMWARE {
        let read = |folder| fs::read(format!("{root}/usr/share/{folder}/{name}")).ok();
        archive.file(
            format!("/qemu/{name}"),
            0o644,
            read("qemu").or_else(|| read("seabios")).unwrap(),
        );
    }
    archive.file(
        "/bin/qemu",
        0o755,
        "#!/bin/sh\nLD_LIBRARY_PATH=/qemu exec /qemu/qemu-system-x86_64 -L /qemu \"$@\"",
    );
}

/// Runs `script` after `tests/guests/attach/host.sh`, and returns its working directory. Its guests
/// have the kernel `name`, and `programs` of this machine.
pub fn run_script(name: &str, programs: &[&str], script: &str) -> Scratch {
    let (dir, host, mut files) = (Scratch::new(), Host::find().unwrap(), Archive::new());
    for program in ["/bin/busybox", "/usr/bin/dd"] {
        files.program(program).unwrap();
    }
    files.file("/guest/initrd", 0o644, initrd(&dir, name, programs));
    add_qemu(&mut files, &dir, host.qemu());
    let vmm = env!("CARGO_BIN_EXE_tprof-vmm");
    run(dir, &host, (Launch::new(2, MEMORY), files), [vmm, &kernel(name)], script)
}

/// The same on the arm64 host, with our own VMM alone. This builds all of `tprof-vmm` for it.
pub fn run_script_on_arm64(script: &str) -> Scratch {
    let (dir, mut files, mut launch) = (Scratch::new(), Archive::new(), Launch::new(1, MEMORY / 2));
    let build = "build --locked -p tprof-vmm -p tprof-emulated-host --bins --message-format json";
    let built = dir.sh(&format!("'{ROOT}/tools/cross' {build}"));
    let built =
        built.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let built: Vec<_> =
        built.filter_map(|it| Some(it["executable"].as_str()?.to_owned())).collect();
    let program = |name| built.iter().find(|it| it.ends_with(name)).unwrap();
    let busybox = kernel_folder("").with_file_name("roots/arm64/bin/busybox");
    files.file("/bin/busybox", 0o755, fs::read(busybox).unwrap());
    launch.program = Some(fs::read(program("/tprof-on-arm64")).unwrap());
    let host = Host::find_arm64(Arm64::from_environment().unwrap()).unwrap();
    run(dir, &host, (launch, files), [program("/tprof-vmm"), &Arm::Bits64.kernel()], script)
}

fn run(
    dir: Scratch,
    host: &Host,
    (mut launch, mut files): (Launch, Archive),
    [vmm, kernel]: [&str; 2],
    script: &str,
) -> Scratch {
    // Its own folder may be closed to other users.
    files.file("/bin/tprof-vmm", 0o755, fs::read(vmm).unwrap());
    files.file("/guest/vmlinuz", 0o644, fs::read(kernel).unwrap());
    add_source(&mut files, "/host.sh", "host.sh");
    launch.files = files.finish();
    let (script, mut output) = (format!(". /host.sh\n{script}"), Vec::new());
    let words = ["/bin/busybox", "timeout", "1800", "/bin/busybox", "sh", "-c", &script];
    let (status, results) = command::run(host, launch, &words, &mut output).unwrap();
    dir.write("results", results);
    dir.sh("tar -xf results");
    let output = String::from_utf8_lossy(&output);
    print!("{output}");
    assert_eq!(status, 0, "{output}");
    dir
}
