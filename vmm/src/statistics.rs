//! KVM's own statistics of a vCPU (KVM API, `KVM_GET_STATS_FD`).

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use kvm_bindings::{KVM_STATS_TYPE_CUMULATIVE, KVM_STATS_TYPE_MASK};
use zerocopy::{FromBytes, IntoBytes};

use crate::error::Doing;
use crate::sys::ioctl::statistics_file;
use crate::{Cpu, Error, arch};

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    flags: u32,
    name_size: u32,
    descriptors: u32,
    id_offset: u32,
    descriptor_offset: u32,
    data_offset: u32,
}

/// Its name follows it.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Descriptor {
    flags: u32,
    exponent: i16,
    size: u16,
    offset: u32,
    bucket_size: u32,
}

/// One total that KVM keeps for a vCPU.
#[derive(Debug)]
pub struct Statistic {
    file: File,
    offset: u64,
}

impl Statistic {
    /// One of [`statistic_names`].
    pub fn open(cpu: &Cpu, name: &str) -> io::Result<Self> {
        let file = statistics_file(&cpu.fd)?;
        let found = totals(&file)?.into_iter().find(|it| it.0 == name);
        Ok(Self { file, offset: found.ok_or(io::ErrorKind::NotFound)?.1 })
    }

    /// Its value now.
    pub fn read(&self) -> Option<u64> {
        read(&self.file, self.offset).ok()
    }
}

/// The totals that this machine's KVM keeps for each vCPU.
pub fn statistic_names() -> Result<Vec<String>, Error> {
    let vm = arch::open_kvm()?.create_vm().doing("create a VM")?;
    let vcpu = vm.create_vcpu(0).doing("create a vCPU")?;
    let totals = statistics_file(&vcpu).and_then(|file| totals(&file));
    Ok(totals.doing("read KVM's statistics")?.into_iter().map(|(name, _)| name).collect())
}

fn read<T: FromBytes + IntoBytes>(file: &File, offset: u64) -> io::Result<T> {
    let mut value = T::new_zeroed();
    file.read_exact_at(value.as_mut_bytes(), offset).map(|()| value)
}

/// Each total's name, and where in the file its value is.
fn totals(file: &File) -> io::Result<Vec<(String, u64)>> {
    const FIXED: u64 = size_of::<Descriptor>() as u64;
    let header: Header = read(file, 0)?;
    let (mut totals, mut name) = (Vec::new(), vec![0; header.name_size as usize]);
    for index in 0..u64::from(header.descriptors) {
        let at = u64::from(header.descriptor_offset) + index * (FIXED + name.len() as u64);
        let descriptor: Descriptor = read(file, at)?;
        file.read_exact_at(&mut name, at + FIXED)?;
        if descriptor.flags & KVM_STATS_TYPE_MASK == KVM_STATS_TYPE_CUMULATIVE
            && descriptor.size == 1
        {
            let name = CStr::from_bytes_until_nul(&name).map_err(io::Error::other)?;
            let offset = u64::from(header.data_offset) + u64::from(descriptor.offset);
            totals.push((name.to_string_lossy().into_owned(), offset));
        }
    }
    Ok(totals)
}
