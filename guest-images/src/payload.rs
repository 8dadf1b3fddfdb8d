//! Packs a command, its files and the built-in init into an initramfs.
//!
//! The archive holds only `/.tprof`: init and its modules, then the command's files under `root/`,
//! then init's settings. It can therefore follow any initrd without harming it; `init/root.c` moves
//! the files into place.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::INIT_PATH;
pub use crate::copy_out::CopyOut;
pub use crate::error::{PackError, ParseError};
use crate::initramfs::{Archive, is_executable};
use crate::rooted::Rooted;
use crate::search_path::{STANDARD_PATH, SearchPath};
use crate::sharing::{MODPROBE, Sharing, is_reserved};
use crate::storage::Storage;
use crate::target::Target;

const SETTINGS_PATH: &str = "/.tprof/settings";
/// Where the archive holds the files that init then moves to the root.
pub const MODULES: &str = "/.tprof/modules";
/// Where the command's files lie in the archive, until init puts them in place.
pub const STAGED_ROOT: &str = "/.tprof/root";

const HOME: &str = "/root";

/// A host file or folder to put in the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyIn {
    host: PathBuf,
    guest: Option<PathBuf>,
}

impl CopyIn {
    /// Reads `HOST[:/GUEST]`, split at the last `:/`.
    pub fn parse(text: &OsStr) -> Result<Self, ParseError> {
        let bytes = text.as_bytes();
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let (host, guest) = match bytes.windows(2).rposition(|pair| pair == b":/") {
            Some(colon) => (&bytes[..colon], Some(path(&bytes[colon + 1..]))),
            None => (bytes, None),
        };
        if host.is_empty() {
            return Err(ParseError("HOST or HOST:/GUEST"));
        }
        Ok(Self { host: path(host), guest })
    }

    /// The file or folder on the host.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// The path that it was given for the guest. A relative one starts at its working directory.
    pub fn guest(&self) -> &Path {
        self.guest.as_ref().unwrap_or(&self.host)
    }

    /// The file of the target's root that is meant instead of the host's.
    fn in_root(&self, archive: &Archive) -> Option<Rooted> {
        if self.host.is_absolute() { archive.find_in_root(&self.host) } else { None }
    }
}

/// A terminal for the command, in place of its three pipes.
#[derive(Clone, Copy, Debug)]
pub struct Tty {
    /// Whether it starts by echoing its input, as it should if somebody types that.
    pub echoes: bool,
}

/// What the built-in init is to do. With no command, it powers off at once.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Payload {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// What to put in the guest besides the program.
    pub copy_in: Vec<CopyIn>,
    /// What to send back. A [`Receiver`](crate::copy_out::Receiver) needs the same list.
    pub copy_out: Vec<CopyOut>,
    /// `NAME=VALUE`, or `NAME` for the host's value.
    pub env: Vec<OsString>,
    /// The command's working directory, if it is not to have the path of ours.
    pub workdir: Option<PathBuf>,
    /// The command's terminal, if it is to have one.
    pub tty: Option<Tty>,
}

/// A packed [`Payload`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Packed {
    /// The initramfs. It can follow another that is padded to four bytes.
    pub archive: Vec<u8>,
    /// Every ELF taken from the host: its real path in the guest, and its path on the host.
    pub programs: Vec<(PathBuf, PathBuf)>,
    /// What the user should know.
    pub notices: Vec<String>,
}

impl Payload {
    /// Gathers the command and its files from the host.
    pub fn pack(&self) -> Result<Packed, PackError> {
        self.pack_with(&Storage::default())
    }

    /// The same for a guest with disks. With a root on one and no command, its own init is run.
    pub fn pack_with(&self, storage: &Storage) -> Result<Packed, PackError> {
        self.pack_for(&Target::native(), storage)
    }

