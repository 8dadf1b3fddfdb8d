//! CPUID, from which a guest chooses its PMU driver.
//!
//! A driver goes by the vendor string first, then by feature bits, then by family and model. All
//! three have to agree with the model, and nothing may be left that promises a register it lacks.
//! Bits are named as in SDM volume 2A, "CPUID", and APM volume 3, appendix E.

mod caches;

use crate::Vendor;

/// What CPUID returns for one function and index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leaf {
    /// EAX on entry.
    pub function: u32,
    /// ECX on entry, or 0 for a function that ignores it.
    pub index: u32,
    /// EAX on return.
    pub eax: u32,
    /// EBX on return.
    pub ebx: u32,
    /// ECX on return.
    pub ecx: u32,
    /// EDX on return.
    pub edx: u32,
}

const VENDOR: u32 = 0;
pub(crate) const FEATURES: u32 = 1;
const STRUCTURED_FEATURES: u32 = 7;
pub(crate) const ARCH_PERFMON: u32 = 0xa;
const PROCESSOR_TRACE: u32 = 0x14;
const HYBRID_CORE: u32 = 0x1a;
const LAST_BRANCH_RECORDS: u32 = 0x1c;
const ARCH_PERFMON_EXTENDED: u32 = 0x23;
const KVM_FEATURES: u32 = 0x4000_0001;
const EXT_VENDOR: u32 = 0x8000_0000;
pub(crate) const EXT_FEATURES: u32 = 0x8000_0001;
const EXT_POWER: u32 = 0x8000_0007;
const EXT_CAPACITY: u32 = 0x8000_0008;
const EXT_SVM: u32 = 0x8000_000a;
const EXT_IBS: u32 = 0x8000_001b;
const EXT_CACHE_TOPOLOGY: u32 = 0x8000_001d;
const EXT_TOPOLOGY: u32 = 0x8000_001e;
const EXT_ENCRYPTION: u32 = 0x8000_001f;
pub(crate) const EXT_PERFMON: u32 = 0x8000_0022;

/// In [`FEATURES`] ECX: IA32_PERF_CAPABILITIES exists.
pub(crate) const PDCM: u32 = 1 << 15;
/// In [`EXT_FEATURES`] ECX.
pub(crate) const PERF_CTR_EXT_CORE: u32 = 1 << 23;
/// In [`EXT_PERFMON`] EAX.
pub(crate) const PERFMON_V2: u32 = 1;
/// In [`EXT_PERFMON`] EBX.
pub(crate) const NUM_PERF_CTR_CORE: u32 = 0xf;
/// The bits of [`FEATURES`] EDX that AMD repeats in [`EXT_FEATURES`], where Intel has zeros.
const REPEATED_FEATURES: u32 = 0x0183_f3ff;

/// A family and model as software displays them, with the extended fields added in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature {
    pub family: u16,
    pub model: u8,
}

impl Signature {
    /// Families below 6 have no extended model, and no 64-bit CPU.
    pub fn new(family: u16, model: u8) -> Option<Self> {
        (6..=0xf + 0xff).contains(&family).then_some(Self { family, model })
    }

    fn eax(self) -> u32 {
        let (family, model) = (u32::from(self.family), u32::from(self.model));
        let base = family.min(0xf);
        (family - base) << 20 | (model >> 4) << 16 | base << 8 | (model & 0xf) << 4
    }
}

impl Leaf {
    fn clear(&mut self) {
        *self = Self { function: self.function, index: self.index, ..Self::default() };
    }

    fn name(&self) -> [u32; 3] {
        [self.ebx, self.edx, self.ecx]
    }

    fn set_name(&mut self, name: [u32; 3]) {
        [self.ebx, self.edx, self.ecx] = name;
    }
}

const INTEL: [u32; 3] = name([*b"Genu", *b"ineI", *b"ntel"]);
const AMD: [u32; 3] = name([*b"Auth", *b"enti", *b"cAMD"]);
const HYGON: [u32; 3] = name([*b"Hygo", *b"nGen", *b"uine"]);

const fn name([ebx, edx, ecx]: [[u8; 4]; 3]) -> [u32; 3] {
    [u32::from_le_bytes(ebx), u32::from_le_bytes(edx), u32::from_le_bytes(ecx)]
}

/// Whose PMU design the CPU follows. Hygon has AMD's, and the other vendors have Intel's.
pub(crate) fn vendor(leaves: &[Leaf]) -> Vendor {
    match get(leaves, VENDOR).name() {
        AMD | HYGON => Vendor::Amd,
        _ => Vendor::Intel,
    }
}

/// The leaf for `function`; a missing one reads as zeros.
pub(crate) fn get(leaves: &[Leaf], function: u32) -> Leaf {
    leaves.iter().find(|leaf| leaf.function == function).copied().unwrap_or_default()
}

pub(crate) fn edit(leaves: &mut [Leaf], function: u32, change: impl FnMut(&mut Leaf)) {
    leaves.iter_mut().filter(|leaf| leaf.function == function).for_each(change);
}

