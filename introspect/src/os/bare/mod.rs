//! A kernel whose insides we do not know. Its symbol files are checked against its code.

use crate::Arch;
use crate::image::Kernel;
use crate::image::elf::{Elf, is_64_bit_code};
use crate::image::outline::{InstructionSet, Outline};
use crate::symbols::file::Identity;
use crate::user::function_starts;

pub(super) fn identity(kernel: &Kernel) -> Identity<'_> {
    let mut identity = Identity::new(kernel.build_id(), kernel.landmarks());
    let elf = Elf::parse(kernel.elf()).ok();
    if let Some(elf) = elf.as_ref().filter(|elf| elf.has_sections()) {
        identity.code_digest = elf.code_digest();
    }
    if kernel.symbols().is_empty() {
        identity.outline = elf.as_ref().map_or_else(|| flat_outline(kernel), elf_outline);
    }
    identity
}

/// Nothing tells a flat image's code from its data.
fn flat_outline(kernel: &Kernel) -> Outline {
    if let Some(image) = kernel.loadable() {
        return Outline::of(arm_sets(kernel.arch()), &[(kernel.text().start, image)], []);
    }
    let pieces = kernel.flat.iter().flat_map(|plan| &plan.pieces);
    let code: Vec<_> = pieces.map(|piece| (piece.at.0, &piece.bytes[..])).collect();
    let is_64_bit = is_64_bit_code(code.iter().map(|(_, bytes)| *bytes));
    let set = if is_64_bit { InstructionSet::X86_64 } else { InstructionSet::I386 };
    Outline::of(&[set], &code, kernel.flat.as_ref().map(|plan| plan.entry.into()))
}

fn arm_sets(arch: Arch) -> &'static [InstructionSet] {
    match arch {
        Arch::Arm => &[InstructionSet::A32, InstructionSet::Thumb],
        _ => &[InstructionSet::A64],
    }
}

fn elf_outline(elf: &Elf<'_>) -> Outline {
    let sets: &[_] = match elf.arch() {
        Arch::X86 if elf.is_i386() => &[InstructionSet::I386],
        Arch::X86 => &[InstructionSet::X86_64],
        arm => arm_sets(arm),
    };
    // Call frame information is read with 8-byte addresses.
    let eh_frame =
        if elf.arch() == Arch::Arm || elf.is_i386() { None } else { elf.contents(".eh_frame") };
    let described = eh_frame.into_iter().flat_map(|(at, bytes)| function_starts(at, bytes));
    // The linker's stubs have no symbols.
    let stubs = [".plt", ".plt.got", ".plt.sec", ".iplt"].map(|name| elf.section(name));
    let mut code = elf.code();
    code.retain(|(start, _)| !stubs.iter().flatten().any(|it| it.contains(start)));
    Outline::of(sets, &code, described.chain([elf.entry()]))
}
