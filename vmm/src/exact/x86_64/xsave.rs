//! The vector registers in KVM's copy of the XSAVE area, which has the standard format (Intel SDM
//! volume 1, "XSAVE Area"). KVM fills a component that is not in use with its initial values.

use kvm_bindings::kvm_xsave;
use raw_cpuid::cpuid;
use tprof_interpreter::x86_64::Extended;
use zerocopy::{FromBytes, IntoBytes};

use crate::error::Doing;
use crate::sys::ioctl::set_xsave;
use crate::{Cpu, Error};

const XMM: usize = 160;
const XSTATE_BV: usize = 512;
// The components' numbers.
const SSE: u32 = 1;
const YMM_HIGH: u32 = 2;
const ZMM_HIGH: u32 = 6;
const PKRU: u32 = 9;

pub(super) struct Xsave {
    area: Box<kvm_xsave>,
    /// What the area says.
    known: Extended,
    /// Where each component is, by its number. 0 for one that the host lacks.
    offsets: [usize; PKRU as usize + 1],
}

impl Xsave {
    pub(super) fn new() -> Self {
        let has_xsave = is_x86_feature_detected!("xsave");
        let offsets = std::array::from_fn(|number| match number {
            2.. if has_xsave => cpuid!(0xd, u32::try_from(number).unwrap_or(0)).ebx as usize,
            _ => 0,
        });
        let mut this = Self { area: Box::default(), known: Extended::default(), offsets };
        this.offsets[SSE as usize] = XMM;
        this
    }

    /// The component from its start on, or nothing if the host lacks it.
    fn component(&mut self, number: u32) -> &mut [u8] {
        match self.offsets[number as usize] {
            0 => &mut [],
            offset => self.area.region.as_mut_bytes().get_mut(offset..).unwrap_or_default(),
        }
    }

    pub(super) fn read(&mut self, cpu: &Cpu) -> Result<Extended, Error> {
        *self.area = cpu.fd.get_xsave().doing("read a vCPU's vector registers")?;
        let [low, high] = [SSE, YMM_HIGH].map(|number| {
            <[u128; 16]>::read_from_prefix(self.component(number)).map_or([0; 16], |it| it.0)
        });
        self.known = Extended {
            vectors: std::array::from_fn(|index| [low[index], high[index]]),
            cleared_zmm: 0,
            xcr0: cpu.fd.get_xcrs().map_or(0, |it| it.xcrs[0].value),
            pkru: u32::read_from_prefix(self.component(PKRU)).map_or(0, |it| it.0),
        };
        Ok(self.known)
    }

    /// Gives KVM the registers, if they have changed since they were last read or written.
    pub(super) fn write(&mut self, new: &mut Extended, cpu: &Cpu) -> Result<(), Error> {
        if *new == self.known {
            return Ok(());
        }
        let cleared = std::mem::take(&mut new.cleared_zmm);
        for (index, high) in self.component(ZMM_HIGH).chunks_mut(32).take(16).enumerate() {
            if cleared >> index & 1 != 0 {
                high.fill(0);
            }
        }
        for (lane, number) in [SSE, YMM_HIGH].into_iter().enumerate() {
            let [old, lanes] = [&self.known, new].map(|it| it.vectors.map(|it| it[lane]));
            if lanes != old && lanes.write_to_prefix(self.component(number)).is_ok() {
                self.area.region[XSTATE_BV / 4] |= 1 << number;
            }
        }
        self.known = *new;
        set_xsave(&cpu.fd, &self.area).doing("set a vCPU's vector registers")
    }
}
