//! The KVM machine of tprof-vmm.