    /// The same for a guest of any architecture.
    pub fn pack_for(&self, target: &Target, storage: &Storage) -> Result<Packed, PackError> {
        let mut root = Archive::for_target(target);
        let mut settings = match self.command.first() {
            Some(name) => self.gather(Path::new(name), target, storage, &mut root)?,
            None if self.is_empty() => Settings::default(),
            None => return Err(PackError::NoCommand),
        };
        let (programs, notices) = (root.elf_files(), std::mem::take(&mut root.finder.notices));

        let (mut first, mut last) = (Archive::new(), Archive::new());
        first.file(INIT_PATH, 0o755, target.init.as_slice());
        first.dir(STAGED_ROOT, 0o755);
        for module in &storage.modules {
            let path = format!("{MODULES}/{}", module.name);
            settings.push(b'm', format!("{}{path}", if module.is_required { '!' } else { '?' }))?;
            first.file(path, 0o400, module.elf.as_slice());
        }
        settings.push_disks(storage)?;
        let sharing = &storage.sharing;
        for (folder, place, flags) in
            sharing.add_mounts(&mut first, &mut root, storage.root.is_some())?
        {
            settings.push(b's', folder)?;
            settings.push(b's', place)?;
            settings.push(b's', flags)?;
        }
        if sharing.is_required {
            settings.push(b'S', "required")?;
        }
        // The kernel stops unpacking when memory runs out, so init takes the settings as the sign
        // that everything before them is whole.
        last.file(SETTINGS_PATH, 0o600, settings.0);
        let mut archive = Vec::new();
        for (part, place) in [(first, "/"), (root, STAGED_ROOT), (last, "/")] {
            part.append_to(&mut archive, Path::new(place));
        }
        Ok(Packed { archive, programs, notices })
    }

    /// The command's working directory, given ours.
    pub fn workdir_from(&self, here: &Path) -> PathBuf {
        self.workdir.as_ref().map_or(here.into(), |workdir| here.join(workdir))
    }

    fn is_empty(&self) -> bool {
        self.copy_in.is_empty()
            && self.copy_out.is_empty()
            && self.env.is_empty()
            && self.workdir.is_none()
            && self.tty.is_none()
    }

    fn gather(
        &self,
        name: &Path,
        target: &Target,
        storage: &Storage,
        root: &mut Archive,
    ) -> Result<Settings, PackError> {
        let on_host = self.copy_in.iter().filter(|copy| copy.in_root(root).is_none());
        Archive::check_copies(on_host.map(|copy| copy.host.as_path()))?;
        let here = env::current_dir().map_err(PackError::reading(Path::new(".")))?;
        let (workdir, sharing) = (self.workdir_from(&here), &storage.sharing);
        if let Some(links) = &sharing.software {
            root.finder.shared = Some(sharing.mounts.iter().map(|it| it.host.clone()).collect());
            for (path, target) in links {
                root.symlink(path, target);
            }
        }
        let mut guest = Guest { root, here, workdir, sharing, path: SearchPath::default() };

        // A disk has folders of its own, and gets only those that the command needs.
        if storage.root.is_none() {
            guest.make_folders(target)?;
        }
        let mut settings = Settings::default();
        for copy in &self.copy_in {
            let place = guest.copy_in(copy)?;
            // What keeps its absolute path is a part of the host's system, not the command's data.
            if copy.guest.is_some() || copy.host.is_relative() {
                settings.push(b'c', place)?;
            }
        }
        let program = guest.find_command(name)?;
        let search_path = guest.path.finish(guest.root)?;
        sharing.add_system_files(guest.root);

        settings.push(b'p', &program)?;
        settings.push(b'w', &guest.workdir)?;
        for argument in &self.command {
            settings.push(b'a', argument)?;
        }
        for variable in self.environment(&search_path)? {
            settings.push(b'e', variable)?;
        }
        if let Some(tty) = self.tty {
            settings.push(b'T', "terminal")?;
            if tty.echoes {
                settings.push(b'E', "echo")?;
            }
        }
        for copy in &self.copy_out {
            settings.push(b'o', &copy.guest)?;
        }
        for (alias, file) in root.aliases() {
            settings.push(b'l', alias)?;
            settings.push(b'l', file)?;
        }
        Ok(settings)
    }

