//! Stands in for the ptrace method on arm64, whose KVM leaves no registers in `kvm_run`.

use tprof_sys::Process;

use super::target::Found;
use super::vcpu_recorder::VcpuRecorder;
use super::{AttachError, Shared, Vm};

pub(super) enum Access {}
pub(super) enum Source {}

pub(super) fn open(_: &Vm, _: &Process) -> Result<(Found, Access), AttachError> {
    Err(AttachError::NoPtrace("on arm64 it cannot read a vCPU".to_owned()))
}

impl Access {
    pub(super) fn start(self, _: &Shared) -> Vec<Source> {
        match self {}
    }
}

impl Source {
    pub(super) fn run(self, _: VcpuRecorder<'_>) {
        match self {}
    }
}
