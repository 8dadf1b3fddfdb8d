//! Debian's kernels, unchanged. A boot takes seconds, so each serves many checks.

use std::collections::BTreeSet;
use std::fs;

use libtest_mimic::Trial;
use tprof_introspect::image::Kernel;

use crate::stacks::{assert_dd_runs_from_libc_to_the_leaf, assert_the_hottest_stacks_are_perfs};
use crate::support::{Needs, Report, Scratch, assert_has, finish, kernel, perf_record, trial};
use crate::trials;

const DD: &str = "dd if=/dev/zero of=/dev/null bs=1M count=2000";

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        names_do_not_depend_on_kaslr,
        names_and_stacks_survive_page_table_isolation,
        a_boot_is_profiled_by_name,
        a_command_has_its_streams_files_and_status,
        a_command_over_an_initrd_panics_and_leaves_the_evidence,
        an_initrd_runs_its_own_init_on_the_console,
        a_vmlinux_without_kallsyms_still_profiles,
        only_a_profile_of_a_command_skips_the_decompressor,
        a_kernel_that_is_handed_over_unpacked_keeps_its_kaslr,
        amd_15h_boots_with_no_search_for_an_agp_bridge,
    ];
    for name in ["6.1-generic", "6.12-cloud"] {
        let label = format!("names_are_the_guests_own_and_stacks_are_perfs::{name}");
        let test = move || names_are_the_guests_own_and_stacks_are_perfs(name);
        tests.push(trial(module_path!(), &label, Needs::Nothing, test));
    }
    tests
}

fn named_share(report: &Report) -> f64 {
    let unnamed = report.samples(|row| row["mode"] == "kernel" && row["symbol"] == "[unknown]");
    1.0 - unnamed / report.samples(|row| row["mode"] == "kernel")
}

/// Only a generic kernel has the driver that would search, at two exits for each of 8,192 slots.
fn amd_15h_boots_with_no_search_for_an_agp_bridge() {
    let words = "run --pmu amd-15h --copy-in /bin/busybox";
    let log = Scratch::new().linux("6.12-generic", words, "busybox dmesg").expect(0).stdout();
    assert_has(&log, "family: 0x15");
    assert!(!log.contains("AGP bridge"), "{log}");
}

fn a_boot_is_profiled_by_name() {
    let dir = Scratch::new();
    let run = dir.run_with("--profile cycles --kernel", &[&kernel("6.12-cloud")]);
    run.expect(0).prints("to init").prints("vmlinux");
    let report = dir.report("");
    assert!(report.samples_in("[decompressor]") > 0.0);
    assert!(named_share(&report) > 0.99, "{}", named_share(&report));
}

/// Profiles `script`, which runs `DD` and copies out `kallsyms`, and checks names and stacks.
fn profile_dd(name: &str, options: &str, script: &str) -> Scratch {
    let dir = Scratch::new();
    let words = format!("--cpus 2 --copy-in /usr/bin/dd --copy-in /usr/bin/nproc {options}");
    let run = dir.linux(name, &words, &format!("set -e; nproc; {script}")).expect(0);
    run.prints("2\n").says("2000+0 records out").says("cycles").says("entry point");
    assert_names_are_the_guests_own(&dir, name);
    assert_dd_runs_from_libc_to_the_leaf(&dir, name);
    dir
}

