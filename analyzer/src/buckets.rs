//! The samples of a profile, as a count for each distinct kind.
//!
//! Looking up each sample of a long profile in a hash table costs mostly cache misses. Sorting
//! works through memory in order. So samples are packed into single words, which are sorted and
//! merged into a sorted list of counts, on a second thread while the first reads on. That also lists
//! buckets by stack, which suits the reports' own look-ups.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::sync::mpsc::{self, Receiver};
use std::{io, panic, thread};

use tprof_profile::Sample;

use crate::count::Count;

/// The widths of a [`PackedBucket`]'s stack, task, vCPU and event, from the top down.
const BITS: [u32; 4] = [25, 23, 12, 4];

/// So many samples are sorted at once, which fits in a core's cache.
const CHUNK: usize = 1 << 14;
/// The reader waits when so many chunks do.
const BACKLOG: usize = 8;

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

/// Samples on their way to be sorted.
#[derive(Default)]
struct Chunk {
    /// One sample of one period each.
    plain: Vec<PackedBucket>,
    weighted: Vec<(PackedBucket, Count)>,
}

/// Counts a whole profile's samples, much faster than [`Buckets::count`] would. `read` is to call
/// its argument with each batch's.
pub fn count_all<E: From<io::Error>>(
    read: impl FnOnce(&mut dyn FnMut(&[Sample])) -> Result<(), E>,
) -> Result<Buckets, E> {
    thread::scope(|scope| {
        let (sender, chunks) = mpsc::sync_channel(BACKLOG);
        let sorter = thread::Builder::new().spawn_scoped(scope, || sort(chunks))?;
        let (mut chunk, mut others) = (Chunk::default(), Buckets::default());
        // Sending fails only if the sorter has panicked, which joining it shows.
        let send = move |chunk: &mut Chunk| _ = sender.send(std::mem::take(chunk));
        read(&mut |samples| {
            for sample in samples {
                match (PackedBucket::of(Bucket::of(sample)), sample.weight.or(sample.periods)) {
                    (Some(packed), None) => chunk.plain.push(packed),
                    (Some(packed), Some(_)) => chunk.weighted.push((packed, Count::of(sample))),
                    (None, _) => others.count(Bucket::of(sample), Count::of(sample)),
                }
                if chunk.plain.len() + chunk.weighted.len() == CHUNK {
                    send(&mut chunk);
                }
            }
        })?;
        send(&mut chunk);
        drop(send);
        let sorted = sorter.join().unwrap_or_else(|it| panic::resume_unwind(it));
        Ok(Buckets { others: others.others, ..sorted })
    })
}

fn sort(chunks: Receiver<Chunk>) -> Buckets {
    let (mut plain, mut weighted, mut merged) = (Vec::new(), Vec::new(), 0);
    for mut chunk in chunks {
        chunk.plain.sort_unstable();
        plain.extend(chunk.plain.chunk_by(PackedBucket::eq).map(|run| (run[0], run.len() as u64)));
        weighted.extend(chunk.weighted);
        // A merge goes through all earlier buckets, so it is put off until the new ones are as many.
        if plain.len() + weighted.len() >= 2 * merged {
            merged = add_up(&mut plain) + add_up(&mut weighted);
        }
    }
    add_up(&mut plain);
    add_up(&mut weighted);
    Buckets { plain, weighted, others: BTreeMap::new() }
}

/// Sorts `counts`, and leaves one for each bucket. Says how many that are.
fn add_up<T: AddAssign + Copy>(counts: &mut Vec<(PackedBucket, T)>) -> usize {
    // The stable sort finds the parts that are in order, and only merges them.
    counts.sort_by_key(|&(packed, _)| packed);
    counts.dedup_by(|(packed, count), (kept, total)| {
        if packed == kept {
            *total += *count;
        }
        packed == kept
    });
    counts.len()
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
        let samples: Vec<_> = (0..100_000).map(draw).collect();
        let mut expected = BTreeMap::new();
        for sample in &samples {
            let (periods, samples) = expected.entry(Bucket::of(sample)).or_insert((0, 0));
            *periods += sample.periods.or(sample.weight).unwrap_or(1);
            *samples += sample.weight.unwrap_or(1);
        }
        let (read, added) = samples.split_at(98_000);
        let mut buckets = count_all(|add| {
            read.chunks(100).for_each(add);
            io::Result::Ok(())
        })
        .unwrap();
        added.iter().for_each(|sample| buckets.count(Bucket::of(sample), Count::of(sample)));
        let mut found = BTreeMap::new();
        for (bucket, count) in buckets.iter() {
            let (periods, samples) = found.entry(bucket).or_insert((0, 0));
            (*periods, *samples) = (*periods + count.periods, *samples + count.samples);
        }
        assert_eq!(found, expected);
    }
}
