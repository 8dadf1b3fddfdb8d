//! The parts of `struct kvm_run` that kvm-ioctls does not pass on.

use kvm_bindings::{KVM_EXIT_FAIL_ENTRY, KVM_EXIT_INTERNAL_ERROR, KVM_EXIT_UNKNOWN, kvm_run};

use crate::UnhandledExit;

pub(crate) fn unhandled_exit(run: &kvm_run) -> UnhandledExit {
    let details = &run.__bindgen_anon_1;
    // SAFETY: these members of the union hold only integers, and all of its bytes are initialised.
    let (entry, internal, hw) = unsafe { (details.fail_entry, details.internal, details.hw) };
    match run.exit_reason {
        KVM_EXIT_FAIL_ENTRY => UnhandledExit::FailedEntry(entry.hardware_entry_failure_reason),
        KVM_EXIT_INTERNAL_ERROR => UnhandledExit::InternalError {
            suberror: internal.suberror,
            data: std::array::from_fn(|index| internal.data[index]),
            length: internal.ndata,
        },
        KVM_EXIT_UNKNOWN => UnhandledExit::Unknown(hw.hardware_exit_reason),
        reason => UnhandledExit::Other(reason),
    }
}
