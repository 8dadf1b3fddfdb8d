//! Multiboot, PVH and the MP table.

use libtest_mimic::Trial;

use crate::support::{Needs, ROOT, Scratch, assert_has};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm;
        every_form_of_multiboot_image_is_handed_the_same,
        pvh_is_chosen_by_its_note_or_by_name,
        the_mp_table_lists_the_most_vcpus,
        an_elf32_wrapper_has_names_and_stacks_wherever_it_is_linked,
        a_32_bit_kernel_has_names,
        a_flat_image_takes_its_names_from_a_symbol_file,
        a_bzimage_of_another_kind_has_no_names_and_no_whole_stack,
    ];
    tests.extend(trials![Needs::Nothing;
        a_32_bit_kernel_at_3_gib_has_names,
        what_cannot_be_started_is_refused_by_name,
    ]);
    tests
}

const ELF32: &str = "objcopy -O elf32-i386 kernel";
const ELF64: &str = "objcopy -O elf64-x86-64 kernel";
const FLAT: &str = "cp kernel kernel.elf; objcopy -O binary kernel";
const WITH_ADDRESSES: &str = "-DMULTIBOOT=0x10003";

/// Builds `NAME.c` as `kernel`, linked `base` above where it is loaded.
fn build(name: &str, bits: u32, base: u64, flags: &str) -> Scratch {
    let (dir, from) = (Scratch::new(), format!("{ROOT}/tests/guests/boot"));
    dir.sh(&format!(
        "cc @'{ROOT}/guest-images/bare/flags' -m{bits} {flags} -Wl,--build-id=none \
         -Wl,--defsym,BASE={base:#x} -T '{from}/link.ld' '{from}/start{bits}.S' '{from}/{name}.c' \
         -o kernel"
    ));
    dir
}

/// 4 GiB of RAM lie around a hole from 3 to 4 GiB.
const MACHINE: &str = "--memory 4G --cpus 2 --append quiet --initrd first --boot-module second";
const MODULES_MEMORY_AND_CPUS: &str = "\
module [A=1] first
module [B=22] second
memory 0+9fc00 type 1
memory c0000+40000 type 2
memory 100000+bff00000 type 1
memory 100000000+40000000 type 1
cpu 0 flags 3
cpu 1 flags 1
ioapic fec00000
";

fn handed(dir: &Scratch, words: &str) -> String {
    dir.write("first", "A=1");
    dir.write("second", "B=22");
    dir.run(&format!("run --kernel kernel {MACHINE} {words}")).expect(0).stdout()
}

fn every_form_of_multiboot_image_is_handed_the_same() {
    // 639 KiB, and 3 GiB less 1 MiB in KiB.
    let head = "loader tprof-vmm\nlower 27f upper 2ffc00\narguments kernel quiet\n";
    for (flags, convert) in
        [("-DMULTIBOOT=3", ELF32), ("-DMULTIBOOT=3", ELF64), (WITH_ADDRESSES, FLAT)]
    {
        let dir = build("handed", 32, 0, flags);
        dir.sh(convert);
        assert_eq!(handed(&dir, ""), [head, MODULES_MEMORY_AND_CPUS].concat(), "{convert}");
    }
}

fn pvh_is_chosen_by_its_note_or_by_name() {
    let expected = ["pvh\narguments quiet\n", MODULES_MEMORY_AND_CPUS].concat();
    let only = build("handed", 32, 0, "-DPVH");
    assert_eq!(handed(&only, ""), expected);
    only.sh(ELF64);
    assert_eq!(handed(&only, ""), expected);

    let both = build("handed", 32, 0, "-DPVH -DMULTIBOOT=3");
    assert_has(&handed(&both, ""), "loader tprof-vmm");
    assert_eq!(handed(&both, "--boot pvh"), expected);
}

fn the_mp_table_lists_the_most_vcpus() {
    let run = build("handed", 32, 0, "-DPVH").run("run --kernel kernel --cpus 254");
    assert_eq!(run.expect(0).prints("cpu fd flags 1").stdout().matches("cpu ").count(), 254);
}

fn an_elf32_wrapper_has_names_and_stacks_wherever_it_is_linked() {
    for base in [0, 0xffff_ffff_8000_0000, 0xffff_8000_0000_0000] {
        let dir = build("spin", 64, base, "-DMULTIBOOT=3 -mcmodel=large -fomit-frame-pointer -g");
        dir.sh(ELF32);
        dir.run("--kernel kernel").expect(0);
        let stack = "start64_[k];main_[k];outer_[k];inner_[k] ";
        dir.run("analyze --format folded").expect(0).prints(stack);
        dir.run("analyze --by line").expect(0).prints("spin.c:");
    }
}

fn hottest(dir: &Scratch, words: &str) -> String {
    dir.run(&format!("--kernel kernel {words}")).expect(0);
    dir.report("-k").top_symbol().to_owned()
}

fn a_32_bit_kernel_has_names() {
    assert_eq!(hottest(&build("spin", 32, 0, "-DMULTIBOOT=3"), ""), "inner");
}

/// A KVM without hardware support may refuse 32-bit paging.
fn a_32_bit_kernel_at_3_gib_has_names() {
    let dir = build("spin", 32, 3 << 30, "-DMULTIBOOT=3 -DPAE");
    dir.run("--kernel kernel --accel emulated").expect(0);
    assert!(dir.report("").samples_in("inner") > 0.0);
}

fn a_flat_image_takes_its_names_from_a_symbol_file() {
    let dir = build("spin", 32, 0, WITH_ADDRESSES);
    dir.sh(FLAT);
    assert_eq!(hottest(&dir, "--symbols kernel.elf"), "inner");
}

fn a_bzimage_of_another_kind_has_no_names_and_no_whole_stack() {
    let dir = Scratch::new();
    dir.sh(&format!(
        "cc -c '{ROOT}/tests/guests/boot/bzimage.S'; objcopy -O binary -j .text bzimage.o kernel"
    ));
    dir.run("monitor --kernel kernel --accel kvm").expect(123);
    let report = dir.report("-k");
    let all = report.samples(|_| true);
    assert!(all > 0.0 && report.samples_in("[unknown]") == all, "{:#}", report.0);
    assert_eq!(report.number("kernel_stacks_cut"), report.number("kernel_stacks"));
}

fn what_cannot_be_started_is_refused_by_name() {
    for (flags, convert, words, cause) in [
        ("-DMULTIBOOT_2", ELF32, "", "Multiboot 2"),
        ("-DMULTIBOOT_2", ELF64, "", "Multiboot 2"),
        ("-DMULTIBOOT_2", FLAT, "", "Multiboot 2"),
        ("", ELF32, "", "no Multiboot header or PVH note"),
        ("-DMULTIBOOT=3", FLAT, "", "flag 16"),
        ("-DMULTIBOOT=8", ELF32, "", "undefined flags"),
        ("-DMULTIBOOT=3 -DPVH", ELF32, "--boot elf", "it offers --boot multiboot or pvh"),
    ] {
        let dir = build("spin", 32, 0, flags);
        dir.sh(convert);
        dir.run(&format!("run --kernel kernel {words}")).expect(125).says(cause);
    }
}
