//! The guest's kernel and programs: the source of every name in a profile or a backtrace.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use tprof_guest_images::payload::STAGED_ROOT;
use tprof_introspect::image::Kernel;
use tprof_introspect::image::file;
use tprof_introspect::os::GuestOs;
use tprof_introspect::symbols::file::{ModuleFile, SymbolFiles};
use tprof_introspect::symbols::{DebugFiles, ObjectFiles, SymbolTable};
use tprof_introspect::user::Program;
use tprof_profile::{Object, ObjectKind};
use tprof_sampler::Description;

use crate::Error;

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
    /// The modules of `--symbols`.
    pub(crate) modules: Vec<ModuleFile>,
    pub(crate) debug_files: DebugFiles,
}

impl Image {
    pub(crate) fn new(
        path: &Path,
        kernel: Kernel,
        symbol_files: &[PathBuf],
    ) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let mut symbols = kernel.symbols().clone();
        symbols.add(&kernel.labels());
        let (symbols, programs) = (Arc::new(symbols), kernel.programs(&name));
        let (built, (debug_elf, given, modules, debug_files)) =
            (file::modified(path), Default::default());
        let mut image =
            Self { name, kernel, symbols, debug_elf, built, programs, given, modules, debug_files };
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
        image.modules = files.modules;
        image.given = files.programs.len();
        image.programs.extend(files.programs);
        Ok(image)
    }

    /// Adds the programs in `initrd`. They go before those of `--symbols`, whose paths are not
    /// the guest's and which may be debug files that have no unwind tables.
    pub(crate) fn add_initrd(&mut self, initrd: &[u8]) -> Result<(), Error> {
        let refuse = |cause| Error::Refused(format!("cannot use the initrd: {cause}"));
        self.programs.splice(..0, Program::try_in_initrd(initrd).map_err(refuse)?);
        Ok(())
    }

    /// Notes where the packed programs come from, given their paths in the guest and on the host.
    pub(crate) fn add_origins(&mut self, packed: Vec<(PathBuf, PathBuf)>) {
        for (guest, host) in packed {
            if let Ok(host) = host.canonicalize() {
                self.debug_files.add_origin(format!("{STAGED_ROOT}{}", guest.display()), host);
            }
        }
    }

    /// Adds a shared program, which is at `host` on this machine.
    pub(crate) fn add_shared(&mut self, program: Program, host: PathBuf) {
        self.debug_files.add_origin(program.path().into(), host);
        self.add_program(program);
    }

    /// Adds a program that the guest runs.
    pub(crate) fn add_program(&mut self, program: Program) {
        self.programs.insert(self.programs.len() - self.given, program);
    }

    /// What the sampler needs to know of the guest.
    pub(crate) fn describe(&self) -> Description {
        let os = GuestOs::of(&self.kernel, &self.symbols, self.debug_elf.as_deref());
        Description::new(self.kernel.text(), os, &self.programs).loaded_at(self.kernel.load_bias())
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
            debug_files: Some(&self.debug_files),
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
