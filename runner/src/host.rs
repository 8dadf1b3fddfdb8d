//! What this machine's own KVM cannot do.

use tprof_introspect::os::OsKind;
use tprof_machine::kvm_answers_rdpmc;
use tprof_vpmu::Choice;

/// Says why this machine's KVM cannot run a guest, if it cannot.
pub fn why_not_kvm(guest: OsKind) -> Option<String> {
    match tprof_machine::check_kvm() {
        Err(error) => Some(error.to_string()),
        Ok(()) if !guest.is_bare() && !tprof_machine::has_hardware_virtualization() => {
            Some("this CPU shows neither vmx nor svm, so its KVM cannot run Linux".to_owned())
        }
        Ok(()) => None,
    }
}

/// Says why this machine's KVM would give wrong counts with `pmu`, if it would.
pub(crate) fn why_no_pmu_model(pmu: &Choice) -> Option<String> {
    let why = "this kernel's KVM answers RDPMC with 0, in place of a PMU model";
    (matches!(pmu, Choice::Model(_)) && kvm_answers_rdpmc()).then(|| why.to_owned())
}

/// Whether a hardware KVM has nested paging switched off.
pub(crate) fn shadows_page_tables() -> bool {
    ["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"].iter().any(|parameter| {
        std::fs::read_to_string(format!("/sys/module/{parameter}"))
            .is_ok_and(|it| it.starts_with(['N', '0']))
    })
}
