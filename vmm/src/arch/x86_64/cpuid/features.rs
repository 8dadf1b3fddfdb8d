//! The CPU features that traps and stepping are known to be right under.
//!
//! Both assume that events go through the IDT, that a handler may begin with any
//! instruction, that there is one stack, and that our decoder knows the length of each instruction.
//! A new feature may undo any of that. So this is a list of what a guest may see, and whatever KVM
//! learns to offer later stays hidden until it is added here. KVM refuses the CR4 and XCR0 bits of
//! a hidden feature.
//!
//! | left out | because |
//! |---|---|
//! | IBT | A trap overwrites its handler's ENDBR64. |
//! | shadow stacks | We push, and undo a fault's frame, on the ordinary stack only. |
//! | FRED, user interrupts | Their events do not go through the IDT. |
//! | TSX | A step or a trap aborts the transaction. |
//! | VMX, SVM, SGX | An exit may show the registers of a nested guest, or hide an enclave's. |
//! | bus-lock detection | Its debug trap would pass for a step. |
//! | MWAIT | It would wait for an interrupt that is being held back. |
//! | LASS, LAM, PKS, MPX | They change which addresses are valid, or what a branch does. |
//! | APX, AVX10.2 and later instructions | The decoder does not know them. |
//!
//! Bits are named as in the Intel SDM, volume 2A, and the AMD APM, volume 3, appendix E.

use tprof_vpmu::cpuid::Leaf;

const ALL: u32 = u32::MAX;
const AVX10: u32 = 0x24;
const AVX10_VERSION: u32 = 0xff;

/// x87, SSE, AVX, three parts of AVX-512, PKRU and two parts of AMX. None is a supervisor's.
const XSAVE_STATES: u32 = bits(&[0, 1, 2, 5, 6, 7, 9, 17, 18]);

/// Removes from `leaves` all that is not known to be safe.
pub(super) fn keep_known(leaves: &mut Vec<Leaf>) {
    leaves.retain_mut(|leaf| {
        let Some([eax, ebx, ecx, edx]) = known_bits(leaf.function, leaf.index) else {
            return false;
        };
        if leaf.function == AVX10 {
            // Version 1 has just the instructions of AVX-512.
            leaf.ebx = leaf.ebx & !AVX10_VERSION | (leaf.ebx & AVX10_VERSION).min(1);
        }
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] =
            [leaf.eax & eax, leaf.ebx & ebx, leaf.ecx & ecx, leaf.edx & edx];
        true
    });
}

