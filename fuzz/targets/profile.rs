//! A profile from someone else, and a report of whatever the reader accepts of it.
//!
//! The first byte says what the rest is, and the next [`CHOICES`] pick the report. Random bytes
//! would seldom pass a checksum or refer to records that exist, so two kinds of input get help.

#![no_main]

use std::io::{self, Write};

use arbitrary::{Result, Unstructured};
use libfuzzer_sys::fuzz_target;
use tprof_analyzer::{
    Annotation, Comparison, Direction, Focus, Format, Key, Profile, TimeRange, View, notices,
};
use tprof_profile::{
    Batch, Code, End, Event, EventTotals, Frame, Lines, Mapping, Object, Sample, Stack, Symbol,
    Task, Writer,
};

const CHOICES: usize = 8;
/// Names that mean something to the analyzer, and functions of the seeds.
const NAMES: [&str; 8] = ["main", "fib", "spin", "calls", "instructions", "ns", "f.cold", ""];

fuzz_target!(|input: &[u8]| {
    let Some((&[kind, ref choices @ ..], bytes)) = input.split_first_chunk::<{ 1 + CHOICES }>()
    else {
        return;
    };
    let choices = &mut Unstructured::new(choices);
    let range = ["..", "..0.001", "0.001.."][usize::from(kind >> 2) % 3].parse().unwrap();
    let profiles = match kind % 4 {
        0 => Profile::read_timeline(bytes, range).into_iter().collect(),
        1 => Profile::read_netbsd(bytes).into_iter().collect(),
        2 => vec![reread(decode_unchecked(bytes), range)],
        _ => {
            let bytes = &mut Unstructured::new(bytes);
            [(); 2].map(|()| reread(build(bytes), range)).into()
        }
    };
    if let (Some(first), Some(last)) = (profiles.first(), profiles.last()) {
        _ = report(first, last, choices);
    }
});

/// The batches of a file, whatever its header and checksums say.
fn decode_unchecked(file: &[u8]) -> impl Iterator<Item = Batch> {
    let mut rest = file.get(16..).unwrap_or_default();
    std::iter::from_fn(move || {
        let (&[_, _, _, _, low, high, ..], body) = rest.split_first_chunk::<12>()?;
        let payload;
        (payload, rest) = body.split_at(body.len().min(u16::from_le_bytes([low, high]).into()));
        Batch::from_bytes(payload).ok()
    })
}

/// Whatever the writer takes, the reader must.
fn reread(batches: impl IntoIterator<Item = Batch>, range: TimeRange) -> Profile {
    let mut file = Vec::new();
    let mut writer = Writer::new(&mut file).unwrap();
    _ = batches.into_iter().try_for_each(|batch| writer.write(&batch));
    Profile::read_timeline(file.as_slice(), range).unwrap()
}

/// Mostly near 0 or near 2^64, where sums wrap and ranges meet.
fn number(u: &mut Unstructured) -> Result<u64> {
    Ok(match u.arbitrary::<u8>()? {
        small @ ..128 => small.into(),
        power @ ..192 => 1 << (power - 128),
        large @ ..240 => u64::MAX - u64::from(large - 192),
        _ => u.arbitrary()?,
    })
}

fn text(u: &mut Unstructured) -> Result<String> {
    match NAMES.get(usize::from(u.arbitrary::<u8>()? % 12)) {
        Some(name) => Ok(name.to_string()),
        None => u.arbitrary(),
    }
}

fn index<T>(u: &mut Unstructured, records: &[T]) -> Result<u32> {
    u.choose_index(records.len()).map(|it| it as u32)
}

fn optional_index<T>(u: &mut Unstructured, records: &[T]) -> Option<u32> {
    u.arbitrary::<bool>().ok().filter(|&is_none| !is_none).and_then(|_| index(u, records).ok())
}

/// A batch that starts with one record of each kind, and whose references all hold.
fn build(u: &mut Unstructured) -> Result<Batch> {
    let mut batch = Batch::default();
    let run = batch.run.insert(Default::default());
    (run.arch, run.accel, run.cpus) = (u.int_in_range(0..=2)?, u.int_in_range(0..=1)?, 4);
    (run.call_graph, run.boot_only, run.kernel_is_elf32) = u.arbitrary()?;
    (run.kernel, run.command, run.started_ns) = (text(u)?, vec![text(u)?], number(u)?);
    let mut lines = Lines::default();
    for step in 0..u.int_in_range(10..=80)? {
        let kind = if step < 10 { step } else { u.int_in_range(0..=11)? };
        add_record(kind, u, &mut batch, &mut lines)?;
    }
    Ok(batch)
}