/// The leaf for `function`, added if it is missing, with the highest function raised to reach it.
pub(crate) fn entry(leaves: &mut Vec<Leaf>, function: u32) -> &mut Leaf {
    let highest = &mut find_or_add(leaves, function & EXT_VENDOR).eax;
    *highest = function.max(*highest);
    find_or_add(leaves, function)
}

fn find_or_add(leaves: &mut Vec<Leaf>, function: u32) -> &mut Leaf {
    let at = leaves.iter().position(|leaf| leaf.function == function).unwrap_or_else(|| {
        leaves.push(Leaf { function, ..Leaf::default() });
        leaves.len() - 1
    });
    &mut leaves[at]
}

/// Packs flags into a register, the first at bit 0.
pub(crate) fn mask(flags: impl Iterator<Item = bool>) -> u32 {
    flags.zip(0..u32::BITS).fold(0, |mask, (flag, bit)| mask | u32::from(flag) << bit)
}

fn clear(register: &mut u32, bits: &[u32]) {
    for bit in bits {
        *register &= !(1 << bit);
    }
}

/// Removes every kind of monitoring hardware, of both vendors.
pub(crate) fn hide_monitoring(leaves: &mut [Leaf]) {
    for leaf in leaves {
        match (leaf.function, leaf.index) {
            (FEATURES, _) => {
                clear(&mut leaf.ecx, &[2, 4, 15]); // DTES64, DS-CPL, PDCM
                clear(&mut leaf.edx, &[21]); // DS
            }
            (STRUCTURED_FEATURES, 0) => {
                clear(&mut leaf.ebx, &[25]); // Processor Trace
                clear(&mut leaf.ecx, &[24]); // bus-lock detection, which IA32_DEBUGCTL turns on
                clear(&mut leaf.edx, &[15, 19]); // hybrid, architectural LBR
            }
            (STRUCTURED_FEATURES, 1) => clear(&mut leaf.eax, &[8]), // ArchPerfmonExt
            // IBS, LWP, PerfCtrExtCore, PerfCtrExtNB, PerfTsc, PerfCtrExtLLC
            (EXT_FEATURES, _) => clear(&mut leaf.ecx, &[10, 15, 23, 24, 27, 28]),
            (EXT_POWER, _) => clear(&mut leaf.edx, &[12, 14]), // ProcPowerReporting, RAPL
            (EXT_CAPACITY, _) => clear(&mut leaf.ebx, &[1, 31]), // InstRetCntMsr, BRS
            (ARCH_PERFMON | ARCH_PERFMON_EXTENDED | EXT_PERFMON, _)
            | (PROCESSOR_TRACE | HYBRID_CORE | LAST_BRANCH_RECORDS | EXT_IBS, _) => leaf.clear(),
            _ => {}
        }
    }
}

/// Ends the basic leaves before the PMU's. Past the end, an Intel CPU repeats its last leaf, and so
/// does KVM where it has no entry.
pub(crate) fn cut_short(leaves: &mut Vec<Leaf>) {
    leaves.retain(|leaf| leaf.function != ARCH_PERFMON);
    edit(leaves, VENDOR, |leaf| leaf.eax = leaf.eax.min(STRUCTURED_FEATURES));
    // XSAVE and AVX, which cannot be used without leaf 0xD.
    edit(leaves, FEATURES, |leaf| clear(&mut leaf.ecx, &[26, 28]));
}

/// Sets the vendor, family and model, and what that vendor's code then expects.
pub(crate) fn identify(leaves: &mut Vec<Leaf>, shown: Vendor, signature: Signature) {
    caches::describe(leaves, shown);
    if vendor(leaves) != shown {
        hide_host_vendor(leaves);
    }
    let features = entry(leaves, FEATURES);
    features.eax = signature.eax();
    let repeated = features.edx & REPEATED_FEATURES;

    // AMD repeats all this in the extended leaves.
    let (name, ext_name, ext_signature, repeated) = match shown {
        Vendor::Intel => (INTEL, [0; 3], 0, 0),
        Vendor::Amd => (AMD, AMD, signature.eax(), repeated),
    };
    entry(leaves, VENDOR).set_name(name);
    entry(leaves, EXT_VENDOR).set_name(ext_name);
    let extended = entry(leaves, EXT_FEATURES);
    extended.eax = ext_signature;
    extended.edx = extended.edx & !REPEATED_FEATURES | repeated;
}

/// Removes what only works, or only makes sense, under the host's own vendor string.
fn hide_host_vendor(leaves: &mut [Leaf]) {
    for leaf in leaves {
        match leaf.function {
            FEATURES => clear(&mut leaf.ecx, &[5, 6]), // VMX, SMX
            // CmpLegacy, SVM, ExtApicSpace, OSVW, NodeId, TopologyExtensions
            EXT_FEATURES => clear(&mut leaf.ecx, &[1, 2, 3, 9, 19, 22]),
            EXT_SVM | EXT_CACHE_TOPOLOGY | EXT_TOPOLOGY | EXT_ENCRYPTION => leaf.clear(),
            // PV_UNHALT, PV_SEND_IPI and PV_SCHED_YIELD are hypercalls. The guest would use the
            // other vendor's instruction, and KVM's patching of it faults on read-only text.
            KVM_FEATURES => clear(&mut leaf.eax, &[7, 11, 13]),
            _ => {}
        }
    }
}
