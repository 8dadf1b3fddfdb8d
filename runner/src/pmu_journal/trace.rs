//! `--pmu-trace`: a line for each thing that happens to the guest's PMU.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use tprof_vpmu::{Description, Finding};

use crate::backtrace::Place;
use crate::sink::Sink;
use crate::{Error, LogTarget, Watcher};

const VERB: &str = "write the PMU trace to";
const NS_PER_SECOND: u64 = 1_000_000_000;

/// What a line is about.
pub(crate) enum Subject {
    Activity(Description),
    Finding(Finding),
}

pub(crate) struct Line<'a> {
    pub(crate) time_ns: u64,
    pub(crate) cpu: u8,
    pub(crate) place: &'a Place,
    pub(crate) subject: Subject,
}

/// A line as JSON. Addresses and values are hex strings, since a double holds only 53 bits.
#[derive(Default, Serialize)]
struct Object<'a> {
    time_ns: u64,
    cpu: u8,
    kind: &'static str,
    register: Option<&'a str>,
    number: Option<String>,
    value: Option<String>,
    fields: BTreeMap<&'static str, &'a str>,
    faulted: bool,
    check: Option<&'static str>,
    message: Option<String>,
    address: String,
    symbol: Option<&'a str>,
    offset: Option<u64>,
    object: Option<&'a str>,
}

impl Line<'_> {
    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { time_ns, cpu, place, subject } = self;
        write!(out, "{}.{:09} vCPU {cpu} ", time_ns / NS_PER_SECOND, time_ns % NS_PER_SECOND)?;
        match subject {
            Subject::Activity(it) => write!(out, "{it}")?,
            Subject::Finding(it) => write!(out, "finding {}: {it}", it.check().name())?,
        }
        writeln!(out, " at {}", place.to_string().escape_debug())
    }

    fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        let &Self { time_ns, cpu, place, ref subject } = self;
        let about = match subject {
            Subject::Activity(it) => Object {
                kind: it.kind,
                register: it.register.as_deref(),
                number: it.number.map(|number| format!("{number:#x}")),
                value: it.value.map(|value| format!("{value:#x}")),
                fields: it.fields.iter().map(|(name, value)| (*name, value.as_str())).collect(),
                faulted: it.faulted,
                ..Object::default()
            },
            Subject::Finding(it) => Object {
                kind: "finding",
                check: Some(it.check().name()),
                message: Some(it.to_string()),
                ..Object::default()
            },
        };
        let object = Object {
            time_ns,
            cpu,
            address: format!("{:#x}", place.address),
            symbol: place.symbol.as_ref().map(|(name, _)| name.as_str()),
            offset: place.symbol.as_ref().map(|&(_, offset)| offset),
            object: place.object.as_deref(),
            ..about
        };
        // JSON leaves some terminal control characters as they are, so escape all but ASCII.
        for unit in serde_json::to_string(&object)?.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ b' '..=b'~') => out.write_all(&[byte])?,
                _ => write!(out, "\\u{unit:04x}")?,
            }
        }
        writeln!(out)
    }
}

pub(crate) struct Trace {
    sink: Sink,
    is_json: bool,
    /// The lines since the last flush.
    pending: Vec<u8>,
}

impl Trace {
    pub(crate) fn create(target: &LogTarget) -> Result<Self, Error> {
        let sink = Sink::open(target, VERB)?;
        let ending = sink.name().extension().unwrap_or_default();
        let is_json = ["json", "jsonl"].iter().any(|it| ending.eq_ignore_ascii_case(it));
        Ok(Self { sink, is_json, pending: Vec::new() })
    }

    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        self.sink.begin(VERB)
    }

    pub(crate) fn add(&mut self, line: &Line<'_>) -> Result<(), Error> {
        let out = &mut self.pending;
        let written = if self.is_json { line.write_json(out) } else { line.write_text(out) };
        written.map_err(Error::file(VERB, self.sink.name()))
    }

    pub(crate) fn flush(&mut self, watcher: &mut dyn Watcher) -> Result<(), Error> {
        self.sink.write(&std::mem::take(&mut self.pending), VERB, watcher).map(drop)
    }
}
