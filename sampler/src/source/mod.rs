//! The sources of samples.
//!
//! A source decides when a sample is due, presents the vCPU to a [`Capturer`](crate::Capturer) as a
//! [`Vcpu`](crate::Vcpu), and sends the result into that vCPU's ring.

pub(crate) mod attach;
pub(crate) mod feed;
mod off_cpu;
mod pacer;
pub(crate) mod vmm;