fn assert_names_are_the_guests_own(dir: &Scratch, name: &str) {
    let report = dir.report("");
    assert!(named_share(&report) >= 0.995, "{:#}", report.0);

    let listing = dir.read("kallsyms");
    let lines = listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let is_text = |kind: &str| "tTwW".contains(kind);
    // A module's symbol has the module's name as a fourth word.
    let (theirs, in_modules): (Vec<_>, Vec<_>) =
        lines.filter(|words| is_text(words[1])).partition(|words| words.len() == 3);
    let symbol =
        |words: Vec<&str>| (u64::from_str_radix(words[0], 16).unwrap(), words[2].to_owned());
    let mut theirs: BTreeSet<_> = theirs.into_iter().map(symbol).collect();
    let image = Kernel::parse(&fs::read(kernel(name)).unwrap()).unwrap();
    let stext = theirs.iter().find(|it| it.1 == "_stext").unwrap().0;
    let slide = stext - image.symbols().address_of("_stext").unwrap();
    let entries = image.kallsyms().unwrap().iter().filter(|it| is_text(&it.kind.to_string()));
    let ours: BTreeSet<_> = entries.map(|it| (it.address + slide, it.name.to_string())).collect();
    assert!(ours.len() > 40_000);
    assert_eq!(
        ours.symmetric_difference(&theirs).take(5).collect::<Vec<_>>(),
        [] as [&(u64, String); 0]
    );

    // The slide that the sampler found is the guest's own, too.
    theirs.extend(in_modules.into_iter().map(symbol));
    for row in dir.report("--by address,symbol -k --limit 50").rows() {
        let address = u64::from_str_radix(&row["address"].as_str().unwrap()[2..], 16).unwrap();
        let start = theirs.range(..(address + 1, String::new())).next_back().unwrap().0;
        let symbol = row["symbol"].as_str().unwrap();
        assert!(symbol == "[unknown]" || theirs.contains(&(start, symbol.to_owned())), "{row}");
    }
}

fn names_are_the_guests_own_and_stacks_are_perfs(name: &str) {
    let (script, options) = perf_record(&format!("-g -e cpu-clock -F 300 {DD}"));
    assert_the_hottest_stacks_are_perfs(&profile_dd(name, options, &script));
}

fn names_and_stacks_survive_page_table_isolation() {
    profile_dd("6.12-generic", "--append pti=on --copy-out /proc/kallsyms", DD);
}

/// The second boot also covers page-table isolation on this series of kernels.
fn names_do_not_depend_on_kaslr() {
    let name = "6.1-cloud";
    let with_kaslr = profile_dd(name, "--copy-out /proc/kallsyms", DD).report("-k");
    assert_ne!(with_kaslr.top_symbol(), "[unknown]");

    let dir = Scratch::new();
    let words = format!("--cpus 2 --append nokaslr --append pti=on --kernel {}", kernel(name));
    dir.run(&format!("--timeout 300 {words} -- {DD}")).expect(0).says("entry point");
    assert_eq!(with_kaslr.top_symbol(), dir.report("-k").top_symbol());
    assert_dd_runs_from_libc_to_the_leaf(&dir, name);
}

/// The kernel's virtual place, its physical one, and the start of its `vmalloc` area.
fn places(name: &str, options: &str) -> [String; 3] {
    let script = "grep -w _text /proc/kallsyms; grep 'Kernel code' /proc/iomem; \
                  echo 1 >/proc/sys/kernel/kptr_restrict; \
                  sort /proc/vmallocinfo | head -1";
    let run = Scratch::new().linux(name, &format!("-q {options}"), script).expect(0).stdout();
    let start = |line: &str| line.trim().split([' ', '-']).next().unwrap().to_owned();
    run.lines().map(start).collect::<Vec<_>>().try_into().unwrap()
}

/// Each place is one of 200 or more, so that four are all equal by chance once in 8 million runs.
fn a_kernel_that_is_handed_over_unpacked_keeps_its_kaslr() {
    let moved = [(); 4].map(|()| places("6.12-cloud", ""));
    for index in 0..3 {
        assert!(moved.iter().any(|it| it[index] != moved[0][index]), "{moved:?}");
    }
    // Linux's Documentation/arch/x86/x86_64/mm.rst, and the default CONFIG_PHYSICAL_START.
    let fixed = places("6.12-cloud", "--append nokaslr");
    assert_eq!(fixed[..2], ["ffffffff81000000", "01000000"]);
    assert!(["0xffffc90000000000", "0xffa0000000000000"].contains(&&*fixed[2]), "{fixed:?}");
}

fn only_a_profile_of_a_command_skips_the_decompressor() {
    for name in ["6.1-cloud", "6.1-generic", "6.12-cloud", "6.12-generic"] {
        let file = fs::read(kernel(name)).unwrap();
        assert!(Kernel::parse(&file).unwrap().unpack(&file, "", 0).is_some(), "{name}");
    }
    // UD2 at the 64-bit entry, which is a sector past the setup code.
    let (dir, mut file) = (Scratch::new(), fs::read(kernel("6.12-cloud")).unwrap());
    let entry = (usize::from(file[0x1f1]) + 2) * 512;
    file[entry..][..2].copy_from_slice(&[0x0f, 0x0b]);
    dir.write("broken", file);
    for (words, status) in [("monitor", 0), ("monitor --start-on boot", 123), ("run", 123)] {
        dir.run(&format!("{words} --timeout 300 --kernel broken -- true")).expect(status);
    }
}

