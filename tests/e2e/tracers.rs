//! Stacks while the guest traces itself, with kprobes, fprobes and ftrace.

use libtest_mimic::Trial;

use crate::support::{Arm, Needs, Scratch, trial};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing; arm64_has_its_real_callers];
    for (name, is_new) in [("6.1-cloud", false), ("6.12-cloud", true)] {
        let label = format!("x86_has_its_real_callers::{name}");
        let test = move || x86_has_its_real_callers(name, is_new);
        tests.push(trial(module_path!(), &label, Needs::Nothing, test));
    }
    tests
}

/// The frames of each stack of the task `name`, root first, with its samples.
fn stacks(dir: &Scratch, name: &str) -> Vec<(Vec<String>, f64)> {
    let text = dir.run(&format!("analyze --format folded --comm {name}")).expect(0).stdout();
    let lines = text.lines().map(|line| line.rsplit_once(' ').unwrap());
    let frames = |stack: &str| stack.replace("_[k]", "").split(';').map(str::to_owned).collect();
    lines.map(|(stack, count)| (frames(stack), count.parse().unwrap())).collect()
}

/// Checks the stacks under the tracer `name`, of which some must be in each of `its_code`.
fn assert_real_callers(dir: &Scratch, name: &str, its_code: &[&str]) {
    let stacks = stacks(dir, name);
    let has = |frames: &[String], name: &str| frames.iter().any(|it| it.contains(name));
    let samples = |keep: &dyn Fn(&[String]) -> bool| -> f64 {
        stacks.iter().filter(|it| keep(&it.0)).map(|it| it.1).sum()
    };
    // fs/read_write.c has these calls. A trampoline runs in place of the function that returned.
    let callers = [
        ("read_zero", &["vfs_read"][..]),
        ("vfs_read", &["ksys_read"]),
        ("return_to_handler", &["vfs_read", "ksys_read"]),
        ("arch_rethook_trampoline", &["ksys_read"]),
        ("__kretprobe_trampoline", &["ksys_read"]),
        ("[ftrace]", &["vfs_read", "read_zero"]),
        ("[kprobe]", &["vfs_read"]),
    ];
    for (frames, _) in &stacks {
        for [caller, callee] in frames.array_windows() {
            let Some((_, real)) = callers.iter().find(|it| it.0 == callee) else { continue };
            assert!(caller == "[cut]" || real.contains(&caller.as_str()), "{name}: {frames:?}");
        }
    }
    for code in its_code {
        let whole = samples(&|it| has(it, code) && has(it, "main") && has(it, "ksys_read"));
        assert!(whole > 0.0, "{name}: no {code} in {stacks:?}");
    }
    let all = samples(&|it| has(it, "ksys_read") || has(it, "[cut]") && !has(it, "entry_SYS"));
    let cut = all - samples(&|it| has(it, "ksys_read") && !has(it, "[cut]"));
    println!("{name}: {cut} of {all} stacks are cut");
    let shown: Vec<_> = stacks.iter().filter(|it| has(&it.0, "[cut]")).collect();
    assert!(cut <= 0.02 * all, "{name}: {shown:?}");
}

/// Debian's 6.1 has no fprobes, and on some CPUs optimizes no kprobe.
fn x86_has_its_real_callers(kernel: &str, is_new: bool) {
    let dir = Scratch::new();
    let flags = format!("-static -DREADS=100000 -DFPROBE={is_new} -DOPTIMIZE={is_new}");
    dir.program("tracers", &flags);
    dir.linux(kernel, "monitor --copy-in tracers", "./tracers").expect(0);
    let (graph, rethook) = ("ftrace_return_to_handler", "rethook_trampoline_handler");
    assert_real_callers(&dir, "kretprobe", &[rethook]);
    assert_real_callers(&dir, "both", &[rethook, graph]);
    assert_real_callers(&dir, "graph", &[graph]);
    assert_real_callers(&dir, "function", &["[ftrace]", "function_trace_call"]);
    assert_real_callers(&dir, "kprobe", &["kprobe_int3_handler"]);
    if is_new {
        assert_real_callers(&dir, "optimized", &["[kprobe]", "optimized_callback"]);
        assert_real_callers(&dir, "fprobe", &[rethook]);
    }
}

fn arm64_has_its_real_callers() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "tracers", "-DREADS=30000 -DFPROBE=false -DOPTIMIZE=false");
    dir.arm_linux(Arm::Bits64, "monitor -F 4000 --copy-in tracers", "./tracers").expect(0);
    let (graph, kretprobe) = ("ftrace_return_to_handler", "kretprobe_trampoline_handler");
    assert_real_callers(&dir, "kretprobe", &[kretprobe]);
    assert_real_callers(&dir, "both", &[kretprobe, graph]);
    assert_real_callers(&dir, "graph", &[graph]);
    assert_real_callers(&dir, "function", &["ftrace_caller", "function_trace_call"]);
    assert_real_callers(&dir, "kprobe", &["kprobe_dispatcher"]);
}
