//! The kernel and the programs that the supervisor knows, with their names.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use tprof_guest_images::payload::STAGED_ROOT;
use tprof_introspect::image::Kernel;
use tprof_introspect::image::file;
use tprof_introspect::os::linux::Layout;
use tprof_introspect::symbols::file::SymbolFiles;
use tprof_introspect::symbols::{ObjectFiles, SymbolTable};
use tprof_introspect::unwind::Rules;
use tprof_introspect::user::Program;
use tprof_profile::{Object, ObjectKind};
use tprof_sampler::{Description, Linux};

use crate::Error;
use crate::link::Briefing;

/// The files of an [`Image`] that has not been studied yet.
struct Unread {
    /// The kernel's path and file, if only its header has been read.
    kernel: Option<(PathBuf, Vec<u8>)>,
    initrd: Vec<u8>,
}

pub(crate) struct Image {
    /// The name of the kernel's file.
    pub(crate) name: String,
    pub(crate) kernel: Kernel,
    /// The kernel's own symbols, and those of `--symbols`.
    pub(crate) symbols: Arc<SymbolTable>,
    /// A file of the kernel's build that has DWARF.
    debug_elf: Option<Vec<u8>>,
    /// When that was written, or else the kernel's file.
    built: Option<SystemTime>,
    programs: Vec<Program>,
    /// How many of the programs, the last ones, come from `--symbols`.
    given: usize,
    unread: Option<Unread>,
}

impl Image {
    pub(crate) fn new(
        path: &Path,
        kernel: Kernel,
        symbol_files: &[PathBuf],
    ) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let own = match kernel.is_linux() {
            true => Program::vdso(&kernel),
            false => Program::parse(&name, kernel.elf().to_vec()),
        };
        let (symbols, programs) = (Arc::new(kernel.symbols().clone()), own.into_iter().collect());
        let (built, (debug_elf, given, unread)) = (file::modified(path), Default::default());
        let mut image = Self { name, kernel, symbols, debug_elf, built, programs, given, unread };
        if symbol_files.is_empty() {
            return Ok(image);
        }
        if image.kernel.text().is_empty() {
            return Err(Error::Refused(format!(
                "{} is packed in an unknown way, so --symbols cannot be placed; boot its vmlinux",
                path.display()
            )));
        }
        let files = SymbolFiles::load(symbol_files, &image.kernel.identity())?;
        Arc::make_mut(&mut image.symbols).add(&files.kernel);
        if files.kernel_elf.is_some() {
            (image.debug_elf, image.built) = (files.kernel_elf, files.kernel_elf_modified);
        }
        image.given = files.programs.len();
        image.programs.extend(files.programs);
        Ok(image)
    }

    /// Learns the programs in `initrd`. They go before those of `--symbols`, whose paths are not
    /// the guest's and which may be debug files that have no unwind tables.
    pub(crate) fn add_initrd(&mut self, initrd: &[u8]) -> Result<(), Error> {
        let refuse = |cause| Error::Refused(format!("cannot use the initrd: {cause}"));
        self.programs.splice(..0, Program::try_in_initrd(initrd).map_err(refuse)?);
        Ok(())
    }

    /// Leaves `initrd`, and the file of a `kernel` that was only skimmed, to [`Self::briefing`].
    pub(crate) fn postpone(&mut self, kernel: Option<(PathBuf, Vec<u8>)>, initrd: Vec<u8>) {
        self.unread = Some(Unread { kernel, initrd });
    }

    /// What the engine must know to look into the guest.
    pub(crate) fn briefing(&mut self) -> Result<Briefing, Error> {
        if let Some(Unread { kernel, initrd }) = self.unread.take() {
            if let Some((path, file)) = kernel {
                let kernel = Kernel::parse(&file).map_err(|it| Error::Image(path.clone(), it))?;
                *self = Self::new(&path, kernel, &[])?;
            }
            // The guest is running by now, so it is too late to refuse its initrd.
            self.add_initrd(&initrd).ok();
        }
        let variable =
            |name| if self.kernel.is_linux() { self.symbols.address_of(name) } else { None };
        let (panic_cpu, tainted_mask) = (variable("panic_cpu"), variable("tainted_mask"));
        Ok(Briefing { guest: self.describe(), panic_cpu, tainted_mask })
    }

    fn describe(&self) -> Description {
        let linux = self.kernel.is_linux().then(|| Linux {
            locator: self.kernel.locator(),
            rules: Rules::of(&self.kernel, &self.symbols),
            layout: Layout::of(&self.kernel, &self.symbols, self.debug_elf.as_deref()),
        });
        Description::new(self.kernel.text(), linux, &self.programs)
    }

    /// Where the names, source lines and code of the guest's objects come from.
    pub(crate) fn object_files(&self) -> ObjectFiles<'_> {
        let (guest_programs, given_programs) =
            self.programs.split_at(self.programs.len() - self.given);
        ObjectFiles {
            kernel: Some((&self.kernel, self.built)),
            kernel_symbols: self.symbols.clone(),
            kernel_debug_file: self.debug_elf.as_deref().map(|elf| (elf, self.built)),
            guest_programs,
            given_programs,
        }
    }

    /// The name to show for one of the engine's objects.
    pub(crate) fn object_name<'a>(&'a self, object: &'a Object) -> &'a str {
        match object.kind() {
            ObjectKind::Kernel if !self.kernel.is_linux() => &self.name,
            // The built-in init has moved what we packed to the root.
            ObjectKind::User => object.name.trim_start_matches(STAGED_ROOT),
            _ => &object.name,
        }
    }
}