fn a_command_has_its_streams_files_and_status() {
    let dir = Scratch::new();
    dir.write("in put/ü.txt", "brought in\n");
    dir.write(
        "script",
        r#"#!/bin/sh
        busybox cat
        exec >&2
        echo "$GREETING, $(busybox id -u) in $PWD; ${CARGO:-nothing inherited}"
        busybox cat /data/ü.txt
        busybox grep MemTotal /proc/meminfo
        busybox ip -o link show lo
        busybox mkdir -p out/deep && echo made > out/deep/file
        kill -TERM $$"#,
    );
    dir.sh("chmod +x script");
    let words = "-q --memory 5G --copy-in /bin/busybox --copy-out out:result --env GREETING=hello --workdir /srv";
    let rest = ["--copy-in", "in put:/data", "--kernel", &kernel("6.12-cloud"), "--", "./script"];
    let input: Vec<u8> =
        (0..1_000_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let run = finish(dir.vmm(words, &rest).spawn().unwrap(), &input).expect(128 + 15);
    assert!(run.bytes == input, "{} of {} bytes came back", run.bytes.len(), input.len());
    let run = run.says("hello, 0 in /srv; nothing inherited\nbrought in\n").says("UP");
    let kib = run.stderr.split("MemTotal:").nth(1).unwrap().split_whitespace().next().unwrap();
    assert!(kib.parse::<u64>().unwrap() > 4 << 20, "{kib}");
    assert_eq!(dir.read("result/deep/file"), "made\n");
    assert_eq!(dir.report("").samples_in("[decompressor]"), 0.0);
}

/// A folder with `initrd`, whose init repeats a line of its input.
fn with_initrd() -> Scratch {
    let dir = Scratch::new();
    dir.write("root/init", "#!/busybox sh\nread line\necho \"got $line\"\n/busybox poweroff -f\n");
    dir.sh("cd root; chmod +x init; cp /bin/busybox .; find . | cpio -oH newc | gzip > ../initrd");
    dir
}

/// The panic comes only if our init was laid over the initrd's files.
fn a_command_over_an_initrd_panics_and_leaves_the_evidence() {
    let script = "/busybox grep -q 'read line' /init && echo c > /proc/sysrq-trigger";
    with_initrd()
        .linux("6.1-cloud", "run --initrd initrd", script)
        .expect(123)
        .says("panicked: sysrq triggered crash")
        .says("sysrq_handle_crash")
        .says("vCPU 0 is in native_machine_emergency_restart+0x");
}

fn an_initrd_runs_its_own_init_on_the_console() {
    let dir = with_initrd();
    let child =
        dir.vmm("run --timeout 300 --initrd initrd --kernel", &[&kernel("6.1-cloud")]).spawn();
    finish(child.unwrap(), b"early input\n")
        .expect(0)
        .prints("Linux version")
        .prints("got early input");
}

fn a_vmlinux_without_kallsyms_still_profiles() {
    let dir = Scratch::new();
    let image = Kernel::parse(&fs::read(kernel("6.1-cloud")).unwrap()).unwrap();
    let entries = image.kallsyms().unwrap().iter();
    let map: String =
        entries.map(|it| format!("{:016x} {} {}\n", it.address, it.kind, it.name)).collect();
    dir.write("System.map", map);

    // Without its tokens for the digits the table cannot be recognised, yet the kernel boots.
    let mut elf = image.elf().to_vec();
    let digits = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0";
    while let Some(at) = elf.windows(digits.len()).position(|window| window == digits) {
        elf[at..at + digits.len()]
            .iter_mut()
            .filter(|byte| **byte != 0)
            .for_each(|byte| *byte = b'?');
    }
    dir.write("vmlinux", elf);
    dir.sh("zstd -1 vmlinux; gzip -1 System.map");
    let run = dir.run("--kernel vmlinux.zst").expect(0).prints("[unknown]");
    assert_has(&run.stdout(), "--symbols");
    let report = dir.report("--symbols System.map.gz");
    assert!(named_share(&report) > 0.99, "{}", named_share(&report));
}
