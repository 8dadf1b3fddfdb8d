//! The models by name: each one's design and defaults, and how far its options may vary them.

use crate::cpuid::Signature;
use crate::syntax::{self, Setting};
use crate::{SpecError, amd, arm, intel};

/// The register set that a model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Design {
    Intel(intel::Version),
    Amd(amd::Generation),
    Armv8,
    Armv7,
}

/// A named design with its defaults.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Model {
    pub name: &'static str,
    pub design: Design,
    pub counters: u8,
    pub width: u8,
    /// Only x86 has one.
    pub cpu: Option<Signature>,
}

static MODELS: [Model; 12] = {
    use amd::Generation::*;
    use intel::Version::*;
    [
        Model::intel("intel-v1", V1, 2, 40),
        Model::intel("intel-v2", V2, 2, 40),
        Model::intel("intel-v3", V3, 4, 48),
        Model::intel("intel-v4", V4, 4, 48),
        Model::intel("intel-v5", V5, 8, 48),
        Model::amd("amd-10h", K10, 4, 0x10, 0x02),
        Model::amd("amd-15h", Bulldozer, 6, 0x15, 0x01),
        Model::amd("amd-17h", Zen, 6, 0x17, 0x01),
        Model::amd("amd-19h", Zen, 6, 0x19, 0x01),
        Model::amd("amd-zen4", Zen4, 6, 0x19, 0x11),
        Model::arm("armv7", Design::Armv7),
        Model::arm("armv8", Design::Armv8),
    ]
};

const ALIASES: [(&str, &str); 2] = [("intel", "intel-v4"), ("amd", "amd-17h")];

impl Model {
    const fn intel(name: &'static str, version: intel::Version, counters: u8, width: u8) -> Self {
        // A model number that Linux does not know, so that it goes by leaf 0xA alone and expects
        // none of a real part's LBR, PEBS or off-core registers.
        let cpu = Some(Signature { family: 6, model: 0x60 });
        Self { name, design: Design::Intel(version), counters, width, cpu }
    }

    const fn amd(
        name: &'static str,
        generation: amd::Generation,
        counters: u8,
        family: u16,
        model: u8,
    ) -> Self {
        let cpu = Some(Signature { family, model });
        Self { name, design: Design::Amd(generation), counters, width: amd::WIDTH, cpu }
    }

    const fn arm(name: &'static str, design: Design) -> Self {
        Self { name, design, counters: 6, width: arm::WIDTH, cpu: None }
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
        let name = alias.map_or(name, |(_, target)| target);
        MODELS.iter().find(|model| model.name == name)
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        (MODELS.iter().map(|model| model.name)).chain(ALIASES.map(|(alias, _)| alias))
    }

    /// Only numbers that CPUID or PMCR can tell the guest are accepted.
    pub fn parse_counters(&self, setting: Setting) -> Result<u8, SpecError> {
        use amd::Generation::*;
        match (self.design, syntax::number(setting.value)) {
            (Design::Intel(_), _) => setting.number_in(1..=intel::MAX_GENERAL),
            (Design::Armv8 | Design::Armv7, _) => setting.number_in(0..=arm::MAX_COUNTERS),
            (Design::Amd(Zen4), _) => setting.number_in(1..=amd::EXTENDED_COUNTERS),
            (Design::Amd(_), Some(n @ amd::LEGACY_COUNTERS))
            | (Design::Amd(Bulldozer | Zen), Some(n @ amd::EXTENDED_COUNTERS)) => Ok(n),
            (Design::Amd(K10), _) => Err(setting.refuse("4 on amd-10h (amd-zen4 takes 1 to 6)")),
            (Design::Amd(_), _) => {
                Err(setting.refuse(format_args!("4 or 6 on {} (amd-zen4 takes 1 to 6)", self.name)))
            }
        }
    }

    pub fn parse_width(&self, setting: Setting) -> Result<u8, SpecError> {
        match (self.design, syntax::number(setting.value)) {
            (Design::Intel(_), _) => setting.number_in(intel::WIDTHS),
            (Design::Amd(_), Some(amd::WIDTH)) => Ok(amd::WIDTH),
            (Design::Amd(_), _) => Err(setting.refuse("48 on AMD, whose CPUID gives no width")),
            (Design::Armv8, Some(bits @ (arm::WIDTH | arm::LONG_WIDTH)))
            | (Design::Armv7, Some(bits @ arm::WIDTH)) => Ok(bits),
            (Design::Armv8, _) => Err(setting.refuse("32 or 64 on armv8")),
            (Design::Armv7, _) => Err(setting.refuse("32 on armv7")),
        }
    }

    /// Whether `rdpmc=` asks for fast reads.
    pub fn parse_rdpmc(&self, setting: Setting) -> Result<bool, SpecError> {
        match (self.design, setting.value) {
            (Design::Intel(_), "fast") => Ok(true),
            (Design::Intel(_), _) => Err(setting.refuse("fast")),
            _ => Err(setting.refuse("left out, except on an Intel model")),
        }
    }

    pub fn parse_cpu(&self, setting: Setting) -> Result<Signature, SpecError> {
        self.cpu.ok_or_else(|| {
            setting.refuse("left out on Arm, where the guest sees the host's CPU")
        })?;
        (setting.value.split_once('-'))
            .and_then(|(family, model)| {
                Signature::new(syntax::number(family)?, syntax::number(model)?)
            })
            .ok_or_else(|| setting.refuse("FAMILY-MODEL, with family 6 to 270 and model 0 to 255"))
    }
}
