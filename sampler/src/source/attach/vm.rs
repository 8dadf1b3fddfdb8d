//! The machine's KVM guests. A VMM is any process that has the descriptor of a vCPU.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use tprof_sys::numbered_entries;

use super::AttachError;

/// A guest that some process runs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Vm {
    /// The VMM's process.
    pub pid: u32,
    /// The VMM's program, without its folders.
    pub program: String,
    /// What the VMM's arguments call it.
    pub name: Option<String>,
    /// By ascending id.
    pub(super) vcpus: Vec<VcpuFile>,
    /// Whether its state may be encrypted, by the descriptors that such a VM takes.
    #[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "ptrace serves only x86"))]
    pub(super) may_be_protected: bool,
    has_several_vms: bool,
}

/// A vCPU as the VMM holds it.
#[derive(Clone, Debug)]
pub(super) struct VcpuFile {
    /// On x86 this is its APIC id.
    pub(super) id: u32,
    /// Not empty. Firecracker has two.
    pub(super) descriptors: Vec<u32>,
}

impl Vm {
    /// Those that we may see, and whether there are processes that we may not look into.
    pub fn list() -> (Vec<Self>, bool) {
        let (mut found, mut has_hidden) = (Vec::new(), false);
        for pid in numbered_entries("/proc").unwrap_or_default() {
            match Self::of_process(pid) {
                Ok(vm) if vm.cpus() > 0 && pid != std::process::id() => found.push(vm),
                Ok(_) => {}
                Err(error) => has_hidden |= error.kind() == io::ErrorKind::PermissionDenied,
            }
        }
        (found, has_hidden)
    }

    /// The one that has this pid or name.
    pub fn find(text: &str) -> Result<Self, AttachError> {
        let vm = match text.parse().ok().filter(|pid| Path::new(&format!("/proc/{pid}")).exists()) {
            Some(pid) => Self::of_process(pid).map_err(AttachError::of_process(pid))?,
            None => {
                let mut named =
                    Self::list().0.into_iter().filter(|it| it.name.as_deref() == Some(text));
                let first = named.next().ok_or_else(|| AttachError::NoSuchVm(text.to_owned()))?;
                named.next().map_or(Ok(first), |_| Err(AttachError::Ambiguous(text.to_owned())))?
            }
        };
        match vm.cpus() {
            0 => Err(AttachError::NoVcpus(vm.pid)),
            1..=255 if !vm.has_several_vms => Ok(vm),
            _ => Err(AttachError::TooManyVcpus(vm.pid)),
        }
    }

    /// The number of its vCPUs.
    pub fn cpus(&self) -> usize {
        self.vcpus.len()
    }

    pub(super) fn of_process(pid: u32) -> io::Result<Self> {
        let (mut by_id, mut vms, mut may_be_protected) =
            (BTreeMap::<u32, Vec<u32>>::new(), 0, false);
        for descriptor in numbered_entries(&format!("/proc/{pid}/fd"))? {
            let file = fs::read_link(format!("/proc/{pid}/fd/{descriptor}")).unwrap_or_default();
            let file = file.to_string_lossy();
            vms += u32::from(file == "anon_inode:kvm-vm");
            may_be_protected |= file == "/dev/sev" || file.contains("kvm-gmem");
            if let Some(id) =
                file.strip_prefix("anon_inode:kvm-vcpu:").and_then(|it| it.parse().ok())
            {
                by_id.entry(id).or_default().push(descriptor);
            }
        }
        let has_several_vms = vms > 1 && by_id.values().any(|it| it.len() > 1);
        let vcpus =
            by_id.into_iter().map(|(id, descriptors)| VcpuFile { id, descriptors }).collect();
        let line = fs::read(format!("/proc/{pid}/cmdline"))?;
        let line = String::from_utf8_lossy(&line);
        let words: Vec<_> = line.split('\0').collect();
        let program = words[0].rsplit('/').next().unwrap_or_default().to_owned();
        Ok(Self { pid, program, name: name_in(&words), vcpus, may_be_protected, has_several_vms })
    }
}

/// QEMU's `-name`, in which libvirt writes `guest=NAME` among other settings, or Firecracker's
/// `--id`.
fn name_in(words: &[&str]) -> Option<String> {
    let value = words.windows(2).rfind(|pair| matches!(pair[0], "-name" | "--name" | "--id"))?[1];
    // QEMU doubles a comma that is part of a value.
    let value = value.replace(",,", "\0");
    let mut parts = value.split(',');
    let bare = parts.clone().next().filter(|it| !it.contains('='));
    Some(parts.find_map(|it| it.strip_prefix("guest=")).or(bare)?.replace('\0', ","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_read_as_each_vmm_takes_it() {
        for (line, name) in [
            ("qemu -name web -m 1G", Some("web")),
            ("qemu -name guest=web,debug-threads=on", Some("web")),
            ("qemu --name a,,b,process=c", Some("a,b")),
            ("qemu -name debug-threads=on", None),
            ("firecracker --id 7f3a", Some("7f3a")),
            ("qemu -name", None),
        ] {
            assert_eq!(name_in(&line.split(' ').collect::<Vec<_>>()).as_deref(), name, "{line}");
        }
    }
}
