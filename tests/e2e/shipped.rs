//! Kernels and symbol files as they are shipped: compressed whole, or in a UKI.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Arm, Needs, Scratch, assert_has, kernel, kernel_folder};
use crate::trials;

const COMPRESSORS: [&str; 8] =
    ["gzip", "xz", "xz --format=lzma", "zstd", "lz4", "lz4 -l", "bzip2", "lzop"];
const SAYS: &str = r#"-DTEXT='"hello"' -DEND='exit_guest(7)'"#;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm; a_packed_elf_boots_and_a_packed_symbol_file_names];
    tests.extend(trials![Needs::Nothing;
        a_packed_file_that_is_a_bomb_or_cut_is_refused,
        an_arm64_uki_takes_a_command_into_its_initrd_on_request,
        a_uki_boots_its_initrd_with_its_command_line,
        a_ukis_command_has_the_hosts_software_and_its_modules_get_lines,
    ]);
    tests
}

fn a_packed_elf_boots_and_a_packed_symbol_file_names() {
    let dir = Scratch::new();
    dir.bare_metal("says", SAYS);
    dir.bare_metal("busy", "-g");
    dir.sh("strip busy -o stripped; nm busy >listing; mkdir folder");
    dir.run("monitor --kernel stripped --cpus 2 --timeout 1").expect(124);
    let expected = ["busy", "listing"].map(|it| dir.report(&format!("--symbols {it}")).0);
    assert_has(&expected[1].to_string(), "\"hot\"");
    for pack in COMPRESSORS {
        dir.sh(&format!("{pack} <says >kernel; {pack} <busy >elf; {pack} <listing >folder/map"));
        dir.run("run --kernel kernel").expect(7).prints("hello");
        for (path, expected) in
            [("elf", 0), ("folder/map", 1), ("folder", 1)].map(|it| (it.0, &expected[it.1]))
        {
            assert_eq!(&dir.report(&format!("--symbols {path}")).0, expected, "{pack} {path}");
        }
    }
    dir.sh("{ head -c 999 busy | gzip; tail -c +1000 busy | gzip; } >two-streams");
    assert_eq!(dir.report("--symbols two-streams").0, expected[0]);
}

