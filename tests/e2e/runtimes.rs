//! Names and stacks of user code that is not plain C with unwind tables.

use libtest_mimic::Trial;

use crate::stacks::Stacks;
use crate::support::{Arm, Needs, ROOT, Scratch, kernel_folder};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing; on_x86_64, on_an_older_kernel, on_arm64]
}

/// Each piece of work then has some 100 periods.
const X86_FLAGS: &str = "-DSPIN_MS=200";
const ARM_FLAGS: &str = "-DSPIN_MS=30";
/// What is read from the kernel's records, and so differs between its versions.
const IN_ANY_KERNEL: [&str; 3] = ["jit", "moved", "uprobed"];

fn on_x86_64() {
    let dir = Scratch::new();
    for name in IN_ANY_KERNEL {
        dir.program(name, X86_FLAGS);
    }
    dir.program("stub", &format!("{X86_FLAGS} -s -fuse-ld=mold -Wl,-z,norelro"));
    let by_pointers = "-fno-asynchronous-unwind-tables -fno-omit-frame-pointer";
    for (name, flags) in [("i386_cfi", ""), ("i386_fp", by_pointers)] {
        dir.program("i386", &format!("-m32 -static -nostdlib -fno-pie {flags}"));
        dir.sh(&format!("mv i386 {name}"));
    }
    dir.sh(&format!("musl-gcc -O2 {X86_FLAGS} '{ROOT}/tests/guests/linux/sorter.c' -o sorter"));
    build_go(&dir, "amd64", "go_full", "");
    build_go(&dir, "amd64", "go_stripped", "-s -w");
    let others = ["stub", "i386_cfi", "i386_fp", "sorter", "go_full", "go_stripped"];
    let (words, script) = run_each(&[&IN_ANY_KERNEL[..], &others].concat());
    dir.linux("6.12-cloud", &words, &script).expect(0);

    assert_what_the_kernel_tells(&dir);
    of(&dir, "stub").assert_path(&["stub;[stub];__libc_start_main;", ";rand@plt"]);
    for name in ["i386_cfi", "i386_fp"] {
        let stacks = of(&dir, name);
        stacks.assert_path(&[&format!("{name};_start;begin;middle"), ";inner_spin"]);
        stacks.assert_path(&["_start;begin;middle;ask_kernel", ";__kernel_vsyscall"]);
        assert!(stacks.through(&["middle;ask_kernel;__kernel_vsyscall;", "getppid_[k]"]) > 0.0);
    }
    let stacks = of(&dir, "sorting").without("_[k]");
    stacks.assert_path(&["sorting;_start;", ";main", ""]);
    stacks.assert_path(&[";main;sort_many", ";qsort_r;[libc.so]"]);
    for name in ["go_full", "go_stripped"] {
        let stacks = assert_goroutines_are_whole(&dir, name);
        let switch = "main.main;main.trace;runtime.Stack;runtime.systemstack";
        stacks.assert_path(&[switch, ";runtime.Stack.func1"]);
    }
    let lines = dir.report("--symbols go_full --comm go_full --by line");
    // All of the kernel is one row with no line, which may be the largest.
    let hottest = lines.rows().iter().find(|row| row["mode"] == "user").unwrap();
    assert!(hottest["file"].as_str().unwrap().ends_with("gopher.go"), "{:#}", lines.0);
}

/// Its folders keep their entries in another kind of list.
fn on_an_older_kernel() {
    let dir = Scratch::new();
    for name in IN_ANY_KERNEL {
        dir.program(name, X86_FLAGS);
    }
    let (words, script) = run_each(&IN_ANY_KERNEL);
    dir.linux("6.1-cloud", &words, &script).expect(0);
    assert_what_the_kernel_tells(&dir);
}

