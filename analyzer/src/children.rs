//! Each row's total: the samples that have it anywhere on their stacks, each counted once.

use foldhash::HashMap;

use crate::calls::Numbering;
use crate::count::Count;
use crate::inclusive::InclusiveCosts;
use crate::rows::{Group, Row};
use crate::{Profile, View};

/// The totals of `event`. `frames` has, for each frame, one that gives the same rows.
pub fn totals<'p>(
    profile: &'p Profile,
    view: &View,
    event: usize,
    frames: &[usize],
) -> HashMap<Row<'p>, Count> {
    let (group, mut groups) = (Group::finder(profile, view), HashMap::<_, Vec<_>>::default());
    for (bucket, count) in view.filter.apply_to_event(profile, event) {
        groups.entry(group(bucket)).or_default().push((bucket, count));
    }
    let mut totals = HashMap::default();
    let Some(&(any, _)) = groups.values().flatten().next() else { return totals };
    let (mut rows, mut codes) = (Numbering::new(), Vec::with_capacity(frames.len()));
    for (frame, &first) in frames.iter().enumerate() {
        let own = || rows.number(Row::new(profile, view, any, frame));
        codes.push(codes.get(first).copied().unwrap_or_else(own));
    }
    let costs = InclusiveCosts::new(profile, &codes);

    let mut amounts = vec![Count::default(); profile.stacks.len()];
    for buckets in groups.values() {
        let mut by_frame = HashMap::<_, Count>::default();
        let own = buckets.iter().map(|&(bucket, count)| (bucket.stack, count));
        costs.add_up(own, &mut amounts, |stack, count| {
            *by_frame.entry(frames[stack.frame as usize]).or_default() += count;
        });
        for (frame, count) in by_frame {
            *totals.entry(Row::new(profile, view, buckets[0].0, frame)).or_default() += count;
        }
    }
    totals
}

#[cfg(test)]
mod tests {
    use crate::made_up::{batch, text};
    use crate::{Format, View};

    #[test]
    fn a_sample_counts_once_for_each_function_on_its_stack() {
        let stacks = [("main;f;g;f", [1]), ("main;f;g", [2]), ("main;g", [4]), ("idle", [8])];
        let view = View { children: true, ..View::default() };
        let csv = text(Format::Csv, &batch(["cycles"], &stacks), &view);
        let row = |line: &str| [5, 3, 1].map(|at| line.split(',').nth(at).unwrap()).join(" ");
        let rows: Vec<_> = csv.lines().map(row).collect();
        assert_eq!(rows, ["symbol total samples", "idle 8 8", "g 7 6", "main 7 0", "f 3 1"]);
    }
}
