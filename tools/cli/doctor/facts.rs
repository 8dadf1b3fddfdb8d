//! What a bug report must say of this machine.

use std::fs;

/// The fields of /proc/cpuinfo that tell one CPU from another, on x86 and on Arm.
const CPU_FIELDS: [&str; 9] = [
    "model name",
    "cpu family",
    "model",
    "stepping",
    "microcode",
    "CPU implementer",
    "CPU part",
    "CPU variant",
    "CPU revision",
];
/// The features that choose a path in tprof-vmm or in KVM.
const CPU_FLAGS: [&str; 9] = [
    "vmx",
    "svm",
    "hypervisor",
    "arch_perfmon",
    "perfctr_core",
    "perfmon_v2",
    "hybrid_cpu",
    "ibt",
    "fred",
];
const KVM_PARAMETERS: [&str; 7] =
    ["enable_pmu", "nested", "ept", "npt", "enable_apicv", "avic", "unrestricted_guest"];
const PERF_SETTINGS: [&str; 3] =
    ["perf_event_paranoid", "perf_event_max_sample_rate", "nmi_watchdog"];

/// A line for each subject, after an empty one.
pub fn describe() -> String {
    let system = rustix::system::uname();
    let [release, machine] = [system.release(), system.machine()].map(|it| it.to_string_lossy());
    let lines = [
        ("tprof-vmm", env!("CARGO_PKG_VERSION").to_owned()),
        ("kernel", format!("{release} {machine}")),
        ("CPU", cpu(&read("/proc/cpuinfo").unwrap_or_default())),
        ("KVM", kvm()),
        ("perf", perf()),
    ];
    let lines = lines.map(|(subject, text)| format!("{subject:<10} {text}\n"));
    format!("\n{}\n", lines.concat())
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

/// The names in a folder, in order.
fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.map(|it| it.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// `NAME=VALUE` for each of these files that `folder` has.
fn settings(folder: &str, names: &[&str]) -> Vec<String> {
    let setting = |name| Some(format!("{name}={}", read(&format!("{folder}/{name}"))?));
    names.iter().filter_map(setting).collect()
}

fn cpu(cpuinfo: &str) -> String {
    let fields = || cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let field = |name: &str| fields().find(|it| it.0.trim() == name).map(|it| it.1.trim());
    let describe = |name| Some(format!("{name} {}", field(name)?));
    let mut facts: Vec<_> = CPU_FIELDS.into_iter().filter_map(describe).collect();
    facts.push(format!("{} cores", fields().filter(|it| it.0.trim() == "processor").count()));
    let flags = field("flags").unwrap_or_default().split(' ');
    facts.extend(flags.filter(|it| CPU_FLAGS.contains(it)).map(str::to_owned));
    facts.join(", ")
}

fn kvm() -> String {
    let describe = |module: String| {
        let parameters = settings(&format!("/sys/module/{module}/parameters"), &KVM_PARAMETERS);
        [vec![module], parameters].concat().join(" ")
    };
    let modules = names_in("/sys/module").into_iter().filter(|it| it.starts_with("kvm"));
    let modules: Vec<_> = modules.map(describe).collect();
    if modules.is_empty() { "no module".to_owned() } else { modules.join(", ") }
}

fn perf() -> String {
    let is_of_cores = |pmu: &String| pmu.starts_with("cpu") || pmu.starts_with("armv");
    let pmus = names_in("/sys/bus/event_source/devices").into_iter().filter(is_of_cores);
    let mut facts = settings("/proc/sys/kernel", &PERF_SETTINGS);
    facts.extend(pmus.map(|pmu| format!("PMU {pmu}")));
    facts.join(", ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cpu_is_told_by_its_first_core_and_the_flags_that_matter() {
        let core = "processor\t: 0\ncpu family\t: 6\nmodel\t\t: 140\nmodel name\t: Core i7\n\
                    flags\t\t: fpu vmx sse ibt\n\n";
        let expected = "model name Core i7, cpu family 6, model 140, 2 cores, vmx, ibt";
        assert_eq!(super::cpu(&core.repeat(2)), expected);
    }
}