/// A mask for each of EAX to EDX. A leaf that has none is dropped, and then reads as zeros.
fn known_bits(function: u32, index: u32) -> Option<[u32; 4]> {
    Some(match (function, index) {
        // Names, caches, TLBs, clock rates, topology and KVM's own PMU.
        (0 | 2 | 4 | 0xa | 0xb | 0x15 | 0x16 | 0x18 | 0x1f | 0x4000_0000 | 0xc000_0000, _)
        | (0x8000_0000 | 0x8000_0002..=0x8000_0006 | 0x8000_0019 | 0x8000_001a, _)
        | (0x8000_001d | 0x8000_001e, _) => [ALL; 4],
        (1, _) => [
            ALL,
            ALL,
            // SSE3, PCLMULQDQ, DTES64, SSSE3, FMA, CX16, PDCM, PCID; SSE4.1 to the hypervisor bit
            bits(&[0, 1, 2, 9, 12, 13, 15, 17]) | span(19, 31),
            // FPU to APIC; SEP to PSE36; CLFSH, DS; MMX to HTT
            span(0, 9) | span(11, 17) | bits(&[19, 21]) | span(23, 28),
        ],
        (6, _) => [bits(&[2]), 0, 0, 0], // ARAT
        (7, 0) => [
            ALL,
            // FSGSBASE, TSC_ADJUST, BMI1, no FCS and FDS, CLFLUSHOPT, CLWB; AVX2 to INVPCID;
            // AVX512F to AVX512_IFMA; AVX512PF to AVX512VL
            bits(&[0, 1, 3, 13, 23, 24]) | span(5, 10) | span(16, 21) | span(26, 31),
            // AVX512_VBMI to AVX512_VBMI2; GFNI to AVX512_BITALG; AVX512_VPOPCNTDQ, LA57, RDPID,
            // CLDEMOTE, MOVDIRI, MOVDIR64B
            span(1, 6) | span(8, 12) | bits(&[14, 16, 22, 25, 27, 28]),
            // AVX512_4VNNIW, AVX512_4FMAPS, FSRM, AVX512_VP2INTERSECT, SRBDS_CTRL, MD_CLEAR,
            // SERIALIZE, SSBD; AMX-BF16 to IA32_ARCH_CAPABILITIES
            bits(&[2, 3, 4, 8, 9, 10, 14, 31]) | span(22, 29),
        ],
        (7, 1) => [
            // SHA512 to AVX512_BF16; CMPCCXADD, three of fast strings, LKGS, WRMSRNS, AMX-FP16,
            // AVX-IFMA
            span(0, 5) | bits(&[7, 10, 11, 12, 18, 19, 21, 23]),
            0,
            0,
            // AVX-VNNI-INT8, AVX-NE-CONVERT, AMX-COMPLEX, AVX-VNNI-INT16, PREFETCHI, AVX10
            bits(&[4, 5, 8, 10, 14, 19]),
        ],
        (7, 2) => [0, 0, 0, span(0, 5) | bits(&[7])], // PSFD to MCDT_NO; MONITOR_MITG_NO
        (0xd, 0) => [XSAVE_STATES, ALL, ALL, 0],
        (0xd, 1) => [span(0, 4), ALL, 0, 0], // XSAVEOPT to XFD
        (0xd, 2..32) if XSAVE_STATES >> index & 1 != 0 => [ALL; 4],
        // AMX's first palette, and its multiplier.
        (0x1d, 0 | 1) => [ALL; 4],
        (0x1e, 0) => [0, ALL, 0, 0],
        (AVX10, 0) => [0, AVX10_VERSION | span(16, 18), 0, 0],
        // CLOCKSOURCE, NOP_IO_DELAY, a stable clock; CLOCKSOURCE2 to PV_UNHALT; PV_TLB_FLUSH to
        // ASYNC_PF_INT
        (0x4000_0001, _) => [bits(&[0, 1, 24]) | span(3, 7) | span(9, 14), 0, 0, 0],
        (0x8000_0001, _) => [
            ALL,
            ALL,
            // LAHF, CmpLegacy, XOP, FMA4, TCE; AltMovCr8 to OSVW; TBM to PerfCtrExtCore
            bits(&[0, 1, 11, 16, 17]) | span(4, 9) | span(21, 23),
            // FPU to APIC; SYSCALL to PSE36; NX; MmxExt to RDTSCP; LM to 3DNow
            span(0, 9) | span(11, 17) | bits(&[20]) | span(22, 27) | span(29, 31),
        ],
        (0x8000_0007, _) => [0, 0, 0, bits(&[8])], // TscInvariant
        (0x8000_0008, _) => [
            ALL,
            // CLZERO, RstrFpErrPtrs, WBNOINVD, IBPB; IBRS to no LMSLE; three of SSBD; PSFD to
            // IBPB_RET
            bits(&[0, 2, 9, 12]) | span(14, 20) | span(24, 26) | span(28, 30),
            ALL,
            0,
        ],
        (0x8000_0021, _) => [
            // NoNestedDataBp to a serializing LFENCE; VERW_CLEAR, NullSelectClearsBase, CPUID
            // faulting, PREFETCHI, ERAPS; AutomaticIBRS to FSRC; SBPB to the last of SRSO
            span(0, 2) | bits(&[5, 6, 17, 20, 24]) | span(8, 11) | span(27, 31),
            span(16, 23),     // The size of the return predictor
            bits(&[1, 2, 7]), // Not affected by TSA
            0,
        ],
        (0x8000_0022, _) => [bits(&[0]), span(0, 3), 0, 0], // PerfMonV2, and its counters
        _ => return None,
    })
}

const fn bits(numbers: &[u32]) -> u32 {
    match numbers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | bits(rest),
    }
}

const fn span(lowest: u32, highest: u32) -> u32 {
    ALL << lowest & ALL >> (31 - highest)
}

#[cfg(test)]
mod tests {
    use tprof_introspect::memory::VirtAddr;

    use super::*;
    use crate::arch::x86_64::instruction::Instruction;

    type Row = (u32, u32, [u32; 4]);
    const EAX: usize = 0;
    const EBX: usize = 1;
    const ECX: usize = 2;
    const EDX: usize = 3;

