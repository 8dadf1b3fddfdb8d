//! Each sample with its time, for the few formats that need more than counts.

use std::io;

use tprof_profile::Sample;

use crate::buckets::Bucket;
use crate::{Profile, View};

impl Profile {
    /// The samples that `view` keeps, in order of time.
    pub(crate) fn timeline(&self, view: &View) -> io::Result<Vec<&Sample>> {
        let absent = || io::Error::other("the profile was read without its timeline");
        let keeps = |sample: &&Sample| view.filter.keeps(self, Bucket::of(sample));
        let mut kept: Vec<_> =
            self.samples.as_ref().ok_or_else(absent)?.iter().filter(keeps).collect();
        kept.sort_by_key(|sample| sample.time_ns);
        Ok(kept)
    }
}