fn add_record(kind: u8, u: &mut Unstructured, b: &mut Batch, lines: &mut Lines) -> Result<()> {
    match kind {
        0 => {
            let mut event = Event::default();
            (event.name, event.unit) = (text(u)?, text(u)?);
            (event.source, event.period) = (u.int_in_range(0..=3)?, number(u)?);
            b.events.push(event);
        }
        1 => {
            let mut object = Object::default();
            (object.name, object.kind) = (text(u)?, u.int_in_range(0..=5)?);
            object.build_id = text(u)?.into();
            b.objects.push(object);
        }
        2 => b.mappings.push(Mapping::new(index(u, &b.objects)?, number(u)?)),
        3 => b.symbols.push(symbol(u, &b.objects)?),
        4 => b.tasks.push(Task::new(number(u)? as u32, number(u)? as u32, text(u)?)),
        5 => {
            let mut frame = Frame::default();
            (frame.address, frame.mapping) = (number(u)?, optional_index(u, &b.mappings));
            (frame.mode, frame.is_return) = (u.int_in_range(0..=2)?, u.arbitrary()?);
            b.frames.push(frame);
        }
        6 => {
            let mut stack = Stack::new(index(u, &b.frames)?, optional_index(u, &b.stacks));
            stack.is_cut = u.arbitrary()?;
            b.stacks.push(stack);
        }
        7 => {
            let (cpu, event) = (u.int_in_range(0..=3)?, index(u, &b.events)?);
            let (stack, task) = (index(u, &b.stacks)?, optional_index(u, &b.tasks));
            let mut sample = Sample::new(number(u)?, cpu, event, stack, task);
            sample.weight = u.arbitrary::<bool>()?.then(|| number(u)).transpose()?;
            sample.data_address = u.arbitrary::<bool>()?.then(|| number(u)).transpose()?;
            b.samples.push(sample);
        }
        8 => {
            let (mapping, start) = (index(u, &b.mappings)?, number(u)?);
            let length = u.int_in_range(0..=32)?.min(u.len());
            let mut code = Code::new(mapping, start, u.bytes(length)?.into());
            (code.is_from_file, code.targets) = (u.arbitrary()?, vec![symbol(u, &b.objects)?]);
            b.code.push(code);
        }
        9 => {
            let (frame, function, file) = (index(u, &b.frames)?, text(u)?, text(u)?);
            let location = (Some(&*function), Some(&*file), u.arbitrary()?);
            lines.add(b, frame, vec![location; u.int_in_range(0..=3)?]);
        }
        10 => {
            let mut event = EventTotals::default();
            (event.count, event.idle, event.lost) = (number(u)?, number(u)?, number(u)?);
            (event.throttled, event.multiplexed) = (number(u)?, u.arbitrary()?);
            event.per_cpu = vec![number(u)?; u.int_in_range(0..=5)?];
            let totals = b.totals.insert(Default::default());
            (totals.duration_ns, totals.running_ns) = (number(u)?, number(u)?);
            (totals.idle_ns, totals.vmm_ns) = (number(u)?, number(u)?);
            totals.events = vec![event; u.int_in_range(0..=b.events.len())?];
        }
        _ => b.end = Some(End::new(u.arbitrary()?, text(u)?)),
    }
    Ok(())
}

fn symbol(u: &mut Unstructured, objects: &[Object]) -> Result<Symbol> {
    Ok(Symbol::new(index(u, objects)?, number(u)?, number(u)?, text(u)?))
}

fn report(old: &Profile, new: &Profile, u: &mut Unstructured) -> Result<()> {
    let (command, name) = (u.arbitrary::<u8>()?, *u.choose(&NAMES)?);
    let (keys, options) = u.arbitrary::<(u16, u16)>()?;
    let is_on = |bit: u8| options >> bit & 1 == 1;
    let by = (0..).zip(Key::ALL).filter(|(bit, _)| keys >> bit & 1 == 1).map(|it| *it.1).collect();
    let mut view = View { by, ..View::default() };
    view.limit = is_on(0).then_some(u.int_in_range(0..=3)?);
    let direction = if is_on(1) { Direction::Callers } else { Direction::Callees };
    view.focus = is_on(2).then(|| Focus::new(direction, name));
    view.filter.kernel_only = is_on(3);
    view.filter.pid = is_on(4).then_some(0);
    view.filter.cpu = is_on(5).then_some(0);
    view.filter.comm = is_on(6).then(|| name.to_owned());
    view.filter.events.extend(is_on(7).then(|| name.to_owned()));

    _ = old.check_events(&view.filter.events).map_err(|it| it.to_string());
    _ = view.focus.as_ref().map(|it| it.check(old).map_err(|it| it.to_string()));
    notices(old, &view);
    let mut out = Head(Vec::new());
    let format = match command % 4 {
        0 => {
            _ = Annotation::new(old, name, &[]).map(|it| it.write(false, &mut out));
            Format::Table
        }
        1 => {
            let format = *u.choose(Comparison::FORMATS)?;
            let comparison = Comparison::new(old, new, &view);
            _ = match comparison.judge("1".parse().unwrap()) {
                Ok(verdict) if is_on(8) => verdict.write(format, &mut out),
                _ => comparison.write(format, &mut out),
            };
            format
        }
        _ => {
            let format = *u.choose(Format::ALL)?;
            _ = format.write(old, &view, &mut out);
            format
        }
    };
    let is_control = |byte: &u8| byte.is_ascii_control() && !b"\n\t".contains(byte);
    assert!(format.is_binary() || !out.0.iter().any(is_control), "a name can move the cursor");
    Ok(())
}

/// A reader that leaves after the first 64 KiB.
struct Head(Vec<u8>);

impl Write for Head {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() > 1 << 16 {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
