//! One look at a vCPU, outside any profile.

use tprof_machine::Cpu;
use tprof_profile::Batch;

use crate::capture::Capturer;
use crate::drain::Interner;
use crate::{Guest, ring};

/// A batch of its own whose one sample is where `cpu` is now, even if it is halted.
pub fn glance(guest: &Guest, cpu: &mut Cpu) -> Batch {
    let (mut writer, mut reader) = ring::for_one_sample();
    Capturer::new(guest, true).capture(cpu, &mut writer);
    writer.send();
    let mut interner = Interner::new(guest);
    reader.drain(0, &mut interner);
    interner.take()
}
