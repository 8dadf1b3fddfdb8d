//! Why a machine stopped.

use std::fmt;

use kvm_bindings::{
    KVM_INTERNAL_ERROR_DELIVERY_EV, KVM_INTERNAL_ERROR_EMULATION, KVM_INTERNAL_ERROR_SIMUL_EX,
    KVM_INTERNAL_ERROR_UNEXPECTED_EXIT_REASON,
};
use serde::{Deserialize, Serialize};

/// Why a machine stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    /// [`Handle::stop`](crate::Handle::stop) was called.
    Asked,
    /// The guest switched the power off.
    PowerOff,
    /// The guest asked for a reset.
    Reset,
    /// The guest wrote this byte to the exit port.
    Exit(u8),
    /// Every vCPU is halted with interrupts off, so none will run again.
    Halted,
    /// This vCPU faulted while it was taking a double fault.
    TripleFault(u8),
    /// KVM could not run this vCPU's next instruction, and may have said why.
    Unrunnable(u8, Option<UnhandledExit>),
}

/// An exit that we cannot serve, with the fields that `struct kvm_run` has for it (Linux's
/// `Documentation/virt/kvm/api.rst`). It may be read on a machine of another architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnhandledExit {
    /// The CPU refused to enter the guest, with this code.
    FailedEntry(u64),
    /// KVM gave up.
    InternalError {
        /// At what.
        suberror: u32,
        /// The start of what it adds, which on x86 has the hardware's exit code.
        data: [u64; 8],
        /// How many words of `data` it has filled.
        length: u32,
    },
    /// The CPU left the guest with this code, which KVM does not know.
    Unknown(u64),
    /// KVM's exit reason is this one, which we do not know.
    Other(u32),
}

impl UnhandledExit {
    /// Whether the guest has run at all, so that its position may be to blame.
    pub fn has_entered(self) -> bool {
        !matches!(self, Self::FailedEntry(_))
    }
}

impl fmt::Display for UnhandledExit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::FailedEntry(code) => {
                write!(f, "KVM_EXIT_FAIL_ENTRY, hardware code {code:#x}{}", entry_failure(code))
            }
            Self::InternalError { suberror, data, length } => {
                write!(f, "KVM_EXIT_INTERNAL_ERROR, suberror {suberror}{}", cause(suberror))?;
                for (index, word) in (0..length).zip(data) {
                    write!(f, "{} {word:#x}", if index == 0 { ", data" } else { "" })?;
                }
                Ok(())
            }
            Self::Unknown(code) => write!(f, "KVM_EXIT_UNKNOWN, hardware code {code:#x}"),
            Self::Other(reason) => write!(f, "KVM's exit reason {reason}"),
        }
    }
}

/// The codes of arm64, VMX and SVM do not overlap.
fn entry_failure(code: u64) -> &'static str {
    match code {
        1 => " (this host core lacks the guest's PMU)",
        7 => " (invalid VMX controls)",
        8 => " (invalid host state)",
        0x8000_0021 | 0xffff_ffff | u64::MAX => " (invalid guest state)",
        0x8000_0022 => " (an MSR could not be loaded)",
        0x8000_0029 => " (a machine check)",
        _ => "",
    }
}

fn cause(suberror: u32) -> &'static str {
    match suberror {
        KVM_INTERNAL_ERROR_EMULATION => " (emulation failed)",
        KVM_INTERNAL_ERROR_SIMUL_EX => " (two exceptions at once)",
        KVM_INTERNAL_ERROR_DELIVERY_EV => " (an exit while an event was delivered)",
        KVM_INTERNAL_ERROR_UNEXPECTED_EXIT_REASON => " (an unexpected exit)",
        _ => "",
    }
}

#[cfg(test)]
mod tests {
    use kvm_bindings::{kvm_run, kvm_run__bindgen_ty_1 as Details};

    use crate::sys::kvm_run::unhandled_exit;

    fn report(exit_reason: u32, fill: impl Fn(&mut Details)) -> String {
        let mut run = kvm_run { exit_reason, ..Default::default() };
        fill(&mut run.__bindgen_anon_1);
        unhandled_exit(&run).to_string()
    }

    #[test]
    fn a_report_has_kvms_reason_and_the_hardwares_code() {
        assert_eq!(
            report(9, |it| it.fail_entry.hardware_entry_failure_reason = 0x8000_0021),
            "KVM_EXIT_FAIL_ENTRY, hardware code 0x80000021 (invalid guest state)"
        );
        assert_eq!(
            report(0, |it| it.hw.hardware_exit_reason = 0x4b),
            "KVM_EXIT_UNKNOWN, hardware code 0x4b"
        );
        assert_eq!(
            report(17, |it| {
                (it.internal.suberror, it.internal.ndata) = (4, 2);
                it.internal.data = std::array::from_fn(|index| 0x4a + index as u64);
            }),
            "KVM_EXIT_INTERNAL_ERROR, suberror 4 (an unexpected exit), data 0x4a 0x4b"
        );
        assert_eq!(report(28, |_| {}), "KVM's exit reason 28");
    }
}
