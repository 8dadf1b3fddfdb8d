//! The text of source lines, from this machine's files.
//!
//! The paths come from the profile, which anyone may have written. So a file is read only if it
//! really lies in a folder that the user chose, or if the user's own symbol file names it too.
//!
//! Source that has changed since the build would look like the right text, so it is not shown.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tprof_introspect::symbols::source_file::SourceFile;

use super::Function;
use crate::Profile;
use crate::format::numbers::counted;
use crate::text::{printable, shorten};

const MAX_FILES: usize = 64;
const LINE_CHARS: usize = 100;
/// Of a path, how many of its last components are sought in a tree that has moved.
const MAX_COMPONENTS: usize = 32;

/// Where source may be read. No path here has a link in it.
pub struct SourceFolders {
    working: Option<PathBuf>,
    given: Vec<PathBuf>,
}

impl SourceFolders {
    pub fn new() -> Self {
        Self { working: Path::new(".").canonicalize().ok(), given: Vec::new() }
    }

    pub fn add(&mut self, folder: &Path) -> io::Result<()> {
        folder.read_dir()?;
        self.given.push(folder.canonicalize()?);
        Ok(())
    }

    /// The allowed files that may be the one at `path`, the likeliest first.
    fn candidates(&self, path: &Path, is_users_own: bool) -> impl Iterator<Item = PathBuf> {
        let is_allowed = |path: &PathBuf| {
            let mut folders = self.working.iter().chain(&self.given);
            path.canonicalize().is_ok_and(|real| folders.any(|folder| real.starts_with(folder)))
        };
        let parts: Vec<_> = path.components().filter(|it| *it != Component::RootDir).collect();
        let firsts = parts.len().saturating_sub(MAX_COMPONENTS)..parts.len();
        let tails: Vec<PathBuf> = firsts.map(|first| parts[first..].iter().collect()).collect();
        let moved =
            tails.into_iter().flat_map(|tail| self.given.iter().map(move |it| it.join(&tail)));
        let in_place = Some(path.to_owned()).filter(|path| is_users_own || is_allowed(path));
        in_place.into_iter().chain(moved.filter(is_allowed))
    }
}

/// Why a file's text is not shown.
enum Missing {
    NotFound,
    OtherChecksum,
    Newer,
}

/// What can be shown of the source of one function.
#[derive(Default)]
pub struct SourceText<'p> {
    /// By path and line number. The text is printable.
    pub lines: BTreeMap<(&'p str, u32), String>,
    /// Why some is missing.
    pub notes: Vec<String>,
}

impl<'p> SourceText<'p> {
    pub fn read(profile: &'p Profile, function: &Function, folders: &SourceFolders) -> Self {
        let mut files = BTreeMap::<_, BTreeSet<_>>::new();
        for &frame in function.frames.values() {
            if let Some((path, Some(line))) = profile.line(frame)
                && let Some(file) = profile.frame_locations(frame)[0].file
            {
                files.entry((path, file)).or_default().insert(line);
            }
        }
        let (mut text, mut not_found) = (Self::default(), Vec::new());
        for ((path, file), lines) in files.into_iter().take(MAX_FILES) {
            let change = match find(profile, function.symbol.object, file, path, folders) {
                Ok(source) => {
                    text.add(path, &lines, &source);
                    continue;
                }
                Err(Missing::NotFound) => {
                    not_found.push(path);
                    continue;
                }
                Err(Missing::OtherChecksum) => "has changed since the build",
                Err(Missing::Newer) => "is newer than the build, and may have changed",
            };
            text.notes.push(format!("{path} {change}, so its text is not shown"));
        }
        if let [first, others @ ..] = &not_found[..] {
            let others = match others.len() {
                0 => String::new(),
                count => format!(" and {}", counted(count as u64, "more file")),
            };
            text.notes.push(format!(
                "no source for {first}{others} under the working directory; add --source-dir"
            ));
        }
        text
    }

    fn add(&mut self, path: &'p str, wanted: &BTreeSet<u32>, source: &SourceFile) {
        let content = String::from_utf8_lossy(&source.bytes);
        for (number, line) in (1..).zip(content.lines()).filter(|(it, _)| wanted.contains(it)) {
            let mut line = line.trim().replace('\t', " ");
            shorten(&mut line, LINE_CHARS);
            self.lines.insert((path, number), printable(&line).into_owned());
        }
    }
}

/// The file that `object` was built from, whose `path` is the string number `file`.
fn find(
    profile: &Profile,
    object: u32,
    file: u32,
    path: &str,
    folders: &SourceFolders,
) -> Result<SourceFile, Missing> {
    let candidates = folders.candidates(Path::new(path), profile.trusted_sources.contains(path));
    let mut found = candidates.filter_map(|path| SourceFile::read(&path)).peekable();
    found.peek().ok_or(Missing::NotFound)?;
    let version = profile.sources.iter().rfind(|it| (it.object, it.file) == (object, file));
    if let Some(version) = version.filter(|it| !it.md5.is_empty()) {
        return found.find(|it| it.md5() == version.md5[..]).ok_or(Missing::OtherChecksum);
    }
    // What ran was built before the run began.
    let started_ns = profile.run.as_ref().map_or(0, |run| run.started_ns);
    let built_ns = version.and_then(|it| it.built_ns).unwrap_or(started_ns);
    let built = UNIX_EPOCH + Duration::from_nanos(built_ns);
    found.next().filter(|it| built_ns == 0 || it.modified <= built).ok_or(Missing::Newer)
}
