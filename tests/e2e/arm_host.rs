//! The emulated arm64 host, and commands on it.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Arm, Needs, Scratch, finish, kernel_folder, wants_full_matrix};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        a_linux_command_has_its_streams_files_disk_and_status,
        what_is_for_another_architecture_is_refused,
        a_missing_or_foreign_build_is_refused_with_the_cure,
    ];
    if wants_full_matrix() {
        tests.extend(trials![Needs::Nothing;
            linux_boots_on_the_oldest_kind_of_host,
            a_32_bit_linux_command_has_a_disk,
        ]);
    }
    tests
}

fn with_kernel() -> Scratch {
    let dir = Scratch::new();
    std::os::unix::fs::symlink(Arm::Bits64.kernel(), dir.path("Image")).unwrap();
    dir
}

fn a_linux_command_has_its_streams_files_disk_and_status() {
    let dir = with_kernel();
    let modules = Arm::Bits64.kernel().replace("vmlinuz", "modules");
    dir.sh("gzip -1 <Image >Image.gz; printf 'on disk' >disk; truncate -s 1M disk");
    dir.write("in", "copied");
    let script = "uname -m; cat; head -c 7 /dev/vda >&2; tr a-z A-Z <in >out
        printf written | dd of=/dev/vda bs=512 seek=1 conv=fsync 2>/dev/null; exit 42";
    let words = "run --timeout 400 --kernel Image.gz --disk disk,rw \
                 --copy-in in --copy-out out";
    let mut command = dir.vmm(words, &["--modules", &modules, "--", "sh", "-c", script]);
    let input: Vec<u8> = (0..=u8::MAX).cycle().take(100_000).collect();
    let run = finish(command.spawn().unwrap(), &input).expect(42);
    assert!(run.bytes == [b"aarch64\n", input.as_slice()].concat(), "{}", run.stdout());
    assert!(run.stderr.ends_with("on disk"), "{}", run.stderr);
    assert_eq!(dir.read("out"), "COPIED");
    assert_eq!(&dir.read("disk")[512..519], "written");
}

fn what_is_for_another_architecture_is_refused() {
    let dir = with_kernel();
    dir.sh("cp /bin/true x86");
    for (words, status, cause) in [
        ("--kernel Image -- ./x86", 126, "is built for x86, and the guest is arm64"),
        ("--kernel Image --accel kvm", 125, "cannot run an Arm guest"),
        ("--kernel Image --pmu intel", 125, "try --pmu armv8"),
        ("--kernel Image --pmu armv7", 125, "try --pmu armv8"),
        ("--pmu armv8", 125, "try --pmu intel"),
    ] {
        let run = dir.run(words).expect(status).says(cause);
        assert_eq!(run.stderr.lines().count(), 1, "{words}");
    }
    dir.on_arm_host("pmu=on").run("--kernel Image").expect(125).says("TPROF_ARM_HOST");
}

fn a_missing_or_foreign_build_is_refused_with_the_cure() {
    let dir = with_kernel();
    dir.run("doctor").prints("yes  arm64 host").prints("yes  aarch64 build");

    fs::create_dir(dir.path("tprof-vmm")).unwrap();
    let kernels = kernel_folder("");
    std::os::unix::fs::symlink(kernels, dir.path("tprof-vmm/kernels")).unwrap();
    dir.sh(&format!("cp '{}' copy", env!("CARGO_BIN_EXE_tprof-vmm")));
    let run_copy = || {
        let mut command = dir.command(dir.path("copy"));
        command.args(["--kernel", "Image"]).env("XDG_CACHE_HOME", dir.path(""));
        finish(command.spawn().unwrap(), b"").expect(125).says("tools/setup --arm")
    };
    run_copy().says("neither beside this program nor in the cache");
    dir.write("tprof-vmm-arm/engine", "(link of tprof-vmm 0.0.1)");
    run_copy().says("is not of release");
}

fn linux_boots_on_the_oldest_kind_of_host() {
    let dir = Scratch::new().on_arm_host("no-pmu,nvhe,gicv2");
    let script = "grep -c ^processor /proc/cpuinfo; cat /proc/interrupts";
    dir.arm_linux(Arm::Bits64, "run --cpus 2", script).expect(0).prints("2\n").prints("GIC-0");
}

fn a_32_bit_linux_command_has_a_disk() {
    let dir = Scratch::new();
    dir.sh("printf 'on disk' >disk; truncate -s 1M disk");
    let run = dir.arm_linux(Arm::Bits32, "run --disk disk", "uname -m; head -c 7 /dev/vda");
    assert_eq!(run.expect(0).stdout(), "armv7l\non disk");
}
