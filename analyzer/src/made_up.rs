//! Exact profiles for the unit tests.

use tprof_profile::{
    Batch, End, Event, Frame, Mapping, Mode, Object, ObjectKind, Sample, Source, Stack, Symbol,
};

use crate::{Format, Profile, View};

/// For each of `stacks`, its functions from the root down with `;` between them, and its count of
/// each of `events`. The Nth function to appear is at N × 0x100.
pub fn batch<const N: usize>(events: [&str; N], stacks: &[(&str, [u64; N])]) -> Batch {
    let mut batch = Batch::default();
    let run = batch.run.get_or_insert_default();
    (run.cpus, run.kernel, run.call_graph) = (1, "bzImage".into(), true);
    batch.events = events.map(|name| Event::new(name, Source::Exact, 1, "events")).into();
    batch.objects = vec![Object::new("vmlinux", ObjectKind::Kernel)];
    batch.mappings = vec![Mapping::new(0, 0)];
    for &(path, counts) in stacks {
        let mut stack = None;
        for name in path.split(';') {
            if batch.symbols.iter().all(|symbol| symbol.name != name) {
                let start = 0x100 * (batch.symbols.len() as u64 + 1);
                batch.symbols.push(Symbol::new(0, start, 0x100, name));
                batch.frames.push(Frame::new(start, Some(0), Mode::Kernel));
            }
            let frame = batch.symbols.iter().position(|symbol| symbol.name == name).unwrap();
            batch.stacks.push(Stack::new(frame.try_into().unwrap(), stack));
            stack = Some((batch.stacks.len() - 1).try_into().unwrap());
        }
        for (event, count) in (0..).zip(counts) {
            let mut sample = Sample::new(0, 0, event, stack.unwrap(), None);
            sample.weight = Some(count);
            batch.samples.push(sample);
        }
    }
    batch.end = Some(End::new(0, "the command exited"));
    batch
}

pub fn profile(batch: &Batch) -> Profile {
    let mut profile = Profile::default();
    profile.add(batch.clone()).unwrap();
    profile
}

/// The default view, of these `events` if there are any.
pub fn view(events: &[&str]) -> View {
    let mut view = View::default();
    view.filter.events = events.iter().map(|&name| name.to_owned()).collect();
    view
}

pub fn report(format: Format, batch: &Batch, view: &View) -> Vec<u8> {
    let mut out = Vec::new();
    format.write(&profile(batch), view, &mut out).unwrap();
    out
}

pub fn text(format: Format, batch: &Batch, view: &View) -> String {
    String::from_utf8(report(format, batch, view)).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
