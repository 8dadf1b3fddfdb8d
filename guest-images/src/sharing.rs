//! What the built-in init mounts of the host's files. `init/shares.c` is the other half.
//!
//! Each mount gets a folder in `/.tprof/shares`, named by its export's index, that holds:
//!
//! | entry | what it is |
//! |---|---|
//! | `lower` | A link to the export. |
//! | `layer` | An overlay's writable layer. What was packed at the mount's place goes there. |
//! | `view` | Where that overlay is mounted at first. |
//! | `source` | A link to what is then mounted at the place. |

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::INIT_PATH;
use crate::error::PackError;
use crate::initramfs::Archive;

/// Where the kernel looks for the program that loads modules, unless it was built otherwise.
pub(crate) const MODPROBE: &str = "/sbin/modprobe";

const SYSTEM_FILES: [(&str, &str); 4] = [
    ("/etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"),
    ("/etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    ("/etc/hosts", "127.0.0.1 localhost\n::1 localhost ip6-localhost\n"),
    ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\nservices: files\n"),
];

/// Init's work on shared files. The default is none.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Sharing {
    /// One for each export, in order.
    pub mounts: Vec<Mount>,
    /// The links that lead into installed software, and their targets. None if that is not shared.
    pub software: Option<Vec<(PathBuf, PathBuf)>>,
    /// Whether the file server can supply the kernel's modules.
    pub has_modules: bool,
    /// Whether the user has asked for a share, so that a kernel which cannot mount it is an error.
    pub is_required: bool,
}

/// Where an export appears.
#[derive(Debug)]
pub struct Mount {
    /// The path in the guest.
    pub place: PathBuf,
    /// The path on the host.
    pub host: PathBuf,
    /// The name in the export, if a single file is mounted.
    pub file: Option<OsString>,
    /// Whether writes go to the host, and not to an overlay.
    pub is_writable: bool,
}

impl Sharing {
    /// Adds what programs expect of a system, where the user has not copied in something else.
    pub(crate) fn add_system_files(&self, root: &mut Archive) {
        if self.software.is_none() {
            return;
        }
        for (path, text) in SYSTEM_FILES {
            if root.look_up(path.as_ref()).is_some_and(|it| !root.is_file(&it)) {
                root.file(path, 0o644, text);
            }
        }
        for (path, target) in [("/etc/mtab", "/proc/self/mounts"), ("/var/run", "/run")] {
            root.spare_link(path, target);
        }
        for (folder, mode) in [("/var/tmp", 0o1777), ("/run/lock", 0o1777), ("/mnt", 0o755)] {
            root.dir(folder, mode);
        }
        if self.has_modules {
            root.spare_link(MODPROBE, INIT_PATH);
        }
    }

    /// Adds each mount's folder to `own`. Gives the mounts as init takes them, outer ones first:
    /// the folder, the place, and `w` if it is writable and `f` if it is a file.
    pub(crate) fn add_mounts(
        &self,
        own: &mut Archive,
        root: &mut Archive,
        is_on_disk: bool,
    ) -> Result<Vec<(String, PathBuf, String)>, PackError> {
        let mut mounts = Vec::new();
        for (index, mount) in self.mounts.iter().enumerate() {
            let folder = Path::new("/.tprof/shares").join(index.to_string());
            own.dir(folder.join("layer"), 0o755);
            own.dir(folder.join("view"), 0o755);
            own.symlink(folder.join("lower"), format!("../../host/{index}"));
            let source = Path::new(if mount.is_writable { "lower" } else { "view" });
            let source: PathBuf = source.iter().chain(mount.file.as_deref()).collect();
            own.symlink(folder.join("source"), source);

            let place = root.resolve(&mount.place);
            mount.check(&place, root)?;
            // Init adds to a disk only what is packed.
            match &mount.file {
                _ if !is_on_disk => {}
                None => root.dir(&place, 0o755),
                Some(_) => root.file(&place, 0o644, []),
            }
            let flags = [("w", mount.is_writable), ("f", mount.file.is_some())];
            let flags = flags.iter().filter(|it| it.1).map(|it| it.0).collect();
            mounts.push((format!("shares/{index}"), place, flags));
        }
        mounts.sort_by_key(|(_, place, _)| place.components().count());
        Ok(mounts)
    }
}

/// Whether init uses a place, or hides it under a mount.
pub fn is_reserved(place: &Path) -> bool {
    ["/.tprof", "/proc", "/sys", "/dev"].iter().any(|folder| place.starts_with(folder))
        && !place.starts_with("/dev/shm")
}

impl Mount {
    fn check(&self, place: &Path, root: &Archive) -> Result<(), PackError> {
        if place == "/" || is_reserved(place) {
            return Err(PackError::ReservedForShare(place.into()));
        }
        if !self.is_writable {
            return Ok(());
        }
        // No layer holds the packed files here, so the mount may hide only what it has itself.
        for (inside, origin) in root.copies_in(place) {
            let shared = self.host.iter().chain(inside).collect::<PathBuf>();
            if origin.canonicalize().ok() != Some(shared) {
                return Err(PackError::Hidden { copy: origin.into(), share: place.into() });
            }
        }
        Ok(())
    }
}