fn on_arm64() {
    let dir = Scratch::new();
    for name in IN_ANY_KERNEL {
        dir.arm_program(Arm::Bits64, name, ARM_FLAGS);
    }
    let narrow = [
        ("thumb", "-mthumb"),
        ("thumb_fp", "-mthumb -O0"),
        ("a32_fp", "-marm -fno-omit-frame-pointer"),
    ];
    for (name, flags) in narrow {
        dir.arm_program(Arm::Bits32, "narrow", &format!("{ARM_FLAGS} {flags}"));
        dir.sh(&format!("mv narrow {name}"));
    }
    build_go(&dir, "arm64", "go_stripped", "-s -w");
    let names = [&IN_ANY_KERNEL[..], &narrow.map(|it| it.0), &["go_stripped"]].concat();
    let (words, script) = run_each(&names);
    dir.arm_linux(Arm::Bits64, &format!("{words} -F 4000"), &script).expect(0);

    assert_what_the_kernel_tells(&dir);
    assert_goroutines_are_whole(&dir, "go_stripped");
    for (name, _) in narrow {
        let stacks = of(&dir, name);
        // The caller of `main` never returns, so its own frame cannot be told.
        stacks.assert_path(&["[cut];__libc_start_call_main;main;middle", ";inner_spin"]);
        stacks.assert_path(&[";main;middle;getppid;el0t_32_sync", ";__arm64_sys_getppid"]);
    }
    dir.run("annotate inner_spin").expect(0).prints(".inst");
}

/// The options and the script that run these programs in turn.
fn run_each(names: &[&str]) -> (String, String) {
    let copies: Vec<_> = names.iter().map(|name| format!("--copy-in {name}")).collect();
    let words = format!("monitor --copy-out late.map {}", copies.join(" "));
    (words, format!("./{}", names.join(" && ./")))
}

fn build_go(dir: &Scratch, arch: &str, name: &str, linker_flags: &str) {
    let (root, cache) = (kernel_folder("").with_file_name("go"), env!("CARGO_TARGET_TMPDIR"));
    dir.sh(&format!(
        "export GOROOT='{}' GOCACHE='{cache}/go' GOARCH={arch} GOPROXY=off CGO_ENABLED=0
        \"$GOROOT/bin/go\" build -ldflags='{linker_flags}' -o {name} \
        '{ROOT}/tests/guests/linux/gopher.go'",
        root.display()
    ));
}

fn of(dir: &Scratch, task: &str) -> Stacks {
    Stacks::of(dir, &format!("--comm {task}"))
}

fn assert_goroutines_are_whole(dir: &Scratch, name: &str) -> Stacks {
    let stacks = of(dir, name);
    stacks.assert_path(&[&format!("{name};runtime.goexit;"), ";main.middle", ";main.innerSpin"]);
    for start in ["runtime.main;main.main", "main.worker"] {
        assert!(stacks.through(&[&format!("{start};main.middle;main.innerSpin")]) > 0.0, "{start}");
    }
    stacks
}

fn assert_what_the_kernel_tells(dir: &Scratch) {
    let listed = ["first", "second", "contained", "overlaid", "in_memfd"];
    for task in listed {
        let stacks = of(dir, task);
        stacks.assert_path(&[&format!("{task};_start;"), ";main;", &format!("run;{task}")]);
        // Only the sample that finds over 256 KiB of new lines has no name.
        let report = dir.report(&format!("--comm {task}"));
        let unnamed = report.samples(|row| row["object"] == "[anon]");
        assert!(unnamed <= f64::from(task == "second"), "{task}");
        for other in listed.iter().filter(|&&other| other != task) {
            assert_eq!(stacks.through(&[&format!("run;{other}")]), 0.0, "{task}");
        }
    }
    of(dir, "unlisted").assert_path(&[";main;run", ";[anon]"]);
    assert_eq!(dir.report("--comm unlisted").samples(|row| row["object"] == "[jit]"), 0.0);
    let late = Stacks::of(dir, "--comm unlisted --symbols late.map");
    late.assert_path(&[";main;run", ";listed_late"]);

    for task in ["anonymous", "in_a_file"] {
        let stacks = of(dir, task);
        stacks.assert_path(&[&format!("{task};_start;"), ";main;middle", ";inner_spin"]);
        assert_eq!(stacks.through(&["[anon]"]), 0.0, "{task}");
    }

    let stacks = of(dir, "uprobed");
    stacks.assert_path(&["uprobed;_start;", ";main;outer_probed;probed", ";inner_spin"]);
    // Half of its traps are taken in the slot where the probed instruction runs.
    let stacks = of(dir, "stepping");
    stacks.assert_path(&["stepping;_start;", ";main;step_often", ";stepped"]);
    assert_eq!(stacks.through(&["[anon]"]), 0.0);
}
