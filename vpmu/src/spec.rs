//! A model with its options, as text and as what a guest is shown.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::cpuid::{self, Leaf, Signature};
use crate::model::{Design, Model};
use crate::quirk::Quirks;
use crate::syntax::{self, Setting};
use crate::{Event, Family, Quirk, SpecError, Vendor, amd, arm, intel};

/// Where an emulated PMU's counts come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clock {
    /// The time that the guest runs for.
    Time,
    /// The host's hardware counters.
    Host,
    /// The guest's instructions, one at a time: see [`Pmu::retire`](crate::Pmu::retire).
    Exact,
}

impl Clock {
    const ALL: [Self; 3] = [Self::Time, Self::Host, Self::Exact];

    fn name(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Host => "host",
            Self::Exact => "exact",
        }
    }

    fn parse(Setting { value, .. }: Setting) -> Result<Self, SpecError> {
        (Self::ALL.into_iter().find(|clock| clock.name() == value))
            .ok_or_else(|| syntax::unknown("clock", value, Self::ALL.map(Self::name)))
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The counters and events of a [`Spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inventory {
    /// The number of general counters.
    pub general: u8,
    /// What each fixed counter counts. Arm's cycle counter is one.
    pub fixed: &'static [Event],
    /// The bits in every counter but `armv8`'s cycle counter, which has 64.
    pub width: u8,
    /// The named events, each with its unit mask and event select as they lie in the register, or
    /// with its number on Arm.
    pub events: &'static [(u64, Event)],
}

/// An emulated PMU: `MODEL[,counters=N][,width=BITS][,cpu=FAMILY-MODEL][,rdpmc=fast]`
/// `[,clock=time|host|exact][,skid=N][,quirk=NAME]...[,seed=N]`.
///
/// It is displayed and serialized as that text, so every `Spec` has passed the parser's checks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Spec {
    model: &'static Model,
    counters: u8,
    width: u8,
    /// The one that was asked for, if any.
    cpu: Option<Signature>,
    asks_for_fast_rdpmc: bool,
    clock: Option<Clock>,
    pub(crate) skid: u16,
    pub(crate) quirks: Quirks,
    pub(crate) seed: u64,
}

impl Spec {
    /// The clock, if one was asked for.
    pub fn clock(&self) -> Option<Clock> {
        self.clock
    }

    /// This PMU in a CPU that drivers know by its model number, if it is not in one yet. By default
    /// an Intel model is in none, since Linux would expect that CPU's other registers too.
    pub fn in_real_cpu(&self) -> Option<Self> {
        let (Design::Intel(version), None) = (self.design(), self.cpu) else { return None };
        Some(Self { cpu: Signature::new(6, version.real_model()), ..self.clone() })
    }

    /// The quirks that were asked for.
    pub fn quirks(&self) -> impl Iterator<Item = Quirk> + use<> {
        self.quirks.iter()
    }

    /// Whether `quirk` makes sense for this model, beside the options that it already has.
    pub fn can_have(&self, quirk: Quirk) -> bool {
        Self { quirks: self.quirks.with(quirk), ..self.clone() }.check_quirks().is_ok()
    }

    /// What this PMU offers a driver.
    pub fn inventory(&self) -> Inventory {
        let (fixed, events) = match self.design() {
            Design::Intel(version) => {
                (&intel::FIXED_EVENTS[..self.fixed_counters().into()], version.codes())
            }
            Design::Amd(generation) => (&[][..], generation.codes()),
            Design::Armv8 | Design::Armv7 => (&[Event::Cycles][..], arm::codes(self.family())),
        };
        Inventory { general: self.general_counters(), fixed, width: self.counter_width(), events }
    }

    /// The architecture of its registers.
    pub fn family(&self) -> Family {
        match self.design() {
            Design::Intel(_) => Family::Intel,
            Design::Amd(_) => Family::Amd,
            Design::Armv8 => Family::Armv8,
            Design::Armv7 => Family::Armv7,
        }
    }

    /// The vendor that an x86 guest is shown. An Arm model has none and gives `Intel`, so ask for
    /// the [`family`](Self::family) unless the model is known to be x86.
    pub fn vendor(&self) -> Vendor {
        if self.family() == Family::Amd { Vendor::Amd } else { Vendor::Intel }
    }

    /// What an Arm guest must find in ID_AA64DFR0_EL1.PMUVer (`armv8`) or ID_DFR0.PerfMon
    /// (`armv7`). For x86 it is 0, which says that there is no such PMU.
    pub fn id_field(&self) -> u8 {
        const PMU_V3P1: u8 = 4;
        const PMU_V3P5: u8 = 6;
        const PMU_V2: u8 = 2;
        match self.family() {
            Family::Armv8 if self.width == arm::LONG_WIDTH => PMU_V3P5,
            Family::Armv8 => PMU_V3P1,
            Family::Armv7 => PMU_V2,
            Family::Intel | Family::Amd => 0,
        }
    }

    /// The MSRs to forward to the [`Pmu`](crate::Pmu), including those of its architecture that
    /// this model lacks, which must fault.
    pub fn msrs(&self) -> Vec<Range<u32>> {
        match self.family() {
            Family::Intel => intel::MSRS.to_vec(),
            Family::Amd => amd::MSRS.to_vec(),
            Family::Armv8 | Family::Armv7 => Vec::new(),
        }
    }

    /// The other vendor's counters, which must fault too. KVM would answer for some of them.
    pub fn foreign_msrs(&self) -> Vec<Range<u32>> {
        match self.family() {
            Family::Intel => amd::MSRS.to_vec(),
            Family::Amd => intel::MSRS[..2].to_vec(),
            Family::Armv8 | Family::Armv7 => Vec::new(),
        }
    }

    /// Turns a host's CPUID, of either vendor, into that of a CPU with this PMU and no other
    /// monitoring hardware. Events that are not `countable` are hidden where CPUID can say so.
    pub fn edit_cpuid(&self, leaves: &mut Vec<Leaf>, countable: impl Fn(Event) -> bool) {
        cpuid::hide_monitoring(leaves);
        if let Some(cpu) = self.cpu.or(self.model.cpu) {
            cpuid::identify(leaves, self.vendor(), cpu);
        }
        match self.design() {
            Design::Intel(_) if self.quirks.has(Quirk::ShortCpuid) => cpuid::cut_short(leaves),
            Design::Intel(version) => {
                let shown = |event| countable(event) && !self.hides(event);
                intel::advertise(leaves, version, self.inventory(), shown);
            }
            Design::Amd(generation) => amd::advertise(leaves, generation, self.general_counters()),
            Design::Armv8 | Design::Armv7 => {}
        }
    }

    pub(crate) fn design(&self) -> Design {
        self.model.design
    }

    /// The counter that RDPMC's `ecx` selects, and the bits that it reads. The SDM gives fast reads
    /// to NetBurst alone, which is family 15. KVM had them on every Intel CPU before Linux 6.9.
    pub(crate) fn rdpmc_read(&self, ecx: u32) -> (u32, u64) {
        const FAST: u32 = 1 << 31;
        let is_netburst =
            self.family() == Family::Intel && self.cpu.is_some_and(|it| it.family == 15);
        match ecx & FAST != 0 && (self.asks_for_fast_rdpmc || is_netburst) {
            true => (ecx & !FAST, u32::MAX.into()),
            false => (ecx, u64::MAX),
        }
    }

    pub(crate) fn general_counters(&self) -> u8 {
        if self.lacks_counters() {
            return 0;
        }
        if self.quirks.has(Quirk::OneCounter) { 1 } else { self.counters }
    }

    pub(crate) fn fixed_counters(&self) -> u8 {
        match self.design() {
            Design::Intel(version) if !self.lacks_counters() => version.fixed_counters(),
            Design::Armv8 | Design::Armv7 => 1,
            _ => 0,
        }
    }

    pub(crate) fn counter_width(&self) -> u8 {
        if self.quirks.has(Quirk::NarrowCounters) { *intel::WIDTHS.start() } else { self.width }
    }

    /// Whether [`Quirk::HiddenEvents`] takes `event` away. The seed chooses, alike for every CPU,
    /// but a driver always has one event that works and one that does not.
    pub(crate) fn hides(&self, event: Event) -> bool {
        let bit = intel::EVENTS.iter().position(|&(_, architectural)| architectural == event);
        let chosen = |bit| fastrand::Rng::with_seed(self.seed).u64(..) >> bit & 1 == 1;
        self.quirks.has(Quirk::HiddenEvents)
            && event != Event::Cycles
            && (event == Event::Instructions || bit.is_some_and(chosen))
    }

    fn lacks_counters(&self) -> bool {
        self.quirks.has(Quirk::NoCounters) || self.quirks.has(Quirk::ShortCpuid)
    }

    fn check_quirks(&self) -> Result<(), SpecError> {
        self.quirks().try_for_each(|quirk| match self.unmet_need(quirk) {
            Some(needs) => Err(SpecError::Misfit { quirk: quirk.name(), needs }),
            None => Ok(()),
        })
    }

    fn unmet_need(&self, quirk: Quirk) -> Option<&'static str> {
        use Quirk::*;
        let (intel, arm) = (self.family() == Family::Intel, self.family().is_arm());
        let states_counters = intel || arm || self.design() == Design::Amd(amd::Generation::Zen4);
        let taken =
            u8::from(self.quirks.has(FirmwareCounter)) + u8::from(self.quirks.has(ForeignOverflow));
        Some(match quirk {
            LateNmi if intel || arm => "an AMD model",
            NarrowCounters | ShortCpuid if !intel => "an Intel model",
            HiddenEvents if !intel && !arm => "an Intel model, or an Arm one",
            NoCounters | OneCounter if !states_counters => {
                "a CPUID that gives the number of counters: use an Intel model or amd-zen4"
            }
            NoCounters | OneCounter if self.counters != self.model.counters => {
                "the model's own number of counters: leave out counters="
            }
            NarrowCounters if self.width != self.model.width => {
                "the model's own width: leave out width="
            }
            OneCounter if self.lacks_counters() => "a PMU that has counters",
            FirmwareCounter | ForeignOverflow
                if self.general_counters() + u8::from(arm) <= taken =>
            {
                "more general counters, so that one is left for the driver"
            }
            MergedOverflows if self.general_counters() + self.fixed_counters() < 2 => {
                "at least two counters"
            }
            _ => return None,
        })
    }
}

impl FromStr for Spec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Self, SpecError> {
        let text = syntax::normalize(text)?;
        let name = syntax::name(&text);
        let model =
            Model::named(name).ok_or_else(|| syntax::unknown("PMU model", name, Model::names()))?;
        let keys = ["counters", "width", "cpu", "rdpmc", "clock", "skid", "quirk", "seed"];
        let [counters, width, cpu, rdpmc, clock, skid, _, seed] = syntax::options(&text, keys)?;
        let spec = Self {
            model,
            counters: counters.map_or(Ok(model.counters), |n| model.parse_counters(n))?,
            width: width.map_or(Ok(model.width), |bits| model.parse_width(bits))?,
            cpu: cpu.map(|it| model.parse_cpu(it)).transpose()?,
            asks_for_fast_rdpmc: rdpmc.map_or(Ok(false), |it| model.parse_rdpmc(it))?,
            clock: clock.map(Clock::parse).transpose()?,
            skid: skid.map_or(Ok(0), |n| n.number("0 to 65535"))?,
            quirks: Quirks::parse(syntax::values(&text, "quirk"))?,
            seed: seed.map_or(Ok(0), |n| n.number("a number of at most 64 bits"))?,
        };
        if skid.is_some() && spec.clock != Some(Clock::Exact) {
            return Err(SpecError::SkidWithoutExactClock);
        }
        spec.check_quirks().map(|()| spec)
    }
}

/// The model's name and the options that differ from its defaults.
impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.model.name)?;
        if self.counters != self.model.counters {
            write!(f, ",counters={}", self.counters)?;
        }
        if self.width != self.model.width {
            write!(f, ",width={}", self.width)?;
        }
        if let Some(cpu) = self.cpu {
            write!(f, ",cpu={:#x}-{:#x}", cpu.family, cpu.model)?;
        }
        if self.asks_for_fast_rdpmc {
            f.write_str(",rdpmc=fast")?;
        }
        if let Some(clock) = self.clock {
            write!(f, ",clock={clock}")?;
        }
        if self.skid != 0 {
            write!(f, ",skid={}", self.skid)?;
        }
        self.quirks().try_for_each(|quirk| write!(f, ",quirk={quirk}"))?;
        if self.seed != 0 {
            write!(f, ",seed={}", self.seed)?;
        }
        Ok(())
    }
}

impl TryFrom<String> for Spec {
    type Error = SpecError;

    fn try_from(text: String) -> Result<Self, SpecError> {
        text.parse()
    }
}

impl From<Spec> for String {
    fn from(spec: Spec) -> Self {
        spec.to_string()
    }
}