    fn environment(&self, search_path: &[PathBuf]) -> Result<Vec<OsString>, PackError> {
        let folders: Vec<_> = search_path.iter().map(|folder| folder.as_os_str()).collect();
        let mut variables = BTreeMap::from([
            (OsStr::new("PATH"), folders.join(OsStr::new(":"))),
            (OsStr::new("HOME"), HOME.into()),
            (OsStr::new("TERM"), env::var_os("TERM").unwrap_or("dumb".into())),
        ]);
        for text in &self.env {
            let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts.next().filter(|name| !name.is_empty());
            let name = name.ok_or_else(|| PackError::Variable(text.clone()))?;
            match parts.next().map(OsString::from).or_else(|| env::var_os(name)) {
                Some(value) => variables.insert(name, value),
                None => variables.remove(name),
            };
        }
        Ok(variables.iter().map(|(name, value)| [*name, value].join(OsStr::new("="))).collect())
    }
}

/// The guest's files, while they are being gathered.
struct Guest<'a> {
    root: &'a mut Archive,
    /// Our own working directory.
    here: PathBuf,
    workdir: PathBuf,
    sharing: &'a Sharing,
    path: SearchPath,
}

impl Guest<'_> {
    fn make_folders(&mut self, target: &Target) -> Result<(), PackError> {
        let has_foreign_layout = target.root.is_some() && self.sharing.software.is_some();
        for folder in STANDARD_PATH.map(Path::new).into_iter().filter(|folder| folder.is_dir()) {
            let place =
                if has_foreign_layout { folder.into() } else { self.root.mirror_path(folder)? };
            self.root.dir(place, 0o755);
        }
        for (folder, mode) in [("/tmp", 0o1777), ("/run", 0o755), (HOME, 0o700)] {
            self.root.dir(folder, mode);
        }
        self.root.dir(&self.workdir, 0o755);
        Ok(())
    }

    /// Gives the copy's place.
    fn copy_in(&mut self, copy @ CopyIn { host, guest }: &CopyIn) -> Result<PathBuf, PackError> {
        let rooted = copy.in_root(self.root);
        if let (Some(file), None) = (&rooted, guest) {
            self.path.add_copy(&file.asked);
            self.root.rooted_program(file)?;
            return Ok(self.root.resolve(&file.asked));
        }
        let is_mirrored = guest.is_none() && (host.is_absolute() || self.workdir == self.here);
        let asked = match guest {
            Some(guest) => {
                let is_folder = guest.as_os_str().as_bytes().ends_with(b"/") || {
                    let place = self.root.resolve(guest);
                    self.root.is_dir(&place)
                };
                match host.file_name() {
                    Some(name) if is_folder && !host.is_dir() => guest.join(name),
                    _ => guest.clone(),
                }
            }
            None => self.workdir.join(host),
        };
        self.path.add_copy(&asked);
        let place = if is_mirrored {
            self.path.keep_folder_of(&asked);
            self.root.mirror_path(host)?
        } else {
            asked
        };
        check_visible(&self.root.resolve(&place))?;
        self.root.copy(rooted.as_ref().map_or(host, |file| &file.host), &place)?;
        Ok(self.root.resolve(&place))
    }

    /// Packs the command if it is not there yet, and gives the path for `execve`.
    fn find_command(&mut self, name: &Path) -> Result<PathBuf, PackError> {
        let in_workdir = self.workdir.join(name);
        let is_path = name.as_os_str().as_bytes().contains(&b'/');
        let host = if is_path {
            if self.copied(&in_workdir)? {
                return Ok(name.into());
            }
            if let Some(path) = self.take_from_root(name)? {
                return Ok(path);
            }
            self.here.join(name)
        } else {
            let named = self.path.named_on_path(self.root, name);
            let others = self.path.folders().into_iter().map(|folder| folder.join(name));
            for candidate in named.into_iter().chain(others) {
                if self.copied(&candidate)? {
                    return Ok(candidate);
                }
            }
            if name == "modprobe" && self.sharing.has_modules {
                return Ok(MODPROBE.into());
            }
            if let Some(path) = self.take_from_root(name)? {
                return Ok(path);
            }
            match self.root.finder.find(name) {
                Some(host) => host,
                None if self.copied(&in_workdir)? => return Ok(in_workdir),
                None => return Err(PackError::CommandNotFound(name.into())),
            }
        };
        check_executable(&host, name)?;
        self.root.check_arch(&host)?;
        self.root.host_program(&host)?;
        check_visible(&self.root.resolve(&host))?;
        self.path.keep_folder_of(&host);
        // A script finds this path in `$0`, so it stays as it was typed if it can.
        Ok(if is_path && host == in_workdir { name.into() } else { host })
    }

    /// Packs the program of that name in the target's root, if there is one, and gives its path.
    fn take_from_root(&mut self, name: &Path) -> Result<Option<PathBuf>, PackError> {
        let Some(program) = self.root.find_in_root(name) else { return Ok(None) };
        check_executable(&program.host, name)?;
        self.root.check_arch(&program.host)?;
        self.root.rooted_program(&program)?;
        Ok(Some(program.asked))
    }

    /// Whether there is a program at `path` already. A file that is no program is an error.
    fn copied(&mut self, path: &Path) -> Result<bool, PackError> {
        let place = self.root.resolve(path);
        let Some(host) = self.root.origin(&place) else { return Ok(false) };
        check_executable(host, path)?;
        self.root.check_arch(host).map(|()| true)
    }
}

