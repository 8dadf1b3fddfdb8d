//! Kernels that were written for other loaders and machines: Xen, and small guests that expect what
//! FreeBSD and kvm-unit-tests do.

use libtest_mimic::Trial;

use crate::support::{Needs, ROOT, Scratch, assert_has, kernel_folder};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm;
        fw_cfg_gives_the_vcpus_and_the_memory,
        a_guest_that_ignores_an_intel_model_is_told_of_a_real_cpu,
    ];
    tests.extend(trials![Needs::Nothing;
        freebsd_gets_its_metadata_and_has_tasks_and_stacks_through_traps,
        a_raw_arm_image_and_its_elf_run_with_names_and_report_a_status,
        xen_passes_its_watchdog_test_and_is_named_from_its_debug_package,
    ]);
    tests
}

fn fw_cfg_gives_the_vcpus_and_the_memory() {
    let dir = Scratch::new();
    dir.bare_metal("fw_cfg", "");
    let run = dir.run("run --kernel fw_cfg --cpus 3 --memory 5G").expect(0);
    assert_eq!(run.stdout(), format!("QEMU cpus 3 memory {} files 0", 5_u64 << 30));
}

fn a_guest_that_ignores_an_intel_model_is_told_of_a_real_cpu() {
    let dir = Scratch::new();
    dir.bare_metal("fw_cfg", "");
    dir.run("run --kernel fw_cfg --pmu intel").expect(0).says("--pmu intel-v4,cpu=0x6-0x5e");
    let run = dir.run("run --kernel fw_cfg --pmu intel,cpu=6-0x60").expect(0);
    assert!(!run.stderr.contains("cpu="), "{}", run.stderr);
}

fn freebsd_gets_its_metadata_and_has_tasks_and_stacks_through_traps() {
    let (dir, from) = (Scratch::new(), format!("{ROOT}/tests/guests/freebsd"));
    dir.sh(&format!(
        "cc @'{ROOT}/guest-images/bare/flags' -I '{ROOT}/guest-images/bare' -mcmodel=kernel \
         -Wl,--build-id=none -T '{from}/link.ld' '{from}/entry.S' '{from}/kernel.c' -o kernel
         elfedit --output-osabi FreeBSD kernel; truncate -s 512 a b"
    ));
    dir.write("root", "a root\0");
    let words = "monitor --kernel kernel --initrd root --virtio mmio --disk a --disk b --append";
    let append = "-sv hint.uart.0.irq=3 two='a b'";
    let run = dir.run_with(words, &[append]).expect(123).says("panicked: the test is over");
    let console = run.stdout();
    for line in [
        "type elf kernel\nsymbols\n",
        "<vfs.root.mountfrom=ufs:/dev/md0>",
        "<hint.uart.0.irq=3>\n<two=a b>",
        "<virtio_mmio.device=4K@0xd0000000:5>\n<virtio_mmio.device_1=4K@0xd0001000:6>",
        // Serial, verbose and single-user; and 512 MiB less the first.
        "howto 1802\nkernend\nlast ram 1ff00000\n",
        "type md_image\ndisk a root\n",
    ] {
        assert_has(&console, line);
    }
    assert!(!console.contains("irq=4"), "{console}");

    let folded = dir.run("analyze --format folded").expect(0).stdout();
    assert_has(&folded, "first;btext_[k];start_[k];faulting_[k];Xill_[k];trap_[k];spin_[k] ");
    assert_has(&folded, "[unknown];Xfast_syscall_[k];amd64_syscall_[k];spin_[k] ");
    let tasks = dir.report("--by comm,pid,tid,symbol");
    let is_second = |row: &serde_json::Value| {
        row["comm"] == "nineteen_characters" && row["pid"] == 8 && row["tid"] == 100_008
    };
    assert!(tasks.samples(|row| is_second(row) && row["symbol"] == "spin") > 0.0, "{:#}", tasks.0);
    dir.run("analyze").expect(0).prints("kernel (1.0-TEST)");
}

fn a_raw_arm_image_and_its_elf_run_with_names_and_report_a_status() {
    let (dir, from) = (Scratch::new(), format!("{ROOT}/tests/guests/arm/headerless"));
    dir.sh(&format!(
        "aarch64-linux-gnu-gcc -nostdlib -pie -Wl,--build-id=none -T '{from}.ld' '{from}.S' -o elf
         aarch64-linux-gnu-objcopy -O binary elf raw"
    ));
    for (words, counters) in [("raw --symbols elf", 3), ("elf", 0)] {
        let pmu = format!("--pmu armv8,counters={counters}");
        dir.run(&format!("monitor --timeout 200 {pmu} --kernel {words}")).expect(counters);
        assert_eq!(dir.report("-k").top_symbol(), "spin");
    }
}

/// The module is no kernel, but Xen tests its watchdog before it looks at that.
fn xen_passes_its_watchdog_test_and_is_named_from_its_debug_package() {
    let (dir, xen) = (Scratch::new(), kernel_folder("xen"));
    let [kernel, symbols] = ["xen.gz", "xen-syms"].map(|it| xen.join(it).display().to_string());
    dir.write("dom0", [0; 4096]);
    for pmu in ["intel", "amd"] {
        let words = format!("monitor --timeout 200 --pmu {pmu} --pmu-check=deny --initrd dom0");
        let append = "console=com1 com1=115200 no-real-mode noreboot watchdog loglvl=all";
        let passed = "Testing NMI watchdog on all CPUs: ?ok";
        let rest = ["--kernel", &kernel, "--append", append, "--pass-on", passed];
        dir.run_with(&words, &rest).expect(0).says("pmu-check: no finding");
    }
    let report = dir.report(&format!("-k --symbols {symbols}"));
    let is_xens = |row: &serde_json::Value| row["object"] == "xen.gz";
    let named = report.samples(|row| is_xens(row) && row["symbol"] != "[unknown]");
    assert!(named > 0.9 * report.samples(|row| row["mode"] == "kernel"), "{:#}", report.0);
    assert!(report.samples_in("wait_for_nmis") > 0.0, "{:#}", report.0);
}
