//! The samples of a profile, as a count for each distinct kind.
//!
//! Looking up each sample of a long profile in a hash table costs mostly cache misses. Sorting
//! works through memory in order. So samples are packed into single words, which are sorted and
//! merged into a sorted list of counts. That also lists buckets by stack, which suits the reports'
//! own look-ups.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use tprof_profile::Sample;

use crate::count::Count;

/// The widths of a [`PackedBucket`]'s stack, task, vCPU and event, from the top down.
const BITS: [u32; 4] = [25, 23, 12, 4];

/// The samples that differ only in their time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bucket {
    pub stack: u32,
    pub task: Option<u32>,
    pub cpu: u32,
    pub event: u32,
    pub data_address: Option<u64>,
}

impl Bucket {
    pub fn of(&Sample { event, cpu, stack, task, data_address, .. }: &Sample) -> Self {
        Self { event, cpu, stack, task, data_address }
    }
}

/// A bucket in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct PackedBucket(u64);

impl PackedBucket {
    /// `None` if it does not fit.
    fn of(Bucket { event, cpu, stack, task, data_address }: Bucket) -> Option<Self> {
        let task = task.map_or(Some(0), |task| task.checked_add(1))?;
        let append = |word: u64, (field, bits): (u32, u32)| {
            (field >> bits == 0).then_some(word << bits | u64::from(field))
        };
        let word = [stack, task, cpu, event].into_iter().zip(BITS).try_fold(0, append)?;
        data_address.is_none().then_some(Self(word))
    }

    fn bucket(mut self) -> Bucket {
        let [stack, task, cpu, event] = BITS.map(|bits| {
            self.0 = self.0.rotate_left(bits);
            u32::try_from(self.0 % (1 << bits)).unwrap_or_default()
        });
        Bucket { event, cpu, stack, task: task.checked_sub(1), data_address: None }
    }
}

/// A bucket may be in more than one of the lists.
#[derive(Debug, Default)]
pub struct Buckets {
    /// Samples of one period each, which need only be counted.
    plain: Vec<(PackedBucket, u64)>,
    weighted: Vec<(PackedBucket, Count)>,
    /// Those that cannot be packed, and those that were counted one at a time.
    others: BTreeMap<Bucket, Count>,
}

impl Buckets {
    pub fn count(&mut self, bucket: Bucket, count: Count) {
        *self.others.entry(bucket).or_default() += count;
    }

    pub fn iter(&self) -> impl Iterator<Item = (Bucket, Count)> {
        let plain = self.plain.iter().map(|&(packed, samples)| (packed, Count::plain(samples)));
        let all_packed = plain.chain(self.weighted.iter().copied());
        let others = self.others.iter().map(|(&bucket, &count)| (bucket, count));
        all_packed.map(|(packed, count)| (packed.bucket(), count)).chain(others)
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }
}

/// Counts a whole profile's samples, much faster than [`Buckets::count`] would.
#[derive(Default)]
pub struct BucketSorter {
    buckets: Buckets,
    /// How many packed buckets were left by the last merge.
    merged: usize,
    /// One sample of one period each.
    pending: Vec<PackedBucket>,
}

impl BucketSorter {
    pub fn add(&mut self, samples: &[Sample]) {
        for sample in samples {
            match (PackedBucket::of(Bucket::of(sample)), sample.weight.or(sample.periods)) {
                (Some(packed), None) => self.pending.push(packed),
                (Some(packed), Some(_)) => self.buckets.weighted.push((packed, Count::of(sample))),
                (None, _) => self.buckets.count(Bucket::of(sample), Count::of(sample)),
            }
        }
        // A merge goes through all earlier buckets, so it is put off until the new ones outnumber
        // them.
        if self.len() >= 4 * self.merged {
            self.merge();
        }
    }

    pub fn finish(mut self) -> Buckets {
        self.merge();
        self.buckets
    }

    fn len(&self) -> usize {
        self.pending.len() + self.buckets.plain.len() + self.buckets.weighted.len()
    }

    fn merge(&mut self) {
        let Buckets { plain, weighted, .. } = &mut self.buckets;
        self.pending.sort_unstable();
        plain.extend(self.pending.chunk_by(PackedBucket::eq).map(|run| (run[0], run.len() as u64)));
        self.pending.clear();
        add_up(plain);
        add_up(weighted);
        self.merged = self.len();
    }
}

/// Sorts `counts`, and leaves one for each bucket.
fn add_up<T: AddAssign + Copy>(counts: &mut Vec<(PackedBucket, T)>) {
    // The stable sort finds the parts that are in order, and only merges them.
    counts.sort_by_key(|&(packed, _)| packed);
    counts.dedup_by(|(packed, count), (kept, total)| {
        if packed == kept {
            *total += *count;
        }
        packed == kept
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_are_those_of_a_plain_table_whether_or_not_a_bucket_fits_in_a_word() {
        let mut rng = fastrand::Rng::with_seed(1);
        let draw = |_| {
            let [stack, task, cpu, event] = BITS.map(|bits| {
                [0, 0, 1, 1, (1 << bits) - 2, (1 << bits) - 1, 1 << bits][rng.usize(..7)]
            });
            let mut sample = Sample::new(0, cpu, event, stack, rng.bool().then_some(task));
            sample.weight = (rng.u8(..16) == 0).then_some(3);
            sample.periods = (rng.u8(..4) == 0).then_some(6);
            sample.data_address = (rng.u8(..16) == 0).then_some(0);
            sample
        };
        let samples: Vec<_> = (0..10_000).map(draw).collect();
        let mut expected = BTreeMap::new();
        for sample in &samples {
            let (periods, samples) = expected.entry(Bucket::of(sample)).or_insert((0, 0));
            *periods += sample.periods.or(sample.weight).unwrap_or(1);
            *samples += sample.weight.unwrap_or(1);
        }
        let (read, added) = samples.split_at(8000);
        let mut sorter = BucketSorter::default();
        read.chunks(100).for_each(|samples| sorter.add(samples));
        let mut buckets = sorter.finish();
        added.iter().for_each(|sample| buckets.count(Bucket::of(sample), Count::of(sample)));
        let mut found = BTreeMap::new();
        for (bucket, count) in buckets.iter() {
            let (periods, samples) = found.entry(bucket).or_insert((0, 0));
            (*periods, *samples) = (*periods + count.periods, *samples + count.samples);
        }
        assert_eq!(found, expected);
    }
}
