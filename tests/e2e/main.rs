//! End-to-end tests. One that this machine cannot run is reported as ignored, with the reason.

mod annotate;
mod arm;
mod arm_drivers;
mod arm_host;
mod arm_pmu;
mod arm_profiles;
mod attach;
mod attach_host;
mod bare_metal;
mod boot;
mod calls;
mod command;
mod confinement;
mod counting;
mod damaged;
mod disk;
mod drivers;
mod emulated_host;
mod endings;
mod events;
mod exact;
mod exports;
mod files;
mod hostile;
mod inputs;
mod linux;
mod linux_pmu;
mod module_lines;
mod names;
mod other_systems;
mod perf_habits;
mod pmu;
mod probes;
mod refusals;
mod reports;
mod runtimes;
mod sampling;
mod setup;
mod shared_names;
mod sharing;
mod shipped;
mod shutdown;
mod stacks;
mod support;
mod top;
mod tracers;
mod trouble;
mod tty;
mod verdicts;
mod waiting;
mod weights;

fn main() {
    if tprof_emulated_host::inside::is_inside() {
        let Err(error) = tprof_emulated_host::command::serve();
        panic!("{error}");
    }
    let suites = [
        refusals::tests,
        reports::tests,
        inputs::tests,
        files::tests,
        setup::tests,
        damaged::tests,
        events::tests,
        bare_metal::tests,
        emulated_host::tests,
        sampling::tests,
        weights::tests,
        counting::tests,
        top::tests,
        annotate::tests,
        names::tests,
        module_lines::tests,
        perf_habits::tests,
        pmu::tests,
        boot::tests,
        other_systems::tests,
        verdicts::tests,
        hostile::tests,
        endings::tests,
        confinement::tests,
        drivers::tests,
        exact::tests,
        calls::tests,
        probes::tests,
        exports::tests,
        attach::tests,
        linux::tests,
        command::tests,
        tty::tests,
        trouble::tests,
        shutdown::tests,
        disk::tests,
        waiting::tests,
        sharing::tests,
        shipped::tests,
        stacks::tests,
        tracers::tests,
        runtimes::tests,
        linux_pmu::tests,
        arm_profiles::tests,
        arm_pmu::tests,
        arm_host::tests,
        arm_drivers::tests,
        arm::tests,
    ];
    let tests = suites.into_iter().flat_map(|suite| suite()).collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests).exit();
}
