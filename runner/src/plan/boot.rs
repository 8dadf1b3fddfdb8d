//! Chooses the boot protocol, and loads the modules of a Multiboot or PVH kernel.

use std::hash::{BuildHasher, RandomState};

use tprof_introspect::Arch;
use tprof_introspect::image::{Boot, ImageError, Kernel};
use tprof_introspect::os::OsKind;
use tprof_machine::{Config, Module, Protocol};

use super::read;
use crate::{BootModule, Error, Options};

fn load_module(module: &BootModule) -> Result<Module, Error> {
    let name = module.path.file_name().unwrap_or_default().to_string_lossy();
    let string = format!("{} {}", one_word(&name), module.arguments);
    Ok(Module::new(string.trim_end().into(), read("read the boot module", &module.path)?))
}

/// Kernels take a string's first word for the file's name, and the rest for arguments.
pub(crate) fn one_word(file_name: &str) -> String {
    file_name.replace(char::is_whitespace, "_")
}

/// The protocol that was `asked` for, or else the kernel's first.
pub(crate) fn protocol(kernel: &Kernel, asked: Option<Boot>) -> Result<Protocol, ImageError> {
    Ok(match (kernel.arch(), kernel.boot(asked)?, kernel.is_linux()) {
        (Arch::Arm64, ..) if kernel.is_raw() => Protocol::Arm64Raw,
        (Arch::Arm, ..) if kernel.is_raw() => Protocol::ArmRaw,
        (Arch::Arm64, _, true) if kernel.loadable().is_some() => Protocol::Arm64Image,
        (Arch::Arm64, _, false) if kernel.loadable().is_some() => Protocol::Arm64Flat,
        (Arch::Arm64, _, _) => Protocol::Arm64Elf,
        (Arch::Arm, None, _) => Protocol::ArmZImage,
        (Arch::Arm, Some(_), _) => Protocol::ArmElf,
        (_, None, _) => Protocol::BzImage,
        (_, Some(Boot::Multiboot), _) => Protocol::Multiboot,
        (_, Some(Boot::Pvh), true) => Protocol::LinuxPvh,
        (_, Some(Boot::Pvh), false) => Protocol::Pvh,
        (_, Some(_), true) => Protocol::LinuxElf,
        (_, Some(_), false) if kernel.os() == OsKind::FreeBsd => Protocol::FreeBsd,
        (_, Some(_), false) => Protocol::PlainElf,
    })
}

/// Replaces a bzImage with the `kernel` that we have unpacked from it, if that can be done.
pub(crate) fn skip_decompressor(machine: &mut Config, kernel: &Kernel) {
    let random = RandomState::new().hash_one(());
    if let Some((unpacked, image)) = kernel.unpack(&machine.kernel, &machine.arguments, random) {
        (machine.unpacked, machine.kernel) = (Some(unpacked), image);
    }
}

/// Whether the kernel gets modules, of which an initrd is only the first.
pub(crate) fn takes_modules(protocol: Protocol) -> bool {
    matches!(protocol, Protocol::Multiboot | Protocol::Pvh)
}

/// Whether the kernel has a way to be told of a file in RAM.
pub(crate) fn takes_initrd(protocol: Protocol) -> bool {
    protocol != Protocol::PlainElf
}

pub(crate) fn modules(options: &Options, protocol: Protocol) -> Result<Vec<Module>, Error> {
    if !takes_modules(protocol) {
        let refusal = "--boot-module needs a Multiboot or PVH kernel; this one takes --initrd";
        let is_unasked = options.boot_modules.is_empty();
        return if is_unasked { Ok(Vec::new()) } else { Err(Error::Refused(refusal.to_owned())) };
    }
    let initrd = options.initrd.clone().map(|path| BootModule { path, arguments: String::new() });
    initrd.iter().chain(&options.boot_modules).map(load_module).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_with_spaces_is_told_from_the_arguments() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("my"), "wrong").unwrap();
        std::fs::write(folder.path().join("my init"), "right").unwrap();
        let load = |text| load_module(&BootModule::parse(folder.path().join(text).as_os_str()));
        for (text, string) in [("my init", "my_init"), ("my init  -v x=1", "my_init -v x=1")] {
            let module = load(text).unwrap();
            assert_eq!((module.name.as_str(), module.bytes.as_slice()), (string, &b"right"[..]));
        }
        assert!(load("no such").unwrap_err().to_string().contains("/no such: "));
    }
}