    // The three CPUs are from InstLatx64's collection of dumps. KVM offers a subset.

    /// Intel Core Ultra 7 355.
    const PANTHER_LAKE: &[Row] = &[
        (1, 0, [0x000c_06c3, 0x0080_0800, 0x7ffa_fbff, 0xbfeb_fbff]),
        (7, 0, [2, 0x239c_a7eb, 0x9940_07bc, 0xfc18_c430]),
        (7, 1, [0x4cce_09d7, 1, 2, 0x0004_0430]),
        (7, 2, [0, 0, 0, 0xbf]),
        (0xd, 0, [0x207, 0xa88, 0xa88, 0]),
        (0xd, 1, [0xf, 0x698, 0x0001_d900, 0]),
        (0xd, 2, [0x100, 0x240, 0, 0]),
        (0xd, 11, [0x10, 0, 1, 0]),
    ];

    /// Intel Xeon 658X.
    const GRANITE_RAPIDS: &[Row] = &[
        (7, 0, [2, 0xf3bf_bffb, 0xbb41_7fee, 0xffdd_4430]),
        (7, 1, [0x4020_1d30, 1, 0, 0x000e_4000]),
        (0xd, 0, [0x0006_02e7, 0x2b00, 0x2b00, 0]),
        (0xd, 18, [0x2000, 0xb00, 6, 0]),
        (0x24, 0, [0, 0x0007_0001, 0, 0]),
    ];

    /// AMD EPYC 9654.
    const GENOA: &[Row] = &[
        (7, 0, [1, 0xf1bf_97a9, 0x0041_5fce, 0x1000_0010]),
        (0xd, 1, [0xf, 0x990, 0x1800, 0]),
        (0x8000_0001, 0, [0x00a1_0f11, 0x4000_0000, 0x75c2_37ff, 0x2fd3_fbff]),
        (0x8000_0008, 0, [0x3934, 0x79be_f25f, 0x80bf, 0x0001_0007]),
        (0x8000_000a, 0, [1, 0x8000, 0, 0x1fbf_bcff]),
        (0x8000_0021, 0, [0x0006_2fcf, 0x15c, 0, 0]),
    ];

    fn offered(cpu: &[Row], function: u32, index: u32) -> [u32; 4] {
        cpu.iter().find(|it| (it.0, it.1) == (function, index)).map_or([0; 4], |it| it.2)
    }

    fn shown(cpu: &[Row], function: u32, index: u32) -> [u32; 4] {
        let [eax, ebx, ecx, edx] = offered(cpu, function, index);
        let mut leaves = vec![Leaf { function, index, eax, ebx, ecx, edx }];
        keep_known(&mut leaves);
        leaves.first().map_or([0; 4], |it| [it.eax, it.ebx, it.ecx, it.edx])
    }

    #[test]
    fn what_would_break_a_trap_or_a_step_is_hidden() {
        for (name, cpu, function, index, register, bit) in [
            ("IBT", PANTHER_LAKE, 7, 0, EDX, 20),
            ("shadow stacks", PANTHER_LAKE, 7, 0, ECX, 7),
            ("shadow stacks", GENOA, 7, 0, ECX, 7),
            ("CET's state", PANTHER_LAKE, 0xd, 1, ECX, 11),
            ("CET's state", GENOA, 0xd, 1, ECX, 12),
            ("its size", PANTHER_LAKE, 0xd, 11, EAX, 4),
            ("FRED", PANTHER_LAKE, 7, 1, EAX, 17),
            ("LASS", PANTHER_LAKE, 7, 1, EAX, 6),
            ("LAM", PANTHER_LAKE, 7, 1, EAX, 26),
            ("user interrupts", PANTHER_LAKE, 7, 0, EDX, 5),
            ("bus-lock detection", PANTHER_LAKE, 7, 0, ECX, 24),
            ("MWAIT", PANTHER_LAKE, 1, 0, ECX, 3),
            ("VMX", PANTHER_LAKE, 1, 0, ECX, 5),
            ("SVM", GENOA, 0x8000_0001, 0, ECX, 2),
            ("its nested paging", GENOA, 0x8000_000a, 0, EDX, 0),
            ("PKS", GRANITE_RAPIDS, 7, 0, ECX, 31),
            ("HLE", GRANITE_RAPIDS, 7, 0, EBX, 4),
            ("RTM", GRANITE_RAPIDS, 7, 0, EBX, 11),
        ] {
            let has = |registers: [u32; 4]| registers[register] >> bit & 1 != 0;
            assert!(has(offered(cpu, function, index)), "{name}");
            assert!(!has(shown(cpu, function, index)), "{name}");
        }
    }

