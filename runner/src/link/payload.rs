//! Passes a job to an engine on the emulated host.
//!
//! The kernel and the initrd travel as parts of their own, so that neither is copied to be encoded.

use std::mem::take;

use super::Job;

pub(crate) fn pack(mut job: Job) -> postcard::Result<Vec<Vec<u8>>> {
    let (kernel, initrd) = (take(&mut job.machine.kernel), take(&mut job.machine.initrd));
    let has_scratch: Vec<_> = job.machine.disks.iter().map(|it| it.scratch.is_some()).collect();
    Ok(vec![postcard::to_stdvec(&(job, has_scratch))?, kernel, initrd])
}

/// The job without its disks, and whether each of those has a scratch file.
pub(crate) fn unpack(parts: Vec<Vec<u8>>) -> Option<(Job, Vec<bool>)> {
    let [encoded, kernel, initrd] = parts.try_into().ok()?;
    let (mut job, has_scratch): (Job, _) = postcard::from_bytes(&encoded).ok()?;
    (job.machine.kernel, job.machine.initrd) = (kernel, initrd);
    Some((job, has_scratch))
}
