//! End-to-end tests. One that this machine cannot run is reported as ignored, with the reason.

mod bare_metal;
mod disk;
mod linux;
mod linux_pmu;
mod pmu;
mod refusals;
mod sampling;
mod stacks;
mod support;

fn main() {
    let suites = [
        refusals::tests,
        bare_metal::tests,
        sampling::tests,
        pmu::tests,
        linux::tests, disk::tests, stacks::tests,
        linux_pmu::tests,
    ];
    let tests = suites.into_iter().flat_map(|suite| suite()).collect();
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests).exit();
}
