//! The machine, as small guests see it.

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, ROOT, Scratch, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        the_exit_port_gives_the_status,
        power_off_and_reset_are_orderly,
        a_guest_that_halts_for_good_is_a_crash,
        a_triple_fault_is_a_crash,
        a_jump_out_of_ram_is_a_crash,
        kvms_failure_is_reported_with_its_reason,
        a_timeout_keeps_the_profile_and_says_where_the_guest_was,
        console_input_arrives_whole,
        a_reader_that_stalls_cannot_keep_us_from_ending,
        a_closed_pipe_ends_the_run_quietly,
        segments_are_mapped_where_they_are_linked,
    ]
}

fn ending(function: &str, words: &str) -> Finished {
    let dir = Scratch::new();
    dir.bare_metal("endings", &format!("-DEND={function}"));
    dir.run(&format!("{words} --kernel endings")).prints("last words")
}

fn the_exit_port_gives_the_status() {
    ending("exit_with_42", "run").expect(42);
    ending("exit_with_42", "run --accel emulated").expect(42).says("emulated host");
}

fn power_off_and_reset_are_orderly() {
    ending("power_off", "run").expect(0);
    ending("reset", "run").expect(0);
}

fn a_guest_that_halts_for_good_is_a_crash() {
    ending("halt_for_good", "run --cpus 2")
        .expect(123)
        .says("halted with interrupts off")
        .says("vCPU 0 is halted in halt_for_good+0x")
        .says("cr3 ");
}

fn a_triple_fault_is_a_crash() {
    ending("fault_with_no_idt", "run").expect(123).says("vCPU 0 triple-faulted");
}

fn a_jump_out_of_ram_is_a_crash() {
    ending("jump_out_of_ram", "run").expect(123).says("0xd0000000");
}

fn kvms_failure_is_reported_with_its_reason() {
    ending("checksum_a_device", "run")
        .expect(125)
        .says("KVM_EXIT_INTERNAL_ERROR, suberror 1 (emulation failed)")
        .says("vCPU 0 is in checksum_a_device+0x");
}

fn a_timeout_keeps_the_profile_and_says_where_the_guest_was() {
    let run = ending("spin_for_good", "--timeout 1");
    run.expect(124).says("vCPU 0 is in spin_for_good+0x").prints("spin_for_good");
}

fn console_input_arrives_whole() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=shout");
    let text = "many times the size of the fifo, ".repeat(100) + ".";
    let run = finish(dir.vmm("run --kernel endings", &[]).spawn().unwrap(), text.as_bytes());
    run.expect(0).prints(&text.to_uppercase());
}

fn a_reader_that_stalls_cannot_keep_us_from_ending() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=flood");
    let (_reader, writer) = std::io::pipe().unwrap();
    rustix::pipe::fcntl_setpipe_size(&writer, 4096).unwrap();
    let child = dir.vmm("run --kernel endings --timeout 2", &[]).stdout(writer).spawn().unwrap();
    finish(child, b"").expect(124).says("the timeout ran out; gave up on output");
}

fn a_closed_pipe_ends_the_run_quietly() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=spin_for_good");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let child = dir.vmm("--kernel endings --timeout 100", &[]).stdout(writer).spawn().unwrap();
    finish(child, b"").expect(0);
    assert_eq!(dir.report("").0["complete"], true);
}

fn segments_are_mapped_where_they_are_linked() {
    let dir = Scratch::new();
    dir.write("link.ld", "SECTIONS { .text 0xffffffff80001000 : AT(2M) { *(.text) } }");
    let source = format!("{ROOT}/tests/guests/higher_half.S");
    dir.sh(&format!(
        "cc -nostdlib -static -no-pie -Wl,--build-id=none -T link.ld '{source}' -o high"
    ));
    dir.run("run --kernel high").expect(7);
}
