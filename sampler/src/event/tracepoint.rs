//! Linux's tracepoints, which perf takes as events. They fire inside the guest, where we run
//! nothing, so their names are answered with the nearest thing that can be seen from outside.

/// Groups whose tracepoints do not all repeat the group's name, as `block:block_rq_issue` does.
const GROUPS: [&str; 22] = [
    "block",
    "exceptions",
    "filemap",
    "irq",
    "irq_vectors",
    "kmem",
    "lock",
    "napi",
    "net",
    "power",
    "printk",
    "raw_syscalls",
    "sched",
    "skb",
    "sock",
    "syscalls",
    "timer",
    "tlb",
    "vmscan",
    "workqueue",
    "writeback",
    "x86_fpu",
];

/// What to use instead, if `name` is a tracepoint's.
pub(super) fn replacement(name: &str) -> Option<String> {
    let (group, event) = name.split_once(':')?;
    let repeats_group = event.strip_prefix(group).is_some_and(|rest| rest.starts_with('_'));
    if !(GROUPS.contains(&group) || repeats_group) {
        return None;
    }
    let call = event.strip_prefix("sys_enter_").or_else(|| event.strip_prefix("sys_exit_"));
    if let Some(call) = call.filter(|it| !it.contains('*')) {
        return Some(format!("-e probe:__x64_sys_{call} (on arm64, probe:__arm64_sys_{call})"));
    }
    let ours = match event {
        "sched_switch" => "context-switches",
        "sched_migrate_task" => "cpu-migrations",
        "page_fault_user" | "page_fault_kernel" => "page-faults",
        "sched_waking" | "sched_wakeup" => "probe:try_to_wake_up",
        "sched_process_fork" => "probe:kernel_clone",
        "sched_process_exit" => "probe:do_exit",
        "kvm_exit" => "exits, or with count, -e kvm:exits",
        _ => "probe:FUNCTION, with the kernel function that holds it",
    };
    Some(format!("-e {ours}"))
}