fn a_packed_file_that_is_a_bomb_or_cut_is_refused() {
    let dir = Scratch::new();
    dir.bare_metal("says", SAYS);
    dir.sh("{ cat says; head -c 90M /dev/zero; } | zstd -1 >bomb; gzip <says | head -c -99 >cut
        lz4 <says | head -c -8 >unended; gzip <says >many; : | gzip >empty
        for i in $(seq 11); do cat empty empty >two; mv two empty; done; cat empty >>many");
    dir.sh("truncate -s 90M zeros; objcopy --add-section .debug_str=zeros says large
        objcopy --compress-debug-sections large; gzip <large >twice");
    for option in ["--kernel", "--symbols"] {
        for bomb in ["bomb", "many", "twice"] {
            dir.run(&format!("{option} {bomb}")).expect(125).says("64 MiB plus 32 times its size");
        }
        dir.run(&format!("{option} cut")).expect(125).says("gzip payload is corrupt");
        dir.run(&format!("{option} unended")).expect(125).says("lz4 payload is corrupt");
    }
}

/// The prefix of binutils, their name for an EFI program, and BusyBox.
type Tools<'a> = (&'a str, &'a str, &'a str);
const X86: Tools<'_> = ("", "pei-x86-64", "/bin/busybox");

/// Makes `uki.efi`, whose initrd prints the command line and powers off.
fn uki(dir: &Scratch, kernel: &str, (tools, format, busybox): Tools<'_>) {
    let init = "#!/busybox sh\n/busybox mount -t proc p /proc
        echo \"init has $(/busybox cat /proc/cmdline)\"; /busybox poweroff -f\n";
    dir.write("root/init", init);
    dir.write("cmdline", "root=UUID=12 ro console=tty0 panic=0 quiet from=uki\n\0");
    dir.sh(&format!(
        "cp '{busybox}' root; chmod +x root/init; mkdir root/proc
        (cd root; find . | cpio -o -H newc --quiet) >initrd
        echo nop | {tools}as -o stub.o; {tools}ld -e 0 stub.o -o stub
        {tools}objcopy -O {format} stub stub.efi
        {tools}objcopy --add-section .cmdline=cmdline --change-section-vma .cmdline=0x1000000 \
            --add-section .initrd=initrd --change-section-vma .initrd=0x2000000 \
            --add-section .linux='{kernel}' --change-section-vma .linux=0x3000000 stub.efi uki.efi"
    ));
}

fn an_arm64_uki_takes_a_command_into_its_initrd_on_request() {
    let (dir, busybox) = (Scratch::new(), kernel_folder("../roots/arm64").join("bin/busybox"));
    let tools = ("aarch64-linux-gnu-", "pei-aarch64-little", busybox.to_str().unwrap());
    uki(&dir, &Arm::Bits64.kernel(), tools);
    let words = "run --kernel uki.efi --initrd uki.efi --timeout 400 -- cat /proc/cmdline /init";
    dir.run(words).expect(0).prints(" from=uki\n#!/busybox sh");
}

fn a_uki_boots_its_initrd_with_its_command_line() {
    let dir = Scratch::new();
    uki(&dir, &kernel("6.1-cloud"), X86);
    dir.run("monitor --kernel uki.efi --symbols uki.efi --append from=user --timeout 300")
        .expect(0)
        .prints("init has console=ttyS0 ")
        .prints(" root=UUID=12 ro quiet from=uki from=user");
    assert!(
        dir.report("").samples(|row| row["symbol"] != "[unknown]" && row["object"] == "vmlinux")
            > 0.0
    );

    dir.write("cut", &fs::read(dir.path("uki.efi")).unwrap()[..4 << 20]);
    dir.run("--kernel cut").expect(125).says("truncated");
}

/// Debian's module has no DWARF, so its debug file is made up: function N of `nm` is on line N.
fn a_ukis_command_has_the_hosts_software_and_its_modules_get_lines() {
    let (dir, folder) = (Scratch::new(), kernel_folder("6.12-cloud"));
    uki(&dir, &kernel("6.12-cloud"), X86);
    std::os::unix::fs::symlink(folder.join("modules"), dir.path("modules")).unwrap();
    dir.sh("xz -dc modules/kernel/lib/raid6/raid6_pq.ko.xz >stripped");
    let listing = dir.sh("nm -S stripped | grep -i '^.\\{33\\} t '");
    let mut source = ".section .modinfo\n.file 1 \"raid.c\"\n".to_owned();
    for (number, line) in (1..).zip(listing.lines()) {
        let (size, name) = (&line[17..33], &line[36..]);
        source += &format!(
            ".section .text.{number},\"ax\"\n.type {name},@function\n{name}:\n.loc 1 {number}\n\
             nop\n.org {name}+0x{size}\n.size {name},0x{size}\n"
        );
    }
    dir.write("raid.s", source);
    dir.sh("cc -c -g raid.s -o raid6_pq.ko");

    let words = "record -g --kernel uki.efi --symbols raid6_pq.ko --timeout 300 sh -c";
    let run = dir.run_with(words, &["cat /proc/cmdline; test ! -e /busybox && modprobe raid6_pq"]);
    assert!(!run.expect(0).prints(" from=uki").stdout().contains("root="));
    let report = dir.report("--by symbol,line");
    let rows: Vec<_> = report.rows().iter().filter(|row| row["object"] == "raid6_pq").collect();
    assert!(!rows.is_empty());
    for row in rows {
        let line = row["line"].as_u64().unwrap_or_else(|| panic!("{row}"));
        let listed = listing.lines().nth(usize::try_from(line).unwrap() - 1).unwrap();
        assert_eq!(row["symbol"], listed[36..]);
    }

    // The module's build id was read from the guest.
    dir.sh("mkdir same other; id=$(readelf -n stripped | sed -n 's/.*Build ID: //p')
        ld -r --build-id=0x$id raid6_pq.ko -o same/raid6_pq.ko
        ld -r --build-id raid6_pq.ko -o other/raid6_pq.ko");
    dir.run("analyze --symbols same/raid6_pq.ko").expect(0);
    dir.run("analyze --symbols other/raid6_pq.ko").expect(125).says("its build id differs");
}
