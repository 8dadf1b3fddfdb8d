//! The emulated host's initramfs: the program, its libraries and the modules.

use std::fs::{self, File};
use std::io::{self, Write};

use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSegment};
use rustix::fs::{MemfdFlags, memfd_create};
use tprof_guest_images::initramfs::Archive;
use tprof_guest_images::modules::Module;

use crate::{Error, Launch};

pub(crate) const INIT: &str = "/.emulated-host/init";
pub(crate) const THIS_PROGRAM: &str = "/proc/self/exe";
/// The modules' names sort in loading order.
pub(crate) const MODULES: &str = "/.emulated-host/modules";

/// Packs the initramfs into a file that has no name. It is not compressed: copying is the
/// cheapest thing that the emulated CPU can do with it.
pub(crate) fn initramfs(modules: &[Module], launch: &Launch) -> Result<File, Error> {
    let mut archive = Archive::new();
    match &launch.program {
        None => add_this_program(&mut archive)?,
        Some(program) => {
            let image = loadable_part(program.clone());
            archive.file(INIT, 0o755, image.map_err(Error::trying_to("read the program"))?);
        }
    }
    for mount_point in ["/dev", "/proc", "/sys", MODULES] {
        archive.dir(mount_point, 0o755);
    }
    // The kernel opens this for init's standard streams, before anything is mounted.
    archive.char_device("/dev/console", 5, 1);
    for (index, Module { name, elf, .. }) in modules.iter().enumerate() {
        archive.file(format!("{MODULES}/{index:03}-{name}"), 0o400, elf.as_slice());
    }
    in_memory([&archive.finish(), &launch.files]).map_err(Error::trying_to("store the initramfs"))
}

fn add_this_program(archive: &mut Archive) -> Result<(), Error> {
    let unreadable = Error::trying_to("read this program");
    let path = std::env::current_exe().map_err(&unreadable)?;
    archive.program(&path).map_err(Error::Pack)?;
    let image = fs::read(THIS_PROGRAM).and_then(loadable_part).map_err(&unreadable)?;
    archive.file(&path, 0o755, image);
    archive.symlink(INIT, &path);
    Ok(())
}

/// Cuts off what follows the last segment: symbols and debug information, which no loader reads.
fn loadable_part(mut image: Vec<u8>) -> io::Result<Vec<u8>> {
    let elf = ElfFile64::<Endianness>::parse(image.as_slice()).map_err(io::Error::other)?;
    let ends = elf.segments().map(|segment| segment.file_range()).map(|(start, len)| start + len);
    let end = usize::try_from(ends.max().unwrap_or(0)).map_err(io::Error::other)?;
    image.truncate(end);
    Ok(image)
}

fn in_memory(archives: [&[u8]; 2]) -> io::Result<File> {
    let mut file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    archives.into_iter().try_for_each(|it| file.write_all(it))?;
    Ok(file)
}
