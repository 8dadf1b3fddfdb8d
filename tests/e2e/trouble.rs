//! The guest kernel's own trouble.

use std::fs;

use libtest_mimic::Trial;
use serde_json::Value;

use crate::support::{Needs, Scratch, assert_has, kernel, kernel_folder};
use crate::trials;

const KERNEL: &str = "6.1-cloud";
const FALSE_OOPS: &str = "Oops: 0002 [#1] SMP";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_warning_and_a_taint_reach_the_user_the_heading_and_the_json,
        an_oops_in_another_task_fails_the_run,
        a_command_that_is_killed_for_memory_is_told_the_cure,
        a_lockup_is_told_although_init_never_runs_again,
        an_own_inits_console_tells_of_a_warning_and_its_echo_of_no_oops,
    ]
}

/// A folder with modules that misbehave as they are loaded, made without the kernel's headers:
/// three bytes of a stock module's init function are replaced, and its signature is dropped.
fn with_modules() -> Scratch {
    const CALL_THEN_MOVE: &[u8] = b"\xe8\0\0\0\0\x48\xc7\xc6";
    let (dir, stock) = (Scratch::new(), kernel_folder(KERNEL).join("modules/kernel/fs/nls"));
    dir.sh(&format!("objcopy '{}/nls_ascii.ko' unsigned.ko", stock.display()));
    let mut module = fs::read(dir.path("unsigned.ko")).unwrap();
    let at = module.windows(8).position(|it| it == CALL_THEN_MOVE).unwrap() + 5;
    // CLI, which the loader warns of, and a shorter move; UD2; a jump to itself.
    for (name, code) in
        [("warn", b"\xfa\x90\xbe"), ("oops", b"\x0f\x0b\x90"), ("spin", b"\xeb\xfe\x90")]
    {
        module[at..at + 3].copy_from_slice(code);
        dir.write(&format!("root/{name}.ko"), &module);
    }
    dir.sh("cp /bin/busybox root");
    dir
}

fn kinds(report: &Value) -> Vec<&str> {
    report["troubles"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

fn a_warning_and_a_taint_reach_the_user_the_heading_and_the_json() {
    let dir = with_modules();
    let script = format!(
        "./busybox insmod warn.ko; ./busybox dmesg -c >/dev/null
        for line in '{FALSE_OOPS}' 'INFO: task sh:1 blocked for more than 120 seconds.'; do
            echo \"<0>$line\" >/dev/kmsg; echo \"[ 9999.000000] $line\" >/dev/console
        done"
    );
    let run = dir.linux(KERNEL, "monitor --copy-in root:/srv --workdir /srv", &script).expect(0);
    run.says("kernel warned").says("disabled interrupts").says("E (unsigned module)");
    let report = dir.report("").0;
    assert_eq!(kinds(&report), ["warning", "taint"]);
    assert_has(report["troubles"][0]["lines"][0].as_str().unwrap(), " do_one_initcall+0x");
    dir.run("analyze").expect(0).prints("warning  WARNING: CPU: 0").prints("Tainted: E");
}

fn an_oops_in_another_task_fails_the_run() {
    let dir = with_modules();
    let words = "count -o counts.json --copy-in root:/srv --workdir /srv";
    let run = dir.linux(KERNEL, words, "./busybox insmod oops.ko; echo survived").expect(123);
    run.prints("survived").says("invalid opcode").says("status 0, but the kernel had oopsed");
    assert_eq!(kinds(&serde_json::from_str(&dir.read("counts.json")).unwrap()), ["oops", "taint"]);
}

fn a_command_that_is_killed_for_memory_is_told_the_cure() {
    let dir = Scratch::new();
    let words = "monitor --memory 160M --copy-in /usr/bin/dd";
    let cause = "killed for lack of memory; raise --memory above 160M";
    let script = "echo 1 >/proc/sys/vm/overcommit_memory
        exec dd if=/dev/zero of=/dev/null bs=200M count=1";
    let run = dir.linux(KERNEL, words, script);
    run.expect(137).says("Killed process").says(cause);
    dir.run("analyze").expect(0).prints(&format!("{cause} (status 137)"));
}

fn a_lockup_is_told_although_init_never_runs_again() {
    let words = "run --copy-in root:/srv --workdir /srv --append softlockup_panic=1";
    let script = "echo 2 >/proc/sys/kernel/watchdog_thresh; ./busybox insmod spin.ko";
    let run = with_modules().linux(KERNEL, &format!("{words} --copy-out log"), script).expect(123);
    run.says("kernel locked up").says("stopped before \"log\" was copied out");
}

fn an_own_inits_console_tells_of_a_warning_and_its_echo_of_no_oops() {
    let dir = with_modules();
    let init = format!(
        "#!/busybox sh\n/busybox insmod warn.ko\necho '[    9.000000] {FALSE_OOPS}'
        /busybox sleep 0.2; /busybox poweroff -f\n"
    );
    dir.write("root/init", init);
    dir.sh("cd root; chmod +x init; find . | cpio -oH newc >../initrd");
    let run = dir.run_with("monitor --timeout 300 --initrd initrd --kernel", &[&kernel(KERNEL)]);
    run.expect(0).prints(FALSE_OOPS).says("kernel warned");
    assert_eq!(kinds(&dir.report("").0), ["warning", "taint"]);
}