fn check_executable(host: &Path, name: &Path) -> Result<(), PackError> {
    match host.metadata() {
        Ok(_) if is_executable(host) => Ok(()),
        Err(error) if error.kind() != std::io::ErrorKind::PermissionDenied => {
            Err(PackError::CommandNotFound(name.into()))
        }
        _ => Err(PackError::NotExecutable(name.into())),
    }
}

fn check_visible(place: &Path) -> Result<(), PackError> {
    if is_reserved(place) { Err(PackError::Reserved(place.into())) } else { Ok(()) }
}

/// What `init/main.c` reads: strings that end in NUL, each led by a letter that says what it is.
#[derive(Default)]
struct Settings(Vec<u8>);

impl Settings {
    fn push_disks(&mut self, storage: &Storage) -> Result<(), PackError> {
        storage.disks.iter().try_for_each(|disk| self.push(b'd', disk))?;
        let Some(root) = &storage.root else { return Ok(()) };
        self.push(b'r', &root.device)?;
        root.types.iter().try_for_each(|name| self.push(b't', name))?;
        root.flags.iter().try_for_each(|flags| self.push(b'f', flags))?;
        if root.is_writable {
            self.push(b'W', "rw")?;
        }
        if root.keeps_writes {
            self.push(b'K', "kept")?;
        }
        self.push(b'i', root.init.as_deref().unwrap_or("/sbin/init"))
    }

    fn push(&mut self, tag: u8, text: impl AsRef<OsStr>) -> Result<(), PackError> {
        let text = text.as_ref();
        if text.as_bytes().contains(&0) {
            return Err(PackError::Nul(text.into()));
        }
        self.0.extend([&[tag], text.as_bytes(), &[0]].concat());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_in_splits_at_the_last_colon_and_slash() {
        for (text, host, guest) in [
            ("data", "data", None),
            ("12:30.log", "12:30.log", None),
            ("data:/srv", "data", Some("/srv")),
            ("a:/b:/c", "a:/b", Some("/c")),
        ] {
            let expected = CopyIn { host: host.into(), guest: guest.map(PathBuf::from) };
            assert_eq!(CopyIn::parse(text.as_ref()).unwrap(), expected);
        }
        assert!(CopyIn::parse("".as_ref()).is_err());
        assert!(CopyIn::parse(":/srv".as_ref()).is_err());
    }
}
