//! Why there is no emulated host, and how to get one.

use std::io;
use std::path::PathBuf;

use crate::{ARM_HOST_VARIABLE, QEMU_VARIABLE};

/// What this machine lacks for an emulated host.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum FindError {
    #[error("qemu-system-x86_64 is not on PATH, nor in tprof-vmm's cache")]
    NoQemu,
    #[error("there is no kernel for the emulated host, in tprof-vmm's cache or in /boot")]
    NoKernel,
    /// Ubuntu lets only root read it.
    #[error("the emulated host's kernel, {}, is not readable", .0.display())]
    UnreadableKernel(PathBuf),
    #[error("{} cannot serve as the emulated host's kernel: {cause}", kernel.display())]
    UnusableKernel { kernel: PathBuf, cause: io::Error },
    #[error("qemu-system-aarch64 is not on PATH, nor in tprof-vmm's cache")]
    NoArm64Qemu,
    #[error("there is no arm64 kernel in tprof-vmm's cache")]
    NoArm64Kernel,
    #[error("{ARM_HOST_VARIABLE} has the unknown word {0:?}")]
    UnknownVariant(String),
    #[error("{QEMU_VARIABLE} names {}, which does not answer -version as QEMU does", .0.display())]
    BadQemu(PathBuf),
}

impl FindError {
    /// The shell command that fixes it, on Debian.
    pub fn cure(&self) -> String {
        match self {
            Self::NoQemu => get_qemu("qemu-system-x86", ""),
            Self::UnreadableKernel(kernel) => format!("sudo chmod a+r {}", kernel.display()),
            Self::NoKernel | Self::UnusableKernel { .. } => format!(
                "sudo apt-get install linux-image-{}  \
                 # or, to install no kernel, tprof-vmm-setup (tools/setup in the source)",
                if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }
            ),
            Self::NoArm64Qemu => get_qemu("qemu-system-arm", " --arm"),
            Self::NoArm64Kernel => {
                "tprof-vmm-setup --arm (tools/setup --arm in the source), or put \
                an arm64 kernel's vmlinuz and modules/ in \
                ~/.cache/tprof-vmm/kernels/distribution-arm64"
                    .into()
            }
            Self::UnknownVariant(_) => {
                format!("export {ARM_HOST_VARIABLE}=no-pmu,nvhe,gicv2  # or fewer")
            }
            Self::BadQemu(_) => format!("unset {QEMU_VARIABLE}"),
        }
    }
}

fn get_qemu(package: &str, option: &str) -> String {
    format!(
        "tprof-vmm-setup{option}  # tools/setup{option} in the source; \
         or sudo apt-get install --no-install-recommends --no-remove {package}"
    )
}
