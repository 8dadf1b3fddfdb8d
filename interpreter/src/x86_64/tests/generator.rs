//! Random programs of every form that is interpreted.

use std::collections::BTreeMap;

use fastrand::Rng;
use iced_x86::{Code, Decoder, DecoderOptions, Instruction, OpKind, Register};
use vm_memory::Bytes;

use super::super::decode;
use super::super::flags::ARITHMETIC;
use super::super::state::{DF, IF, RCX, RDI, RSI, RSP};
use super::{CODE, CODE_FRAME, DATA, DATA_FRAME, GS_BASE, Machine, PAGE, SIZE};

const DRAWS: usize = 1_500_000;
const ENCODINGS_PER_FORM: usize = 200;
const INT3: u8 = 0xcc;

pub(super) struct Generator {
    pub(super) random: Rng,
    pub(super) forms: BTreeMap<Code, Vec<Vec<u8>>>,
}

pub(super) fn decode_at(bytes: &[u8], ip: u64) -> Instruction {
    Decoder::with_ip(64, bytes, ip, DecoderOptions::AMD).decode()
}

impl Generator {
    /// Finds the forms by decoding random bytes, so that none can be forgotten.
    pub(super) fn new(seed: u64) -> Self {
        let mut this = Self { random: Rng::with_seed(seed), forms: BTreeMap::new() };
        for _ in 0..DRAWS {
            let mut bytes = this.encoding();
            let it = decode_at(&bytes, CODE);
            // The base of FS is the C library's in the process that the tests compare with.
            if it.segment_prefix() != Register::FS && decode::op(&it, true, None).is_some() {
                bytes.truncate(it.len());
                let known = this.forms.entry(it.code()).or_default();
                if known.len() < ENCODINGS_PER_FORM {
                    known.push(bytes);
                }
            }
        }
        this
    }

    fn encoding(&mut self) -> Vec<u8> {
        let random = &mut self.random;
        let prefixes: [&[u8]; 10] = [
            &[],
            &[],
            &[0x66],
            &[0x66],
            &[0xf2],
            &[0xf3],
            &[0xf0],
            &[0x65],
            &[0x66, 0xf3],
            &[0x66, 0xf0],
        ];
        let escapes: [&[u8]; 6] = [&[], &[], &[0x0f], &[0x0f], &[0x0f, 0x38], &[0x0f, 0x3a]];
        let mut bytes = Vec::new();
        if random.u8(..3) == 0 {
            // Most VEX forms need the field of their second register to be unused.
            let unused = if random.bool() { 0x78 } else { 0 };
            bytes.extend([0xc4, random.u8(..) & 0xe0 | random.u8(1..=3), random.u8(..) | unused]);
        } else {
            bytes.extend(random.choice(prefixes).unwrap());
            bytes.extend(random.bool().then(|| random.u8(0x40..0x50)));
            bytes.extend(random.choice(escapes).unwrap());
        }
        bytes.extend([random.u8(..), random.u8(..), random.u8(..)]);
        bytes.extend([self.value(), self.value()].map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// One at which flags or addresses are likely to be of interest.
    fn value(&mut self) -> u64 {
        let random = &mut self.random;
        let near = random.u64(..5).wrapping_sub(2);
        match random.u8(..6) {
            0 => random.u64(..70),
            1 => (1u64 << random.choice([0, 7, 8, 15, 16, 31, 32, 63]).unwrap()).wrapping_add(near),
            2 => random.u64(..) >> random.u32(..64),
            3 => self.pointer(),
            _ => random.u64(..),
        }
    }

    /// Into the data, and now and then across a page's end.
    fn pointer(&mut self) -> u64 {
        let random = &mut self.random;
        DATA + match random.u8(..8) {
            0 => (PAGE * random.usize(1..=2) - random.usize(1..32)) as u64,
            1..4 => random.u64(..SIZE as u64),
            _ => random.u64(..SIZE as u64) & !31,
        }
    }

    /// Gives `machine` random registers and data, and a program that lies across a page's end.
    pub(super) fn fill(&mut self, machine: &mut Machine, instructions: usize) {
        let data: Vec<_> = (0..SIZE / 8).flat_map(|_| self.value().to_le_bytes()).collect();
        machine.ram.write_slice(&data, DATA_FRAME).unwrap();
        machine.ram.write_slice(&[INT3; SIZE], CODE_FRAME).unwrap();
        let start = CODE + (PAGE - self.random.usize(..6 * instructions)) as u64;
        let mut code = Vec::new();
        for _ in 0..instructions {
            let instruction = self.instruction(start + code.len() as u64);
            code.extend(instruction);
        }
        machine.load(start, &code);
        let state = machine.cpu.state();
        state.set_general(std::array::from_fn(|_| self.value()));
        state[RSP] = self.pointer();
        state.set_rflags(self.random.u64(..) & (ARITHMETIC | DF) | IF);
        for lane in state.extended.as_mut().unwrap().vectors.as_flattened_mut() {
            *lane = u128::from(self.value()) << 64 | u128::from(self.value());
        }
    }

    /// A branch leads to the next instruction, or just past it. An address with no base is mapped.
    fn instruction(&mut self, ip: u64) -> Vec<u8> {
        let form = self.random.usize(..self.forms.len());
        let mut bytes = self.random.choice(self.forms.values().nth(form).unwrap()).unwrap().clone();
        let mut decoder = Decoder::with_ip(64, &bytes, ip, DecoderOptions::AMD);
        let it = decoder.decode();
        let offsets = decoder.get_constant_offsets(&it);
        if it.op0_kind() == OpKind::NearBranch64 {
            let skipped = self.random.usize(..2);
            let field = &mut bytes[offsets.immediate_offset()..][..offsets.immediate_size()];
            field.fill(0);
            field[0] = skipped as u8;
            bytes.resize(bytes.len() + skipped, 0x90);
        } else if offsets.displacement_size() >= 4 {
            let displacement = match it.memory_base() {
                Register::RIP => self.pointer() - it.next_ip(),
                Register::None => self.pointer(),
                _ => self.random.u64(..64).wrapping_sub(32),
            };
            let (at, size) = (offsets.displacement_offset(), offsets.displacement_size());
            bytes[at..][..size].copy_from_slice(&displacement.to_le_bytes()[..size]);
        }
        bytes
    }

    /// Sets the registers that `it` makes addresses of, so that it is likely to run.
    pub(super) fn aim(&mut self, it: &Instruction, machine: &mut Machine) {
        let state = machine.cpu.state();
        let [base, index] = [it.memory_base(), it.memory_index()]
            .map(|register| register.is_gpr64().then(|| register.number() as u8));
        if it.is_stack_instruction() {
            (state[RSP], state[RSP + 1]) = (self.pointer(), self.pointer());
        }
        if it.is_string_instruction() {
            (state[RSI], state[RCX]) = (self.pointer(), self.random.u64(..40));
            let near = state[RSI] + self.random.u64(..40) - 20;
            state[RDI] = if self.random.bool() { near } else { self.pointer() };
        }
        if let Some(index) = index {
            state[index] = 32 * self.random.u64(..3);
        }
        if let Some(base) = base {
            let segment = if it.segment_prefix() == Register::GS { GS_BASE } else { 0 };
            state[base] =
                self.pointer().wrapping_sub(it.memory_displacement64().wrapping_add(segment));
        }
    }
}