    #[test]
    fn vectors_and_mitigations_stay() {
        for (name, cpu, function, index, register, mask) in [
            ("x2APIC, TSC deadline, AES, XSAVE, AVX", PANTHER_LAKE, 1, 0, ECX, 0x1720_0000),
            ("AVX2, SMEP, ERMS, SMAP", PANTHER_LAKE, 7, 0, EBX, 0x0010_02a0),
            ("MD_CLEAR, IBRS, STIBP, L1D_FLUSH, SSBD", PANTHER_LAKE, 7, 0, EDX, 0xbc00_0400),
            ("PSFD, RRSBA, BHI", PANTHER_LAKE, 7, 2, EDX, 0xbf),
            ("XSAVEOPT, XSAVEC, XSAVES", PANTHER_LAKE, 0xd, 1, EAX, 0xf),
            ("where AVX's state is", PANTHER_LAKE, 0xd, 2, EBX, 0x240),
            ("all user state", GRANITE_RAPIDS, 0xd, 0, EAX, 0x0006_02e7),
            ("the size of AMX's", GRANITE_RAPIDS, 0xd, 18, EAX, 0x2000),
            ("AVX10", GRANITE_RAPIDS, 7, 1, EDX, 1 << 19),
            ("AVX10.1", GRANITE_RAPIDS, 0x24, 0, EBX, 0x0007_0001),
            ("AVX-512", GENOA, 7, 0, EBX, 0xd023_0000),
            ("SYSCALL, NX, long mode", GENOA, 0x8000_0001, 0, EDX, 0x2fd3_fbff),
            ("IBPB, IBRS, STIBP, SSBD, PSFD", GENOA, 0x8000_0008, 0, EBX, 0x1100_d000),
            ("a serializing LFENCE, automatic IBRS", GENOA, 0x8000_0021, 0, EAX, 0x104),
        ] {
            assert_eq!(shown(cpu, function, index)[register] & mask, mask, "{name}");
        }
    }

    #[test]
    fn what_a_later_cpu_adds_is_hidden() {
        let later = |function, index| shown(&[(function, index, [ALL; 4])], function, index);
        for (function, index) in [(7, 3), (0xd, 19), (0xd, 62), (0x24, 1), (0x29, 0), (0x40, 0)] {
            assert_eq!(later(function, index), [0; 4], "{function:#x}.{index}");
        }
        assert_eq!(later(7, 1)[EDX] >> 21 & 1, 0, "APX");
        assert_eq!(later(0xd, 0)[EAX] >> 19 & 1, 0, "APX's state");
        assert_eq!(later(7, 1)[ECX] >> 5 & 1, 0, "WRMSRNS with an immediate");
        assert_eq!(shown(&[(0x24, 0, [1, 0x0007_0002, 0, 0])], 0x24, 0), [0, 0x0007_0001, 0, 0]);
    }

    #[test]
    fn the_decoder_knows_the_newest_instructions_that_stay() {
        for (name, code) in [
            ("vsha512msg1", &[0xc4, 0xe2, 0x7f, 0xcc, 0xc1][..]),
            ("vsm3msg1", &[0xc4, 0xe2, 0x78, 0xda, 0xc1]),
            ("vsm4key4", &[0xc4, 0xe2, 0x7a, 0xda, 0xc1]),
            ("vpdpwsud", &[0xc4, 0xe2, 0x7a, 0xd2, 0xc1]),
            ("tcmmimfp16ps", &[0xc4, 0xe2, 0x69, 0x6c, 0xc1]),
            ("cmpbexadd", &[0xc4, 0xe2, 0x71, 0xe6, 0x00]),
            ("aadd", &[0x0f, 0x38, 0xfc, 0x00]),
            ("lkgs", &[0xf2, 0x0f, 0x00, 0xf0]),
            ("wrmsrns", &[0x0f, 0x01, 0xc6]),
        ] {
            let instruction = Instruction::decode(64, code, VirtAddr(0));
            assert!(!instruction.decoded().is_invalid(), "{name}");
            assert_eq!(instruction.len(), code.len() as u64, "{name}");
        }
    }
}
