//! An activity in the manuals' words.

use std::fmt;

use crate::catalog::{Register, Role};
use crate::controls::Controls;
use crate::counters::low_bits;
use crate::event::Selector;
use crate::intel::registers::{FIRST_FIXED_BIT, FixedCtrl, IA32_PERF_GLOBAL_INUSE, IA32_PMC};
use crate::{Activity, Counter, Event, Spec, Vendor, arm, intel};

type Field = (&'static str, String);
pub(crate) type Fields = Vec<Field>;
/// One-bit fields, each with its position.
pub(crate) type Flags = [(u8, &'static str)];

const SELECT: &Flags =
    &[(16, "usr"), (17, "os"), (18, "edge"), (20, "int"), (22, "en"), (23, "inv")];
const INTEL_SELECT: &Flags = &[(19, "pc"), (21, "any")];
const AMD_SELECT: &Flags = &[(40, "guest_only"), (41, "host_only")];
const FIXED_CONTROL: &Flags = &[(0, "os"), (1, "usr"), (2, "any"), (3, "pmi")];
const STATUS: &Flags = &[
    (58, "lbr_frz"),
    (59, "ctr_frz"),
    (60, "asci"),
    (61, "ovf_uncore"),
    (62, "ovf_buf"),
    (63, "cond_chgd"),
];
const IN_USE: &Flags = &[(63, "pmi_in_use")];
const DEBUG: &Flags = &[
    (0, "lbr"),
    (1, "btf"),
    (6, "tr"),
    (11, "freeze_lbrs_on_pmi"),
    (12, "freeze_perfmon_on_pmi"),
    (14, "freeze_while_smm"),
];
const CAPABILITIES: &Flags = &[(12, "smm_freeze"), (13, "fw_write")];

/// An [`Activity`], decoded. It is displayed as one line.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// `read`, `write`, `rdpmc`, `overflow`, `interrupt`, `lost-interrupt` or `interrupt-cleared`.
    pub kind: &'static str,
    /// The register's name in the manual. For RDPMC and an overflow, which counter it is.
    pub register: Option<String>,
    /// The register's number, or RDPMC's ECX.
    pub number: Option<u32>,
    /// What was read or written.
    pub value: Option<u64>,
    /// Whether the access faulted.
    pub faulted: bool,
    /// The value's fields by name, without those that are 0.
    pub fields: Vec<(&'static str, String)>,
}

impl Spec {
    /// Decodes an activity of this PMU's.
    pub fn describe(&self, activity: &Activity) -> Description {
        let plain = |kind| Description { kind, ..Description::default() };
        let access = |kind, number, value: Option<u64>, faulted| {
            let (register, fields) = self.decode(number, value);
            Description { kind, register, number: Some(number), value, faulted, fields }
        };
        match *activity {
            Activity::Read { register, value } => access("read", register, value, value.is_none()),
            Activity::Write { register, value, faulted } => {
                access("write", register, Some(value), faulted)
            }
            Activity::ReadCounter { selector, value } => Description {
                kind: "rdpmc",
                register: (Controls::new(self)
                    .and_then(|it| it.rdpmc_slot(self.rdpmc_read(selector).0)))
                .map(|slot| Counter::in_slot(slot).to_string()),
                number: Some(selector),
                value,
                faulted: value.is_none(),
                fields: Fields::new(),
            },
            Activity::Overflow(counter) => {
                Description { register: Some(counter.to_string()), ..plain("overflow") }
            }
            Activity::Interrupt { delivered: true } => plain("interrupt"),
            Activity::Interrupt { delivered: false } => plain("lost-interrupt"),
            Activity::InterruptCleared => plain("interrupt-cleared"),
        }
    }

    /// A register's name, and the fields of a value of it.
    fn decode(&self, number: u32, value: Option<u64>) -> (Option<String>, Fields) {
        let family = self.family();
        if !family.is_arm() {
            let fields = value.map(|value| self.fields(number, value));
            return (Some(Register(number).to_string()), fields.unwrap_or_default());
        }
        let register = u8::try_from(number).ok().and_then(arm::Register::from_index);
        let fields = register.zip(value).map(|(register, value)| register.fields(family, value));
        (register.map(|it| it.name_in(family)), fields.unwrap_or_default())
    }

    fn fields(&self, number: u32, value: u64) -> Fields {
        // The other vendor's registers have no meaning here.
        let own = self.msrs().iter().any(|range| range.contains(&number));
        if !own {
            return Fields::new();
        }
        match Register(number).role() {
            Some(Role::Count | Role::FixedCount) => self.count_fields(number, value),
            Some(Role::Select) => self.select_fields(value),
            Some(Role::FixedControl) => fixed_control_fields(value),
            Some(Role::Global) => self.global_fields(number, value),
            Some(Role::Debug) => flags(DEBUG, value).collect(),
            Some(Role::Capabilities) => flags(CAPABILITIES, value).collect(),
            Some(Role::Absent) | None => Fields::new(),
        }
    }

    /// A count in the upper half of its range is a period, negated.
    fn count_fields(&self, number: u32, value: u64) -> Fields {
        let max = low_bits(self.counter_width());
        // A write of 32 bits to one of these has its sign extended.
        let narrow = u32::try_from(value).is_ok() && IA32_PMC.contains(&number);
        let max = if narrow { u32::MAX.into() } else { max };
        let count = value & max;
        Vec::from_iter((count > max / 2).then(|| ("until_overflow", (max - count + 1).to_string())))
    }

    fn select_fields(&self, value: u64) -> Fields {
        let (value, own_flags) = match self.vendor() {
            Vendor::Intel => (value & u64::from(u32::MAX), INTEL_SELECT),
            Vendor::Amd => (value, AMD_SELECT),
        };
        let selector = Selector::of(value);
        let mut fields = match selector.meaning(self.inventory().events) {
            Event::Unknown(_) => Fields::new(),
            event => vec![("event", event.to_string())],
        };
        let numbers = [
            ("select", selector.event_select()),
            ("umask", selector.unit_mask().into()),
            ("cmask", selector.counter_mask().into()),
        ];
        let numbers = numbers.into_iter().filter(|&(_, number)| number != 0);
        fields.extend(numbers.map(|(name, number)| (name, format!("{number:#x}"))));
        fields.extend(flags(SELECT, value).chain(flags(own_flags, value)));
        fields
    }

    fn global_fields(&self, number: u32, value: u64) -> Fields {
        let counters = |name, first: usize, count: usize| {
            let set = (0..count).filter(|n| value >> (first + n) & 1 == 1);
            list(name, set.map(|n| n.to_string()))
        };
        let mut fields = Vec::from_iter(counters("counters", 0, intel::MAX_GENERAL.into()));
        if self.vendor() == Vendor::Intel {
            fields.extend(counters("fixed", FIRST_FIXED_BIT, intel::FIXED_EVENTS.len()));
            let names = if number == IA32_PERF_GLOBAL_INUSE { IN_USE } else { STATUS };
            fields.extend(flags(names, value));
        }
        fields
    }
}

fn fixed_control_fields(value: u64) -> Fields {
    let counters = ["fixed0", "fixed1", "fixed2", "fixed3"].into_iter().enumerate();
    let field = |(n, name)| {
        let bits = FixedCtrl::of(value, n).into_bits().into();
        list(name, flags(FIXED_CONTROL, bits).map(|(flag, _)| flag.to_owned()))
    };
    counters.filter_map(field).collect()
}

/// A field of several items, if there are any.
pub(crate) fn list(name: &'static str, items: impl Iterator<Item = String>) -> Option<Field> {
    let items: Vec<_> = items.collect();
    (!items.is_empty()).then(|| (name, items.join(",")))
}

pub(crate) fn flags(flags: &'static Flags, value: u64) -> impl Iterator<Item = Field> {
    let set = flags.iter().filter(move |(bit, _)| value >> bit & 1 == 1);
    set.map(|&(_, name)| (name, "1".to_owned()))
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.kind)?;
        match (&self.register, self.number) {
            (Some(name), _) => write!(f, " {name}")?,
            (None, Some(number)) => write!(f, " {number:#x}")?,
            (None, None) => {}
        }
        if let Some(value) = self.value {
            write!(f, " = {value:#x}")?;
        }
        self.fields.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
        if self.faulted {
            f.write_str(" (faulted)")?;
        }
        Ok(())
    }
}
