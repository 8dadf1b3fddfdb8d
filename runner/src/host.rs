//! What this machine's own KVM cannot do.

use tprof_introspect::os::OsKind;
use tprof_machine::{Protocol, kvm_answers_rdpmc};
use tprof_vpmu::Choice;

/// Says why this machine's KVM cannot run a guest, if it cannot.
pub fn why_not_kvm(guest: OsKind) -> Option<String> {
    match tprof_machine::check_kvm() {
        Err(error) => Some(error.to_string()),
        Ok(()) if !guest.is_bare() && !tprof_machine::has_hardware_virtualization() => {
            let name = if guest == OsKind::FreeBsd { "FreeBSD" } else { "Linux" };
            Some(format!("this CPU shows neither vmx nor svm, so its KVM cannot run {name}"))
        }
        Ok(()) => None,
    }
}

/// Says why this machine's KVM would give wrong counts with `pmu`, if it would.
pub(crate) fn why_no_pmu_model(pmu: &Choice) -> Option<String> {
    let why = "this kernel's KVM answers RDPMC with 0, in place of a PMU model";
    (matches!(pmu, Choice::Model(_)) && kvm_answers_rdpmc()).then(|| why.to_owned())
}

/// Says why a PMU test that was written for other machines should not run on this one's KVM, if so.
pub(crate) fn why_too_slow(guest: Protocol, pmu: &Choice) -> Option<String> {
    let is_foreign_test =
        matches!((guest, pmu), (Protocol::Multiboot | Protocol::Pvh, Choice::Model(_)));
    let why = "this CPU shows neither vmx nor svm, so its KVM would run the kernel too slowly";
    (is_foreign_test && !tprof_machine::has_hardware_virtualization()).then(|| why.to_owned())
}

/// Whether a hardware KVM has nested paging switched off.
pub(crate) fn shadows_page_tables() -> bool {
    ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"].iter().any(|parameter| {
        std::fs::read_to_string(format!("/sys/module/{parameter}"))
            .is_ok_and(|it| it.starts_with(['N', '0']))
    })
}
