//! Turns a tprof-vmm profile into tables, call graphs and exports.
//!
//! ```text
//! batches -> Profile -> names of its frames -> rows or a call tree, by a View -> a Format
//! ```
//!
//! A [`Profile`] keeps a count for each distinct stack, not the samples. Frames are named only when
//! a report is written, so a symbol may arrive after the samples that it names, from a later batch
//! or from a symbol file.
//!
//! ```no_run
//! use tprof_analyzer::{Format, Key, Profile, View};
//!
//! let profile = Profile::read(std::fs::File::open("tprof.out")?)?;
//! let view = View { by: vec![Key::Cpu, Key::Symbol], ..View::default() };
//! Format::Table.write(&profile, &view, &mut std::io::stdout())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod annotate;
mod buckets;
mod calls;
mod children;
mod count;
mod cut_stacks;
mod diff;
mod events;
mod exact;
mod flame;
mod focus;
mod format;
mod inclusive;
mod live;
#[cfg(test)]
mod made_up;
mod names;
mod netbsd;
mod notices;
mod perf_maps;
mod profile;
mod rows;
mod symbol_files;
mod symbol_index;
mod text;
mod time_range;
mod trees;
mod view;
mod waits;

pub use annotate::Annotation;
pub use diff::{BadGrowthLimit, Comparison, GrowthLimit, Refusal, Verdict};
pub use focus::{Direction, Focus};
pub use format::{Counts, Format, PerfSymbolFiles, source_name};
pub use live::{LiveProfile, LiveView, Snapshot};
pub use notices::{Notice, notices};
pub use profile::Profile;
pub use text::printable;
pub use time_range::{BadTimeRange, TimeRange};
pub use view::{Filter, Key, Merge, View};
