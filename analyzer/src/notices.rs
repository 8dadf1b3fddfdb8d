//! What a reader must know before trusting a report.

use tprof_profile::{Ending, Mode};

use crate::names::Function;
use crate::{Key, Profile, View};

/// A limitation of a profile. It displays as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each has its message")]
pub enum Notice {
    #[error("the profile was cut short; the run's end is missing")]
    CutShort,
    #[error("recording stopped early, at --max-size")]
    ReachedMaxSize,
    #[error("the file ends {0} of 24 bytes into a record; only the whole ones are counted")]
    PartialRecord(usize),
    #[error("the profile is damaged at byte {0}; the rest is left out")]
    Damaged(u64),
    #[error(
        "most kernel samples have no name; pass --symbols with the kernel's ELF or System.map, or \
         build Linux with CONFIG_KALLSYMS"
    )]
    Unnamed,
    #[error("the profile does not say which tasks were running")]
    NoTasks,
    #[error(
        "the profile has no source lines; pass --symbols with a vmlinux or a program that has \
         DWARF (CONFIG_DEBUG_INFO, -g)"
    )]
    NoLines,
    #[error("the profile has no call stacks; record it with --call-graph auto")]
    NoStacks,
    #[error("the profile has too many inlined calls; stacks leave them out")]
    TooMuchInlining,
    #[error("no sample has a data address; record with -e page-faults")]
    NoDataAddresses,
}

impl Profile {
    /// Why only the start of its file could be read, if so.
    pub fn damage(&self) -> Option<Notice> {
        match self.ending? {
            _ if self.stray_bytes != 0 => Some(Notice::PartialRecord(self.stray_bytes)),
            Ending::CutShort => Some(Notice::CutShort),
            Ending::Damaged { offset } => Some(Notice::Damaged(offset)),
            Ending::Complete => None,
        }
    }
}

/// The notices that go with this view of `profile`. A table includes them.
pub fn notices(profile: &Profile, view: &View) -> Vec<Notice> {
    let mut notices = Vec::from_iter(profile.damage());
    if profile.end.as_ref().is_some_and(|end| end.reached_max_size) {
        notices.push(Notice::ReachedMaxSize);
    }
    if is_mostly_unnamed(profile) {
        notices.push(Notice::Unnamed);
    }
    let asks_for_tasks = view.filter.pid.is_some()
        || view.filter.comm.is_some()
        || [Key::Pid, Key::Tid, Key::Comm].into_iter().any(|key| view.keeps(key));
    if asks_for_tasks && profile.tasks.is_empty() {
        notices.push(Notice::NoTasks);
    }
    if view.keeps(Key::Line) && profile.lines.is_empty() {
        notices.push(Notice::NoLines);
    }
    if view.keeps(Key::Data) && profile.counts.iter().all(|(it, _)| it.data_address.is_none()) {
        notices.push(Notice::NoDataAddresses);
    }
    if (view.focus.is_some() || view.children) && !profile.has_call_graph() {
        notices.push(Notice::NoStacks);
    }
    if !profile.can_show_inlining() {
        notices.push(Notice::TooMuchInlining);
    }
    notices
}

/// Labelled code counts for neither side: no symbol file would name it.
fn is_mostly_unnamed(profile: &Profile) -> bool {
    let mut counts = vec![0; profile.frames.len()];
    for (bucket, count) in profile.counts.iter() {
        counts[profile.own_frame(bucket)] += count.periods;
    }
    let (mut named, mut unnamed) = (0_u64, 0);
    for (place, count) in profile.places().zip(counts) {
        match (place.mode, place.function) {
            (Mode::Kernel, Function::Symbol { .. }) => named += count,
            (Mode::Kernel, Function::Unknown) => unnamed += count,
            _ => {}
        }
    }
    unnamed > named
}
