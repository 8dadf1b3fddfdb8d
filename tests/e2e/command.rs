//! How a command starts and ends under the built-in init.

use libtest_mimic::Trial;

use crate::support::{Arm, Needs, Scratch, finish, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_short_commands_profile_has_none_of_the_boot,
        a_short_commands_profile_has_none_of_the_arm64_boot,
        no_input_is_lost_with_the_page_of_a_reply,
    ]
}

/// Profiles a command that only sleeps, so that whatever the boot has left would run.
fn assert_the_boot_is_left_out(dir: &Scratch, kernel: &str) {
    let words = "monitor -F 4000 --cpus 2 --timeout 400 --kernel";
    dir.run_with(words, &[kernel, "--", "./nap"]).expect(0);
    let stacks = dir.run("analyze --format folded").expect(0).stdout();
    for work in ["cryptomgr_test", "do_execveat_common", "wait_until_idle", "release_task"] {
        assert!(!stacks.contains(work), "{work}:\n{stacks}");
    }
    assert!(dir.report("").number("duration_ns") >= 300e6);
}

fn a_short_commands_profile_has_none_of_the_boot() {
    let dir = Scratch::new();
    dir.program("nap", "-static");
    assert_the_boot_is_left_out(&dir, &kernel("6.12-cloud"));
}

fn a_short_commands_profile_has_none_of_the_arm64_boot() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "nap", "");
    assert_the_boot_is_left_out(&dir, &Arm::Bits64.kernel());
}

fn no_input_is_lost_with_the_page_of_a_reply() {
    let dir = Scratch::new();
    dir.program("missing_page", "");
    let input: Vec<u8> = (0..250_000u32).flat_map(u32::to_le_bytes).collect();
    let rest = [&kernel("6.1-cloud"), "--", "./missing_page"];
    let child = dir.vmm("run --timeout 300 --kernel", &rest).spawn().unwrap();
    assert_eq!(finish(child, &input).expect(0).stdout(), "0 words were lost\n");
}
