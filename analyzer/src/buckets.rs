//! The samples of a profile, as a count for each distinct kind.
//!
//! Looking up each sample of a long profile in a hash table costs mostly cache misses. Sorting
//! works through memory in order. So samples wait as single words, and when those have been sorted
//! each run of equal ones is looked up once. That also lists buckets roughly by stack, which suits
//! the reports' own look-ups.

use std::iter::Zip;
use std::slice::Iter;

use foldhash::HashMap;
use tprof_profile::Sample;

/// 4 MiB.
const MOST_WAITING: usize = 1 << 19;
/// The widths of a [`Brief`]'s stack, task, vCPU and event, from the top down.
const BITS: [u32; 4] = [25, 23, 12, 4];

/// The samples that differ only in their time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub event: u32,
    pub cpu: u32,
    pub stack: u32,
    pub task: Option<u32>,
    pub data_address: Option<u64>,
}

impl Bucket {
    pub fn of(&Sample { event, cpu, stack, task, data_address, .. }: &Sample) -> Self {
        Self { event, cpu, stack, task, data_address }
    }
}

/// A bucket in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Brief(u64);

impl Brief {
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

#[derive(Debug, Default)]
pub struct Buckets {
    buckets: Vec<Bucket>,
    counts: Vec<u64>,
    /// Where each bucket is in those. The smaller keys take fewer cache lines.
    by_brief: HashMap<Brief, usize>,
    others: HashMap<Bucket, usize>,
    waiting: Vec<Brief>,
}

impl Buckets {
    /// Counts `samples` by the next [`Self::settle`] at the latest.
    pub fn queue(&mut self, samples: &[Sample]) {
        for sample in samples {
            match Brief::of(Bucket::of(sample)) {
                Some(brief) if sample.weight.is_none() => self.waiting.push(brief),
                _ => self.count(Bucket::of(sample), sample.weight()),
            }
            if self.waiting.len() == MOST_WAITING {
                self.settle();
            }
        }
    }

    pub fn settle(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.sort_unstable();
        for run in waiting.chunk_by(Brief::eq) {
            self.count(run[0].bucket(), run.len() as u64);
        }
        waiting.clear();
        self.waiting = waiting;
    }

    pub fn count(&mut self, bucket: Bucket, samples: u64) {
        let next = self.buckets.len();
        let index = *match Brief::of(bucket) {
            Some(brief) => self.by_brief.entry(brief).or_insert(next),
            None => self.others.entry(bucket).or_insert(next),
        };
        if index == next {
            self.buckets.push(bucket);
            self.counts.push(0);
        }
        self.counts[index] += samples;
    }

    pub fn iter(&self) -> Zip<Iter<'_, Bucket>, Iter<'_, u64>> {
        self.buckets.iter().zip(&self.counts)
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }
}

impl<'a> IntoIterator for &'a Buckets {
    type Item = (&'a Bucket, &'a u64);
    type IntoIter = Zip<Iter<'a, Bucket>, Iter<'a, u64>>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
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
            sample.data_address = (rng.u8(..16) == 0).then_some(0);
            sample
        };
        let samples: Vec<_> = (0..10_000).map(draw).collect();
        let (mut buckets, mut expected) = (Buckets::default(), HashMap::default());
        for sample in &samples {
            *expected.entry(Bucket::of(sample)).or_insert(0) += 200 * sample.weight();
        }
        (0..200).for_each(|_| buckets.queue(&samples));
        buckets.settle();
        assert_eq!(buckets.iter().len(), expected.len());
        assert!(buckets.iter().all(|(bucket, count)| expected[bucket] == *count));
    }
}
